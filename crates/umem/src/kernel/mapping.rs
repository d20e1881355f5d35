//! Memory that is shared with the kernel: the frames, and a ring.

use std::{
    io,
    marker::PhantomData,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::atomic::{AtomicU32, Ordering},
};

use rustix::{
    mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap},
    net::xdp::XdpRingOffset,
};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const XDP_RING_NEED_WAKEUP: u32 = 1;

pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory. It is shared, so that a `fork` does not part us from the pinned pages.
    pub(super) fn anonymous(len: usize, huge_pages: bool) -> io::Result<Self> {
        let mut flags = MapFlags::SHARED | MapFlags::POPULATE;
        flags.set(MapFlags::HUGETLB, huge_pages);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, ACCESS, flags) }?;
        let mapping = Self::new(start.cast(), len)?;
        exclude_from_dumps(mapping.start, len)?;
        Ok(mapping)
    }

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

/// One of a socket's four rings. We are either its producer or its consumer, and the kernel the other.
pub(super) struct Ring<Entry> {
    mapping: Mapping,
    offsets: XdpRingOffset,
    size: u32,
    entry: PhantomData<Entry>,
}

impl<Entry: Copy> Ring<Entry> {
    /// # Safety
    ///
    /// The ring at `page` has these offsets, and `size` entries of this type. Any bytes make one.
    pub(super) unsafe fn map(
        socket: BorrowedFd<'_>,
        page: u64,
        offsets: XdpRingOffset,
        size: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + size as usize * size_of::<Entry>();
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len, ACCESS, flags, socket, page) }?;
        Ok(Self { mapping: Mapping::new(start.cast(), len)?, offsets, size, entry: PhantomData })
    }

    /// The entries that have been produced and not consumed.
    #[inline]
    pub(super) fn len(&self) -> usize {
        let [producer, consumer] = [self.offsets.producer, self.offsets.consumer]
            .map(|offset| self.word(offset).load(Ordering::Acquire));
        producer.wrapping_sub(consumer).min(self.size) as usize
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        self.size as usize - self.len()
    }

    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        let flags = self.offsets.flags.map(|offset| self.word(offset).load(Ordering::Relaxed));
        flags.is_none_or(|flags| flags & XDP_RING_NEED_WAKEUP != 0)
    }

    /// Adds the entries that fit, all in one step, and returns how many.
    #[inline]
    pub(super) fn produce(&mut self, entries: impl Iterator<Item = Entry>) -> usize {
        let producer = self.word(self.offsets.producer);
        let (first, mut count) = (producer.load(Ordering::Relaxed), 0);
        for entry in entries.take(self.room()) {
            // SAFETY: the kernel does not read a free slot until the producer's position passes it.
            unsafe { self.slot(first.wrapping_add(count)).write(entry) };
            count += 1;
        }
        producer.store(first.wrapping_add(count), Ordering::Release);
        count as usize
    }

    /// Takes up to `max` entries.
    #[inline]
    pub(super) fn consume(&mut self, max: usize, mut each: impl FnMut(Entry)) {
        let consumer = self.word(self.offsets.consumer);
        let (first, count) = (consumer.load(Ordering::Relaxed), self.len().min(max) as u32);
        for index in 0..count {
            // SAFETY: the kernel has written the slot, and leaves it until our position passes it.
            each(unsafe { self.slot(first.wrapping_add(index)).read() });
        }
        consumer.store(first.wrapping_add(count), Ordering::Release);
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel gave the offset of an aligned word, which both sides access whole.
        unsafe { self.mapping.start.add(offset as usize).cast().as_ref() }
    }

    #[inline]
    fn slot(&self, position: u32) -> *mut Entry {
        let entries = self.mapping.start.as_ptr().wrapping_add(self.offsets.desc as usize);
        entries.cast::<Entry>().wrapping_add((position & (self.size - 1)) as usize)
    }
}
