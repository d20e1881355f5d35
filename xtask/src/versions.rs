//! Checks the libraries in programs that pin other versions than those of `Cargo.lock`.
//!
//! Each program starts from our `Cargo.lock`, and pins exact versions. Cargo then changes only what
//! those pins force it to, so new releases in the registry make no difference.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    fs,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cargo::{cargo, unoptimised},
    dependents, platforms,
    shell::{Run, workspace},
    system,
};

/// The first release of each series that tokio's README lists as a current LTS.
const TOKIO_LTS: [&str; 2] = ["1.51.0", "1.53.0"];
/// These resolve only without xsk-rs, whose libxdp-sys links another version of libbpf-sys.
const LIBBPF_RS: [(&str, &str); 2] = [("libbpf-rs", "0.28.0"), ("libbpf-sys", "2.0.0")];
const XSK_RS: &str = "xsk-rs";
const HOST: &str = "x86_64-unknown-linux-gnu";

/// The crates that a default build of `quinn-xdp` may depend on directly, besides quinn's own.
/// Every user compiles each of them, so one more needs a reason, or a feature.
const DEFAULT_DEPENDENCIES: &str = "aes aya aya-obj etherparse foldhash hmac ipnet \
                                    netlink-packet-core netlink-sys rustix sha2 xsk-rs";

pub(crate) fn run() -> Result<()> {
    system::install(&[system::BUILD])?;
    let libraries = Library::all()?;
    let lowest = lowest_versions(&libraries)?;
    check_default_dependencies(&libraries)?;
    check_lowest(&libraries, &lowest)?;
    check_portable(&libraries, &lowest)
}

