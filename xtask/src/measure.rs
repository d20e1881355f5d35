//! Builds `qxdp-perf`, fetches what a measurement needs, and starts the measurement as root.

use std::{ffi::OsString, process::Command};

use anyhow::Result;

use crate::{
    cargo::{Executables, cargo},
    opponents,
    shell::{Run, as_root, has_program, is_root},
    system,
    vm::debian,
};

const PERF: &str = "qxdp-perf";

/// The demo is a newcomer's first command, so it compiles as little as it can: one program,
/// without the other contestants, and with the workspace's `demo` profile.
pub(crate) fn demo() -> Result<()> {
    system::install(&[system::BUILD])?;
    let mut build = cargo();
    build.args(["build", "--profile=demo", "--package", PERF, "--no-default-features"]);
    let built = Executables::build(&mut build)?;
    let perf = built.program(PERF)?;

    // Without root, the demo says so and runs over loopback.
    let can_be_root = is_root() || has_program("sudo") && as_root("true", &[]).run().is_ok();
    if !can_be_root {
        return Command::new(perf).arg("demo").run();
    }
    if let Err(error) = system::install(&[system::LAB]) {
        eprintln!("{error:#}");
    }
    as_root(perf, &[]).arg("demo").run()
}

/// Runs `qxdp-perf` with `arguments`, which start with `bench` or `soak`.
pub(crate) fn bench(arguments: &[&str]) -> Result<()> {
    system::install(&[system::BUILD, system::LAB])?;
    let built = Executables::release(&[PERF, "qxdp"])?;

    let is_named = |names: &[&str]| arguments.iter().any(|argument| names.contains(argument));
    let mut variables: Vec<(&str, OsString)> = Vec::new();
    if is_named(&["profile", "report"]) {
        system::install(&[system::PERF])?;
    }
    if is_named(&["tcp"]) {
        system::install(&[system::WRK])?;
    }
    if is_named(&["browsers"]) {
        system::install(&[system::BROWSERS])?;
    }
    if is_named(&["browsers", "viewers", "wan"]) {
        system::install(&[system::NGTCP2])?;
    }
    if is_named(&["files", "handshakes", "peers"]) {
        variables.push(("QXDP_OPPONENTS", opponents::prepare()?.into()));
    }
    if is_named(&["viewers"]) && !is_named(&["--wire-only"]) {
        variables.extend(guest_variables()?);
    }
    if is_named(&["firewall"]) {
        variables.push(("QXDP_FIREWALLS", system::firewalls()?.into()));
    }
    as_root(built.program(PERF)?, &variables).args(arguments).run()
}

/// `bench cost`, which has flags of its own.
pub(crate) fn cost(flags: &[&str]) -> Result<()> {
    system::install(&[system::BUILD])?;
    let built = Executables::release(&[PERF, "qxdp"])?;
    let perf = built.program(PERF)?;
    if flags.contains(&"--help") || flags.contains(&"-h") {
        return Command::new(perf).arg("cost").args(flags).run();
    }

    system::install(&[system::LAB, system::NGTCP2])?;
    as_root(perf, &guest_variables()?).arg("cost").args(flags).run()
}

/// Fetches QEMU and a kernel, and returns the variables that tell `qxdp-perf` where they are.
fn guest_variables() -> Result<[(&'static str, OsString); 2]> {
    system::install(&[system::QEMU, system::EXT4])?;
    // Downloads go to this user's cache, and root only reads them.
    let machine = debian::machine(debian::NEWEST, "")?;
    Ok([("QXDP_QEMU", machine.tools.into()), ("QXDP_KERNEL", machine.kernel.into())])
}
