//! Frames for sending, and the pool that they come from.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use qxdp_wire::{Ecn, Template};

use crate::{
    layout::Layout,
    memory::{HEADROOM, Memory, Span},
    tx_metadata::{self, METADATA_LEN},
};

/// The frames in the longest chain of the smallest frames.
const MAX_CHAIN: usize = Layout::MAX_CHAIN_BYTES.div_ceil(2048 - HEADROOM as usize);

/// The sole right to one frame of a [`Pool`], or to a chain of them that holds one packet.
///
/// A frame cannot be copied, and its bytes are reached only through its pool. Dropping it takes
/// it out of use for good, so submit it or put it back.
#[derive(Debug)]
#[must_use = "a dropped frame is lost to its pool"]
pub struct Frame {
    pool: u64,
    /// Where the first frame's data starts.
    offset: u32,
    len: u16,
    frames: u16,
}

impl Frame {
    /// The bytes written since the frame was taken.
    #[inline]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// Whether nothing has been written.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The frames that this owns: 1, unless it is a chain.
    #[inline]
    pub fn frames(&self) -> usize {
        self.frames.into()
    }
}

/// The frames of one [`Tx`](crate::Tx). The latest to come back goes out first, while it is cached.
pub struct Pool {
    id: u64,
    memory: Arc<Memory>,
    free: Vec<u32>,
    total: usize,
    /// By a frame's index: the offset of the next one, while a [`Frame`] owns both as a chain.
    links: Box<[u32]>,
    longest_chain: usize,
    offloads: bool,
}

