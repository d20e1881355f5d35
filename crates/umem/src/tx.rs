//! The transmit and completion rings.

use std::{fmt, io, ops::Range, sync::Arc};

use crate::{
    Frame, FrameError, Pool, Rejected,
    memory::{Loans, Memory, Span},
};

/// The sending half of a queue.
pub struct Tx {
    // Declared first, so that the socket closes before its memory is unmapped.
    ring: Box<dyn TxRing>,
    pool: Pool,
    loans: Loans,
    /// Submitted, but not yet on the ring.
    staged: Vec<Span>,
    completed: Vec<u32>,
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
                self.loans.lend(self.pool.index_of(span.offset));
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
            let published = self.ring.publish(&self.staged);
            self.staged.drain(..published);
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
        if before == self.staged.len() {
            return 0;
        }
        self.ring.complete(&mut self.completed);
        for offset in self.completed.drain(..) {
            let index = self.pool.index_of(offset);
            if self.loans.end(index) {
                self.pool.restore(index);
            }
        }
        before - self.loans.count()
    }

    /// The frames that can be submitted before the ring is full.
    #[inline]
    pub fn room(&self) -> usize {
        self.ring_size - self.loans.count()
    }

    /// Frames submitted and not yet reclaimed.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.loans.count()
    }

    /// Frames submitted since the last kick.
    #[doc(hidden)]
    #[inline]
    pub fn unkicked(&self) -> usize {
        self.staged.len()
    }

    /// Frames submitted that the kernel has not yet picked up.
    #[doc(hidden)]
    #[inline]
    pub fn unsent(&mut self) -> usize {
        self.staged.len() + self.ring.unsent()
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

/// The far side of a [`Tx`]. It reads a span from `publish` until `complete` returns it.
pub(crate) trait TxRing: Send {
    /// Puts the first of `spans` on the ring, and returns how many.
    fn publish(&mut self, spans: &[Span]) -> usize;
    fn wake(&mut self) -> io::Result<Wake>;
    /// Appends the offsets of finished frames.
    fn complete(&mut self, offsets: &mut Vec<u32>);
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
