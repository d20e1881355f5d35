//! Runs the fuzz targets, which take too long for CI.

use anyhow::Result;

use crate::shell::{Run, cached, cargo, has_program, path_with};

const TARGETS: [&str; 5] = ["frame", "request", "files", "router", "kernel"];

pub(crate) fn run(seconds: &str) -> Result<()> {
    let install = || {
        cached("cargo-fuzz", |root| {
            cargo().args(["install", "cargo-fuzz", "--debug", "--root"]).arg(root).run()
        })
    };
    let path = match has_program("cargo-fuzz") {
        true => path_with(&[]),
        false => path_with(&[&install()?.join("bin")]),
    };
    for target in TARGETS {
        // The address sanitizer is not yet stable.
        let mut command = cargo();
        command.env("PATH", &path).env("RUSTC_BOOTSTRAP", "1");
        command
            .args(["fuzz", "run", target, "--", "-verbosity=0", "-print_final_stats=1"])
            .arg(format!("-max_total_time={seconds}"))
            .run()?;
    }
    Ok(())
}
