//! The libraries without AF_XDP, on other platforms, and on the oldest Rust that they support.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{
    harness,
    shell::{Run, cached, cargo, workspace},
    system,
};

pub(crate) const KERNEL_ONLY: &str = "--cfg quinn_xdp_kernel_only";
const OLDEST_RUST: &str = env!("CARGO_PKG_RUST_VERSION");
const LIBRARIES: [&str; 3] = ["qxdp-udp", "quinn-xdp", "noq-xdp"];
const TARGETS: [&str; 2] = ["x86_64-pc-windows-msvc", "x86_64-apple-darwin"];

pub(crate) fn run() -> Result<()> {
    system::install(system::BUILD)?;
    kernel_only()?;
    let toolchain = oldest_toolchain()?;
    for target in TARGETS.into_iter().chain(["x86_64-unknown-linux-gnu"]) {
        unoptimised("oldest")
            .args(["check", "--quiet", "--locked", "--all-features", "--target", target])
            .args(select(&LIBRARIES))
            .env("RUSTC", toolchain.join("bin/rustc"))
            .env("RUSTFLAGS", "-D warnings")
            // conda-forge's rustc has another by default, for build scripts too.
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc")
            .run()?;
        println!("the libraries pass `cargo check` for {target} on Rust {OLDEST_RUST}");
    }
    Ok(())
}

fn kernel_only() -> Result<()> {
    let command = |arguments: &[&str]| {
        let mut command = unoptimised("kernel-only");
        command.env("RUSTFLAGS", KERNEL_ONLY).args(arguments).args(["--quiet", "--locked"]);
        command
    };
    let tree = command(&["tree", "--all-features", "--edges=normal,build", "--prefix=none"])
        .args(select(&LIBRARIES))
        .read()?;
    for name in ["cc", "bindgen", "pkg-config", "aya"] {
        ensure!(!tree.contains(&format!("\n{name} v")), "a kernel-only build would need {name}");
    }
    let tested = || select(&LIBRARIES[..2]);
    command(&["clippy", "--all-features"]).args(tested()).args(["--", "-D", "warnings"]).run()?;
    let runner = serde_json::json!([harness::program()?, harness::COMMAND]);
    command(&["test", "--all-features", "--no-fail-fast", "--lib", "--test", "portable"])
        .args(tested())
        .arg(format!("--config=target.'cfg(all())'.runner={runner}"))
        .run()
}

fn select(packages: &'static [&str]) -> impl Iterator<Item = &'static str> {
    packages.iter().flat_map(|name| ["--package", name])
}

fn unoptimised(folder: &str) -> Command {
    let mut command = cargo();
    command.env("CARGO_TARGET_DIR", workspace().join("target").join(folder));
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_INCREMENTAL", "0");
    command
}

/// Its sysroot, with the [`TARGETS`]: from rustup where it can be had, and else from conda-forge.
fn oldest_toolchain() -> Result<PathBuf> {
    let mut rustup = Command::new("rustup");
    rustup.args(["toolchain", "install", OLDEST_RUST, "--no-self-update", "--profile=minimal"]);
    if rustup.args(["--target", &TARGETS.join(",")]).output().is_ok_and(|it| it.status.success()) {
        let mut rustc = Command::new("rustup");
        return Ok(rustc
            .args(["run", OLDEST_RUST, "rustc", "--print=sysroot"])
            .read()?
            .trim()
            .into());
    }
    cached(&format!("rust-{OLDEST_RUST}"), |prefix| {
        let names =
            TARGETS.map(|target| format!("rust-std-{target}")).into_iter().chain(["rust".into()]);
        let packages: Vec<_> = names.map(|name| format!("{name}={OLDEST_RUST}")).collect();
        system::conda(&packages, prefix, &format!("rustup toolchain install {OLDEST_RUST}"))
    })
}
