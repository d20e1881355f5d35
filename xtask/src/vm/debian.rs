//! Kernels and QEMU from Debian, through a private apt state. Nothing is installed.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use anyhow::{Context, Result};

use crate::{
    shell::{Run, cache, cached, path_with},
    system::{unpack, update_lists},
};

/// The suite whose kernel has zero-copy on both igb and virtio-net.
pub(crate) const NEWEST: &str = "trixie-backports";
const SUITES: [&str; 3] = ["bookworm", "bookworm-backports", NEWEST];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(crate) struct Kernel {
    pub(super) root: PathBuf,
    pub(crate) version: String,
}

impl Kernel {
    pub(super) fn image(&self) -> Result<PathBuf> {
        let places = [
            format!("boot/vmlinuz-{}", self.version),
            format!("lib/modules/{}/vmlinuz", self.version),
        ];
        places
            .iter()
            .map(|place| self.root.join(place))
            .find(|image| image.is_file())
            .context("the kernel has no image")
    }
}

/// QEMU 10, the first with igb in Debian 12, with the libraries that the host lacks; and busybox.
pub(crate) fn tools() -> Result<PathBuf> {
    cached("qemu", |folder| {
        let mut plan = apt("apt-get")?;
        plan.args([
            "install",
            "--simulate",
            "--reinstall",
            "--no-install-recommends",
            "--target-release",
            SUITES[1],
        ]);
        let plan = plan
            .args(["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"])
            .read()?;
        let package = |line: &str| {
            let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
            Some(format!("{name}={}", rest.split_once('(')?.1.split(' ').next()?))
        };
        unpack(
            apt("apt-get")?
                .args(["download", "busybox-static/bookworm"])
                .args(plan.lines().filter_map(package)),
            folder,
        )
    })
    .context("cannot fetch QEMU, which needs a host with Debian 12")
}

/// The suite's current kernel.
pub(crate) fn kernel(suite: &str, series: &str) -> Result<Kernel> {
    let root = cached(&format!("linux-{suite}"), |root| {
        let version = download(suite, series, root)?;
        if !root.join("lib").exists() {
            std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
        }
        Command::new("depmod")
            .env("PATH", path_with(&[]))
            .arg("--basedir")
            .arg(root)
            .arg(&version)
            .run()?;
        Ok(fs::write(root.join("version"), version)?)
    })
    .with_context(|| format!("cannot fetch the guest's kernel from {suite}"))?;
    Ok(Kernel { version: fs::read_to_string(root.join("version"))?, root })
}

fn download(suite: &str, series: &str, root: &Path) -> Result<String> {
    let depends =
        apt("apt-cache")?.args(["depends", &format!("linux-image-amd64/{suite}")]).read()?;
    let version =
        depends.lines().find_map(|line| line.trim().strip_prefix("Depends: linux-image-"));
    let version = version
        .filter(|version| version.starts_with(series))
        .with_context(|| format!("{suite} has no kernel {series}*"))?;
    // Newer kernels are split over several packages.
    let known = apt("apt-cache")?.args(["pkgnames", "linux-"]).read()?;
    let parts =
        ["image", "binary", "modules", "base"].map(|part| format!("linux-{part}-{version}"));
    let parts = parts.iter().filter(|part| known.lines().any(|name| name == *part));
    unpack(apt("apt-get")?.arg("download").args(parts), root)?;
    Ok(version.into())
}

/// apt with our own lists, from the mirror that the system uses.
fn apt(program: &str) -> Result<Command> {
    static UPDATED: OnceLock<()> = OnceLock::new();
    let state = cache()?.join("apt");
    let command = |program: &str| {
        let mut command = Command::new(program);
        for (option, path) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("Cache", "cache"),
        ] {
            command.arg("-o").arg(format!("Dir::{option}={}", state.join(path).display()));
        }
        command.args([
            "-q",
            "-o",
            "Debug::NoLocking=1",
            "-o",
            "APT::Sandbox::User=root",
            "-o",
            "Acquire::Retries=3",
        ]);
        command
    };
    if UPDATED.set(()).is_ok() {
        update_lists();
        let mirrors = Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .read()?;
        let mirror = mirrors.lines().next().context("apt knows no Debian mirror")?;
        for folder in ["lists/partial", "cache/archives/partial", "none"] {
            fs::create_dir_all(state.join(folder))?;
        }
        fs::write(
            state.join("sources.list"),
            SUITES
                .map(|suite| format!("deb [signed-by={KEYRING}] {mirror} {suite} main\n"))
                .concat(),
        )?;
        // A suite that is missing shows when its kernel is looked for.
        _ = command("apt-get").args(["-qq", "update"]).run_aside();
    }
    Ok(command(program))
}
