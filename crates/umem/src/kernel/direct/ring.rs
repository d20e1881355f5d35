//! One of a socket's four rings, in memory that is shared with the kernel.
//!
//! A ring has one producer and one consumer: we are one, and the kernel is the other. Each side has
//! a position that only it writes, and that counts entries without end, wrapping at 2^32. The slots
//! from the consumer's position up to the producer's belong to the consumer, and the rest to the
//! producer. Storing a position with `Release` hands slots over, along with the frames that they
//! name, and loading the other side's position with `Acquire` takes them.

use std::{
    io,
    marker::PhantomData,
    os::fd::BorrowedFd,
    sync::atomic::{AtomicU32, Ordering},
};

use rustix::net::xdp::XdpRingOffset;

use crate::kernel::mapping::Mapping;

const XDP_RING_NEED_WAKEUP: u32 = 1;

pub(super) struct Ring<Entry> {
    mapping: Mapping,
    /// Where the positions, the flags and the slots lie in the mapping.
    offsets: XdpRingOffset,
    /// The number of slots, which is a power of two.
    size: u32,
    entry: PhantomData<Entry>,
}

impl<Entry: Copy> Ring<Entry> {
    /// # Safety
    ///
    /// The socket's ring at `page` has these offsets, and `size` slots of type `Entry`. Any bytes
    /// make a valid `Entry`.
    pub(super) unsafe fn map(
        socket: BorrowedFd<'_>,
        page: u64,
        offsets: XdpRingOffset,
        size: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + size as usize * size_of::<Entry>();
        let mapping = Mapping::of_socket(socket, page, len)?;
        Ok(Self { mapping, offsets, size, entry: PhantomData })
    }

    /// The entries that have been produced and not consumed.
    #[inline]
    pub(super) fn len(&self) -> usize {
        let producer = self.word(self.offsets.producer).load(Ordering::Acquire);
        let consumer = self.word(self.offsets.consumer).load(Ordering::Acquire);
        producer.wrapping_sub(consumer).min(self.size) as usize
    }

    /// The slots that are free.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.size as usize - self.len()
    }

    /// Whether the kernel needs a system call to look at this ring. Without flags, it always does.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        let Some(flags) = self.offsets.flags else {
            return true;
        };
        self.word(flags).load(Ordering::Relaxed) & XDP_RING_NEED_WAKEUP != 0
    }

    /// Adds the entries that fit, and returns how many. The kernel sees them all at once.
    #[inline]
    pub(super) fn produce(&mut self, entries: impl Iterator<Item = Entry>) -> usize {
        let producer = self.word(self.offsets.producer);
        let first = producer.load(Ordering::Relaxed);
        let mut count = 0;
        for entry in entries.take(self.room()) {
            // SAFETY: the kernel does not read a free slot until the producer's position passes it.
            unsafe { self.slot(first.wrapping_add(count)).write(entry) };
            count += 1;
        }
        producer.store(first.wrapping_add(count), Ordering::Release);
        count as usize
    }

    /// Takes up to `max` entries, oldest first.
    #[inline]
    pub(super) fn consume(&mut self, max: usize, mut each: impl FnMut(Entry)) {
        let count = self.len().min(max) as u32;
        // Polling an empty ring must not write to a cache line that the kernel's core reads.
        if count == 0 {
            return;
        }
        let consumer = self.word(self.offsets.consumer);
        let first = consumer.load(Ordering::Relaxed);
        for index in 0..count {
            // SAFETY: the kernel has written the slot, and leaves it until our position passes it.
            each(unsafe { self.slot(first.wrapping_add(index)).read() });
        }
        consumer.store(first.wrapping_add(count), Ordering::Release);
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel gave the offset of an aligned word, which both sides access whole.
        unsafe { self.mapping.start().add(offset as usize).cast().as_ref() }
    }

    /// The mask keeps the slot inside the mapping, whatever the position is.
    #[inline]
    fn slot(&self, position: u32) -> *mut Entry {
        let slots = self.mapping.start().as_ptr().wrapping_add(self.offsets.desc as usize);
        slots.cast::<Entry>().wrapping_add((position & (self.size - 1)) as usize)
    }
}
