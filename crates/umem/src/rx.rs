//! The receive and fill rings.

use std::{fmt, ops::Range, sync::Arc};

use crate::memory::{Loans, Memory, Span, prefetch};

/// The receiving half of a queue.
pub struct Rx {
    // Declared first, so that the socket closes before its memory is unmapped.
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
        self.received += self.held.len() as u64;
        let (memory, loans) = (&self.memory, &mut self.loans);
        self.held.retain_mut(|span| {
            if !memory.within_a_frame(*span) {
                span.len = 0;
            }
            loans.end(memory.index_of(span.offset))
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

    /// The frames ever taken off the ring.
    #[doc(hidden)]
    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The frames on the ring.
    #[doc(hidden)]
    pub fn waiting(&mut self) -> usize {
        self.ring.waiting()
    }

    /// The system calls ever made to wake the driver.
    #[doc(hidden)]
    pub fn system_calls(&self) -> u64 {
        self.system_calls
    }

    /// All frames, wherever they are.
    #[doc(hidden)]
    pub fn total(&self) -> usize {
        self.total
    }

    /// Frames that are with the kernel or on their way there: all of them, between batches.
    #[doc(hidden)]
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
        let filled = self.ring.fill(&self.spare);
        for index in self.spare.drain(..filled) {
            self.loans.lend(index);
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

/// The far side of an [`Rx`]. It writes a frame from `fill` until `consume` returns it.
pub(crate) trait RxRing: Send {
    /// Puts the first of these frames on the fill ring, and returns how many.
    fn fill(&mut self, indexes: &[u32]) -> usize;
    /// Appends up to `max` received frames.
    fn consume(&mut self, max: usize, spans: &mut Vec<Span>);
    fn is_ready(&mut self) -> bool;
    fn waiting(&mut self) -> usize;
    /// Answers the fill ring's need-wakeup flag, and says whether it was set.
    fn wake(&mut self) -> bool;
}
