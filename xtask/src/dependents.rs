//! Builds what users would: a crate outside the checkout that depends on ours, and `cargo install`.
//!
//! Both are tried from a git URL and from the `cargo package` archives, with no `bpf-linker`. The
//! installed `qxdp` goes through a Debian package.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Host, Lab, Process};

use crate::{
    cargo::{cargo, ensure_tree_lacks, published_packages, select, unoptimised},
    dist, harness,
    shell::{Run, as_root, workspace},
    system,
};

/// The subcommand for the part that runs as root.
pub(crate) const IN_NAMESPACES: &str = "dependents-in-namespaces";
/// The folder under `target` for every crate outside the workspace.
pub(crate) const TARGET_FOLDER: &str = "dependents";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// A server with a gap for the README's snippet, which sends a megabyte to a client on AF_XDP.
const PROGRAM: &str = include_str!("dependents/main.rs.in");
/// A user of quinn-xdp must not have to compile these.
const UNWANTED: &str = "aws-lc-rs axum clap h3 http metrics noq qxdp-crypto qxdp-tcp smoltcp";

/// Where a user gets our crates.
struct Source {
    /// The value of a dependency in `Cargo.toml`.
    dependency: String,
    /// Flags for every cargo command.
    config: Vec<String>,
    /// The arguments with which `cargo install` finds `qxdp`.
    install: Vec<String>,
}

pub(crate) fn run() -> Result<()> {
    system::install(&[system::BUILD, system::LAB, &[("git", "git")]])?;
    let readme = fs::read_to_string(workspace().join("README.md"))?;
    let snippet = readme.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next());
    let program = PROGRAM.replace("// README\n", snippet.context("the README has no snippet")?);

    forget_our_crates()?;
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    check(&git_source(scratch)?, &scratch.join("git"), &program)?;
    check(&archive_source(scratch)?, &scratch.join("archives"), &program)
}

/// Has our crates built again. `cargo install --git` would take those of an earlier run for fresh,
/// since the checkout that they were built from is still there and unchanged.
fn forget_our_crates() -> Result<()> {
    let fingerprints = workspace().join("target").join(TARGET_FOLDER).join("debug/.fingerprint");
    let packages = published_packages()?;
    for entry in fs::read_dir(fingerprints).into_iter().flatten() {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
        if name.is_some_and(|(name, _hash)| packages.iter().any(|package| package == name)) {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

/// Commits the working tree to a new repository, so that uncommitted changes count too.
fn git_source(scratch: &Path) -> Result<Source> {
    let repository = scratch.join("repository");
    Command::new("git").args(["init", "--quiet"]).arg(&repository).run()?;
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(workspace())
            .env("GIT_DIR", repository.join(".git"))
            .env("GIT_WORK_TREE", workspace())
            .args(["-c", "user.name=xtask", "-c", "user.email=xtask@example.invalid"]);
        git
    };
    git().args(["add", "--all"]).run()?;
    git()
        .args(["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=snapshot"])
        .run()?;

    let url = format!("file://{}", repository.display());
    Ok(Source {
        dependency: format!("{{ git = {url:?} }}"),
        config: Vec::new(),
        install: vec!["--git".into(), url, "qxdp".into()],
    })
}

/// Unpacks the archives that would be published, and lets them stand in for crates.io.
fn archive_source(scratch: &Path) -> Result<Source> {
    let packages = published_packages()?;
    cargo()
        .args(["package", "--quiet", "--no-verify", "--allow-dirty", "--target-dir"])
        .arg(scratch)
        .args(select(&packages))
        .run()?;

    let archives = scratch.join("package");
    let unpacked = |name: &str| -> PathBuf { archives.join(format!("{name}-{VERSION}")) };
    let mut config = Vec::new();
    for name in &packages {
        let archive = format!("{name}-{VERSION}.crate");
        Command::new("tar").current_dir(&archives).args(["-xzf", &archive]).run()?;
        if name != "qxdp" {
            config.push(format!("--config=patch.crates-io.{name}.path={:?}", unpacked(name)));
        }
    }
    Ok(Source {
        dependency: format!("{VERSION:?}"),
        config,
        install: vec!["--path".into(), unpacked("qxdp").display().to_string()],
    })
}

/// Builds `program` and installs `qxdp` in `folder`, and runs both.
fn check(source: &Source, folder: &Path, program: &str) -> Result<()> {
    let Source { dependency, config, install } = source;
    let manifest = format!(
        r#"[package]
name = "dependent"
edition = "2024"

[dependencies]
noq-xdp = {dependency}
quinn = "0.11"
quinn-xdp = {dependency}
rcgen = "0.14"
tokio = {{ version = "1", features = ["macros"] }}
"#
    );
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::write(folder.join("src/main.rs"), program)?;

    let outside = || {
        let mut command = unoptimised(TARGET_FOLDER);
        command.current_dir(folder).env_remove("RUSTC_BOOTSTRAP").args(config);
        command
    };
    outside().args(["build", "--quiet"]).run()?;
    ensure_tree_lacks(
        outside().args(["tree", "--package", "quinn-xdp"]),
        &UNWANTED.split(' ').collect::<Vec<_>>(),
        "a user of quinn-xdp",
    )?;
    outside().args(["install", "--quiet", "--debug", "--root", "."]).args(install).run()?;

    let dependent = workspace().join("target").join(TARGET_FOLDER).join("debug/dependent");
    let package = dist::package(&folder.join("bin/qxdp"), folder)?;
    dist::with_installed(&package, &folder.join("root"), |qxdp| {
        as_root(harness::program()?, &[]).arg(IN_NAMESPACES).args([&dependent, qxdp]).run()
    })?;
    println!("a dependent crate, `cargo install {}` and its package all work", install.join(" "));
    Ok(())
}

/// Has each of the two programs make a transfer on AF_XDP.
pub(crate) fn in_namespaces(dependent: &str, qxdp: &str) -> Result<()> {
    let lab = Lab::try_pair(1)?;
    let folder = tempfile::tempdir()?;
    let command = |host: &Host, program, line: &str| {
        let mut command = host.command(program);
        command.current_dir(&folder).env("TMPDIR", folder.path()).args(line.split(' '));
        command
    };

    let mut server = Process::spawn(&mut command(&lab.server, dependent, "server"));
    server.wait_for("ready");
    Process::run(&mut command(&lab.client, dependent, "client")).success();
    server.finish().success();

    let serve = "serve . --synthetic --listen [::]:4433 -i eth0 --xdp-mode native";
    let mut server = Process::spawn(&mut command(&lab.server, qxdp, serve));
    server.wait_for("through AF_XDP");
    let get = "get -k -i eth0 --xdp-mode native --json https://192.0.2.1:4433/synthetic/4M";
    let client = Process::run(&mut command(&lab.client, qxdp, get)).success();
    let report: serde_json::Value = serde_json::from_str(&client.stdout)?;
    ensure!(report["bytes"] == 4 << 20 && report["xdp_share"].as_f64() > Some(0.8), "{report}");
    Ok(())
}
