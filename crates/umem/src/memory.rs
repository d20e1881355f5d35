//! The block of memory that frames are cut from.

use std::{any::Any, cell::UnsafeCell, ptr::NonNull, slice};

/// Bytes that the kernel keeps free at the start of each frame (`XDP_PACKET_HEADROOM`).
pub(crate) const HEADROOM: u32 = 256;

/// A run of bytes inside one frame, as rings carry it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub(crate) offset: u32,
    pub(crate) len: u32,
    /// The packet goes on in the ring's next entry (`XDP_PKT_CONTD`).
    pub(crate) continues: bool,
}

impl Span {
    /// A span that ends its packet.
    #[inline]
    pub(crate) fn new(offset: u32, len: u32) -> Self {
        Self { offset, len, continues: false }
    }

    /// `spans` without a chain whose end is missing, which no ring may be given.
    #[inline]
    pub(crate) fn whole_packets(spans: &[Self]) -> &[Self] {
        match spans.iter().rposition(|span| !span.continues) {
            Some(last) => &spans[..=last],
            None => &[],
        }
    }
}

/// The UMEM: all frames of one queue, which both of its halves and the kernel share.
///
/// It checks bounds, but does not know who owns a frame. That is for callers to prove.
pub(crate) struct Memory {
    base: NonNull<u8>,
    len: usize,
    /// A power of two, so that a shift and a mask can stand in for a division.
    frame_size: u32,
    /// Keeps the bytes mapped or allocated.
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the pointer is to plain bytes, and callers of `get` and `get_mut` prove ownership.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    /// # Safety
    ///
    /// `base` points to `len` initialised, writable bytes that live as long as `owner`.
    pub(crate) unsafe fn new(
        base: NonNull<u8>,
        len: usize,
        frame_size: u32,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { base, len, frame_size, _owner: owner }
    }

    /// Ordinary memory, for queues that have no kernel behind them.
    pub(crate) fn on_heap(frames: u32, frame_size: u32) -> Self {
        struct Block(Vec<UnsafeCell<u8>>);
        // SAFETY: a `Block` is only ever dropped.
        unsafe impl Sync for Block {}

        let len = frames as usize * frame_size as usize;
        let block = Block((0..len).map(|_| UnsafeCell::new(0)).collect());
        let base = NonNull::from(&block.0[..]).cast();
        // SAFETY: the cells are initialised and writable, and moving the vector does not move them.
        unsafe { Self::new(base, len, frame_size, Box::new(block)) }
    }

    /// The bytes that a frame can hold.
    #[inline]
    pub(crate) fn capacity(&self) -> u32 {
        self.frame_size - HEADROOM
    }

    /// Where the data of frame `index` starts.
    #[inline]
    pub(crate) fn offset_of(&self, index: u32) -> u32 {
        index * self.frame_size + HEADROOM
    }

    /// The frame that `offset` lies in.
    #[inline]
    pub(crate) fn index_of(&self, offset: u32) -> u32 {
        offset >> self.frame_size.trailing_zeros()
    }

    /// Empties a received span that runs past the end of its frame, into one with another owner.
    #[inline]
    pub(crate) fn confine(&self, span: &mut Span) {
        let room = self.frame_size - (span.offset & (self.frame_size - 1));
        if span.len > room {
            span.len = 0;
        }
    }

    /// # Safety
    ///
    /// Nothing writes to `span` while the slice lives.
    #[inline]
    pub(crate) unsafe fn get(&self, span: Span) -> &[u8] {
        // SAFETY: `start` checks the bounds, and the caller excludes writers.
        unsafe { slice::from_raw_parts(self.start(span), span.len as usize) }
    }

    /// # Safety
    ///
    /// Nothing else reads or writes `span` while the slice lives.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "frames are disjoint, and each has one owner")]
    pub(crate) unsafe fn get_mut(&self, span: Span) -> &mut [u8] {
        // SAFETY: `start` checks the bounds, and the caller excludes all others.
        unsafe { slice::from_raw_parts_mut(self.start(span), span.len as usize) }
    }

    #[inline]
    fn start(&self, span: Span) -> *mut u8 {
        assert!(span.offset as usize + span.len as usize <= self.len);
        self.base.as_ptr().wrapping_add(span.offset as usize)
    }
}

/// Asks the CPU to cache `bytes`, where Rust has a stable way to.
#[inline]
pub(crate) fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: SSE is part of x86-64, and a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
    _ = bytes;
}
