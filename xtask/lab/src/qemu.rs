//! Boots a guest under QEMU, for real drivers and other kernels. It needs no KVM.
//!
//! A guest sees the host's files read-only, and runs a shell script as its only job. The caller
//! gives it CPUs and NICs.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

/// An emulated CPU now and then loses its timer while Linux boots, before any code of ours has run.
/// A guest that does not come up is therefore started again, up to this many times in all.
pub const BOOT_ATTEMPTS: usize = 3;
/// Without the IOMMU flag, virtio-net does not use the DMA interface that zero-copy needs.
pub const VIRTIO: &str = "virtio-net-pci,disable-legacy=on,iommu_platform=on";

/// The unpacked Debian packages that a guest boots from.
#[derive(Debug)]
pub struct Machine {
    /// The folder with QEMU, its libraries and busybox.
    pub tools: PathBuf,
    /// The folder with the kernel, its modules, and a file `version` that names it.
    pub kernel: PathBuf,
}

impl Machine {
    /// The kernel's release, as `uname -r` prints it.
    ///
    /// # Errors
    ///
    /// Fails if the kernel has not been unpacked.
    pub fn kernel_version(&self) -> io::Result<String> {
        fs::read_to_string(self.kernel.join("version"))
    }

    /// The path of QEMU.
    pub fn emulator(&self) -> PathBuf {
        self.tools.join("usr/bin/qemu-system-x86_64")
    }

    /// Gives a command that runs the [`emulator`](Self::emulator) all but its CPUs and NICs.
    ///
    /// The guest runs `script` once it has booted. `scratch` must outlive the guest.
    ///
    /// # Errors
    ///
    /// Fails if the packages are incomplete, or the host lacks `modprobe` or `xz`.
    pub fn configure(&self, qemu: &mut Command, scratch: &Path, script: &str) -> io::Result<()> {
        const LIBRARIES: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
        const HOST_FILES: &str =
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";

        let libraries = env::join_paths(LIBRARIES.map(|folder| self.tools.join(folder)));
        qemu.env("LD_LIBRARY_PATH", libraries.map_err(io::Error::other)?);
        qemu.env("QEMU_MODULE_DIR", self.tools.join("usr/lib/x86_64-linux-gnu/qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(self.tools.join(firmware));
        }
        qemu.args("-nodefaults -no-reboot -display none -serial stdio".split(' '));
        qemu.args("-M q35 -accel tcg -m 1536".split(' '));
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off nokaslr"]);
        qemu.args(["-virtfs", HOST_FILES]);
        qemu.arg("-kernel").arg(self.kernel_image()?);
        qemu.arg("-initrd").arg(self.write_initramfs(scratch, script)?);
        Ok(())
    }

    fn kernel_image(&self) -> io::Result<PathBuf> {
        let version = self.kernel_version()?;
        [format!("boot/vmlinuz-{version}"), format!("lib/modules/{version}/vmlinuz")]
            .map(|place| self.kernel.join(place))
            .into_iter()
            .find(|image| image.is_file())
            .ok_or_else(|| io::Error::other("the guest's kernel has no image"))
    }

    /// Packs busybox, the scripts, and the modules that are needed to reach the host's files.
    fn write_initramfs(&self, scratch: &Path, script: &str) -> io::Result<PathBuf> {
        let root = scratch.join("root");
        fs::create_dir_all(root.join("early"))?;
        fs::copy(self.tools.join("bin/busybox"), root.join("busybox"))?;
        fs::write(root.join("init"), include_str!("qemu/init.sh"))?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
        fs::write(root.join("script"), script)?;
        fs::write(root.join("kernel"), self.kernel.as_os_str().as_encoded_bytes())?;

        let mut modprobe = Command::new("modprobe");
        modprobe.env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default()));
        modprobe.arg("--dirname").arg(&self.kernel);
        modprobe.args(["--set-version", &self.kernel_version()?]);
        modprobe.args(["--config=/dev/null", "--show-depends", "--all"]);
        let order = read_output(modprobe.args(["virtio_pci", "9pnet_virtio", "9p"]))?;
        let modules = order.lines().filter_map(|line| line.strip_prefix("insmod "));
        // `init.sh` loads the modules in the order of their file names.
        for (index, module) in modules.enumerate() {
            let mut xz = Command::new("xz");
            xz.args(["--decompress", "--stdout", "--force", module.trim()]);
            read_output(xz.stdout(File::create(root.join(format!("early/{index:02}.ko")))?))?;
        }

        let pack = "./busybox find . | ./busybox cpio -o -H newc > ../initramfs";
        read_output(Command::new("sh").args(["-ec", pack]).current_dir(root))?;
        Ok(scratch.join("initramfs"))
    }
}

/// A running QEMU, with its guest's serial console. Dropping it ends QEMU.
#[derive(Debug)]
pub struct Console {
    qemu: Child,
    lines: Receiver<Vec<u8>>,
}

impl Console {
    /// Starts a command that [`Machine::configure`] has prepared.
    ///
    /// # Errors
    ///
    /// Fails if the program cannot be started.
    pub fn start(qemu: &mut Command) -> io::Result<Self> {
        let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(qemu.stdout.take().expect("the output is piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { qemu, lines })
    }

    /// The guest's next line, or `None` if the guest has ended or stays silent for `timeout`.
    pub fn read_line(&self, timeout: Duration) -> Option<String> {
        let line = self.lines.recv_timeout(timeout).ok()?;
        Some(String::from_utf8_lossy(&line).trim_end().into())
    }

    /// Types a line on the console.
    ///
    /// # Errors
    ///
    /// Fails if QEMU has ended.
    pub fn write_line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.qemu.stdin.as_mut().expect("the input is piped"), "{line}")
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        _ = self.qemu.kill();
        _ = self.qemu.wait();
    }
}

fn read_output(command: &mut Command) -> io::Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        let reason = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{command:?} failed: {}", reason.trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
