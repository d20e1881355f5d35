//! The transmit and completion rings.

use std::{fmt, io, ops::Range, sync::Arc};

use crate::{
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
        frames: Range<u32>,
        ring_size: u32,
    ) -> Self {
        let ring_size = ring_size as usize;
        Self {
            ring,
            pool: Pool::new(memory, frames.clone()),
            loans: Loans::new(frames),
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

    /// Puts a frame back unsent.
    #[inline]
    pub fn put(&mut self, frame: Frame) -> Result<(), Rejected> {
        match self.pool.span(&frame) {
            Ok(span) => self.pool.restore(self.pool.index_of(span.offset)),
            Err(reason) => return Err(Rejected { frame, reason }),
        }
        Ok(())
    }

    /// Gives a frame up, to leave on the next [`kick`](Self::kick).
    #[inline]
    pub fn submit(&mut self, frame: Frame) -> Result<(), Rejected> {
        let reason = match self.pool.span(&frame) {
            Err(reason) => reason,
            Ok(_) if frame.is_empty() => FrameError::Empty,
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
    /// Puts the first of `spans` on the ring, and returns how many.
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
