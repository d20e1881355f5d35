//! Tests of a build without the feature `xsk-rs`, in which our own rings serve.

use anyhow::Result;

use crate::{
    cargo::{Executables, cargo, ensure_tree_lacks, select},
    harness,
    shell::{Run, as_root, workspace},
    system,
    vm::{GUEST_MODULE, GUEST_TARGET, SOCKET_TESTS},
};

const PACKAGES: [&str; 2] = ["qxdp-udp", "quinn-xdp"];

/// Builds the socket's tests and the drivers' tests.
///
/// One command builds both, so that cargo chooses their features once and compiles our crates once.
/// It uses the usual target folder, which already has most of the dependencies.
pub(crate) fn build_tests() -> Result<Executables> {
    let command = |subcommand| {
        let mut command = cargo();
        command.args([subcommand, "--locked", "--no-default-features"]).args(select(&PACKAGES));
        command
    };
    // One dev-dependency with default features would bring xsk-rs back, and the tests would pass
    // without touching our rings.
    ensure_tree_lacks(&mut command("tree"), &["xsk-rs"], "the tests of our own rings")?;
    let mut build = command("test");
    Executables::build(build.args(["--no-run", "--test", "socket", "--test", GUEST_TARGET]))
}

/// Runs the socket's tests that need root. The others open no rings.
pub(crate) fn test_sockets() -> Result<()> {
    system::install(&[system::BUILD, system::LAB, system::GUEST, system::TEST])?;
    let built = build_tests()?;
    let mut variables = vec![("QXDP_FIREWALLS", system::firewalls()?.into())];
    variables.extend(harness::limit_variable());
    as_root(harness::program()?, &variables)
        .arg(harness::COMMAND)
        .arg(built.test(SOCKET_TESTS)?)
        .args(["--ignored", "--skip", GUEST_MODULE])
        .current_dir(workspace().join("crates/udp"))
        .run()
}
