//! System packages and tools.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    apt::Apt,
    shell::{Run, as_root, cache, cached, has_program, is_root, workspace},
};

/// The program that downloads with Go's standard client and with quic-go.
const GO_CLIENT: &str = "crates/cli/tests/command/draining/go_client";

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
/// What `qxdp-lab` runs to set up namespaces.
pub(crate) const LAB: &[Package] =
    &[("ethtool", "ethtool"), ("iproute2", "ip"), ("nftables", "nft")];
/// What the tests run, in a guest too.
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
/// The browsers, the tool that has Firefox trust a certificate, and gtlsserver's list of media types.
pub(crate) const BROWSERS: &[Package] = &[
    ("chromium", "chromium"),
    ("firefox-esr", "firefox-esr"),
    ("libnss3-tools", "certutil"),
    ("media-types", "/etc/mime.types"),
];
pub(crate) const WRK: &[Package] = &[("wrk", "wrk")];
pub(crate) const PERF: &[Package] = &[("linux-perf", "perf")];
/// What the host needs to prepare a guest. QEMU itself is unpacked into the cache.
pub(crate) const QEMU: &[Package] = &[("kmod", "depmod"), ("xz-utils", "xz")];
pub(crate) const EXT4: &[Package] = &[("e2fsprogs", "mke2fs")];
/// What the linters and the tests on the host run.
pub(crate) const TEST: &[Package] = &[
    ("bpftool", "bpftool"),
    ("chromium", "chromium"),
    ("git", "git"),
    ("shellcheck", "shellcheck"),
    ("tshark", "tshark"),
    ("zsync", "zsync"),
];

/// Installs the missing packages of these groups through apt, or else fails with their names.
pub(crate) fn install(groups: &[&[Package]]) -> Result<()> {
    let mut missing = Vec::new();
    for (name, proof) in groups.concat() {
        let is_there =
            if proof.starts_with('/') { Path::new(proof).exists() } else { has_program(proof) };
        if !is_there {
            missing.push(name);
        }
    }
    if missing.is_empty() { Ok(()) } else { install_by_name(&missing) }
}

fn install_by_name(packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    if !has_program("apt-get") || !is_root() && !has_program("sudo") {
        bail!("install these packages (named as in Debian), then run this again: {names}");
    }
    eprintln!("installing {names}");
    update_lists();
    apt()
        .args(["install", "--yes", "--no-install-recommends"])
        .args(packages)
        .run_aside()
        .with_context(|| format!("install these packages, then run this again: {names}"))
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
    install(&[FIREWALLS])?;
    cached("firewalls", |folder| {
        update_lists();
        let mut download = Command::new("apt-get");
        unpack(download.args(["-qq", "download"]).args(qxdp_lab::firewalls::PACKAGES), folder)
    })
}

/// A folder with Debian 13's curl, its libraries and its Go. Debian 12's curl has no HTTP/3, and
/// its Go is too old for quic-go.
pub(crate) fn newer_clients() -> Result<PathBuf> {
    cached("clients", |folder| {
        let state = tempfile::tempdir()?;
        let apt = Apt::new(state.path(), &[("deb", "trixie")])?;
        // apt must take nothing for installed, so that its plan has every library.
        let packages =
            apt.plan(&["-o", "Dir::State::status=/dev/null", "curl", "golang-1.24-go"])?;
        unpack(apt.command("apt-get").args(["-qq", "download"]).args(packages), folder)
    })
}

/// `go` or `gofmt`, to be run in the folder of the Go client.
pub(crate) fn go_tool(name: &str) -> Result<Command> {
    let root = newer_clients()?.join("usr/lib/go-1.24");
    let mut command = Command::new(root.join("bin").join(name));
    command.current_dir(workspace().join(GO_CLIENT));
    command.env("GOROOT", root).env("GOTOOLCHAIN", "local").env("CGO_ENABLED", "0");
    Ok(command)
}

/// Builds the Go client into the cache.
pub(crate) fn go_client() -> Result<PathBuf> {
    let program = cache()?.join("go-client");
    go_tool("go")?.args(["build", "-buildvcs=false", "-o"]).arg(&program).run_aside()?;
    Ok(program)
}

/// The `bin` folder of a Python environment with aioquic, ruff, and deno for JavaScript.
pub(crate) fn python() -> Result<PathBuf> {
    let folder = cached("python-2", |folder| {
        let create =
            || Command::new("python3").args(["-m", "venv", "--clear"]).arg(folder).run_aside();
        // No file shows whether Debian's Python can make an environment, so this tries first.
        if create().is_err() {
            install_by_name(&["python3-venv"])?;
            create()?;
        }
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

/// Updates apt's lists once. A source that fails does not matter if another has the packages.
pub(crate) fn update_lists() {
    static UPDATED: OnceLock<()> = OnceLock::new();
    UPDATED.get_or_init(|| _ = apt().arg("update").run_aside());
}

fn apt() -> Command {
    let mut command = as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive".into())]);
    command.args(["-qq", "-o", "DPkg::Lock::Timeout=120"]).stdin(Stdio::null());
    command
}
