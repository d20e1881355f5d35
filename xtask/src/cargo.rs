//! Running cargo, and reading what it says about the workspace and its builds.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, workspace};

/// Cargo, in the workspace's root.
pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` has set these for xtask. Build scripts watch some of them, and would run again
    // after a plain `cargo build`.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command.current_dir(workspace());
    command
}

/// Cargo for a build whose speed does not matter, in `target/FOLDER`.
///
/// Builds with the same compiler and flags should name the same folder, so that they share their
/// dependencies. The C libraries alone take minutes.
pub(crate) fn unoptimised(folder: &str) -> Command {
    let mut command = cargo();
    command
        .env("CARGO_TARGET_DIR", workspace().join("target").join(folder))
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_INCREMENTAL", "0");
    command
}

/// The flags that select these packages.
pub(crate) fn select(packages: &[impl AsRef<str>]) -> impl Iterator<Item = &str> {
    packages.iter().flat_map(|name| ["--package", name.as_ref()])
}

/// The names of the workspace's packages that users get.
pub(crate) fn published_packages() -> Result<Vec<String>> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo named no packages")?;
    // `publish` lists the allowed registries, and is null where any is allowed.
    let published = packages.iter().filter(|package| package["publish"].is_null());
    Ok(published.filter_map(|package| package["name"].as_str()).map(String::from).collect())
}

/// Runs a `cargo tree` command, and fails if the tree of `what` has one of these packages.
pub(crate) fn ensure_tree_lacks(tree: &mut Command, unwanted: &[&str], what: &str) -> Result<()> {
    let tree = tree.args(["--quiet", "--prefix=none"]).read()?;
    for name in tree.lines().filter_map(|line| line.split(' ').next()) {
        ensure!(!unwanted.contains(&name), "{what} would compile {name}: see `cargo tree -i`");
    }
    Ok(())
}

/// The executables that a build has made.
pub(crate) struct Executables(pub(crate) Vec<Executable>);

pub(crate) struct Executable {
    /// The root of its source, such as `src/lib.rs`, as an absolute path.
    pub(crate) source: PathBuf,
    pub(crate) path: PathBuf,
    pub(crate) is_test: bool,
}

impl Executables {
    /// Runs a cargo command that builds.
    pub(crate) fn build(command: &mut Command) -> Result<Self> {
        let messages = command.arg("--message-format=json-render-diagnostics").read()?;
        let parse = |line| {
            let message: Value = serde_json::from_str(line).ok()?;
            Some(Executable {
                source: message["target"]["src_path"].as_str()?.into(),
                path: message["executable"].as_str()?.into(),
                is_test: message["profile"]["test"] == true,
            })
        };
        Ok(Self(messages.lines().filter_map(parse).collect()))
    }

    /// Builds the programs of these packages with the release profile.
    pub(crate) fn release(packages: &[&str]) -> Result<Self> {
        Self::build(cargo().args(["build", "--release"]).args(select(packages)))
    }

    /// The program with this file name.
    pub(crate) fn program(&self, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|built| built.path.ends_with(name));
        Ok(&found.with_context(|| format!("cargo built no program {name}"))?.path)
    }

    /// The test program whose source's path ends in `source`.
    pub(crate) fn test(&self, source: &str) -> Result<&Path> {
        let found = self.0.iter().find(|built| built.is_test && built.source.ends_with(source));
        Ok(&found.with_context(|| format!("cargo built no tests from {source}"))?.path)
    }
}
