//! Every check, quickest first.

use std::{
    ffi::OsString,
    panic,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::{cargo, unoptimised},
    dependents, dist, ebpf, harness, own_rings, platforms,
    shell::{Run, root_prefix, workspace},
    system, versions, vm,
};

const FUZZ_MANIFEST: &str = "fuzz/Cargo.toml";
const SHELL_SCRIPTS: [&str; 3] =
    [".ci/run", "xtask/lab/src/qemu/init.sh", "benches/perf/src/cost/agent.sh"];

/// A name, and the check.
type Step = (&'static str, fn() -> Result<()>);

const TESTS: [Step; 5] = [
    ("format and lints", lint),
    ("tests without root", test_without_root),
    ("tests with root", test_with_root),
    ("socket tests on our own rings", own_rings::test_sockets),
    ("virtual machines", vm::run_sample),
];
/// These steps mostly compile, so they run beside the tests and use the time that those spend
/// waiting. None of them locks the tests' target folder.
const BUILDS: [Step; 5] = [
    ("the XDP object", ebpf::check),
    ("other platforms", platforms::run),
    ("the fuzz targets", lint_fuzz_targets),
    ("dependent crates", dependents::run),
    ("other versions of dependencies", versions::run),
];

pub(crate) fn run() -> Result<()> {
    // Everything is installed first, since apt cannot serve both threads at once.
    system::install(&[
        system::BUILD,
        system::LAB,
        system::GUEST,
        system::NGTCP2,
        system::TEST,
        system::WRK,
        system::FIREWALLS,
        system::QEMU,
        dist::PACKAGES,
        ebpf::PACKAGES,
    ])?;
    let has_failed = AtomicBool::new(false);
    thread::scope(|scope| {
        let builds = scope.spawn(|| {
            // On Linux, the priority holds only for this thread and the programs that it starts.
            rustix::process::setpriority_process(None, 19)?;
            run_steps(&BUILDS, &has_failed)
        });
        let tests = run_steps(&TESTS, &has_failed);
        let builds = builds.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        tests.and(builds)
    })
}

/// Stops early once a step of either thread has failed.
fn run_steps(steps: &[Step], has_failed: &AtomicBool) -> Result<()> {
    for (name, step) in steps {
        if has_failed.load(Ordering::Relaxed) {
            break;
        }
        let started = Instant::now();
        eprintln!("== {name}");
        step().inspect_err(|_| has_failed.store(true, Ordering::Relaxed)).context(*name)?;
        eprintln!("== {name}: passed in {:.0?}", started.elapsed());
    }
    Ok(())
}

fn lint() -> Result<()> {
    for manifest in ["Cargo.toml", "xdp-ebpf/Cargo.toml", FUZZ_MANIFEST] {
        cargo().args(["fmt", "--all", "--check", "--manifest-path", manifest]).run()?;
    }
    clippy(cargo(), &["--workspace", "--all-targets"])?;
    clippy(cargo(), &["--workspace", "--test", vm::GUEST_TARGET])?;
    // This covers the demo's build of qxdp-perf. Selecting the whole workspace keeps the features
    // of the dependencies as they were above, so little else is checked again.
    clippy(cargo(), &["--workspace", "--all-targets", "--no-default-features"])?;
    cargo()
        .args(["doc", "--workspace", "--lib", "--no-deps", "--locked"])
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    Command::new("shellcheck").current_dir(workspace()).args(SHELL_SCRIPTS).run()?;
    let python_tools = system::python()?;
    for arguments in [&["check"][..], &["format", "--check"]] {
        Command::new(python_tools.join("ruff"))
            .current_dir(workspace())
            .args(arguments)
            .args(["--no-cache", "crates"])
            .run()?;
    }
    for subcommand in ["check", "lint"] {
        Command::new(python_tools.join("deno"))
            .current_dir(workspace())
            .env("DENO_NO_UPDATE_CHECK", "1")
            .args([subcommand, "examples/webtransport_echo.js"])
            .arg("benches/perf/src/bench/browsers/page.js")
            .arg("crates/cli/tests/command/draining/page.js")
            .run()?;
    }
    let unformatted = system::go_tool("gofmt")?.args(["-l", "."]).read()?;
    ensure!(unformatted.is_empty(), "run `gofmt -w` on {unformatted}");
    system::go_tool("go")?.arg("vet").run()
}

/// The dependent crates need the same C libraries, so this shares their target folder.
fn lint_fuzz_targets() -> Result<()> {
    clippy(unoptimised(dependents::TARGET_FOLDER), &["--manifest-path", FUZZ_MANIFEST])
}

fn clippy(mut cargo: Command, selection: &[&str]) -> Result<()> {
    cargo.args(["clippy", "--locked"]).args(selection).args(["--", "-D", "warnings"]).run()
}

fn test_without_root() -> Result<()> {
    run_test_programs(Vec::new(), &[])?;

    // Rustdoc runs the doctests itself, so they share one time limit. With two threads, it names
    // a doctest that takes over a minute.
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
fn test_with_root() -> Result<()> {
    let mut variables = vec![
        ("QXDP_PYTHON", system::python()?.join("python").into()),
        ("QXDP_CADDY", system::caddy()?.into()),
        ("QXDP_CURL_ROOT", system::newer_clients()?.into()),
        ("QXDP_GO_CLIENT", system::go_client()?.into()),
        ("QXDP_FIREWALLS", system::firewalls()?.into()),
    ];
    variables.extend(harness::limit_variable());
    run_test_programs(root_prefix(&variables), &["--ignored", "--skip", vm::GUEST_MODULE])
}

/// Runs every test program through the harness, which the words of `prefix` start.
fn run_test_programs(prefix: Vec<OsString>, arguments: &[&str]) -> Result<()> {
    cargo()
        .args(["test", "--workspace", "--locked", "--tests", "--no-fail-fast"])
        .arg(harness::as_cargo_runner(prefix)?)
        .arg("--")
        .args(arguments)
        .run()
}
