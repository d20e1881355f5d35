//! The transmit and completion rings.

use std::{fmt, io, sync::Arc};

use crate::{
    layout::Layout,
    loans::Loans,
    memory::{Memory, Span},
    pool::{Frame, FrameError, Pool, Rejected},
};

/// The sending half of a queue.
///
/// A frame goes round in four steps: [`take`](Self::take), [`submit`](Self::submit),
/// [`kick`](Self::kick) and [`reclaim`](Self::reclaim). Only the kick makes a system call.
pub struct Tx {
    // The socket can outlive the mapping, through a `Socket` or an `XSKMAP`. That is safe in any
    // drop order, because the kernel pins the pages and reaches them without our mapping.
    ring: Box<dyn TxRing>,
    pool: Pool,
    loans: Loans,
    /// The frames that have been submitted, and are not yet on the ring.
    staged: Vec<Span>,
    /// Room for the offsets that one call takes off the completion ring.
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

    /// Takes room for a link-layer packet of `len` bytes: one empty frame, or a chain of them.
    ///
    /// `None` means that too few frames are free, so [`reclaim`](Self::reclaim) and try again. A
    /// packet that is longer than [`Layout::packet_capacity`] never fits.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Frame> {
        match self.pool.frames_for(len) {
            1 => self.pool.take(),
            frames => self.pool.take_chain(frames),
        }
    }

    /// Puts a frame back unsent.
    ///
    /// # Errors
    ///
    /// The frame is returned with [`FrameError::Foreign`] if it is another pool's.
    #[inline]
    pub fn put(&mut self, frame: Frame) -> Result<(), Rejected> {
        if let Err(reason) = self.pool.span(&frame) {
            return Err(Rejected { frame, reason });
        }
        for part in self.pool.parts(&frame) {
            self.pool.restore(self.pool.index_of(part.offset));
        }
        Ok(())
    }

    /// Gives a frame up, to leave on the next [`kick`](Self::kick).
    ///
    /// A chain is accepted whole or not at all. Its unused frames go back to the pool.
    ///
    /// # Errors
    ///
    /// The frame is returned with [`FrameError::RingFull`] if the ring lacks [`room`](Self::room),
    /// [`FrameError::Empty`] if nothing was written, or [`FrameError::Foreign`].
    #[inline]
    pub fn submit(&mut self, frame: Frame) -> Result<(), Rejected> {
        let span = match self.pool.span(&frame) {
            Ok(span) => span,
            Err(reason) => return Err(Rejected { frame, reason }),
        };
        if frame.is_empty() {
            return Err(Rejected { frame, reason: FrameError::Empty });
        }
        if frame.frames() > 1 {
            return self.submit_chain(frame);
        }
        if self.room() == 0 {
            return Err(Rejected { frame, reason: FrameError::RingFull });
        }
        self.staged.push(span);
        Ok(())
    }

    /// Sends what has been submitted, for as long as the device takes frames.
    ///
    /// # Errors
    ///
    /// The device is down or gone. The frames stay queued.
    pub fn kick(&mut self) -> io::Result<Kick> {
        let mut kick = Kick::default();
        loop {
            self.publish();
            let before = self.ring.unsent();
            let wake = self.ring.wake()?;
            kick.system_calls += u32::from(wake != Wake::Needless);
            kick.dropped += u32::from(wake == Wake::Dropped);
            // Copy mode sends only a few frames in each call, so call again while that gets
            // somewhere. A call that took no frame means that the device's queue is full.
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

    /// The number of frames that can be submitted before the ring is full.
    ///
    /// A frame takes room until it is reclaimed, so the completion ring cannot overflow either.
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
    #[doc(hidden)]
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

    /// The caller has checked that `chain` is ours, and not empty.
    fn submit_chain(&mut self, chain: Frame) -> Result<(), Rejected> {
        if self.room() < self.pool.frames_for(chain.len()) {
            return Err(Rejected { frame: chain, reason: FrameError::RingFull });
        }
        for part in self.pool.parts(&chain) {
            if part.len == 0 {
                self.pool.restore(self.pool.index_of(part.offset));
            } else {
                self.staged.push(part);
            }
        }
        Ok(())
    }

    /// Puts the staged frames on the ring, and records their loans.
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

/// The transmit and completion rings behind a [`Tx`]: the kernel's, or a stand-in for them.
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
    /// Has the device send what is on the ring.
    fn wake(&mut self) -> io::Result<Wake>;
    /// Appends the offsets of finished frames.
    fn complete(&mut self, offsets: &mut Vec<u32>);
    /// The offsets that `complete` has yet to return.
    fn completed(&mut self) -> usize;
    /// The published frames that the device has not picked up.
    fn unsent(&mut self) -> usize;
}

/// How an attempt to wake the device ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wake {
    /// The driver is already running, so no system call was made.
    Needless,
    /// The kernel has taken every frame, or has set the driver going.
    Done,
    /// The kernel stopped early: at its budget for one call, or at a full queue.
    Again,
    /// The device dropped one frame. Pressing on at once would only drop more.
    Dropped,
}
