//! Opening files without waiting for the disk, so that a worker's own thread can do it.

use std::{fs::File, io, os::fd::AsFd, path::Path};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fstatfs, openat2},
    io::Errno,
};

/// The magic numbers of ext4, XFS, Btrfs, tmpfs, overlayfs, F2FS, ZFS, SquashFS, EROFS and bcachefs.
/// On others, such as NFS and FUSE, opening a file or asking for its size may wait for a server.
const LOCAL: [u32; 10] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x794c_7630,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0x7371_7368,
    0xe0f5_e1e2,
    0xca45_1a4e,
];

/// How far a look-up may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// Only to the kernel's caches. Anything else fails with `WouldBlock`.
    Memory,
    Disk,
}

pub(super) fn is_local(folder: impl AsFd) -> bool {
    fstatfs(folder).is_ok_and(|system| LOCAL.contains(&(system.f_type as u32)))
}

/// Opens a path whose every name the kernel has cached. The only other error is `NotFound`.
pub(super) fn open_cached(
    folder: impl AsFd,
    path: &Path,
    flags: OFlags,
    resolve: ResolveFlags,
) -> io::Result<File> {
    let resolve = resolve | ResolveFlags::CACHED | ResolveFlags::NO_MAGICLINKS;
    match openat2(folder, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
        Ok(file) => Ok(file.into()),
        Err(Errno::NOENT) => Err(io::ErrorKind::NotFound.into()),
        Err(_) => Err(io::ErrorKind::WouldBlock.into()),
    }
}
