//! Builds what users would: crates outside the checkout that depend on ours, and `cargo install`.
//!
//! Both are tried from a git URL and from the `cargo package` archives, with no `bpf-linker`. The
//! installed `qxdp` goes through a Debian package.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Lab, Process};

use crate::{
    dist, harness,
    shell::{Run, as_root, cargo, workspace},
    system,
};

/// The part that runs as root.
pub(crate) const IN_NAMESPACES: &str = "dependents-in-namespaces";
const PUBLISHED: [&str; 13] = [
    "qxdp-base",
    "qxdp-wire",
    "qxdp-umem",
    "qxdp-engine",
    "qxdp-device",
    "qxdp-udp",
    "qxdp-tcp",
    "qxdp-quic",
    "quinn-xdp",
    "noq-xdp",
    "qxdp-crypto",
    "qxdp-h3",
    "qxdp",
];
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The README's snippet, in a server that sends a megabyte to a client on AF_XDP too.
const PROGRAM: &str = include_str!("consumer/main.rs.in");

pub(crate) fn run() -> Result<()> {
    system::install(&[system::BUILD, system::LAB, &[("git", "git")]].concat())?;
    let scratch = tempfile::tempdir()?;
    let readme = fs::read_to_string(workspace().join("README.md"))?;
    let snippet = readme.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next());
    let program = PROGRAM.replace("// README\n", snippet.context("the README has no snippet")?);

    let url = format!("file://{}", snapshot(scratch.path())?.display());
    let install = ["--git", &url, "qxdp"].map(String::from);
    check(&scratch.path().join("git"), &program, &format!("{{ git = {url:?} }}"), &[], &install)?;

    let archives = unpack_archives(scratch.path())?;
    let path = |name: &str| archives.join(format!("{name}-{VERSION}")).display().to_string();
    let patches = PUBLISHED[..PUBLISHED.len() - 1]
        .iter()
        .map(|name| format!("--config=patch.crates-io.{name}.path={:?}", path(name)));
    let install = ["--path".into(), path("qxdp")];
    check(
        &scratch.path().join("archives"),
        &program,
        &format!("{VERSION:?}"),
        &patches.collect::<Vec<_>>(),
        &install,
    )
}

/// A repository of the working tree, so that uncommitted changes count too.
fn snapshot(scratch: &Path) -> Result<PathBuf> {
    let repository = scratch.join("repository");
    Command::new("git").args(["init", "--quiet"]).arg(&repository).run()?;
    for arguments in [
        &["add", "--all"][..],
        &["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=snapshot"],
    ] {
        let mut git = Command::new("git");
        git.current_dir(workspace())
            .env("GIT_DIR", repository.join(".git"))
            .env("GIT_WORK_TREE", workspace());
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@example.invalid"])
            .args(arguments)
            .run()?;
    }
    Ok(repository)
}

fn unpack_archives(scratch: &Path) -> Result<PathBuf> {
    let selected = PUBLISHED.iter().flat_map(|name| ["--package", name]);
    cargo()
        .args(["package", "--quiet", "--no-verify", "--allow-dirty", "--target-dir"])
        .arg(scratch)
        .args(selected)
        .run()?;
    let folder = scratch.join("package");
    for name in PUBLISHED {
        Command::new("tar")
            .current_dir(&folder)
            .args(["-xzf", &format!("{name}-{VERSION}.crate")])
            .run()?;
    }
    Ok(folder)
}

fn check(
    folder: &Path,
    program: &str,
    dependency: &str,
    config: &[String],
    install: &[String],
) -> Result<()> {
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("src/main.rs"), program)?;
    let manifest = format!(
        "[package]\nname = \"dependent\"\nedition = \"2024\"\n\n[dependencies]\nquinn-xdp = {dependency}\n\
         noq-xdp = {dependency}\nquinn = \"0.11\"\nrcgen = \"0.14\"\ntokio = {{ version = \"1\", features = [\"macros\"] }}\n"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;

    // One folder for all four builds, so that they share what they can.
    let target = workspace().join("target/dependents");
    let outside = || {
        let mut command = cargo();
        command
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", &target)
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        command.env("CARGO_PROFILE_DEV_DEBUG", "false").env_remove("RUSTC_BOOTSTRAP").args(config);
        command
    };
    outside().args(["build", "--quiet"]).run()?;
    let tree =
        outside().args(["tree", "--quiet", "--package", "quinn-xdp", "--prefix", "none"]).read()?;
    let unwanted = "h3 http clap aws-lc-rs qxdp-crypto noq axum metrics qxdp-tcp smoltcp";
    for name in unwanted.split(' ') {
        ensure!(!tree.contains(&format!("\n{name} v")), "a user of quinn-xdp would compile {name}");
    }
    outside().args(["install", "--quiet", "--debug", "--root", "."]).args(install).run()?;
    let package = dist::package(&folder.join("bin/qxdp"), folder)?;
    dist::with_installed(&package, &folder.join("root"), |qxdp| {
        let dependent = target.join("debug/dependent");
        as_root(harness::program()?, []).arg(IN_NAMESPACES).args([&dependent, qxdp]).run()
    })?;
    println!("a dependent crate, `cargo install {}` and its package all work", install.join(" "));
    Ok(())
}

pub(crate) fn in_namespaces(dependent: &str, qxdp: &str) -> Result<()> {
    let (lab, folder) = (Lab::try_pair(1)?, tempfile::tempdir()?);
    let command = |host: &qxdp_lab::Host, program, line: &str| {
        let mut command = host.command(program);
        command.current_dir(&folder).env("TMPDIR", folder.path()).args(line.split(' '));
        command
    };
    let mut server = Process::spawn(&mut command(&lab.server, dependent, "server"));
    server.wait_for("ready");
    Process::run(&mut command(&lab.client, dependent, "client")).success();
    server.finish().success();

    let mut server = Process::spawn(&mut command(
        &lab.server,
        qxdp,
        "serve . --synthetic --listen [::]:4433 -i eth0",
    ));
    server.wait_for("through AF_XDP");
    let get = Process::run(&mut command(
        &lab.client,
        qxdp,
        "get -k -i eth0 --json https://192.0.2.1:4433/synthetic/4M",
    ));
    let report: serde_json::Value = serde_json::from_str(&get.success().stdout)?;
    ensure!(report["bytes"] == 4 << 20 && report["xdp_share"].as_f64() > Some(0.8), "{report}");
    Ok(())
}
