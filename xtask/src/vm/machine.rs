//! What every guest starts from: QEMU's command line, and the first files that Linux sees.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::Result;

use super::debian::Kernel;
use crate::{
    shell::{Run, path_with},
    system::Package,
};

/// What the host needs to prepare a guest.
pub(crate) const PACKAGES: &[Package] = &[("kmod", "depmod"), ("xz-utils", "xz")];
/// An emulated CPU now and then loses its timer while Linux boots, before any code of ours has run.
/// A guest that is not ready in this time is started again.
pub(crate) const BOOT_TIME: Duration = Duration::from_secs(150);
pub(crate) const BOOT_ATTEMPTS: usize = 3;
/// Without the IOMMU flag, virtio-net does not use the DMA interface that zero-copy needs.
pub(crate) const VIRTIO: &str = "virtio-net-pci,disable-legacy=on,iommu_platform=on";

pub(crate) fn emulator(tools: &Path) -> PathBuf {
    tools.join("usr/bin/qemu-system-x86_64")
}

/// Gives the emulator all but its CPUs and NICs. The console is its standard input and output.
pub(crate) fn configure(
    command: &mut Command,
    tools: &Path,
    kernel: &Kernel,
    initramfs: &Path,
) -> Result<()> {
    let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(tools.join(firmware));
    }
    let host_files = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
    command
        .env("PATH", path_with(&[]))
        .env("LD_LIBRARY_PATH", std::env::join_paths(libraries.map(|folder| tools.join(folder)))?)
        .env("QEMU_MODULE_DIR", tools.join("usr/lib/x86_64-linux-gnu/qemu"))
        .args("-nodefaults -no-reboot -display none -serial stdio".split(' '))
        .args("-M q35 -accel tcg -m 1536".split(' '))
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off nokaslr"])
        .args(["-virtfs", host_files])
        .arg("-kernel")
        .arg(kernel.image()?)
        .arg("-initrd")
        .arg(initramfs)
        .stdout(Stdio::piped());
    Ok(())
}

/// Busybox, the modules that reach the host's files, and the scripts.
pub(crate) fn initramfs(
    scratch: &Path,
    tools: &Path,
    kernel: &Kernel,
    script: &str,
) -> Result<PathBuf> {
    let root = scratch.join("root");
    fs::create_dir_all(root.join("early"))?;
    fs::copy(tools.join("bin/busybox"), root.join("busybox"))?;
    fs::write(root.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(root.join("tests"), script)?;
    fs::write(root.join("kernel"), kernel.root.as_os_str().as_encoded_bytes())?;

    let mut modprobe = Command::new("modprobe");
    modprobe
        .env("PATH", path_with(&[]))
        .arg("--dirname")
        .arg(&kernel.root)
        .args(["--set-version", &kernel.version]);
    let order = modprobe
        .args(["--config=/dev/null", "--show-depends", "--all", "virtio_pci", "9pnet_virtio", "9p"])
        .read()?;
    for (index, module) in order.lines().filter_map(|line| line.strip_prefix("insmod ")).enumerate()
    {
        let unpacked = File::create(root.join(format!("early/{index:02}.ko")))?;
        Command::new("xz")
            .args(["--decompress", "--stdout", "--force", module.trim()])
            .stdout(unpacked)
            .run()?;
    }
    let pack = "./busybox find . | ./busybox cpio -o -H newc > ../initramfs 2> /dev/null";
    Command::new("sh").args(["-ec", pack]).current_dir(root).run()?;
    Ok(scratch.join("initramfs"))
}
