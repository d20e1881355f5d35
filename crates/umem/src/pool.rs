//! Frames for sending, and the pool that they come from.

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use qxdp_wire::{Ecn, Template};

use crate::memory::{Memory, Span};

/// The sole right to one frame of a [`Pool`].
///
/// A frame cannot be copied, and its bytes are reached only through its pool. Dropping it takes
/// it out of use for good, so submit it or put it back.
#[derive(Debug)]
#[must_use = "a dropped frame is lost to its pool"]
pub struct Frame {
    pool: u64,
    span: Span,
}

impl Frame {
    /// The bytes written since the frame was taken.
    #[inline]
    pub fn len(&self) -> usize {
        self.span.len as usize
    }

    /// Whether nothing has been written.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }
}

/// The frames of one [`Tx`](crate::Tx). The latest to come back goes out first, while it is cached.
pub struct Pool {
    id: u64,
    memory: Arc<Memory>,
    free: Vec<u32>,
    total: usize,
}

impl Pool {
    /// No other pool or ring may be given any of `frames`.
    pub(crate) fn new(memory: Arc<Memory>, frames: Range<u32>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            total: frames.len(),
            free: frames.rev().map(|index| memory.offset_of(index)).collect(),
            memory,
        }
    }

    /// Writes headers and `payload` into `frame`, summing the payload as it is copied.
    #[inline]
    pub fn build(
        &self,
        frame: &mut Frame,
        template: &Template,
        payload: &[u8],
        ecn: Ecn,
    ) -> Result<(), FrameError> {
        self.write(frame, |bytes| template.emit(bytes, payload, ecn))
    }

    /// Lends `len` zeroed payload bytes to `fill`, then writes the headers before them.
    #[inline]
    pub fn build_with(
        &self,
        frame: &mut Frame,
        template: &Template,
        len: usize,
        ecn: Ecn,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), FrameError> {
        self.write(frame, |bytes| template.emit_with(bytes, len, ecn, fill))
    }

    /// Copies a whole link-layer frame into `frame`.
    #[inline]
    pub fn copy(&self, frame: &mut Frame, contents: &[u8]) -> Result<(), FrameError> {
        self.write(frame, |bytes| {
            bytes.get_mut(..contents.len())?.copy_from_slice(contents);
            Some(contents.len())
        })
    }

    /// What has been written to `frame`.
    #[inline]
    pub fn bytes<'a>(&'a self, frame: &'a Frame) -> Result<&'a [u8], FrameError> {
        let span = self.span(frame)?;
        // SAFETY: the frame is ours, and borrowing it keeps writers and rings away.
        Ok(unsafe { self.memory.get(span) })
    }

    /// The frames that can be taken now.
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// All frames, wherever they are.
    #[inline]
    pub fn total(&self) -> usize {
        self.total
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Frame> {
        let offset = self.free.pop()?;
        Some(Frame { pool: self.id, span: Span { offset, len: 0 } })
    }

    /// The caller has given up the `Frame` for `index`, and no ring holds it.
    #[inline]
    pub(crate) fn restore(&mut self, index: u32) {
        self.free.push(self.memory.offset_of(index));
    }

    #[inline]
    pub(crate) fn index_of(&self, offset: u32) -> u32 {
        self.memory.index_of(offset)
    }

    #[inline]
    pub(crate) fn span(&self, frame: &Frame) -> Result<Span, FrameError> {
        match frame.pool == self.id {
            true => Ok(frame.span),
            false => Err(FrameError::Foreign),
        }
    }

    /// `emit` must overwrite every byte that it counts, so that no stale byte is sent.
    #[inline]
    fn write(
        &self,
        frame: &mut Frame,
        emit: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), FrameError> {
        let whole = Span { offset: self.span(frame)?.offset, len: self.memory.capacity() };
        frame.span.len = 0;
        // SAFETY: the frame is ours, it is the only one for this span, and we borrow it uniquely.
        let bytes = unsafe { self.memory.get_mut(whole) };
        frame.span.len = emit(bytes).ok_or(FrameError::TooLong)? as u32;
        Ok(())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} free)", self.available(), self.total)
    }
}

/// Why a frame cannot be used as asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The frame belongs to another pool.
    #[error("the frame belongs to another pool")]
    Foreign,
    /// The contents do not fit.
    #[error("the contents do not fit in a frame")]
    TooLong,
    /// Nothing has been written to the frame.
    #[error("nothing has been written to the frame")]
    Empty,
    /// The ring has no room until frames are reclaimed.
    #[error("the transmit ring is full")]
    RingFull,
}

/// A frame that was not accepted, returned to its owner.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Rejected {
    /// The frame, unchanged.
    pub frame: Frame,
    /// Why it was not accepted.
    pub reason: FrameError,
}
