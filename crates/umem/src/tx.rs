//! The transmit and completion rings.

use std::{fmt, io, sync::Arc};

use crate::{
    layout::Layout,
    memory::{Loans, Memory, Span},
    pool::{Frame, FrameError, Pool, Rejected},
};

/// The sending half of a queue.
pub struct Tx {
    // The socket can outlive the mapping, through a `Socket` or an `XSKMAP`. That is safe in any
    // drop order, because the kernel pins the pages and reaches them without our mapping.
    ring: Box<dyn TxRing>,
    pool: Pool,
    loans: Loans,
    /// Submitted, but not yet on the ring.
    staged: Vec<Span>,
    completed: Vec<u32>,
    /// The entries ever taken off the completion ring.
    completions: u64,
    ring_size: usize,
}

impl Tx {
    pub(crate) fn new(
        ring: Box<dyn TxRing>,
        memory: Arc<Memory>,
        layout: Layout,
        offloads: bool,
    ) -> Self {
        let ring_size = layout.tx_ring as usize;
        Self {
            ring,
            pool: Pool::new(memory, layout, offloads),
            loans: Loans::new(layout.tx_range()),
            staged: Vec::with_capacity(ring_size),
            completed: Vec::with_capacity(ring_size),
            completions: 0,
            ring_size,
        }
    }

    /// The pool, which builds and reads this half's frames.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Takes an empty frame. `None` is back-pressure: [`reclaim`](Self::reclaim) and try again.
    #[inline]
    pub fn take(&mut self) -> Option<Frame> {
        self.pool.take()
    }

    /// Takes room for a link-layer frame of `len` bytes: one frame, or a chain of them.
    ///
    /// `None` is back-pressure too, unless `len` needs more than [`Pool::longest_chain`] frames.
    #[inline]
    pub fn take_for(&mut self, len: usize) -> Option<Frame> {
        match self.pool.frames_for(len) {
            1 => self.pool.take(),
            frames => self.pool.take_chain(frames),
        }
    }

    /// Puts a frame back unsent.
    #[inline]
    pub fn put(&mut self, frame: Frame) -> Result<(), Rejected> {
        match self.pool.span(&frame) {
            Ok(_) => {
                for part in self.pool.parts(&frame) {
                    self.pool.restore(self.pool.index_of(part.offset));
                }
            }
            Err(reason) => return Err(Rejected { frame, reason }),
        }
        Ok(())
    }

    /// Gives a frame up, to leave on the next [`kick`](Self::kick).
    ///
    /// A chain is accepted whole or not at all. Its unused frames go back to the pool.
    #[inline]
    pub fn submit(&mut self, frame: Frame) -> Result<(), Rejected> {
        let reason = match self.pool.span(&frame) {
            Err(reason) => reason,
            Ok(_) if frame.is_empty() => FrameError::Empty,
            Ok(_) if frame.frames() > 1 => return self.submit_chain(frame),
            Ok(_) if self.room() == 0 => FrameError::RingFull,
            Ok(span) => {
                self.staged.push(span);
                return Ok(());
            }
        };
        Err(Rejected { frame, reason })
    }

    /// Sends what has been submitted, for as long as the device takes frames.
    ///
    /// An error means that the device is down or gone. The frames stay queued.
    pub fn kick(&mut self) -> io::Result<Kick> {
        let mut kick = Kick::default();
        loop {
            self.publish();
            let before = self.ring.unsent();
            let wake = self.ring.wake()?;
            kick.system_calls += u32::from(wake != Wake::Needless);
            kick.dropped += u32::from(wake == Wake::Dropped);
            if wake != Wake::Again || self.ring.unsent() >= before {
                return Ok(kick);
            }
        }
    }

    /// Moves the frames that the kernel has finished with to the pool, and counts them.
    #[inline]
    pub fn reclaim(&mut self) -> usize {
        let before = self.loans.count();
        if before == 0 {
            return 0;
        }
        self.ring.complete(&mut self.completed);
        for offset in self.completed.drain(..) {
            let index = self.pool.index_of(offset);
            if self.loans.end(index, self.completions) {
                self.pool.restore(index);
            }
            self.completions += 1;
        }
        before - self.loans.count()
    }

    /// The frames that can be submitted before the ring is full.
    #[inline]
    pub fn room(&self) -> usize {
        self.ring_size - self.in_flight()
    }

    /// Frames submitted and not yet reclaimed.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.staged.len() + self.loans.count()
    }

    /// Frames submitted since the last [`kick`](Self::kick), which the kernel cannot see yet.
    #[inline]
    pub fn unkicked(&self) -> usize {
        self.staged.len()
    }

    /// Frames submitted that the kernel has not yet picked up. While there are any, it may need
    /// another [`kick`](Self::kick).
    #[inline]
    pub fn unsent(&mut self) -> usize {
        self.staged.len() + self.ring.unsent()
    }

    /// `chain` is ours, and not empty.
    fn submit_chain(&mut self, chain: Frame) -> Result<(), Rejected> {
        if self.room() < self.pool.frames_for(chain.len()) {
            return Err(Rejected { frame: chain, reason: FrameError::RingFull });
        }
        for part in self.pool.parts(&chain) {
            match part.len {
                0 => self.pool.restore(self.pool.index_of(part.offset)),
                _ => self.staged.push(part),
            }
        }
        Ok(())
    }

    fn publish(&mut self) {
        if self.staged.is_empty() {
            return;
        }
        let next_position = self.completions + self.ring.completed() as u64;
        let published = self.ring.publish(&self.staged);
        for span in self.staged.drain(..published) {
            self.loans.lend(self.pool.index_of(span.offset), next_position);
        }
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tx({:?}, {} in flight)", self.pool, self.in_flight())
    }
}

/// What one [`Tx::kick`] cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kick {
    /// Calls into the kernel.
    pub system_calls: u32,
    /// Frames that the device dropped. They come back like sent ones.
    pub dropped: u32,
}

/// The far side of a [`Tx`].
///
/// # Safety
///
/// The [`Pool`] writes to the frames that `complete` returns, so an implementation must:
///
/// - never write to a frame, and read it only from when `publish` accepts it until `complete` next
///   returns it;
/// - accept no more spans than `publish` says;
/// - return offsets in order, and count in `completed` all that it has queued.
///
/// An offset that is out of range, or that was queued before `publish` accepted its frame, does
/// not count as returning a frame. [`Tx`] ignores it.
pub(crate) unsafe trait TxRing: Send {
    /// Puts the first of `spans` on the ring, and returns how many. It splits no chain.
    fn publish(&mut self, spans: &[Span]) -> usize;
    fn wake(&mut self) -> io::Result<Wake>;
    /// Appends the offsets of finished frames.
    fn complete(&mut self, offsets: &mut Vec<u32>);
    /// The offsets that `complete` has yet to return.
    fn completed(&mut self) -> usize;
    /// The published frames that the device has not picked up.
    fn unsent(&mut self) -> usize;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wake {
    /// The driver is already running.
    Needless,
    Done,
    /// The kernel stopped early: at its budget for one call, or at a full queue.
    Again,
    /// The device dropped one frame. Pressing on at once would only drop more.
    Dropped,
}
