//! The frames of one of quinn's streams.

use std::{
    collections::VecDeque,
    pin::pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use quinn::{ReadError, RecvStream};

use super::{
    code::Code,
    fault::Fault,
    frames::{Deframer, Event},
};

/// Inside a long frame, this many of quinn's chunks are taken at once. Each is one packet's worth.
const BATCH_CHUNKS: usize = 32;
const LONG_FRAME_BYTES: u64 = 8 << 10;

pub(super) struct FrameReader {
    pub(super) stream: RecvStream,
    pub(super) deframer: Deframer,
    unread: Bytes,
    /// What comes after `unread`.
    queued: VecDeque<Bytes>,
}

impl FrameReader {
    /// A frame that has to be read whole may take `max_len` bytes.
    pub(super) fn new(stream: RecvStream, max_len: usize) -> Self {
        let deframer = Deframer::new(max_len);
        Self { stream, deframer, unread: Bytes::new(), queued: VecDeque::new() }
    }

    /// `None` means that the stream has ended between two frames.
    pub(super) fn poll_event(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Event>, Fault>> {
        loop {
            if let Some(event) = self.deframer.next(&mut self.unread)? {
                return Poll::Ready(Ok(Some(event)));
            }
            match ready!(self.poll_chunk(cx))? {
                Some(chunk) => self.unread = chunk,
                None if self.deframer.is_between_frames() => return Poll::Ready(Ok(None)),
                None => {
                    let cut = Code::H3_FRAME_ERROR.because("the stream ended inside a frame");
                    return Poll::Ready(Err(cut.into()));
                }
            }
        }
    }

    /// Lets go of the packet that the bytes read so far came in, which may be part of a large
    /// buffer.
    pub(super) fn release_packet(&mut self) {
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
    }

    /// Each poll makes a new future. quinn's reads are cancel-safe, and the stream keeps the waker.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, ReadError>> {
        self.release_packet();
        if self.queued.is_empty() {
            if self.deframer.data_left() < LONG_FRAME_BYTES {
                let chunk = ready!(pin!(self.stream.read_chunk(usize::MAX, true)).poll(cx))?;
                return Poll::Ready(Ok(chunk.map(|chunk| chunk.bytes)));
            }
            let mut chunks = [const { Bytes::new() }; BATCH_CHUNKS];
            let count = ready!(pin!(self.stream.read_chunks(&mut chunks)).poll(cx))?;
            self.queued.extend(chunks.into_iter().take(count.unwrap_or(0)));
        }
        Poll::Ready(Ok(self.queued.pop_front()))
    }
}