/// Checks that nothing is left of the tree of `quinn-xdp`, once quinn's crates and the listed ones
/// are pruned from it.
fn check_default_dependencies(libraries: &[Library]) -> Result<()> {
    let mut program = Program::new();
    program.add("quinn", r#"version = "0.11", features = ["runtime-tokio"]"#);
    let mut allowed = program.write()?.crates(&[])?;
    let quinn_count = allowed.len();
    allowed.extend(libraries.iter().map(|library| library.name.clone()));

    let adapter = libraries.iter().find(|library| library.name == "quinn-xdp");
    let adapter = adapter.context("the workspace has no quinn-xdp")?;
    let mut program = Program::new();
    program.depend_on(adapter, &["default"]);
    let folder = program.write()?;
    let all = folder.crates(&[])?;
    let listed = DEFAULT_DEPENDENCIES.split(' ').filter(|&name| all.contains(name));
    let unpruned = folder.crates(&listed.collect::<Vec<_>>())?;
    let unlisted: Vec<_> = unpruned.difference(&allowed).collect();
    ensure!(unlisted.is_empty(), "a default build of quinn-xdp would compile {unlisted:?}");
    println!("a default build of quinn-xdp has {} crates, and quinn {quinn_count}", all.len());
    Ok(())
}

/// Checks the portable libraries with all of their features, xsk-rs included.
///
/// The check on the oldest Rust has left all that does not depend on these pins in its folder.
fn check_portable(libraries: &[Library], lowest: &BTreeMap<String, String>) -> Result<()> {
    let sysroot = platforms::oldest_sysroot()?;
    let check = |pins: [(&str, &str); 2], flags: &[&str]| {
        let mut program = Program::new();
        for library in libraries {
            if platforms::PORTABLE.contains(&&*library.name) {
                program.depend_on(library, &library.features);
            }
        }
        for (name, version) in pins {
            program.pin(name, version);
        }
        program.write()?.command(platforms::oldest_cargo(&sysroot), "check").args(flags).run()?;
        println!("the libraries pass `cargo check` with {pins:?}");
        anyhow::Ok(())
    };
    let at_lowest = |name| (name, &*lowest[name]);
    for version in TOKIO_LTS {
        check([("tokio", version), at_lowest(XSK_RS)], &["--target", HOST])?;
    }
    // Only a build without AF_XDP calls quinn-udp, and a newer quinn would ask for a newer one.
    let without_af_xdp = ["--package=qxdp-udp", "--target=x86_64-apple-darwin"];
    check([at_lowest("quinn-udp"), at_lowest("quinn")], &without_af_xdp)
}

/// Checks every library with every dependency at its lowest version, beside libbpf-rs.
fn check_lowest(libraries: &[Library], lowest: &BTreeMap<String, String>) -> Result<()> {
    let mut program = Program::new();
    for library in libraries {
        let features = library.features.iter().filter(|&name| name != "default" && name != XSK_RS);
        program.depend_on(library, &features.collect::<Vec<_>>());
    }
    for (name, version) in lowest.iter().filter(|&(name, _)| name != XSK_RS) {
        program.pin(name, version);
    }
    // noq re-exports these, so a newer one would lend it items that its own release lacks.
    for name in ["noq-proto", "noq-udp"] {
        program.pin(name, &lowest["noq"]);
    }
    for (name, version) in LIBBPF_RS {
        program.pin(name, version);
    }
    let folder = program.write()?;
    let mut check = folder.command(unoptimised(dependents::TARGET_FOLDER), "check");
    check.arg("--keep-going").args(folder.flags_to_skip_c()?);
    check.run().context("if a dependency's version in Cargo.toml is too low, raise it")?;
    println!("the libraries pass `cargo check` with their lowest versions, and with libbpf-rs");
    Ok(())
}

/// The lowest version of each crate that the libraries allow together.
fn lowest_versions(libraries: &[Library]) -> Result<BTreeMap<String, String>> {
    let mut lowest = BTreeMap::new();
    for (name, requirement) in libraries.iter().flat_map(|library| &library.dependencies) {
        let version = requirement.strip_prefix('^');
        let version = version.with_context(|| format!("{name} {requirement} is not a range"))?;
        let padding = ".0".repeat(2 - version.matches('.').count());
        let version = format!("{version}{padding}");
        let other = lowest.insert(name.clone(), version.clone());
        ensure!(other.is_none_or(|other| other == version), "{name} has two lowest versions");
    }
    Ok(lowest)
}

/// A published crate that programs can depend on.
struct Library {
    name: String,
    folder: String,
    features: Vec<String>,
    /// The name and the version requirement of each dependency from the registry.
    dependencies: Vec<(String, String)>,
}

impl Library {
    fn all() -> Result<Vec<Self>> {
        let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let packages = metadata["packages"].as_array().context("cargo named no packages")?;
        let is_library = |package: &&Value| {
            let mut targets = package["targets"].as_array().into_iter().flatten();
            package["publish"].is_null() && targets.any(|target| target["kind"][0] == "lib")
        };
        let libraries: Option<_> = packages.iter().filter(is_library).map(Self::of).collect();
        libraries.context("cargo's metadata has an unknown form")
    }

    fn of(package: &Value) -> Option<Self> {
        let mut dependencies = Vec::new();
        for dependency in package["dependencies"].as_array()? {
            if dependency["kind"] != "dev" && dependency["path"].is_null() {
                let name = dependency["name"].as_str()?;
                dependencies.push((name.into(), dependency["req"].as_str()?.into()));
            }
        }
        Some(Self {
            name: package["name"].as_str()?.into(),
            folder: package["manifest_path"].as_str()?.strip_suffix("Cargo.toml")?.into(),
            features: package["features"].as_object()?.keys().cloned().collect(),
            dependencies,
        })
    }
}

/// The manifest of an empty crate outside the workspace.
struct Program(String);

impl Program {
    const NAME: &str = "pinning-user";

    fn new() -> Self {
        let name = Self::NAME;
        // With a `rust-version`, cargo prefers releases that the oldest Rust can compile.
        let rust = platforms::OLDEST_RUST;
        Self(format!(
            "[package]\nname = {name:?}\nedition = \"2024\"\nrust-version = {rust:?}\n\n\
             [dependencies]\n"
        ))
    }

    fn depend_on(&mut self, library: &Library, features: &[impl Debug]) {
        self.add(&library.name, &format!("path = {:?}, features = {features:?}", library.folder));
    }

    fn pin(&mut self, name: &str, version: &str) {
        self.add(name, &format!("version = \"={version}\""));
    }

    fn add(&mut self, name: &str, keys: &str) {
        self.0 += &format!("{name} = {{ {keys}, default-features = false }}\n");
    }

    fn write(&self) -> Result<Folder> {
        let folder = tempfile::tempdir()?;
        let path = folder.path();
        fs::write(path.join("Cargo.toml"), &self.0)?;
        fs::copy(workspace().join("Cargo.lock"), path.join("Cargo.lock"))?;
        fs::create_dir(path.join("src"))?;
        fs::write(path.join("src/lib.rs"), "")?;
        Ok(Folder(folder))
    }
}

/// Where a [`Program`] has been written.
struct Folder(TempDir);

impl Folder {
    /// Adds a subcommand for this program to a cargo command.
    fn command(&self, mut cargo: Command, subcommand: &str) -> Command {
        cargo
            .args([subcommand, "--quiet", "--manifest-path"])
            .arg(self.0.path().join("Cargo.toml"));
        cargo
    }

    /// The crates that a build compiles, without those that only the `pruned` ones need.
    fn crates(&self, pruned: &[&str]) -> Result<BTreeSet<String>> {
        let mut tree = self.command(cargo(), "tree");
        tree.args(["--prefix=none", "--edges=normal,build"]);
        let tree = tree.args(pruned.iter().flat_map(|name| ["--prune", name])).read()?;
        let names = tree.lines().filter_map(|line| line.split(' ').next());
        Ok(names.filter(|&name| name != Program::NAME).map(String::from).collect())
    }

    /// Flags that replace the build scripts of the ciphers and of libbpf. Those would take minutes
    /// to compile C that `cargo check` never links.
    fn flags_to_skip_c(&self) -> Result<Vec<String>> {
        let mut metadata = self.command(cargo(), "metadata");
        let metadata = metadata.args(["--format-version=1", "--filter-platform", HOST]).read()?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let mut flags = Vec::new();
        for package in metadata["packages"].as_array().context("cargo named no packages")? {
            let settings: &[&str] = match package["name"].as_str() {
                // aws-lc-sys chooses its bindings by `cfg`, and aws-lc-rs wants any `include`.
                Some("aws-lc-sys") => &[
                    r#"rustc-cfg=["universal", "aws_lc_has_native_private_seed"]"#,
                    r#"include="""#,
                ],
                Some("libbpf-sys" | "ring") => &["rustc-cfg=[]"],
                _ => continue,
            };
            let links = &package["links"];
            flags
                .extend(settings.iter().map(|key| format!("--config=target.{HOST}.{links}.{key}")));
        }
        Ok(flags)
    }
}
