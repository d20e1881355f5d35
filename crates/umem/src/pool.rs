//! Frames for sending, and the pool that they come from.
//!
//! A frame for sending is always in one of three places: on the pool's free list, in the one
//! [`Frame`] that names it, or with a [`Tx`](crate::Tx) that has it on its way through the rings.
//! Only this module makes a `Frame`, and only from the free list. So a borrow of a `Frame` proves
//! that nothing else reaches its bytes, which is what every `unsafe` block here relies on.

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
    packet::{JoinBuffer, Packet},
    tx_metadata::{self, METADATA_LEN},
};

/// The frames in the longest chain of the smallest frames.
const MAX_CHAIN_FRAMES: usize = Layout::MAX_CHAIN_BYTES.div_ceil(2048 - HEADROOM as usize);

/// The sole right to one frame of a [`Pool`], or to a chain of them that holds one packet.
///
/// A frame cannot be copied, and its bytes are reached only through its pool. Dropping it takes
/// it out of use for good, so submit it or put it back.
#[derive(Debug)]
#[must_use = "a dropped frame is lost to its pool"]
pub struct Frame {
    /// The ID of the frame's pool. In any other pool, `offset` would name somebody else's bytes.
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

    /// The number of frames that this owns: 1, unless it is a chain.
    #[inline]
    pub fn frames(&self) -> usize {
        self.frames.into()
    }
}

/// The frames of one [`Tx`](crate::Tx), and the only way to their bytes.
pub struct Pool {
    id: u64,
    memory: Arc<Memory>,
    /// The offsets of the free frames. It is a stack, so a frame is reused while it is still cached.
    free: Vec<u32>,
    total: usize,
    /// For each frame of a chain, by its index, the offset of the next frame. The entry of a frame
    /// that no [`Frame`] owns is stale.
    links: Box<[u32]>,
    longest_chain: usize,
    join_buffer: JoinBuffer,
    /// The device finishes checksums, so every packet needs TX metadata before it.
    offloads: bool,
}

