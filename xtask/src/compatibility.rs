//! Compares the API of each published library with the released one, by cargo-semver-checks.
//!
//! That API must not name the items of unstable crates, whose changes the comparison cannot see.
//! A build without AF_XDP must have the same API.
//! The command's flags, exit codes, metrics and JSON fields are held by its own tests.

mod hidden;
mod leaks;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    platforms,
    shell::{Run, cached, cargo, workspace},
    system,
};
pub(crate) use hidden::check_nothing_is_hidden;

/// The commit whose API must keep working.
const RELEASED: &str = "7770782cf5378f8c9756f43cb74bde7086552419";
const LIBRARIES: [&str; 5] = ["qxdp-wire", "qxdp-umem", "qxdp-udp", "quinn-xdp", "qxdp-h3"];
/// Those that the released commit lacks.
const NEW_LIBRARIES: [&str; 3] = ["noq-xdp", "qxdp-crypto", "qxdp-tcp"];
/// Those with code of their own for a build without AF_XDP.
const PORTABLE: [&str; 2] = ["qxdp-udp", "quinn-xdp"];
const CHECKER_VERSION: &str = "0.51.0";

pub(crate) fn run() -> Result<()> {
    system::install(&[system::BUILD, &[("git", "git")]].concat())?;
    let checker = checker()?;
    let released = cached(&format!("api-{RELEASED}"), |folder| {
        let source = tempfile::tempdir()?;
        let archive = source.path().join("source.tar");
        Command::new("git")
            .current_dir(workspace())
            .args(["archive", RELEASED, "--output"])
            .arg(&archive)
            .run()
            .context("this clone lacks the released commit: run `git fetch --unshallow`")?;
        Command::new("tar").current_dir(&source).arg("-xf").arg(&archive).run()?;
        describe(source.path(), &LIBRARIES, "", folder)
    })?;
    let (current, kernel_only) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let all = [&LIBRARIES[..], &NEW_LIBRARIES].concat();
    describe(workspace(), &all, "", current.path())?;
    check_nothing_leaks(&all, current.path())?;
    describe(workspace(), &PORTABLE, platforms::KERNEL_ONLY, kernel_only.path())?;

    let compare = |name: &str, baseline: &Path, other: &Path| {
        eprintln!("{name}:");
        Command::new(&checker)
            .args(["semver-checks", "--release-type", "minor", "--baseline-rustdoc"])
            .arg(baseline.join(json_name(name)))
            .arg("--current-rustdoc")
            .arg(other.join(json_name(name)))
            .run()
    };
    for name in LIBRARIES {
        compare(name, &released, current.path())
            .with_context(|| format!("{name} no longer has the API of {RELEASED}"))?;
    }
    for name in PORTABLE {
        compare(name, current.path(), kernel_only.path())
            .with_context(|| format!("{name} has another API without AF_XDP"))?;
    }
    Ok(())
}

/// `folder` holds rustdoc's JSON for each library.
fn check_nothing_leaks(libraries: &[&str], folder: &Path) -> Result<()> {
    let mut found = Vec::new();
    for name in libraries {
        let library = serde_json::from_slice(&fs::read(folder.join(json_name(name)))?)?;
        found.extend(leaks::find(&library)?);
    }
    ensure!(
        found.is_empty(),
        "the public API names items of unstable crates: wrap each in a type of the library's own\n{}",
        found.join("\n")
    );
    Ok(())
}

/// Writes rustdoc's JSON for each library in `source` to `folder`.
///
/// The checker can do this itself, but would build every dependency again for each crate.
fn describe(source: &Path, libraries: &[&str], rustflags: &str, folder: &Path) -> Result<()> {
    let target = workspace().join("target/api");
    let flags = "-Z unstable-options --output-format=json --cap-lints=allow \
                 --document-private-items --document-hidden-items";
    // Both versions write to the same files, so cargo must not take either as fresh.
    _ = fs::remove_dir_all(target.join("doc"));
    cargo()
        .current_dir(source)
        .args(["clean", "--quiet", "--locked"])
        .args(libraries.iter().flat_map(|name| ["--package", name]))
        .env("CARGO_TARGET_DIR", &target)
        .run()?;
    cargo()
        .current_dir(source)
        .args(["doc", "--quiet", "--locked", "--lib", "--no-deps", "--all-features"])
        .args(libraries.iter().flat_map(|name| ["--package", name]))
        .env("CARGO_TARGET_DIR", &target)
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", rustflags)
        .env("RUSTDOCFLAGS", format!("{flags} {rustflags}"))
        .run()?;
    fs::create_dir_all(folder)?;
    for name in libraries.iter().copied().map(json_name) {
        fs::copy(target.join("doc").join(&name), folder.join(&name))?;
    }
    Ok(())
}

fn json_name(package: &str) -> String {
    format!("{}.json", package.replace('-', "_"))
}

fn checker() -> Result<PathBuf> {
    let root = cached(&format!("cargo-semver-checks-{CHECKER_VERSION}"), |root| {
        cargo()
            .args(["install", "cargo-semver-checks", "--locked", "--debug", "--root"])
            .arg(root)
            .args(["--version", CHECKER_VERSION])
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .run()
    })?;
    Ok(root.join("bin/cargo-semver-checks"))
}
