//! A BPF file system that only one thread sees.

use std::{fs, path::PathBuf};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::sys;

/// Is seen by the thread that made it, and by the threads and programs that it starts afterwards.
#[derive(Debug)]
pub struct BpfFs(PathBuf);

impl BpfFs {
    /// Mounts one at `folder`, which must not exist yet.
    pub fn new(folder: PathBuf) -> Self {
        sys::make_mounts_private().expect("cannot make a mount namespace: run as root");
        fs::create_dir(&folder).expect("cannot make the folder");
        mount("bpf", &folder, "bpf", MountFlags::empty(), None).expect("cannot mount bpf");
        Self(folder)
    }
}

impl Drop for BpfFs {
    fn drop(&mut self) {
        _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
