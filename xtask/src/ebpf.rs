//! Builds the XDP program, on the stable toolchain.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::cargo,
    shell::{Run, cached, path_with, succeeds, workspace},
    system,
};

const OBJECT: &str = "crates/udp/src/nic/program/quinn_xdp.o";
const TARGET: &str = "bpfel-unknown-none";
/// The linker's LLVM must be the one that the pinned rustc has.
const LINKER_VERSION: &str = "0.13.0";
const LLVM: &str = "/usr/lib/llvm-22";
pub(crate) const PACKAGES: &[system::Package] = &[
    ("llvm-22-dev", "/usr/lib/llvm-22/include/llvm"),
    ("libpolly-22-dev", "/usr/lib/llvm-22/lib/libPolly.a"),
];

pub(crate) fn rebuild() -> Result<()> {
    Ok(fs::write(workspace().join(OBJECT), build()?)?)
}

pub(crate) fn check() -> Result<()> {
    ebpf_cargo("clippy")?.args(["--", "-D", "warnings"]).run()?;
    let same = build()? == fs::read(workspace().join(OBJECT))?;
    ensure!(same, "{OBJECT} differs from its source: run `cargo xtask build-ebpf`, and commit it");
    println!("{OBJECT} matches its source");
    Ok(())
}

fn build() -> Result<Vec<u8>> {
    ebpf_cargo("build")?.run()?;
    let built = workspace().join(format!("target/ebpf/{TARGET}/release/xdp-ebpf"));
    Ok(fs::read(built)?)
}

fn ebpf_cargo(subcommand: &str) -> Result<Command> {
    let mut command = cargo();
    command
        .current_dir(workspace().join("xdp-ebpf"))
        .args([subcommand, "--locked", "--release", "--target", TARGET])
        .arg("--target-dir")
        .arg(workspace().join("target/ebpf"))
        .env("PATH", path_with(&[&linker()?]))
        // No `core` is shipped for BPF, and building it is an unstable feature of cargo.
        .args(["-Z", "build-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library_source()?)
        // The program uses nothing that depends on the host's architecture.
        .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=bpf_target_arch=\"x86_64\"");
    Ok(command)
}

/// The folder that holds `bpf-linker`.
fn linker() -> Result<PathBuf> {
    system::install(&[PACKAGES])?;
    let root = cached(&format!("bpf-linker-{LINKER_VERSION}"), |root| {
        cargo()
            .args(["install", "bpf-linker", "--locked", "--debug", "--version", LINKER_VERSION])
            .args(["--no-default-features", "--features", "llvm-22", "--root"])
            .arg(root)
            .env("PATH", path_with(&[&Path::new(LLVM).join("bin")]))
            .env("LLVM_PREFIX", LLVM)
            .run()
    })?;
    Ok(root.join("bin"))
}

/// The source of `core`: from rustup where it can be had, and else from conda-forge.
fn library_source() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let rustc = |argument| Command::new("rustc").current_dir(workspace()).arg(argument).read();
    let own = Path::new(rustc("--print=sysroot")?.trim()).join(LIBRARY);
    let version =
        rustc("--version")?.split(' ').nth(1).context("rustc names no version")?.to_owned();
    if own.exists() {
        return Ok(own);
    }
    let prefix = cached(&format!("rust-src-{version}"), |prefix| {
        let mut rustup = Command::new("rustup");
        rustup.current_dir(workspace()).args(["component", "add", "rust-src"]);
        if succeeds(&mut rustup) {
            return Ok(());
        }
        system::conda(&[format!("rust-src={version}")], prefix, "rustup component add rust-src")
    })?;
    Ok(if own.exists() { own } else { prefix.join(LIBRARY) })
}
