//! Runs each test of a test program in a process of its own, under a time limit.
//!
//! Cargo calls this as its runner, and so do the guests, which have no cargo.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    path::PathBuf,
    process::{self, Command, Stdio},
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

pub(crate) fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let failures = run_all(program, arguments, time_limit())?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The limit for one test. The slowest test takes a third of the default under emulation.
pub(crate) fn time_limit() -> Duration {
    let seconds = env::var(LIMIT_VARIABLE).ok().and_then(|text| text.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(300).into())
}

/// The limit's variable if it is set, for a harness that runs under sudo.
pub(crate) fn limit_variable() -> Option<(&'static str, OsString)> {
    Some((LIMIT_VARIABLE, env::var_os(LIMIT_VARIABLE)?))
}

/// A copy of this program, since a build during the tests could replace the original.
pub(crate) fn program() -> Result<PathBuf> {
    let folder = workspace().join("target");
    fs::create_dir_all(&folder)?;
    let scratch = tempfile::tempdir_in(&folder)?;
    let fresh = scratch.path().join("harness");
    // A file that is open for writing cannot run, and a descriptor of ours could linger in another
    // thread's child. So a separate process writes the copy.
    Command::new("cp").arg(format!("/proc/{}/exe", process::id())).arg(&fresh).run()?;
    // Another step may be about to run the old copy, so the new one replaces it in one move.
    let copy = folder.join("harness");
    fs::rename(fresh, &copy)?;
    Ok(copy)
}

/// The flag that has cargo run test programs through the harness, after the words of `prefix`.
pub(crate) fn as_cargo_runner(mut prefix: Vec<OsString>) -> Result<String> {
    prefix.extend([program()?.into(), COMMAND.into()]);
    let words: Vec<_> = prefix.iter().map(|word| word.to_string_lossy()).collect();
    Ok(format!("--config=target.'cfg(all())'.runner={}", serde_json::to_string(&words)?))
}

/// The names of the tests that `arguments` select, whether or not they are ignored.
pub(crate) fn list(program: impl AsRef<OsStr>, arguments: &[&str]) -> Result<Vec<String>> {
    let lines = Command::new(program).arg("--list").args(arguments).read()?;
    Ok(lines.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}

/// A command that is ended at `limit`, together with its children.
pub(crate) fn limited(limit: Duration, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", &limit.as_secs_f64().to_string()]).arg(program);
    command
}

/// Returns a line for each test that failed.
fn run_all(program: &str, arguments: &[&str], limit: Duration) -> Result<Vec<String>> {
    let mut names = list(program, arguments)?;
    let mut skipped = Vec::new();
    if !arguments.contains(&"--ignored") && !arguments.contains(&"--include-ignored") {
        skipped = list(program, &[arguments, &["--ignored"]].concat())?;
        names.retain(|name| !skipped.contains(name));
    }
    let is_serial = arguments.contains(&"--test-threads=1");
    let jobs = if is_serial { 1 } else { thread::available_parallelism()?.get() };
    let show_output = arguments.contains(&"--show-output");

    let queue = Mutex::new(names.iter());
    let next = || queue.lock().expect("never poisoned").next();
    let failures = Mutex::new(Vec::new());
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
    // The output goes to a file, since the children of a killed test could hold a pipe open.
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
        // A child writes the script, since a file that we had open for writing could not run.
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
