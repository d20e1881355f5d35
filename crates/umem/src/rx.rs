//! The receive and fill rings.

mod chains;

use std::{fmt, iter, sync::Arc};

use crate::{
    layout::Layout,
    loans::Loans,
    memory::{Memory, Span, prefetch},
    packet::{JoinBuffer, Packet},
};
use chains::Chains;

/// The receiving half of a queue.
///
/// All of its frames are with the kernel, apart from those that a [`Batch`] has borrowed.
pub struct Rx {
    // The socket can outlive the mapping, through a `Socket` or an `XSKMAP`. That is safe in any
    // drop order, because the kernel pins the pages and reaches them without our mapping.
    ring: Box<dyn RxRing>,
    memory: Arc<Memory>,
    loans: Loans,
    /// The frames of the current batch.
    held: Vec<Span>,
    /// The indexes of frames on their way to the fill ring.
    spare: Vec<u32>,
    /// `None` unless the layout has chains.
    chains: Option<Chains>,
    /// Descriptors on their way to `chains`.
    arrivals: Vec<Span>,
    join_buffer: JoinBuffer,
    total: usize,
    /// The descriptors ever taken off the receive ring, which is the position of the next one.
    received: u64,
    system_calls: u64,
}

impl Rx {
    pub(crate) fn new(ring: Box<dyn RxRing>, memory: Arc<Memory>, layout: Layout) -> Self {
        let frames = layout.rx_range();
        let mut rx = Self {
            ring,
            memory,
            loans: Loans::new(frames.clone()),
            held: Vec::with_capacity(frames.len()),
            total: frames.len(),
            chains: layout.chains.then(Chains::new),
            arrivals: Vec::with_capacity(if layout.chains { frames.len() } else { 0 }),
            join_buffer: JoinBuffer::new(layout),
            spare: frames.collect(),
            received: 0,
            system_calls: 0,
        };
        rx.refill();
        rx
    }

    /// Borrows up to `max` received packets, oldest first. A chain comes whole, in one batch.
    #[inline]
    pub fn receive(&mut self, max: usize) -> Batch<'_> {
        // A batch that was given to `mem::forget` has not returned its frames.
        self.recycle();
        if self.chains.is_some() {
            self.gather(max);
            return Batch { rx: self };
        }
        self.ring.consume(max.min(self.total), &mut self.held);
        // A descriptor that ends no loan comes from a faulty driver, and its frame is not ours.
        self.held.retain_mut(|span| {
            self.memory.confine(span);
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
    #[doc(hidden)]
    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The descriptors on the receive ring now. This only reads memory.
    #[doc(hidden)]
    pub fn waiting(&mut self) -> usize {
        self.ring.waiting()
    }

    /// The system calls ever made to wake the driver, by [`wake_driver`](Self::wake_driver) or on
    /// returning frames.
    #[doc(hidden)]
    pub fn system_calls(&self) -> u64 {
        self.system_calls
    }

    /// All frames for receiving, wherever they are: the layout's `rx_ring` and `rx_reserve`.
    #[doc(hidden)]
    pub fn total(&self) -> usize {
        self.total
    }

    /// Frames that are with the kernel or on their way there, or that wait for the end of their
    /// chain: all of them, between batches.
    #[doc(hidden)]
    pub fn in_service(&self) -> usize {
        self.loans.count() + self.spare.len() + self.chains.as_ref().map_or(0, Chains::unfinished)
    }

    /// Takes descriptors until `max` packets have ended, or the ring is empty.
    fn gather(&mut self, max: usize) {
        let Some(chains) = &mut self.chains else { return };
        let mut packets_left = max;
        // A driver that never ends its chain must not keep us here, so the descriptors are limited.
        let mut descriptors_left = self.total;
        while packets_left > 0 && descriptors_left > 0 {
            // Each packet has at least one descriptor, so this never takes a packet too many.
            self.ring.consume(packets_left.min(descriptors_left), &mut self.arrivals);
            if self.arrivals.is_empty() {
                return;
            }
            descriptors_left -= self.arrivals.len();
            for mut span in self.arrivals.drain(..) {
                self.memory.confine(&mut span);
                let owns_frame = self.loans.end(self.memory.index_of(span.offset), self.received);
                self.received += 1;
                packets_left -= usize::from(!span.continues);
                let discard = |span: Span| self.spare.push(self.memory.index_of(span.offset));
                chains.push(span, owns_frame, &mut self.held, discard);
            }
        }
    }

    /// Gives the frames of the latest batch back to the kernel.
    #[inline]
    fn recycle(&mut self) {
        if self.held.is_empty() && self.spare.is_empty() {
            return;
        }
        let indexes = self.held.drain(..).map(|span| self.memory.index_of(span.offset));
        self.spare.extend(indexes);
        self.refill();
    }

    /// Puts the spare frames on the fill ring, and records their loans.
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

/// Received packets, lent until the batch is dropped.
#[derive(Debug)]
pub struct Batch<'a> {
    rx: &'a mut Rx,
}

impl Batch<'_> {
    /// The packets, oldest first.
    ///
    /// A chain that was too long, or that a faulty driver has damaged, is an empty packet.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Packet<'_>> {
        let rx = &*self.rx;
        // SAFETY: the kernel gave these frames back, and gets them again only after this borrow.
        let bytes_of = |span: &Span| unsafe { rx.memory.get(*span) };
        let mut rest = &rx.held[..];
        iter::from_fn(move || {
            let first = rest.first()?;
            // A batch holds only whole chains, so a chain's last frame is in it.
            let is_chain = first.continues && rx.chains.is_some();
            let last = if is_chain { rest.iter().position(|span| !span.continues)? } else { 0 };
            let parts = &rest[..=last];
            rest = &rest[last + 1..];
            // The ring cycles through more memory than a core caches, so fetch one frame ahead.
            if let Some(next) = rest.first() {
                prefetch(bytes_of(next));
            }
            if is_chain {
                return Some(rx.join_buffer.join(parts.iter().map(bytes_of)));
            }
            Some(rx.join_buffer.in_place(bytes_of(first)))
        })
    }

    /// The number of frames, which exceeds the number of packets if any came as a chain.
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

/// The receive and fill rings behind an [`Rx`]: the kernel's, or a stand-in for them.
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
    /// Puts up to `max` received frames in `spans`, which is empty.
    fn consume(&mut self, max: usize, spans: &mut Vec<Span>);
    /// Whether `consume` would return anything. This may be cheaper than `waiting`.
    fn is_ready(&mut self) -> bool;
    /// The descriptors that `consume` has yet to return.
    fn waiting(&mut self) -> usize;
    /// Answers the fill ring's need-wakeup flag, and says whether it was set.
    fn wake(&mut self) -> bool;
}
