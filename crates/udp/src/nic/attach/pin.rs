//! Pins our program for the owner of a hook to call.

use std::{
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use crate::{
    error::Error,
    nic::program::{NextProgram, Program, Slots},
    sys,
};

const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

/// Dropping this unpins. A copy that is still called passes everything, since it has no sockets.
pub(crate) struct Pins(Vec<(PathBuf, Slots)>);

impl Pins {
    /// Makes the folder. Only in a BPF file system can no file of the user's be in the way.
    pub(crate) fn prepare(folder: &Path) -> Result<(), Error> {
        let existing = folder.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
        if existing.is_none_or(|system| system.f_type as u32 != BPF_FS_MAGIC) {
            return Err(Error::Invalid(format!(
                "cannot pin the program in {folder:?}, which is not in a BPF file system: use a \
                 folder in /sys/fs/bpf, after `mount -t bpf bpf /sys/fs/bpf` if need be"
            )));
        }
        fs::create_dir_all(folder).map_err(Error::system("make the folder for the pinned program"))
    }

    /// A program can call only one that agrees with it about frags, so there is one of each kind.
    pub(super) fn new(
        folder: &Path,
        nic: &str,
        program: &Program,
        next: Option<&NextProgram>,
    ) -> io::Result<Self> {
        let mut pins = Self(Vec::new());
        for (frags, suffix) in [(false, ""), (true, "_frags")] {
            // That file system allows no dot in a name.
            let path = folder.join(nic.replace('.', "_") + suffix);
            // A process that was killed has left its own.
            _ = fs::remove_file(&path);
            if next.is_some_and(|next| next.frags != frags) {
                continue;
            }
            let slots = Slots::new(0, frags)?;
            slots.set_next(next)?;
            sys::pin(program.load(&slots)?.as_fd(), &path)?;
            tracing::info!(interface = nic, "the XDP program is pinned at {path:?}");
            pins.0.push((path, slots));
        }
        Ok(pins)
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        for (path, _) in &self.0 {
            _ = fs::remove_file(path);
        }
    }
}
