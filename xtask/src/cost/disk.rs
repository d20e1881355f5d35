//! The programs and files of a run. The host has them in a folder, and the guest on ext4.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use qxdp_lab::write_random_file;

use crate::shell::Run;

pub(super) const FILE_MIB: u64 = 32;
pub(super) const SMALL_BYTES: u64 = 1024;

pub(super) struct Disk {
    pub(super) folder: PathBuf,
    pub(super) image: PathBuf,
}

impl Disk {
    /// The programs are copied, so that a build during the run changes nothing.
    pub(super) fn new(scratch: &Path, qxdp: &Path, perf: &Path) -> Result<Self> {
        let (folder, image) = (scratch.join("disk"), scratch.join("disk.img"));
        fs::create_dir_all(folder.join("www"))?;
        fs::create_dir(folder.join("tmp"))?;
        fs::set_permissions(folder.join("www"), fs::Permissions::from_mode(0o755))?;
        fs::copy(qxdp, folder.join("qxdp"))?;
        fs::copy(perf, folder.join("qxdp-perf"))?;
        write_random_file(&folder.join("www/file"), FILE_MIB << 20)?;
        write_random_file(&folder.join("www/small"), SMALL_BYTES)?;
        for line in [
            "ecparam -name prime256v1 -genkey -noout -out key.pem",
            "req -x509 -key key.pem -days 3650 -subj /CN=localhost -out cert.pem",
        ] {
            Command::new("openssl").args(line.split(' ')).current_dir(&folder).run()?;
        }

        fs::File::create(&image)?.set_len(1 << 30)?;
        // A journal, or tables that are filled in later, would add work in the background.
        let flags = "-q -t ext4 -b 4096 -O ^has_journal -E lazy_itable_init=0 -d";
        Command::new("mke2fs").args(flags.split(' ')).args([&folder, &image]).run_aside()?;
        Ok(Self { folder, image })
    }
}
