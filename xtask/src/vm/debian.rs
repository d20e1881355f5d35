//! Kernels and QEMU from Debian, through a private apt state. Nothing is installed.

use std::{fs, path::Path, process::Command, sync::OnceLock};

use anyhow::{Context, Result};
use qxdp_lab::qemu::Machine;

use crate::{
    shell::{Run, cache, cached, path_with},
    system::{unpack, update_lists},
};

/// The suite whose kernel has zero-copy on both igb and virtio-net.
pub(crate) const NEWEST: &str = "trixie-backports";
pub(super) const BACKPORTS: &str = "bookworm-backports";
pub(super) const STABLE: &str = "bookworm";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// QEMU, and the current kernel of `suite`, whose version must start with `series`.
pub(crate) fn machine(suite: &str, series: &str) -> Result<Machine> {
    let tools = cached("qemu", download_tools)
        .context("cannot fetch QEMU, which needs a host with Debian 12")?;
    let kernel = cached(&format!("linux-{suite}"), |root| download_kernel(suite, series, root))
        .with_context(|| format!("cannot fetch the guest's kernel from {suite}"))?;
    Ok(Machine { tools, kernel })
}

/// Unpacks busybox and QEMU 10, the first with igb in Debian 12, with the libraries that the host
/// lacks.
fn download_tools(folder: &Path) -> Result<()> {
    let plan = apt("apt-get")?
        .args(["install", "--simulate", "--reinstall", "--no-install-recommends"])
        .args(["--target-release", BACKPORTS])
        .args(["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"])
        .read()?;
    // The plan has a line such as `Inst NAME (VERSION ...)` for each package.
    let package = |line: &str| {
        let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
        let version = rest.split_once('(')?.1.split(' ').next()?;
        Some(format!("{name}={version}"))
    };
    let mut download = apt("apt-get")?;
    download.args(["download", "busybox-static/bookworm"]).args(plan.lines().filter_map(package));
    unpack(&mut download, folder)
}

fn download_kernel(suite: &str, series: &str, root: &Path) -> Result<()> {
    let metapackage = format!("linux-image-amd64/{suite}");
    let depends = apt("apt-cache")?.args(["depends", &metapackage]).read()?;
    let version = depends
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: linux-image-"))
        .filter(|version| version.starts_with(series))
        .with_context(|| format!("{suite} has no kernel {series}*"))?;

    // Newer kernels are split over several packages.
    let known = apt("apt-cache")?.args(["pkgnames", "linux-"]).read()?;
    let parts =
        ["image", "binary", "modules", "base"].map(|part| format!("linux-{part}-{version}"));
    let parts = parts.iter().filter(|part| known.lines().any(|name| name == *part));
    unpack(apt("apt-get")?.arg("download").args(parts), root)?;

    // Debian 12's depmod looks only in `lib`, and newer packages have only `usr/lib`.
    if !root.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
    }
    let mut depmod = Command::new("depmod");
    depmod.env("PATH", path_with(&[])).arg("--basedir").arg(root).arg(version).run()?;
    Ok(fs::write(root.join("version"), version)?)
}

/// One of apt's programs, with our own lists. The first call fetches the lists.
fn apt(program: &str) -> Result<Command> {
    static UPDATED: OnceLock<()> = OnceLock::new();
    let state = cache()?.join("apt");
    if UPDATED.set(()).is_ok() {
        fetch_lists(&state)?;
    }
    Ok(apt_with_state(program, &state))
}

/// Fetches the lists of all three suites, from the mirror that the system uses.
fn fetch_lists(state: &Path) -> Result<()> {
    update_lists();
    let mirrors = Command::new("apt-get")
        .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
        .read()?;
    let mirror = mirrors.lines().next().context("apt knows no Debian mirror")?;
    for folder in ["lists/partial", "cache/archives/partial", "none"] {
        fs::create_dir_all(state.join(folder))?;
    }
    let sources = [STABLE, BACKPORTS, NEWEST]
        .map(|suite| format!("deb [signed-by={KEYRING}] {mirror} {suite} main\n"));
    fs::write(state.join("sources.list"), sources.concat())?;
    // A suite that is missing shows when its kernel is looked for.
    _ = apt_with_state("apt-get", state).args(["-qq", "update"]).run_aside();
    Ok(())
}

fn apt_with_state(program: &str, state: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("-q");
    for (option, path) in [
        ("Etc::SourceList", "sources.list"),
        ("Etc::SourceParts", "none"),
        ("State::Lists", "lists"),
        ("Cache", "cache"),
    ] {
        command.arg("-o").arg(format!("Dir::{option}={}", state.join(path).display()));
    }
    for option in ["Debug::NoLocking=1", "APT::Sandbox::User=root", "Acquire::Retries=3"] {
        command.args(["-o", option]);
    }
    command
}
