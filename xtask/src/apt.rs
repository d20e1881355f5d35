//! apt with lists of its own, for suites that the system does not use. Nothing is installed.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{shell::Run, system::update_lists};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The folder with the lists.
pub(crate) struct Apt(PathBuf);

impl Apt {
    /// Fetches lists from the system's Debian mirror. A source is `deb` or `deb-src`, and a suite.
    pub(crate) fn new(state: &Path, sources: &[(&str, &str)]) -> Result<Self> {
        update_lists();
        let mirrors = Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .read()?;
        let mirror = mirrors.lines().next().context("apt knows no Debian mirror")?;
        for folder in ["lists/partial", "cache/archives/partial", "none"] {
            fs::create_dir_all(state.join(folder))?;
        }
        let mut list = String::new();
        for (kind, suite) in sources {
            list += &format!("{kind} [signed-by={KEYRING}] {mirror} {suite} main\n");
        }
        fs::write(state.join("sources.list"), list)?;

        let apt = Self(state.into());
        // A suite that is missing shows when one of its packages is looked for.
        _ = apt.command("apt-get").args(["-qq", "update"]).run_aside();
        Ok(apt)
    }

    /// One of apt's programs.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-q");
        for (option, path) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("Cache", "cache"),
        ] {
            command.arg("-o").arg(format!("Dir::{option}={}", self.0.join(path).display()));
        }
        for option in ["Debug::NoLocking=1", "APT::Sandbox::User=root", "Acquire::Retries=3"] {
            command.args(["-o", option]);
        }
        command
    }

    /// What `apt-get install` would fetch with these arguments, each as `NAME=VERSION`.
    pub(crate) fn plan(&self, arguments: &[&str]) -> Result<Vec<String>> {
        let plan = self
            .command("apt-get")
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(arguments)
            .read()?;
        // The plan has a line such as `Inst NAME (VERSION ...)` for each package.
        let package = |line: &str| {
            let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
            let version = rest.split_once('(')?.1.split(' ').next()?;
            Some(format!("{name}={version}"))
        };
        Ok(plan.lines().filter_map(package).collect())
    }
}
