//! The receiving side of a request's stream: its head, and a body that is read to be discarded.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use http::Request;
use quinn::{ReadError, RecvStream};
use tokio::time::{Sleep, sleep, timeout};

use super::{exchange::QuicClient, limits::REQUEST_TIMEOUT};
use crate::{
    budget::HeadSpace,
    protocol::{
        Code, Fault, MessageReader, Violation,
        head::{self, Signals},
    },
};

/// The most of a request's body that is read.
const MAX_BODY_BYTES: u64 = 64 << 10;
/// Heads are given more time for as long as this much of them comes in each [`REQUEST_TIMEOUT`].
/// A hundred long ones take longer than that on a slow uplink.
const MIN_HEAD_PROGRESS_BYTES: usize = 1 << 10;

const INCOMPLETE: Violation = Code::H3_REQUEST_INCOMPLETE.because("the headers never came");
const NO_ROOM: Violation = Code::H3_REQUEST_REJECTED.because("there is no room for the headers");
const CANCELLED: Violation = Code::H3_REQUEST_CANCELLED.because("the client cancelled the request");
const WRONG_LENGTH: Violation =
    Code::H3_MESSAGE_ERROR.because("the body does not match its Content-Length");

/// After an error the stream has been stopped, or the connection closed, and only the response is
/// left to deal with.
pub(super) struct RequestStream<'a> {
    client: &'a QuicClient,
    reader: MessageReader,
    /// What could be read of a head that was refused, for the log.
    pub(super) remains: Option<Box<Request<()>>>,
    pub(super) signals: Signals,
    received_bytes: u64,
    /// Set when the body first has to be waited for.
    deadline: Option<Pin<Box<Sleep>>>,
    is_ended: bool,
}

impl<'a> RequestStream<'a> {
    pub(super) fn new(stream: RecvStream, client: &'a QuicClient) -> Self {
        Self {
            client,
            reader: MessageReader::request(stream, client.server.0.limits.header_bytes as usize),
            remains: None,
            signals: Signals::default(),
            received_bytes: 0,
            deadline: None,
            is_ended: false,
        }
    }

    pub(super) async fn read_head(&mut self) -> Result<Request<()>, Violation> {
        let head = match poll_fn(|cx| Poll::Ready(self.poll_head(cx))).await {
            Poll::Ready(head) => head,
            // Waiting takes a timer and a large future, which most requests can do without.
            Poll::Pending => Box::pin(self.wait_for_head()).await,
        };
        head.map_err(|fault| {
            self.reader.enforce(&self.client.quic, &fault);
            match fault {
                Fault::Violation(violation) => violation,
                fault if is_cancellation(&fault) => CANCELLED,
                Fault::Quic(_) => INCOMPLETE,
            }
        })
    }

    /// Whether the request has a `Content-Length` that its body could still break.
    pub(super) fn has_unchecked_length(&self) -> bool {
        self.signals.declared_len.is_some() && !self.is_ended
    }

    /// Awaits `work`, and reads the body meanwhile. Fails if the body shows that the response must
    /// not go on.
    ///
    /// A body that waited for its response would take up the connection's window, and so keep later
    /// requests from arriving.
    pub(super) fn beside<F: Future>(
        &mut self,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, Violation>> {
        poll_fn(move |cx| {
            _ = self.poll_end(cx)?;
            work.as_mut().poll(cx).map(Ok)
        })
    }

    /// Reads the request to its end. Dropping an unread stream would send `STOP_SENDING`, which
    /// curl takes for an error.
    pub(super) fn end(&mut self) -> impl Future<Output = Result<(), Violation>> {
        poll_fn(|cx| self.poll_end(cx))
    }

    pub(super) fn stop(&mut self, code: Code) {
        self.reader.stop(code);
        self.is_ended = true;
    }

    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request<()>, Fault>> {
        self.reader.poll_head(cx, |section, max_size| {
            match head::parse_request(section, max_size) {
                Ok((request, signals)) => {
                    self.signals = signals;
                    Ok(request)
                }
                Err(violation) => {
                    self.remains = Some(Box::new(head::salvage_request(section, max_size)));
                    Err(violation)
                }
            }
        })
    }

    async fn wait_for_head(&mut self) -> Result<Request<()>, Fault> {
        let QuicClient { account, heads, .. } = self.client;
        let mut space = HeadSpace::new(account, heads);
        let mut head = pin!(poll_fn(|cx| {
            let polled = self.poll_head(cx);
            if polled.is_pending() && !space.grow_to(self.reader.buffered_bytes()) {
                return Poll::Ready(Err(NO_ROOM.into()));
            }
            polled
        }));
        loop {
            let received_before = heads.received_bytes();
            if let Ok(head) = timeout(REQUEST_TIMEOUT, &mut head).await {
                return head;
            }
            if heads.received_bytes().wrapping_sub(received_before) < MIN_HEAD_PROGRESS_BYTES {
                return Err(INCOMPLETE.into());
            }
        }
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Violation>> {
        if self.is_ended {
            return Poll::Ready(Ok(()));
        }
        let Poll::Ready(outcome) = self.poll_discard(cx) else {
            let deadline = self.deadline.get_or_insert_with(|| Box::pin(sleep(REQUEST_TIMEOUT)));
            return deadline.as_mut().poll(cx).map(|()| {
                self.stop(Code::H3_NO_ERROR);
                Ok(())
            });
        };
        self.is_ended = true;
        let Err(fault) = outcome else {
            return Poll::Ready(Ok(()));
        };
        self.reader.enforce(&self.client.quic, &fault);
        Poll::Ready(match fault {
            // Trailers that are too long are left unread, like a body that is.
            Fault::Violation(violation) if violation.code != Code::H3_EXCESSIVE_LOAD => {
                Err(violation)
            }
            fault if is_cancellation(&fault) => Err(CANCELLED),
            _ => Ok(()),
        })
    }

    fn poll_discard(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        while let Some(chunk) = ready!(self.reader.poll_body(cx))? {
            self.received_bytes += chunk.len() as u64;
            if self.signals.declared_len.is_some_and(|len| self.received_bytes > len) {
                return Poll::Ready(Err(WRONG_LENGTH.into()));
            }
            if self.received_bytes > MAX_BODY_BYTES {
                self.stop(Code::H3_NO_ERROR);
                return Poll::Ready(Ok(()));
            }
        }
        if self.signals.declared_len.is_some_and(|len| self.received_bytes < len) {
            return Poll::Ready(Err(WRONG_LENGTH.into()));
        }
        Poll::Ready(Ok(()))
    }
}

fn is_cancellation(fault: &Fault) -> bool {
    matches!(fault, Fault::Quic(ReadError::Reset(code)) if *code == CANCELLED.code.into())
}
