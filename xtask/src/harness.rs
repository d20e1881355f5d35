//! Runs each test of a test program in a process of its own, under a time limit.
//!
//! Cargo calls this as its runner, and so do the guests, which have no cargo.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::shell::{Run, workspace};

/// The subcommand, which takes the test program and its arguments.
pub(crate) const COMMAND: &str = "run-tests";
/// The variable that sets another time limit, in seconds.
pub(crate) const LIMIT_VARIABLE: &str = "QXDP_TIME_LIMIT";

/// The slowest test takes a third of the default under emulation.
pub(crate) fn time_limit() -> Duration {
    let seconds = std::env::var(LIMIT_VARIABLE).ok().and_then(|text| text.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(300).into())
}

pub(crate) fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let failures = run_all(program, arguments, time_limit())?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// A copy of this program, since cargo replaces the original whenever it builds the workspace.
pub(crate) fn program() -> Result<PathBuf> {
    let (folder, copy) = (workspace().join("target"), workspace().join("target/harness"));
    fs::create_dir_all(&folder)?;
    // Another step may be about to run it, so it is replaced in one move. A program that is open
    // for writing cannot run, and our own descriptor could linger in another thread's child.
    let fresh = tempfile::tempdir_in(folder)?;
    let original = format!("/proc/{}/exe", std::process::id());
    Command::new("cp").arg(original).arg(fresh.path().join("harness")).run()?;
    fs::rename(fresh.path().join("harness"), &copy)?;
    Ok(copy)
}

/// Returns a line for each test that failed.
fn run_all(program: &str, arguments: &[&str], limit: Duration) -> Result<Vec<String>> {
    let list = |more: &[&str]| -> Result<Vec<String>> {
        let lines = Command::new(program).arg("--list").args(arguments).args(more).read()?;
        Ok(lines.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
    };
    let mut names = list(&[])?;
    let mut skipped = Vec::new();
    if !arguments.iter().any(|argument| argument.ends_with("-ignored")) {
        skipped = list(&["--ignored"])?;
        names.retain(|name| !skipped.contains(name));
    }
    let jobs = match arguments.contains(&"--test-threads=1") {
        true => 1,
        false => thread::available_parallelism()?.get(),
    };
    let show_output = arguments.contains(&"--show-output");

    let (queue, failures) = (Mutex::new(names.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().expect("never poisoned").next();
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(name) = next() {
                    if let Err(error) = run_one(program, name, limit, show_output) {
                        failures.lock().expect("never poisoned").push(format!("{name} {error}"));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner()?;
    let passed = names.len() - failures.len();
    println!("{passed} passed, {} failed, {} skipped", failures.len(), skipped.len());
    Ok(failures)
}

fn run_one(program: &str, name: &str, limit: Duration, show_output: bool) -> Result<()> {
    // A file and not a pipe, which the children of a killed test could hold open.
    let log = tempfile::NamedTempFile::new()?;
    let started = Instant::now();
    let status = limited(limit, program)
        .args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"])
        .stdin(Stdio::null())
        .stdout(log.as_file().try_clone()?)
        .stderr(log.as_file().try_clone()?)
        .status()?;
    let elapsed = started.elapsed();
    let mut output = String::new();
    if show_output || !status.success() {
        output = String::from_utf8_lossy(&fs::read(log.path())?).into();
    }
    let verdict = if status.success() { "ok" } else { "FAILED" };
    println!("{output}test {name} ... {verdict} ({elapsed:.1?})");
    ensure!(status.success() || elapsed < limit, "did not end within {limit:?}");
    ensure!(status.success(), "failed");
    Ok(())
}

/// A command that is ended at `limit`, together with its children.
pub(crate) fn limited(limit: Duration, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", &limit.as_secs_f64().to_string()]).arg(program);
    command
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_test_that_hangs_is_ended_and_named_and_the_rest_still_run() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("tests");
        let script = "#!/bin/sh\ncase $1 in
            --list) printf '%s: test\\n' hangs fails passes;;
            hangs) sleep 600;;
            fails) exit 101;;
            passes) touch \"$0.ran\";;
        esac";
        // Written by a child, since a file that this process has open for writing cannot be run.
        Command::new("sh")
            .args(["-c", "printf %s \"$1\" > \"$0\""])
            .arg(&program)
            .arg(script)
            .run()
            .unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();

        let arguments = ["--include-ignored", "--test-threads=1"];
        let limit = Duration::from_secs(2);
        let failures = run_all(program.to_str().unwrap(), &arguments, limit).unwrap();
        assert_eq!(failures, ["hangs did not end within 2s", "fails failed"]);
        assert!(program.with_extension("ran").exists());
    }
}
