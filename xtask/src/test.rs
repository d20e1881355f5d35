//! Every check, quickest first.

use std::{
    ffi::OsString,
    panic,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use anyhow::{Context, Result};

use crate::{
    consumer, dist, ebpf, harness, platforms,
    shell::{Run, cargo, root_prefix, workspace},
    system, vm,
};

/// Workspaces beside the main one.
const APART: [&str; 2] = ["xdp-ebpf/Cargo.toml", "fuzz/Cargo.toml"];

/// A name, and the check.
type Step = (&'static str, fn() -> Result<()>);

/// These only compile, so they can use the time that the tests spend waiting.
const BUILDS: [Step; 3] = [
    ("the XDP object", ebpf::check),
    ("other platforms", platforms::run),
    ("dependent crates", consumer::run),
];
const TESTS: [Step; 4] = [
    ("format and lints", lint),
    ("tests without root", without_root),
    ("tests with root", with_root),
    ("virtual machines", vm::sample),
];

pub(crate) fn run() -> Result<()> {
    let packages =
        [system::BUILD, system::LAB, system::GUEST, system::NGTCP2, system::TEST, ebpf::PACKAGES];
    let further = [system::WRK, system::FIREWALLS, vm::machine::PACKAGES, dist::PACKAGES];
    system::install(&[packages.concat(), further.concat()].concat())?;
    let failed = AtomicBool::new(false);
    let run = |steps: &[Step]| {
        for (name, step) in steps.iter().take_while(|_| !failed.load(Ordering::Relaxed)) {
            let started = Instant::now();
            eprintln!("== {name}");
            step().inspect_err(|_| failed.store(true, Ordering::Relaxed)).context(*name)?;
            eprintln!("== {name}: passed in {:.0?}", started.elapsed());
        }
        Ok(())
    };
    thread::scope(|scope| {
        let builds = scope.spawn(|| {
            // On Linux, that holds for this thread and the programs that it starts.
            rustix::process::setpriority_process(None, 19)?;
            run(&BUILDS)
        });
        run(&TESTS).and(builds.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}

fn lint() -> Result<()> {
    for manifest in APART.into_iter().chain(["Cargo.toml"]) {
        cargo().args(["fmt", "--all", "--check", "--manifest-path", manifest]).run()?;
    }
    let clippy = |selection: &[&str]| {
        cargo().args(["clippy", "--locked"]).args(selection).args(["--", "-D", "warnings"]).run()
    };
    clippy(&["--workspace", "--all-targets"])?;
    clippy(&["--workspace", "--test", vm::GUEST_TESTS])?;
    clippy(&["--manifest-path", APART[1], "--target-dir", "target/fuzz"])?;
    cargo()
        .args(["doc", "--workspace", "--lib", "--no-deps", "--locked"])
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    Command::new("shellcheck")
        .current_dir(workspace())
        .args([".ci/run", "xtask/src/vm/init.sh", "xtask/src/cost/agent.sh"])
        .run()?;
    for arguments in [&["check"][..], &["format", "--check"]] {
        Command::new(system::python()?.join("ruff"))
            .current_dir(workspace())
            .args(arguments)
            .args(["--no-cache", "crates"])
            .run()?;
    }
    for subcommand in ["check", "lint"] {
        Command::new(system::python()?.join("deno"))
            .current_dir(workspace())
            .env("DENO_NO_UPDATE_CHECK", "1")
            .args([subcommand, "examples/webtransport_echo.js"])
            .run()?;
    }
    Ok(())
}

fn without_root() -> Result<()> {
    run_programs(Vec::new(), &[])?;
    // Rustdoc runs these itself. With two threads, it names one that takes over a minute.
    let cargo = cargo();
    let mut command = harness::limited(2 * harness::time_limit(), cargo.get_program());
    for (name, _) in cargo.get_envs() {
        command.env_remove(name);
    }
    command
        .current_dir(workspace())
        .args(["test", "--workspace", "--locked", "--doc", "--", "--test-threads=2"])
        .run()
}

/// Only the test programs run as root. Cargo does not.
fn with_root() -> Result<()> {
    let tools = [
        ("QXDP_PYTHON", system::python()?.join("python")),
        ("QXDP_CADDY", system::caddy()?),
        ("QXDP_FIREWALLS", system::firewalls()?),
    ];
    let prefix = root_prefix(tools.iter().map(|(name, path)| (*name, path.as_os_str())));
    run_programs(prefix, &["--ignored", "--skip", vm::GUEST_MODULE])
}

/// Runs every test program through the harness, which `prefix` starts.
fn run_programs(mut prefix: Vec<OsString>, arguments: &[&str]) -> Result<()> {
    prefix.extend([harness::program()?.into(), harness::COMMAND.into()]);
    let runner: Vec<_> = prefix.iter().map(|word| word.to_string_lossy()).collect();
    let config = format!("target.'cfg(all())'.runner={}", serde_json::to_string(&runner)?);
    cargo()
        .args(["test", "--workspace", "--locked", "--tests", "--no-fail-fast"])
        .args(["--config", &config, "--"])
        .args(arguments)
        .run()
}
