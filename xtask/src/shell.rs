//! Running other programs.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) trait Run {
    /// Runs to the end, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, but returns the standard output.
    fn read(&mut self) -> Result<String>;
    /// Like `run`, but leaves standard output free for results.
    fn run_aside(&mut self) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status =
            self.status().with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(
            status.success(),
            "{:?} {:?} failed ({status})",
            self.get_program(),
            self.get_args().collect::<Vec<_>>()
        );
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(
            output.status.success(),
            "{:?} {:?} failed",
            self.get_program(),
            self.get_args().collect::<Vec<_>>()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    fn run_aside(&mut self) -> Result<()> {
        self.stdout(std::io::stderr()).run()
    }
}

pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// Where downloaded tools and kernels are kept.
pub(crate) fn cache() -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(home)
        .context("set HOME or XDG_CACHE_HOME")?;
    fs::create_dir_all(base.join("quinn-xdp"))?;
    Ok(base.join("quinn-xdp"))
}

/// A folder in the cache, which `fill` makes unless an earlier run finished doing so.
pub(crate) fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (folder, mark) = (cache()?.join(name), cache()?.join(format!("{name}.complete")));
    if !mark.exists() || !folder.exists() {
        _ = fs::remove_dir_all(&folder);
        fill(&folder)?;
        fs::write(mark, "")?;
    }
    Ok(folder)
}

pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // Build scripts watch some of these, and would run again after a plain `cargo build`.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command.current_dir(workspace());
    command
}

/// Runs a cargo command that builds, and returns the description of each executable.
pub(crate) fn executables(command: &mut Command) -> Result<Vec<Value>> {
    let messages = command.arg("--message-format=json-render-diagnostics").read()?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    Ok(messages.filter(|message| message["executable"].is_string()).collect())
}

/// Builds the programs that have their packages' names.
pub(crate) fn build_release<const N: usize>(packages: [&str; N]) -> Result<[PathBuf; N]> {
    let selected = packages.iter().flat_map(|package| ["--package", package]);
    let built = executables(cargo().args(["build", "--release"]).args(selected))?;
    let find = |name: &&str| {
        built.iter().find(|built| built["target"]["name"] == *name)?["executable"]
            .as_str()
            .map(PathBuf::from)
    };
    packages
        .iter()
        .filter_map(find)
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .context("cargo did not name its programs")
}

pub(crate) fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// The words that go before a program to run it as root with these variables.
pub(crate) fn root_prefix<'a>(
    variables: impl IntoIterator<Item = (&'a str, &'a OsStr)>,
) -> Vec<OsString> {
    let sudo = (!is_root()).then(|| "sudo".into());
    let assign = |(name, value): (&str, &OsStr)| [name.as_ref(), value].join(OsStr::new("="));
    let path = path_with(&[]);
    let assignments = variables.into_iter().map(assign).chain([assign(("PATH", &path))]);
    sudo.into_iter().chain(["env".into()]).chain(assignments).collect()
}

pub(crate) fn as_root<'a>(
    program: impl AsRef<OsStr>,
    variables: impl IntoIterator<Item = (&'a str, &'a OsStr)>,
) -> Command {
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
