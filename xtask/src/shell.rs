//! Running other programs, as this user or as root, and keeping what they download.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, ensure};

/// Ways to run a command to its end. Each fails unless the program succeeds.
pub(crate) trait Run {
    fn run(&mut self) -> Result<()>;
    /// Returns the standard output.
    fn read(&mut self) -> Result<String>;
    /// Sends the output to standard error, which leaves standard output free for results.
    fn run_aside(&mut self) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure_success(self, status)
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output().with_context(|| cannot_start(self))?;
        ensure_success(self, output.status)?;
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    fn run_aside(&mut self) -> Result<()> {
        self.stdout(io::stderr()).run()
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {:?}", command.get_program())
}

fn ensure_success(command: &Command, status: ExitStatus) -> Result<()> {
    let arguments: Vec<_> = command.get_args().collect();
    ensure!(status.success(), "{:?} {arguments:?} failed ({status})", command.get_program());
    Ok(())
}

/// Runs a command in silence, and tells whether it succeeded.
pub(crate) fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// The folder where downloaded tools and kernels are kept.
pub(crate) fn cache() -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME") {
        Some(base) => PathBuf::from(base),
        None => env::home_dir().context("set HOME or XDG_CACHE_HOME")?.join(".cache"),
    };
    let cache = base.join("quinn-xdp");
    fs::create_dir_all(&cache)?;
    Ok(cache)
}

/// A folder in the cache, which `fill` makes unless an earlier run finished doing so.
pub(crate) fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = cache()?.join(name);
    let mark = cache()?.join(format!("{name}.complete"));
    if !mark.exists() || !folder.exists() {
        _ = fs::remove_dir_all(&folder);
        fill(&folder)?;
        fs::write(mark, "")?;
    }
    Ok(folder)
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The words that go before a program to run it as root with these variables.
///
/// sudo clears the environment, so `env` sets the variables after it.
pub(crate) fn root_prefix(variables: &[(&str, OsString)]) -> Vec<OsString> {
    let mut words: Vec<OsString> = Vec::new();
    if !is_root() {
        words.push("sudo".into());
    }
    words.push("env".into());
    for (name, value) in variables.iter().chain(&[("PATH", path_with(&[]))]) {
        words.push([name.as_ref(), value.as_os_str()].join(OsStr::new("=")));
    }
    words
}

pub(crate) fn as_root(program: impl AsRef<OsStr>, variables: &[(&str, OsString)]) -> Command {
    let prefix = root_prefix(variables);
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]).arg(program);
    command
}

/// `PATH` with these folders first, and the administrator's last.
pub(crate) fn path_with(first: &[&Path]) -> OsString {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = first
        .iter()
        .map(PathBuf::from)
        .chain(env::split_paths(&path))
        .chain(["/usr/sbin".into(), "/sbin".into()]);
    env::join_paths(folders).unwrap_or(path)
}

pub(crate) fn has_program(name: &str) -> bool {
    env::split_paths(&path_with(&[])).any(|folder| folder.join(name).is_file())
}
