//! Mappings of the memory that is shared with the kernel: the frames, and the rings.

use std::{
    io,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of addresses, which is unmapped on drop.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory for frames.
    ///
    /// The mapping is shared because the kernel pins its pages. After a `fork`, a write to a private
    /// mapping could go to a copy of the page, which the device would never see.
    pub(super) fn anonymous(len: usize, huge_pages: bool) -> io::Result<Self> {
        let mut flags = MapFlags::SHARED | MapFlags::POPULATE;
        flags.set(MapFlags::HUGETLB, huge_pages);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, ACCESS, flags) }?;
        let mapping = Self::new(start.cast(), len)?;
        exclude_from_dumps(mapping.start, len)?;
        Ok(mapping)
    }

    /// The ring that `socket` keeps at the offset `page`.
    pub(super) fn of_socket(socket: BorrowedFd<'_>, page: u64, len: usize) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len, ACCESS, flags, socket, page) }?;
        Self::new(start.cast(), len)
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        Ok(Self { start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whoever used its start has kept `self` meanwhile.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Keeps frames out of core dumps, since in zero-copy they hold other programs' packets too.
pub(super) fn exclude_from_dumps(start: NonNull<u8>, len: usize) -> io::Result<()> {
    // SAFETY: this advice changes neither the contents of any memory nor the access to it.
    Ok(unsafe { madvise(start.as_ptr().cast(), len, Advice::LinuxDontDump) }?)
}
