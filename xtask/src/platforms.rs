//! The libraries without AF_XDP, without a C compiler, on other platforms, and on the oldest Rust.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    cargo::{Executables, ensure_tree_lacks, select, unoptimised},
    dependents, harness,
    shell::{Run, cached, succeeds, workspace},
    system,
};

pub(crate) const OLDEST_RUST: &str = env!("CARGO_PKG_RUST_VERSION");
/// The crates that users name on any platform. Checking them covers the crates beneath.
pub(crate) const PORTABLE: [&str; 3] = ["qxdp-udp", "quinn-xdp", "noq-xdp"];
/// The crates that have a test program called `portable`.
const TESTED: [&str; 2] = ["qxdp-udp", "quinn-xdp"];
const FOREIGN_TARGETS: [&str; 2] = ["x86_64-pc-windows-msvc", "x86_64-apple-darwin"];
const MUSL: &str = "x86_64-unknown-linux-musl";
/// A build script compiles C, or finds a C library, through one of these crates.
const C_TOOLS: [&str; 4] = ["bindgen", "cc", "cmake", "pkg-config"];

/// The mode is chosen at run time, so that the linker must resolve all of the AF_XDP code. Lists are
/// tried here since every test in the workspace has the feature `list-formats`.
const MUSL_PROGRAM: &str = r#"fn main() {
    let mode = std::hint::black_box(quinn_xdp::XdpMode::Off);
    quinn_xdp::Interface::builder("").mode(mode).open().unwrap();

    let mut rules = quinn_xdp::Rules::new();
    rules.deny_list(b"\xef\xbb\xbfip,note\r\n192.0.2.0/24,a\n::1 # caf\xe9").unwrap();
    assert_eq!(rules.prefix_count(), 2);
    for list in [&b"[]"[..], b"\"::1\",a", b"\xff\xfe:\0:\0"] {
        assert!(rules.deny_list(list).unwrap_err().to_string().contains("`list-formats`"));
    }
}
"#;

pub(crate) fn run() -> Result<()> {
    system::install(&[system::BUILD])?;
    test_kernel_only()?;
    build_for_musl()?;
    check_on_oldest_rust()
}

fn test_kernel_only() -> Result<()> {
    let command = |subcommand, packages: &[&str]| {
        let mut command = unoptimised("kernel-only");
        command.env("RUSTFLAGS", "--cfg quinn_xdp_kernel_only");
        command.args([subcommand, "--locked", "--all-features"]).args(select(packages));
        command
    };
    ensure_tree_lacks(
        command("tree", &PORTABLE).arg("--edges=normal,build"),
        &[&C_TOOLS[..], &["aya"]].concat(),
        "a kernel-only build",
    )?;
    command("clippy", &TESTED).args(["--quiet", "--", "-D", "warnings"]).run()?;
    command("test", &TESTED)
        .args(["--quiet", "--no-fail-fast", "--lib", "--test", "portable"])
        .arg(harness::as_cargo_runner(Vec::new())?)
        .run()
}

/// Links and runs a static program that has quinn-xdp without its default features.
fn build_for_musl() -> Result<()> {
    install_musl_target()?;
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    let library = workspace().join("crates/quinn-xdp");
    let manifest = format!(
        "[package]\nname = \"musl-user\"\nedition = \"2024\"\n\n[dependencies]\n\
         quinn-xdp = {{ path = {library:?}, default-features = false }}\n"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(workspace().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    fs::create_dir(folder.join("src"))?;
    fs::write(folder.join("src/main.rs"), MUSL_PROGRAM)?;

    let command = |subcommand| {
        let mut command = unoptimised(dependents::TARGET_FOLDER);
        command.args([subcommand, "--target", MUSL]);
        command.arg("--manifest-path").arg(folder.join("Cargo.toml"));
        // A build script that looked for a C compiler all the same would get one that fails.
        command.env("CC", "false").env("CXX", "false");
        // Nothing else compiles our crates with these features alone, so warnings count here.
        command.env("RUSTFLAGS", "-D warnings");
        command
    };
    ensure_tree_lacks(&mut command("tree"), &C_TOOLS, "a build without xsk-rs")?;
    let built = Executables::build(command("build").arg("--quiet"))?;
    Command::new(built.program("musl-user")?).run()?;
    println!("without xsk-rs, quinn-xdp links and runs for {MUSL} with no C compiler");
    Ok(())
}

/// Only rustup can supply this target, since conda-forge has no `rust-std` for musl.
fn install_musl_target() -> Result<()> {
    let mut rustc = Command::new("rustc");
    rustc.current_dir(workspace()).args(["--print=target-libdir", "--target", MUSL]);
    if Path::new(rustc.read()?.trim()).exists() {
        return Ok(());
    }
    let mut rustup = Command::new("rustup");
    rustup.current_dir(workspace()).args(["target", "add", MUSL]);
    rustup.run_aside().with_context(|| format!("install Rust's standard library for {MUSL}"))
}

fn check_on_oldest_rust() -> Result<()> {
    let sysroot = oldest_sysroot()?;
    for target in FOREIGN_TARGETS.into_iter().chain(["x86_64-unknown-linux-gnu"]) {
        oldest_cargo(&sysroot)
            .args(["check", "--quiet", "--locked", "--all-features", "--target", target])
            .args(select(&PORTABLE))
            .run()?;
        println!("the libraries pass `cargo check` for {target} on Rust {OLDEST_RUST}");
    }
    Ok(())
}

/// Cargo with the oldest Rust's compiler, in a target folder of its own.
pub(crate) fn oldest_cargo(sysroot: &Path) -> Command {
    let mut command = unoptimised("oldest");
    command
        .env("RUSTC", sysroot.join("bin/rustc"))
        .env("RUSTFLAGS", "-D warnings")
        // conda-forge's rustc has another linker by default, for build scripts too.
        .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc");
    command
}

/// The oldest Rust with the foreign targets: from rustup if possible, and else from conda-forge.
pub(crate) fn oldest_sysroot() -> Result<PathBuf> {
    let mut install = Command::new("rustup");
    install.args(["toolchain", "install", OLDEST_RUST, "--no-self-update", "--profile=minimal"]);
    if succeeds(install.args(["--target", &FOREIGN_TARGETS.join(",")])) {
        let mut rustc = Command::new("rustup");
        rustc.args(["run", OLDEST_RUST, "rustc", "--print=sysroot"]);
        return Ok(rustc.read()?.trim().into());
    }
    cached(&format!("rust-{OLDEST_RUST}"), |prefix| {
        let mut packages = vec![format!("rust={OLDEST_RUST}")];
        packages.extend(FOREIGN_TARGETS.map(|target| format!("rust-std-{target}={OLDEST_RUST}")));
        system::conda(&packages, prefix, &format!("rustup toolchain install {OLDEST_RUST}"))
    })
}
