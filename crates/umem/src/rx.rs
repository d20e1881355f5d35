//! The receive and fill rings.

use std::{fmt, ops::Range, sync::Arc};

use crate::memory::{Loans, Memory, Span, prefetch};

/// The receiving half of a queue.
pub struct Rx {
    // The socket can outlive the mapping, through a `Socket` or an `XSKMAP`. That is safe in any
    // drop order, because the kernel pins the pages and reaches them without our mapping.
    ring: Box<dyn RxRing>,
    memory: Arc<Memory>,
    loans: Loans,
    /// The frames of the current batch.
    held: Vec<Span>,
    /// Frames on their way to the fill ring.
    spare: Vec<u32>,
    total: usize,
    received: u64,
    system_calls: u64,
}

impl Rx {
    pub(crate) fn new(ring: Box<dyn RxRing>, memory: Arc<Memory>, frames: Range<u32>) -> Self {
        let mut rx = Self {
            ring,
            memory,
            loans: Loans::new(frames.clone()),
            held: Vec::with_capacity(frames.len()),
            total: frames.len(),
            spare: frames.collect(),
            received: 0,
            system_calls: 0,
        };
        rx.refill();
        rx
    }

    /// Borrows up to `max` received frames, oldest first.
    #[inline]
    pub fn receive(&mut self, max: usize) -> Batch<'_> {
        // A forgotten batch leaves its frames here.
        self.recycle();
        self.ring.consume(max.min(self.total), &mut self.held);
        self.held.retain_mut(|span| {
            if !self.memory.within_a_frame(*span) {
                span.len = 0;
            }
            let position = self.received;
            self.received += 1;
            self.loans.end(self.memory.index_of(span.offset), position)
        });
        Batch { rx: self }
    }

    /// Whether a frame is waiting. This only reads memory.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        self.ring.is_ready()
    }

    /// Wakes a driver that ran out of frames and asked for it.
    ///
    /// Call this before sleeping, unless [`Layout::rx_reserve`](crate::Layout::rx_reserve) means
    /// that the driver cannot run out.
    #[inline]
    pub fn wake_driver(&mut self) {
        self.system_calls += u64::from(self.ring.wake());
    }

    /// The descriptors ever taken off the receive ring, including any that were invalid.
    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The descriptors on the receive ring now. This only reads memory.
    pub fn waiting(&mut self) -> usize {
        self.ring.waiting()
    }

    /// The system calls ever made to wake the driver, by [`wake_driver`](Self::wake_driver) or on
    /// returning frames.
    pub fn system_calls(&self) -> u64 {
        self.system_calls
    }

    /// All frames for receiving, wherever they are: the layout's `rx_ring` and `rx_reserve`.
    pub fn total(&self) -> usize {
        self.total
    }

    /// Frames that are with the kernel or on their way there: all of them, between batches.
    pub fn in_service(&self) -> usize {
        self.loans.count() + self.spare.len()
    }

    #[inline]
    fn recycle(&mut self) {
        if self.held.is_empty() && self.spare.is_empty() {
            return;
        }
        let indexes = self.held.drain(..).map(|span| self.memory.index_of(span.offset));
        self.spare.extend(indexes);
        self.refill();
    }

    fn refill(&mut self) {
        let next_position = self.received + self.ring.waiting() as u64;
        let filled = self.ring.fill(&self.spare);
        for index in self.spare.drain(..filled) {
            self.loans.lend(index, next_position);
        }
        self.wake_driver();
    }
}

impl fmt::Debug for Rx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rx({} frames)", self.total)
    }
}

/// Received frames, lent until the batch is dropped.
#[derive(Debug)]
pub struct Batch<'a> {
    rx: &'a mut Rx,
}

impl Batch<'_> {
    /// The bytes of each frame.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        // SAFETY: the kernel gave these frames back, and gets them again only after this borrow.
        let bytes = |span: &Span| unsafe { self.rx.memory.get(*span) };
        // The ring cycles through more memory than a core caches, so fetch one frame ahead.
        self.rx.held.iter().enumerate().map(move |(index, span)| {
            if let Some(next) = self.rx.held.get(index + 1) {
                prefetch(bytes(next));
            }
            bytes(span)
        })
    }

    /// The number of frames.
    #[inline]
    pub fn len(&self) -> usize {
        self.rx.held.len()
    }

    /// Whether nothing had arrived.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rx.held.is_empty()
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.rx.recycle();
    }
}

/// The far side of an [`Rx`].
///
/// # Safety
///
/// [`Batch`] makes slices of the frames that `consume` returns, so an implementation must:
///
/// - touch a frame only from when `fill` accepts it until `consume` next returns it;
/// - accept no more frames than `fill` says;
/// - return descriptors in order, and count in `waiting` all that it has queued.
///
/// A descriptor that is out of range, or that was queued before `fill` accepted its frame, does
/// not count as returning a frame. [`Rx`] ignores it.
pub(crate) unsafe trait RxRing: Send {
    /// Puts the first of these frames on the fill ring, and returns how many.
    fn fill(&mut self, indexes: &[u32]) -> usize;
    /// Appends up to `max` received frames.
    fn consume(&mut self, max: usize, spans: &mut Vec<Span>);
    fn is_ready(&mut self) -> bool;
    /// The descriptors that `consume` has yet to return.
    fn waiting(&mut self) -> usize;
    /// Answers the fill ring's need-wakeup flag, and says whether it was set.
    fn wake(&mut self) -> bool;
}
