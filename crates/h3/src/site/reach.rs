//! Opening files without waiting for the disk, so that a worker's own thread can do it.

use std::{fs::File, io, os::fd::AsFd, path::Path};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fstatfs, openat2},
    io::Errno,
};

const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
/// The magic numbers of local file systems. On others, such as NFS and FUSE, opening a file or
/// asking for its size may wait for a server.
const LOCAL: [u32; 10] = [
    0x0000_ef53, // ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    TMPFS,
    0x794c_7630, // overlayfs
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
    0x7371_7368, // SquashFS
    0xe0f5_e1e2, // EROFS
    0xca45_1a4e, // bcachefs
];

/// How far a look-up may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// Only to the kernel's caches. Anything else fails with `WouldBlock`.
    Memory,
    Disk,
    /// To the disk, and as far as decompressing a sibling to compare it with its file.
    Decoder,
}

pub(super) fn is_local(folder: impl AsFd) -> bool {
    fstatfs(folder).is_ok_and(|system| LOCAL.contains(&(system.f_type as u32)))
}

/// Whether the file system has no disk, and so never cleans a page.
pub(super) fn is_in_memory(file: impl AsFd) -> bool {
    fstatfs(file).is_ok_and(|system| [TMPFS, RAMFS].contains(&(system.f_type as u32)))
}

/// Opens a path whose every name the kernel has cached.
///
/// Fails with `NotFound` if the kernel knows that there is no such file. Any other failure is
/// reported as `WouldBlock`, so that a disk thread tries again and finds the real cause.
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
