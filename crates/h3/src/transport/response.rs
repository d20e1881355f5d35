//! Reads the frames of a response (RFC 9114, sections 4.1 and 7).
//!
//! h3 takes an empty `DATA` frame, or a stream that ends inside a frame, for the end of the body,
//! and buffers without bound. So it gets only the `HEADERS` frames, whose QPACK it decodes.

use std::{
    pin::pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use h3::error::Code;
use quinn::ReadError;

use super::{
    code_of, fields,
    frames::{DATA, HEADERS, Integer},
};

const PUSH_PROMISE: u64 = 0x05;
/// The frames of the control stream, and those that HTTP/2 has and HTTP/3 reserves.
const FORBIDDEN: [u64; 8] = [0x02, 0x03, 0x04, 0x06, 0x07, 0x08, 0x09, 0x0d];
/// Frames without data that are read before other tasks get a turn.
const TURN: usize = 1024;

/// Why a response cannot be read.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{0}")]
    Quic(ReadError),
    /// The server broke the protocol.
    #[error("{1} ({0})")]
    Violation(Code, &'static str),
}

pub(crate) struct ResponseReader {
    stream: quinn::RecvStream,
    connection: quinn::Connection,
    max_headers: u64,
    /// Bytes that have come and have yet to be looked at.
    unread: Bytes,
    state: State,
    integer: Integer,
    /// A whole `HEADERS` frame that ended the body, and that h3 has yet to take.
    trailers: Option<Bytes>,
    /// The stream has ended after the body.
    ended: bool,
    pub(crate) fault: Option<Fault>,
}

enum State {
    Type,
    Length { kind: u64 },
    Data { left: u64 },
    Headers { frame: BytesMut, left: usize },
    Unknown { left: u64 },
}

enum Event {
    /// With its type and length, which take [`HEADERS_PREFIX`] bytes.
    Headers(Bytes),
    /// Empty at the start of each frame.
    Data(Bytes),
    End,
}

const HEADERS_PREFIX: usize = 9;

impl ResponseReader {
    pub(super) fn new(
        stream: quinn::RecvStream,
        connection: quinn::Connection,
        max_headers: u64,
    ) -> Self {
        Self {
            stream,
            connection,
            max_headers,
            unread: Bytes::new(),
            state: State::Type,
            integer: Integer::default(),
            trailers: None,
            ended: false,
            fault: None,
        }
    }

    /// For h3: the next `HEADERS` frame of the response's head, or after the body its trailers.
    pub(super) fn poll_headers(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, Fault>> {
        if self.ended {
            return Poll::Ready(Ok(self.trailers.take()));
        }
        Poll::Ready(match ready!(self.poll_event(cx))? {
            Event::Headers(frame) if fields::has_pseudo_fields(&frame[HEADERS_PREFIX..], 1) => {
                Ok(Some(frame))
            }
            Event::Headers(_) => Err(self.fail(
                Code::H3_MESSAGE_ERROR,
                "the response must start with :status, and have no other pseudo-header",
            )),
            Event::Data(_) => {
                Err(self.fail(Code::H3_FRAME_UNEXPECTED, "data came before the headers"))
            }
            Event::End => {
                Err(self.fail(Code::H3_MESSAGE_ERROR, "the stream ended without a response"))
            }
        })
    }

    /// The next part of the body, which is never empty. `None` means that the stream has ended
    /// properly, and h3 should then be asked for the trailers.
    pub(crate) fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Fault>> {
        for _ in 0..TURN {
            return Poll::Ready(match ready!(self.poll_event(cx))? {
                Event::End => {
                    self.ended = true;
                    Ok(None)
                }
                _ if self.trailers.is_some() => {
                    Err(self.fail(Code::H3_FRAME_UNEXPECTED, "a frame came after the trailers"))
                }
                Event::Data(bytes) if bytes.is_empty() => continue,
                Event::Data(bytes) => Ok(Some(bytes)),
                Event::Headers(frame) if fields::has_pseudo_fields(&frame[HEADERS_PREFIX..], 0) => {
                    self.trailers = Some(frame);
                    continue;
                }
                Event::Headers(_) => Err(self.fail(
                    Code::H3_MESSAGE_ERROR,
                    "a second response came, or a pseudo-header in the trailers",
                )),
            });
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    pub(crate) fn has_trailers(&self) -> bool {
        self.trailers.is_some()
    }

    /// Ends the stream, or the connection for the errors that RFC 9114 says must.
    pub(crate) fn fail(&mut self, code: Code, problem: &'static str) -> Fault {
        if [Code::H3_MESSAGE_ERROR, Code::H3_EXCESSIVE_LOAD].contains(&code) {
            self.stop(code.value());
        } else {
            self.connection.close(code_of(code.value()), problem.as_bytes());
        }
        self.fault.insert(Fault::Violation(code, problem)).clone()
    }

    pub(super) fn stop(&mut self, code: u64) {
        _ = self.stream.stop(code_of(code));
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Fault>> {
        if let Some(fault) = &self.fault {
            return Poll::Ready(Err(fault.clone()));
        }
        for _ in 0..TURN {
            while !self.unread.is_empty() {
                if let Some(event) = self.advance()? {
                    return Poll::Ready(Ok(event));
                }
            }
            let chunk = ready!(pin!(self.stream.read_chunk(usize::MAX, true)).poll(cx));
            match chunk {
                Ok(Some(chunk)) => self.unread = chunk.bytes,
                Ok(None) if matches!(self.state, State::Type) && self.integer.is_between() => {
                    return Poll::Ready(Ok(Event::End));
                }
                Ok(None) => {
                    return Poll::Ready(Err(
                        self.fail(Code::H3_FRAME_ERROR, "the stream ended inside a frame")
                    ));
                }
                Err(error) => {
                    return Poll::Ready(Err(self.fault.insert(Fault::Quic(error)).clone()));
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes at least one unread byte.
    fn advance(&mut self) -> Result<Option<Event>, Fault> {
        let available = self.unread.len();
        let (event, left) = match &mut self.state {
            State::Type => {
                self.state = self
                    .integer
                    .push(self.unread.get_u8())
                    .map_or(State::Type, |kind| State::Length { kind });
                return Ok(None);
            }
            &mut State::Length { kind } => match self.integer.push(self.unread.get_u8()) {
                Some(len) => (self.begin_frame(kind, len)?, len),
                None => return Ok(None),
            },
            State::Data { left } => {
                let bytes = self.unread.split_to((*left).min(available as u64) as usize);
                *left -= bytes.len() as u64;
                (Some(Event::Data(bytes)), *left)
            }
            State::Unknown { left } => {
                let skipped = (*left).min(available as u64);
                self.unread.advance(skipped as usize);
                *left -= skipped;
                (None, *left)
            }
            State::Headers { frame, left } => {
                let bytes = self.unread.split_to(available.min(*left));
                frame.extend_from_slice(&bytes);
                *left -= bytes.len();
                (None, *left as u64)
            }
        };
        if left == 0
            && let State::Headers { frame, .. } = std::mem::replace(&mut self.state, State::Type)
        {
            return Ok(Some(Event::Headers(frame.freeze())));
        }
        Ok(event)
    }

    fn begin_frame(&mut self, kind: u64, len: u64) -> Result<Option<Event>, Fault> {
        self.state = match kind {
            DATA => State::Data { left: len },
            HEADERS if len > self.max_headers => {
                return Err(self.fail(Code::H3_EXCESSIVE_LOAD, "the headers are too long"));
            }
            HEADERS => {
                let prefix = [&[HEADERS as u8][..], &(len | 0b11 << 62).to_be_bytes()].concat();
                State::Headers { frame: prefix[..].into(), left: len as usize }
            }
            PUSH_PROMISE => {
                return Err(
                    self.fail(Code::H3_ID_ERROR, "a push was promised, and none was allowed")
                );
            }
            _ if FORBIDDEN.contains(&kind) => {
                return Err(self
                    .fail(Code::H3_FRAME_UNEXPECTED, "a frame came that a response cannot have"));
            }
            _ => State::Unknown { left: len },
        };
        Ok((kind == DATA).then(|| Event::Data(Bytes::new())))
    }
}
