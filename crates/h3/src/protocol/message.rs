//! Reads a request or a response: its head, its body and its trailers (RFC 9114, section 4.1).

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use quinn::{Connection, RecvStream};

use super::{
    code::{Code, Violation},
    fault::Fault,
    frames::{CANCEL_PUSH, DATA, Event, GOAWAY, HEADERS, MAX_PUSH_ID, PUSH_PROMISE, SETTINGS},
    frames::{PRIORITY_UPDATE, PUSH_PRIORITY_UPDATE},
    head,
    reader::FrameReader,
};

/// The most frames without data that one poll reads. Other tasks then get a turn, so a peer cannot
/// hold the thread with empty frames.
const MAX_FRAMES_PER_POLL: usize = 1024;
/// The server has no use for trailers, so it stops reading a request whose trailers are longer.
const MAX_REQUEST_TRAILER_BYTES: usize = 1024;

/// After a fault, the caller must [`enforce`](Self::enforce) it and read no further.
pub(crate) struct MessageReader {
    frames: FrameReader,
    /// The most that the fields of a head may count for.
    max_size: usize,
    is_response: bool,
    has_trailers: bool,
    is_ended: bool,
}

impl MessageReader {
    pub(crate) fn request(stream: RecvStream, max_size: usize) -> Self {
        // The frame may be longer than its fields, since the Huffman code expands rare characters.
        let frames = FrameReader::new(stream, max_size.saturating_mul(2).max(1024));
        Self { frames, max_size, is_response: false, has_trailers: false, is_ended: false }
    }

    pub(crate) fn response(stream: RecvStream, max_size: usize) -> Self {
        let mut this = Self::request(stream, max_size);
        this.is_response = true;
        this
    }

    /// The next head, as `parse` makes it of a field section and the limit on its size.
    pub(crate) fn poll_head<T>(
        &mut self,
        cx: &mut Context<'_>,
        parse: impl FnOnce(&[u8], usize) -> Result<T, Violation>,
    ) -> Poll<Result<T, Fault>> {
        for _ in 0..MAX_FRAMES_PER_POLL {
            let head = match ready!(self.poll_event(cx))? {
                Some(Event::Whole { payload, .. }) => parse(&payload, self.max_size),
                Some(Event::Begun { kind: DATA }) => {
                    Err(Code::H3_FRAME_UNEXPECTED.because("data came before the headers"))
                }
                Some(_) => continue,
                None if self.is_response => {
                    Err(Code::H3_MESSAGE_ERROR.because("the stream ended without a response"))
                }
                None => Err(Code::H3_REQUEST_INCOMPLETE.because("the stream has no request")),
            };
            self.frames.release_packet();
            if !self.is_response {
                self.frames.deframer.max_len = MAX_REQUEST_TRAILER_BYTES;
            }
            return Poll::Ready(Ok(head?));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// The next part of the body, which is never empty. `None` means that the message has ended.
    pub(crate) fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Fault>> {
        for _ in 0..MAX_FRAMES_PER_POLL {
            match ready!(self.poll_event(cx))? {
                Some(Event::Data(bytes)) => return Poll::Ready(Ok(Some(bytes))),
                None => {
                    self.is_ended = true;
                    return Poll::Ready(Ok(None));
                }
                Some(Event::Begun { kind: DATA | HEADERS }) if self.has_trailers => {
                    let late = Code::H3_FRAME_UNEXPECTED.because("a frame came after the trailers");
                    return Poll::Ready(Err(late.into()));
                }
                Some(Event::Begun { .. }) => {}
                Some(Event::Whole { payload, .. }) => {
                    head::check_trailers(&payload, self.max_size)?;
                    self.has_trailers = true;
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// What has come of an unfinished head.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.frames.deframer.buffered_bytes()
    }

    /// Ends the stream, or the connection for the errors that RFC 9114 says must.
    pub(crate) fn enforce(&mut self, connection: &Connection, fault: &Fault) {
        match fault {
            Fault::Violation(violation) if violation.is_stream_error() => self.stop(violation.code),
            Fault::Violation(Violation { code, reason }) => {
                connection.close((*code).into(), reason.as_bytes());
            }
            Fault::Quic(_) => {}
        }
    }

    /// Asks the peer to send no more.
    pub(crate) fn stop(&mut self, code: Code) {
        _ = self.frames.stream.stop(code.into());
        self.is_ended = true;
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Event>, Fault>> {
        let violation = match ready!(self.frames.poll_event(cx))? {
            Some(Event::Begun { kind: PUSH_PROMISE }) if self.is_response => {
                Code::H3_ID_ERROR.because("a push was promised, and none was allowed")
            }
            Some(Event::Begun {
                kind:
                    CANCEL_PUSH | SETTINGS | PUSH_PROMISE | GOAWAY | MAX_PUSH_ID | PRIORITY_UPDATE
                    | PUSH_PRIORITY_UPDATE,
            }) => Code::H3_FRAME_UNEXPECTED.because("a frame came that belongs on another stream"),
            event => return Poll::Ready(Ok(event)),
        };
        Poll::Ready(Err(violation.into()))
    }
}

impl Drop for MessageReader {
    fn drop(&mut self) {
        // quinn would stop the stream with the code 0, which HTTP/3 does not have.
        if !self.is_ended {
            self.stop(Code::H3_REQUEST_CANCELLED);
        }
    }
}