impl Pool {
    /// No other pool or ring may be given any of the layout's frames for sending.
    pub(crate) fn new(memory: Arc<Memory>, layout: Layout, offloads: bool) -> Self {
        let frames = layout.tx_range();
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            total: frames.len(),
            links: vec![0; if layout.chains { frames.end as usize } else { 0 }].into(),
            longest_chain: layout.longest_chain() as usize,
            free: frames.rev().map(|index| memory.offset_of(index)).collect(),
            memory,
            offloads,
        }
    }

    /// Writes headers and `payload` into `frame`, summing the payload as it is copied.
    #[inline(always)]
    pub fn build(
        &self,
        frame: &mut Frame,
        template: &Template,
        payload: &[u8],
        ecn: Ecn,
    ) -> Result<(), FrameError> {
        let offloaded = self.offload(frame, template)?;
        let template = offloaded.as_ref().unwrap_or(template);
        if frame.frames > 1 {
            return self.build_chain(frame, template, payload, ecn);
        }
        self.write(frame, |bytes| template.emit(bytes, payload, ecn))
    }

    /// Lends `len` zeroed payload bytes to `fill`, then writes the headers before them.
    ///
    /// For a chain, `fill` writes to a buffer that is then copied.
    #[inline]
    pub fn build_with(
        &self,
        frame: &mut Frame,
        template: &Template,
        len: usize,
        ecn: Ecn,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), FrameError> {
        let offloaded = self.offload(frame, template)?;
        let template = offloaded.as_ref().unwrap_or(template);
        if frame.frames > 1 {
            return self.build_chain_with(frame, template, len, ecn, fill);
        }
        self.write(frame, |bytes| template.emit_with(bytes, len, ecn, fill))
    }

    /// Copies a whole link-layer frame into `frame`, with its checksums as they are.
    ///
    /// mlx5 treats a run of frames as its first one asks, so a pool that
    /// [offloads](Self::offloads_checksums) should not mix this with building.
    #[inline]
    pub fn copy(&self, frame: &mut Frame, contents: &[u8]) -> Result<(), FrameError> {
        if self.offloads {
            self.request(frame, None)?;
        }
        if frame.frames > 1 {
            return self.write_chain(frame, contents.len(), |buffers| {
                let parts = contents.chunks(self.memory.capacity() as usize);
                for (buffer, part) in buffers.zip(parts) {
                    buffer[..part.len()].copy_from_slice(part);
                }
                Some(())
            });
        }
        self.write(frame, |bytes| {
            bytes.get_mut(..contents.len())?.copy_from_slice(contents);
            Some(contents.len())
        })
    }

    /// What has been written to `frame`, unless that runs over several frames of a chain.
    #[inline]
    pub fn bytes<'a>(&'a self, frame: &'a Frame) -> Result<&'a [u8], FrameError> {
        let span = self.span(frame)?;
        if span.len > self.memory.capacity() {
            return Err(FrameError::Chained);
        }
        // SAFETY: the frame is ours, and borrowing it keeps writers and rings away.
        Ok(unsafe { self.memory.get(span) })
    }

    /// Lends what has been written to `frame` as one slice, which for a chain is a copy.
    pub fn read<T>(&self, frame: &Frame, read: impl FnOnce(&[u8]) -> T) -> Result<T, FrameError> {
        match self.bytes(frame) {
            Err(FrameError::Chained) => Ok(self.read_chain(frame, read)),
            bytes => bytes.map(read),
        }
    }

    /// The frames that a link-layer frame of `len` bytes takes.
    #[inline]
    pub fn frames_for(&self, len: usize) -> usize {
        let capacity = self.memory.capacity() as usize;
        if len <= capacity { 1 } else { len.div_ceil(capacity) }
    }

    /// The frames in the longest chain: 1 without [`Layout::chains`].
    #[inline]
    pub fn longest_chain(&self) -> usize {
        self.longest_chain
    }

    /// Whether the device finishes the checksums, by [`Bind::checksum_offload`](crate::Bind::checksum_offload).
    pub fn offloads_checksums(&self) -> bool {
        self.offloads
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
        Some(Frame { pool: self.id, offset, len: 0, frames: 1 })
    }

    /// Takes all of the frames, or none.
    pub(crate) fn take_chain(&mut self, frames: usize) -> Option<Frame> {
        if frames > self.longest_chain.min(self.free.len()) {
            return None;
        }
        let mut chain = self.take()?;
        let mut last = chain.offset;
        for offset in self.free.drain(self.free.len() + 1 - frames..).rev() {
            self.links[self.memory.index_of(last) as usize] = offset;
            last = offset;
            chain.frames += 1;
        }
        Some(chain)
    }

    /// A span for each frame that `frame` owns, which must be ours. Unused ones are empty.
    pub(crate) fn parts(&self, frame: &Frame) -> impl Iterator<Item = Span> + use<> {
        let mut parts = [Span::default(); MAX_CHAIN];
        let (mut offset, mut rest) = (frame.offset, u32::from(frame.len));
        for (index, part) in parts.iter_mut().enumerate().take(frame.frames()) {
            if index > 0 {
                offset = self.links[self.index_of(offset) as usize];
            }
            let len = rest.min(self.memory.capacity());
            rest -= len;
            *part = Span { offset, len, continues: rest > 0 };
        }
        parts.into_iter().take(frame.frames())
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

    /// The start of `frame`, with its whole length.
    #[inline]
    pub(crate) fn span(&self, frame: &Frame) -> Result<Span, FrameError> {
        match frame.pool == self.id {
            true => Ok(Span::new(frame.offset, frame.len.into())),
            false => Err(FrameError::Foreign),
        }
    }

    /// Where the pool offloads, asks for the checksum and returns the headers that go with that.
    #[inline(always)]
    fn offload(
        &self,
        frame: &mut Frame,
        template: &Template,
    ) -> Result<Option<Template>, FrameError> {
        if !self.offloads {
            return Ok(None);
        }
        self.request(frame, Some(template.checksum_position()))?;
        Ok(Some(template.offloaded()))
    }

    #[inline]
    fn request(
        &self,
        frame: &mut Frame,
        checksum: Option<(usize, usize)>,
    ) -> Result<(), FrameError> {
        let room = Span::new(self.span(frame)?.offset - METADATA_LEN, METADATA_LEN);
        // SAFETY: this is the end of the headroom of a frame that is ours, and borrowed uniquely.
        unsafe { self.memory.get_mut(room) }.copy_from_slice(&tx_metadata::request(checksum));
        Ok(())
    }

    /// `emit` must overwrite every byte that it counts, so that no stale byte is sent.
    #[inline]
    fn write(
        &self,
        frame: &mut Frame,
        emit: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), FrameError> {
        let whole = Span::new(self.span(frame)?.offset, self.memory.capacity());
        frame.len = 0;
        // SAFETY: the frame is ours, it is the only one for this span, and we borrow it uniquely.
        let bytes = unsafe { self.memory.get_mut(whole) };
        frame.len = emit(bytes).ok_or(FrameError::TooLong)? as u16;
        Ok(())
    }

    #[inline(never)]
    fn build_chain(
        &self,
        frame: &mut Frame,
        template: &Template,
        payload: &[u8],
        ecn: Ecn,
    ) -> Result<(), FrameError> {
        let len = template.header_len() + payload.len();
        self.write_chain(frame, len, |buffers| {
            template.emit_across(buffers, payload, ecn).map(drop)
        })
    }

    /// Not inlined, so that only chains pay for the buffer on the stack.
    #[inline(never)]
    fn build_chain_with(
        &self,
        frame: &mut Frame,
        template: &Template,
        len: usize,
        ecn: Ecn,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), FrameError> {
        self.write_chain(frame, template.header_len().saturating_add(len), |buffers| {
            let payload = &mut [0; Layout::MAX_CHAIN_BYTES][..len];
            fill(payload);
            template.emit_across(buffers, payload, ecn).map(drop)
        })
    }

    /// Runs `emit` only if `len` bytes fit. It must then overwrite so many, or return `None`.
    fn write_chain(
        &self,
        frame: &mut Frame,
        len: usize,
        emit: impl FnOnce(&mut dyn Iterator<Item = &mut [u8]>) -> Option<()>,
    ) -> Result<(), FrameError> {
        self.span(frame)?;
        frame.len = 0;
        if len > Layout::MAX_CHAIN_BYTES || self.frames_for(len) > frame.frames() {
            return Err(FrameError::TooLong);
        }
        let mut buffers = self.parts(frame).map(|part| {
            // SAFETY: the chain is ours and we borrow it uniquely. Its frames are distinct, since
            // each came off the free list, and only the owner of a frame follows its link.
            unsafe { self.memory.get_mut(Span::new(part.offset, self.memory.capacity())) }
        });
        emit(&mut buffers).ok_or(FrameError::TooLong)?;
        frame.len = len as u16;
        Ok(())
    }

    /// `frame` must be ours.
    #[inline(never)]
    fn read_chain<T>(&self, frame: &Frame, read: impl FnOnce(&[u8]) -> T) -> T {
        let joined = &mut [0; Layout::MAX_CHAIN_BYTES][..frame.len()];
        let targets = joined.chunks_mut(self.memory.capacity() as usize);
        for (target, part) in targets.zip(self.parts(frame)) {
            // SAFETY: the chain is ours, and borrowing it keeps writers and rings away.
            target.copy_from_slice(unsafe { self.memory.get(part) });
        }
        read(joined)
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
    /// The contents run over several frames, so no one slice has them.
    #[error("the contents run over several frames: use `Pool::read`")]
    Chained,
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
