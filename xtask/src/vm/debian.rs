//! Kernels and QEMU from Debian, through a private apt state. Nothing is installed.

use std::{fs, path::Path, process::Command, sync::OnceLock};

use anyhow::{Context, Result};
use qxdp_lab::qemu::Machine;

use crate::{
    apt::Apt,
    shell::{Run, cache, cached, path_with},
    system::unpack,
};

/// The suite whose kernel has zero-copy on both igb and virtio-net.
pub(crate) const NEWEST: &str = "trixie-backports";
pub(super) const BACKPORTS: &str = "bookworm-backports";
pub(super) const STABLE: &str = "bookworm";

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
    let mut arguments = vec!["--reinstall", "--target-release", BACKPORTS];
    arguments.extend(["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"]);
    let mut download = apt()?.command("apt-get");
    download.args(["download", "busybox-static/bookworm"]).args(apt()?.plan(&arguments)?);
    unpack(&mut download, folder)
}

fn download_kernel(suite: &str, series: &str, root: &Path) -> Result<()> {
    let metapackage = format!("linux-image-amd64/{suite}");
    let depends = apt()?.command("apt-cache").args(["depends", &metapackage]).read()?;
    let version = depends
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: linux-image-"))
        .filter(|version| version.starts_with(series))
        .with_context(|| format!("{suite} has no kernel {series}*"))?;

    // Newer kernels are split over several packages.
    let known = apt()?.command("apt-cache").args(["pkgnames", "linux-"]).read()?;
    let parts =
        ["image", "binary", "modules", "base"].map(|part| format!("linux-{part}-{version}"));
    let parts = parts.iter().filter(|part| known.lines().any(|name| name == *part));
    unpack(apt()?.command("apt-get").arg("download").args(parts), root)?;

    // Debian 12's depmod looks only in `lib`, and newer packages have only `usr/lib`.
    if !root.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
    }
    let mut depmod = Command::new("depmod");
    depmod.env("PATH", path_with(&[])).arg("--basedir").arg(root).arg(version).run()?;
    Ok(fs::write(root.join("version"), version)?)
}

/// apt with the lists of all three suites. The first call fetches the lists.
fn apt() -> Result<&'static Apt> {
    static APT: OnceLock<Apt> = OnceLock::new();
    if let Some(apt) = APT.get() {
        return Ok(apt);
    }
    let apt =
        Apt::new(&cache()?.join("apt"), &[STABLE, BACKPORTS, NEWEST].map(|suite| ("deb", suite)))?;
    Ok(APT.get_or_init(|| apt))
}