impl Pool {
    /// No other pool or ring may be given any of the layout's frames for sending.
    pub(crate) fn new(memory: Arc<Memory>, layout: Layout, offloads: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let frames = layout.tx_range();
        let links = if layout.chains { frames.end as usize } else { 0 };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            total: frames.len(),
            links: vec![0; links].into(),
            longest_chain: layout.longest_chain() as usize,
            join_buffer: JoinBuffer::new(layout),
            free: frames.rev().map(|index| memory.offset_of(index)).collect(),
            memory,
            offloads,
        }
    }

    /// Writes headers and `payload` into `frame`, summing the payload as it is copied.
    ///
    /// # Errors
    ///
    /// [`FrameError::Foreign`] if `frame` is another pool's. [`FrameError::TooLong`] if the packet
    /// does not fit, which leaves the frame empty.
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
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build). `fill` is not called if the packet is too long.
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

    /// Copies a whole link-layer packet into `frame`, with its checksums as they are.
    ///
    /// With [checksum offload](crate::Bind::checksum_offload), do not mix this with building: mlx5
    /// treats a run of frames as its first one asks.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    #[inline]
    pub fn copy(&self, frame: &mut Frame, contents: &[u8]) -> Result<(), FrameError> {
        if self.offloads {
            // The frame may still have the request of the packet that it last held.
            self.write_metadata(frame, None)?;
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

    /// The packet that has been written to `frame`.
    ///
    /// # Errors
    ///
    /// [`FrameError::Foreign`] if `frame` is another pool's.
    #[inline]
    pub fn bytes<'a>(&'a self, frame: &'a Frame) -> Result<Packet<'a>, FrameError> {
        let whole = self.span(frame)?;
        // SAFETY: the frame or chain is ours, and borrowing it keeps writers and rings away.
        let bytes_of = |span| unsafe { self.memory.get(span) };
        if whole.len > self.memory.capacity() {
            return Ok(self.join_buffer.join(self.parts(frame).map(bytes_of)));
        }
        Ok(self.join_buffer.in_place(bytes_of(whole)))
    }

    /// The number of frames that a link-layer packet of `len` bytes takes.
    #[doc(hidden)]
    #[inline]
    pub fn frames_for(&self, len: usize) -> usize {
        let capacity = self.memory.capacity() as usize;
        if len <= capacity { 1 } else { len.div_ceil(capacity) }
    }

    /// The number of frames in the longest chain: 1 without [`Layout::chains`].
    #[doc(hidden)]
    #[inline]
    pub fn longest_chain(&self) -> usize {
        self.longest_chain
    }

    /// The number of frames that can be taken now.
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// The number of all frames, wherever they are.
    #[doc(hidden)]
    #[inline]
    pub fn total(&self) -> usize {
        self.total
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Frame> {
        let offset = self.free.pop()?;
        Some(Frame { pool: self.id, offset, len: 0, frames: 1 })
    }

    /// Takes a chain of that many frames, or nothing if too few are free.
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

    /// A span for each frame that `frame` owns. The frames past the packet's end have empty spans.
    ///
    /// The caller has checked that `frame` is ours. The spans are copied out, so that the caller can
    /// change the pool while it goes through them.
    pub(crate) fn parts(&self, frame: &Frame) -> impl Iterator<Item = Span> + use<> {
        let mut parts = [Span::default(); MAX_CHAIN_FRAMES];
        let mut offset = frame.offset;
        let mut rest = u32::from(frame.len);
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

    /// Frees a frame. The caller has given up the `Frame` for `index`, and no ring holds it.
    #[inline]
    pub(crate) fn restore(&mut self, index: u32) {
        self.free.push(self.memory.offset_of(index));
    }

    #[inline]
    pub(crate) fn index_of(&self, offset: u32) -> u32 {
        self.memory.index_of(offset)
    }

    /// Checks that `frame` is ours, and returns its start with the whole packet's length.
    #[inline]
    pub(crate) fn span(&self, frame: &Frame) -> Result<Span, FrameError> {
        if frame.pool != self.id {
            return Err(FrameError::Foreign);
        }
        Ok(Span::new(frame.offset, frame.len.into()))
    }

    /// If the pool offloads, asks the device for the checksum, and returns a template that leaves
    /// the checksum unfinished.
    #[inline(always)]
    fn offload(
        &self,
        frame: &mut Frame,
        template: &Template,
    ) -> Result<Option<Template>, FrameError> {
        if !self.offloads {
            return Ok(None);
        }
        self.write_metadata(frame, Some(template.checksum_position()))?;
        Ok(Some(template.offloaded()))
    }

    #[inline]
    fn write_metadata(
        &self,
        frame: &mut Frame,
        checksum: Option<(usize, usize)>,
    ) -> Result<(), FrameError> {
        let room = Span::new(self.span(frame)?.offset - METADATA_LEN, METADATA_LEN);
        // SAFETY: this is the end of the headroom of a frame that is ours, and borrowed uniquely.
        unsafe { self.memory.get_mut(room) }.copy_from_slice(&tx_metadata::request(checksum));
        Ok(())
    }

    /// Lends one whole frame to `emit`, which returns the packet's length.
    ///
    /// `emit` must overwrite every byte that it counts, or part of an earlier packet would be sent.
    #[inline]
    fn write(
        &self,
        frame: &mut Frame,
        emit: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), FrameError> {
        let whole = Span::new(self.span(frame)?.offset, self.memory.capacity());
        // If `emit` fails or panics, the frame stays empty and so cannot be submitted half written.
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

    /// This is not inlined, so that only chains pay for the buffer on the stack.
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

    /// Lends the frames of a chain to `emit`, if `len` bytes fit in them.
    ///
    /// `emit` must overwrite `len` bytes, or else return `None`.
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
