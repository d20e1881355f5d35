//! The block of memory that frames are cut from, and the record of who holds which.

use std::{any::Any, cell::UnsafeCell, ops::Range, ptr::NonNull, slice};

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
}

pub(crate) struct Memory {
    base: NonNull<u8>,
    len: usize,
    frame_size: u32,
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

    pub(crate) fn on_heap(frames: u32, frame_size: u32) -> Self {
        struct Block(Vec<UnsafeCell<u8>>);
        // SAFETY: a `Block` is only ever dropped.
        unsafe impl Sync for Block {}

        let len = frames as usize * frame_size as usize;
        let block = Block((0..len).map(|_| UnsafeCell::new(0)).collect());
        let base = NonNull::from(&block.0[..]).cast();
        // SAFETY: the cells are initialised and writable, and moving the vector leaves them put.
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

    #[inline]
    pub(crate) fn index_of(&self, offset: u32) -> u32 {
        offset >> self.frame_size.trailing_zeros()
    }

    /// Whether `span` stays inside one frame.
    #[inline]
    pub(crate) fn within_a_frame(&self, span: Span) -> bool {
        span.len <= self.frame_size - (span.offset & (self.frame_size - 1))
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

/// Which frames a ring holds, so that a driver which returns one twice does not make two owners.
///
/// Entries of the ring that returns frames are numbered from 0 by their *position*. An entry that
/// was on that ring before a loan began is a repeat from an earlier loan, and does not end it.
pub(crate) struct Loans {
    first: u32,
    /// For each frame, the first position that can return it.
    due_from: Box<[u64]>,
    count: usize,
}

impl Loans {
    const NOT_LENT: u64 = u64::MAX;

    pub(crate) fn new(frames: Range<u32>) -> Self {
        Self { first: frames.start, due_from: vec![Self::NOT_LENT; frames.len()].into(), count: 0 }
    }

    /// `next_position` is that of the returning ring's next entry, read before the frame left.
    #[inline]
    pub(crate) fn lend(&mut self, index: u32, next_position: u64) {
        self.due_from[(index - self.first) as usize] = next_position;
        self.count += 1;
    }

    /// Ends a loan, or returns false if there is none that the entry at `position` can end.
    #[inline]
    pub(crate) fn end(&mut self, index: u32, position: u64) -> bool {
        match self.due_from.get_mut(index.wrapping_sub(self.first) as usize) {
            Some(due_from) if position >= *due_from => {
                *due_from = Self::NOT_LENT;
                self.count -= 1;
                true
            }
            _ => false,
        }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count
    }
}
