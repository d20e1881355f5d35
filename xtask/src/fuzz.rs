//! Runs the fuzz targets, which take too long for CI.

use anyhow::Result;

use crate::{
    cargo::cargo,
    shell::{Run, cached, has_program, path_with},
};

pub(crate) fn run(seconds: &str) -> Result<()> {
    let path = if has_program("cargo-fuzz") {
        path_with(&[])
    } else {
        let root = cached("cargo-fuzz", |root| {
            cargo().args(["install", "cargo-fuzz", "--debug", "--root"]).arg(root).run()
        })?;
        path_with(&[&root.join("bin")])
    };
    let fuzz = || {
        let mut command = cargo();
        // The address sanitizer is not yet stable.
        command.env("PATH", &path).env("RUSTC_BOOTSTRAP", "1").arg("fuzz");
        command
    };
    for target in fuzz().arg("list").read()?.lines() {
        fuzz()
            .args(["run", target, "--", "-verbosity=0", "-print_final_stats=1"])
            .arg(format!("-max_total_time={seconds}"))
            .run()?;
    }
    Ok(())
}
