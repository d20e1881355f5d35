//! System packages and tools.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{Run, as_root, cached, cargo, has_program, is_root};

/// A Debian package, and a program or an absolute path that shows it to be there.
pub(crate) type Package = (&'static str, &'static str);

/// What the library needs to compile: libxdp and libbpf are built from source.
pub(crate) const BUILD: &[Package] = &[
    ("clang", "clang"),
    ("libelf-dev", "/usr/include/libelf.h"),
    ("m4", "m4"),
    ("make", "make"),
    ("pkg-config", "pkg-config"),
    ("zlib1g-dev", "/usr/include/zlib.h"),
];
pub(crate) const LAB: &[Package] =
    &[("ethtool", "ethtool"), ("iproute2", "ip"), ("nftables", "nft")];
/// What the guests' tests need beside that.
pub(crate) const GUEST: &[Package] = &[
    ("curl", "curl"),
    ("iptables", "iptables-legacy"),
    ("iputils-ping", "ping"),
    ("openssl", "openssl"),
];
/// What ufw, firewalld and fail2ban need in order to run. None of these starts a service.
pub(crate) const FIREWALLS: &[Package] = &[
    ("dbus-daemon", "dbus-daemon"),
    ("ipset", "ipset"),
    ("iptables", "iptables-legacy"),
    ("python3-dbus", "/usr/lib/python3/dist-packages/dbus"),
    ("python3-gi", "/usr/lib/python3/dist-packages/gi"),
];
pub(crate) const NGTCP2: &[Package] =
    &[("ngtcp2-client", "gtlsclient"), ("ngtcp2-server", "gtlsserver")];
pub(crate) const WRK: &[Package] = &[("wrk", "wrk")];
pub(crate) const TEST: &[Package] = &[
    ("bpftool", "bpftool"),
    ("chromium", "chromium"),
    ("git", "git"),
    ("shellcheck", "shellcheck"),
    ("tshark", "tshark"),
];

/// Installs what is missing through apt, or else lists it.
pub(crate) fn install(packages: &[Package]) -> Result<()> {
    let present = |proof: &str| {
        if proof.starts_with('/') { Path::new(proof).exists() } else { has_program(proof) }
    };
    let missing: Vec<_> =
        packages.iter().filter(|(_, proof)| !present(proof)).map(|&(name, _)| name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    if !has_program("apt-get") || !is_root() && !has_program("sudo") {
        bail!("install these packages (named as in Debian), then run this again: {names}");
    }
    eprintln!("installing {names}");
    update_lists();
    let installed =
        apt().args(["install", "--yes", "--no-install-recommends"]).args(missing).run_aside();
    installed.with_context(|| format!("install these packages, then run this again: {names}"))
}

/// caddy, unpacked into the cache, since installing it would start a web server.
pub(crate) fn caddy() -> Result<PathBuf> {
    let folder = cached("caddy", |folder| {
        update_lists();
        unpack(Command::new("apt-get").args(["-qq", "download", "caddy"]), folder)
    })?;
    Ok(folder.join("usr/bin/caddy"))
}

/// ufw, firewalld and fail2ban, unpacked into the cache, since installing them would start them.
pub(crate) fn firewalls() -> Result<PathBuf> {
    install(FIREWALLS)?;
    cached("firewalls", |folder| {
        update_lists();
        let mut download = Command::new("apt-get");
        unpack(download.args(["-qq", "download"]).args(qxdp_lab::firewalls::PACKAGES), folder)
    })
}

/// TQUIC's example server. The first call compiles it, which takes minutes.
pub(crate) fn tquic() -> Result<PathBuf> {
    const VERSION: &str = "1.6.0";
    let root = cached(&format!("tquic-{VERSION}"), |root| {
        install(&[("cmake", "cmake"), ("g++", "g++")])?;
        cargo()
            .args(["install", "tquic_tools", "--version", VERSION, "--bin", "tquic_server"])
            .arg("--root")
            .arg(root)
            .run_aside()
    })?;
    Ok(root.join("bin/tquic_server"))
}

/// The `bin` folder of a Python environment with aioquic, ruff, and deno for JavaScript.
pub(crate) fn python() -> Result<PathBuf> {
    let folder = cached("python-2", |folder| {
        let create =
            || Command::new("python3").args(["-m", "venv", "--clear"]).arg(folder).run_aside();
        create()
            .or_else(|_| install(&[("python3-venv", "/nonexistent")]).and_then(|()| create()))?;
        Command::new(folder.join("bin/pip"))
            .args(["install", "--quiet", "aioquic>=1.2,<2", "deno>=2.5,<3", "ruff"])
            .run_aside()
    })?;
    Ok(folder.join("bin"))
}

/// Installs packages of conda-forge in `prefix`, after the command `first_choice` has failed.
pub(crate) fn conda(packages: &[String], prefix: &Path, first_choice: &str) -> Result<()> {
    ensure!(has_program("micromamba"), "`{first_choice}` failed: fix that, or install micromamba");
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages)
        .run_aside()
}

/// Runs a command that downloads Debian packages, and unpacks them all into `folder`.
pub(crate) fn unpack(download: &mut Command, folder: &Path) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    download.current_dir(&downloads).run_aside()?;
    fs::create_dir_all(folder)?;
    for package in fs::read_dir(&downloads)? {
        Command::new("dpkg-deb").arg("--extract").arg(package?.path()).arg(folder).run()?;
    }
    Ok(())
}

/// One source that fails does not matter, as long as the packages are in another.
pub(crate) fn update_lists() {
    static UPDATED: OnceLock<()> = OnceLock::new();
    UPDATED.get_or_init(|| _ = apt().arg("update").run_aside());
}

fn apt() -> Command {
    let mut command = as_root("apt-get", [("DEBIAN_FRONTEND", "noninteractive".as_ref())]);
    command.args(["-qq", "-o", "DPkg::Lock::Timeout=120"]).stdin(Stdio::null());
    command
}
