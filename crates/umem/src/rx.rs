//! The receive and fill rings.

mod chains;

use std::{fmt, sync::Arc};

use crate::{
    layout::Layout,
    memory::{Loans, Memory, Span, prefetch},
};
use chains::Chains;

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
    /// `None` unless the layout has chains.
    chains: Option<Chains>,
    /// Descriptors on their way to `chains`.
    arrivals: Vec<Span>,
    total: usize,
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
        // A forgotten batch leaves its frames here.
        self.recycle();
        if self.chains.is_some() {
            self.gather(max);
            return Batch { rx: self };
        }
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

    /// Frames that are with the kernel or on their way there, or that wait for the end of their
    /// chain: all of them, between batches.
    pub fn in_service(&self) -> usize {
        self.loans.count() + self.spare.len() + self.chains.as_ref().map_or(0, Chains::unfinished)
    }

    /// Takes descriptors until `max` packets have ended, or the ring is empty.
    fn gather(&mut self, max: usize) {
        let Self { ring, memory, loans, held, spare, chains, arrivals, received, total, .. } = self;
        let Some(chains) = chains else { return };
        let (mut packets, mut allowance) = (max, *total);
        // Each packet has at least one descriptor, so no round takes too many.
        while packets > 0 && allowance > 0 {
            ring.consume(packets.min(allowance), arrivals);
            if arrivals.is_empty() {
                return;
            }
            allowance -= arrivals.len();
            for mut span in arrivals.drain(..) {
                if !memory.within_a_frame(span) {
                    span.len = 0;
                }
                let owns = loans.end(memory.index_of(span.offset), *received);
                *received += 1;
                packets -= usize::from(!span.continues);
                chains.push(span, owns, held, |span| spare.push(memory.index_of(span.offset)));
            }
        }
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
    /// The bytes of each frame. With [`Layout::chains`], a frame may be only a part of a packet.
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

    /// Lends each packet to `each` as one slice: in place, or as a copy if it came in a chain.
    ///
    /// A chain that was too long, or that a faulty driver has damaged, is an empty packet.
    #[inline]
    pub fn for_each_packet(&mut self, mut each: impl FnMut(&[u8])) {
        let Rx { memory, held, chains, .. } = &mut *self.rx;
        let mut rest = &held[..];
        while let Some((first, later)) = rest.split_first() {
            let packet = match chains {
                Some(chains) if first.continues => {
                    let parts = 1 + later.iter().take_while(|span| span.continues).count();
                    let chain;
                    (chain, rest) = rest.split_at(rest.len().min(parts + 1));
                    // SAFETY: the kernel gave these frames back, and gets them again only after
                    // this borrow.
                    unsafe { chains.join(memory, chain) }
                }
                _ => {
                    rest = later;
                    // SAFETY: as for a chain.
                    unsafe { memory.get(*first) }
                }
            };
            if let Some(next) = rest.first() {
                // SAFETY: as for a chain.
                prefetch(unsafe { memory.get(*next) });
            }
            each(packet);
        }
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
    /// Puts up to `max` received frames in `spans`, which is empty.
    fn consume(&mut self, max: usize, spans: &mut Vec<Span>);
    fn is_ready(&mut self) -> bool;
    /// The descriptors that `consume` has yet to return.
    fn waiting(&mut self) -> usize;
    /// Answers the fill ring's need-wakeup flag, and says whether it was set.
    fn wake(&mut self) -> bool;
}
