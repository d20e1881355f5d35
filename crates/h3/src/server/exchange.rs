//! One HTTP/3 request and its response.

use std::{
    error::Error,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
};

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header};
use quinn::{ConnectionError, RecvStream, SendStream, StoppedError, VarInt, WriteError};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{
    Server, Shared, cost,
    limits::REQUEST_TIMEOUT,
    log_entry::LogEntry,
    response_stream::{EndedStreams, ResponseStream},
};
use crate::{
    budget::{Account, Charge, MIN_WINDOW_BYTES, Reservation},
    protocol::{Code, Fault, MessageReader, frames, head},
    site::{Body, date_now},
};

/// A body up to this size leaves the send window as it is.
const SMALL_BODY_BYTES: u64 = MIN_WINDOW_BYTES / 16;
/// The most of a request's body that is read, only to be discarded.
const MAX_REQUEST_BODY_BYTES: usize = 64 << 10;
/// Room after cached headers for the date and the start of a `DATA` frame.
const HEAD_SUFFIX_BYTES: usize = 48;

/// The `HEADERS` frame of a plain `GET` for a cached file, without the date.
///
/// The frame is kept beside the file in the cache, so it expires with the file.
pub(super) type EncodedHead = OnceLock<Box<[u8]>>;

type BoxError = Box<dyn Error + Send + Sync>;

/// What the requests of one connection share.
pub(super) struct QuicClient {
    pub(super) server: Server,
    pub(super) quic: quinn::Connection,
    pub(super) account: Arc<Account>,
    pub(super) ended: EndedStreams,
    /// The number of requests that were malformed, or that ended before their headers.
    pub(super) unreadable_requests: AtomicUsize,
}

impl QuicClient {
    pub(super) fn new(server: Server, quic: quinn::Connection) -> Self {
        Self {
            account: Account::open(&server.0.budget),
            server,
            quic,
            ended: EndedStreams::default(),
            unreadable_requests: AtomicUsize::new(0),
        }
    }

    /// Reads a request and answers it. `turn` is held until the budget has admitted the request.
    pub(super) async fn answer(
        self: Arc<Self>,
        turn: OwnedSemaphorePermit,
        send: SendStream,
        recv: RecvStream,
    ) {
        let Shared { site, limits, .. } = &*self.server.0;
        let mut stream = ResponseStream::new(send, &self.ended);
        let mut reader = MessageReader::request(recv, limits.header_bytes as usize);
        let Some(request) = self.read_request(&mut reader, &mut stream).await else {
            return;
        };
        let Some(charge) = self.account.admit(cost::of_admission(site, &request)).await else {
            reader.stop(Code::H3_REQUEST_REJECTED);
            stream.reset(Code::H3_REQUEST_REJECTED);
            return;
        };
        drop(turn);

        let mut entry = LogEntry::new(&self.server, || self.quic.remote_address(), request);
        let body_len = match self.respond(charge, &mut entry, stream.quic()).await {
            Ok(body_len) => body_len,
            Err(error) => {
                tracing::debug!(error = ?error.to_string(), "a response was cut short");
                return;
            }
        };
        stream.finish();
        let follow = async move {
            // The log needs to know how a response ends, and a large response that the client
            // stops must be reset to free its data. Any other needs no task to wait for its end.
            if body_len > SMALL_BODY_BYTES || entry.is_logged() {
                let stopped = stream.quic().stopped().await;
                if let Ok(Some(code)) = stopped {
                    stream.reset(code.into());
                }
                entry.is_complete = is_delivered(stopped);
            }
            drop(entry);
        };
        tokio::join!(biased; follow, self.discard_body(&mut reader));
    }

    /// Returns `None`, and deals with the client, if the request is late or cannot be read.
    async fn read_request(
        &self,
        reader: &mut MessageReader,
        stream: &mut ResponseStream<'_>,
    ) -> Option<Request<()>> {
        let head = within_timeout(poll_fn(|cx| reader.poll_head(cx, head::parse_request))).await;
        let fault = match head {
            Some(Ok(request)) => return Some(request),
            Some(Err(fault)) => Some(fault),
            None => None,
        };
        self.unreadable_requests.fetch_add(1, Relaxed);
        if let Some(fault) = fault {
            reader.enforce(&self.quic, &fault);
            refuse(stream, &fault).await;
        }
        None
    }

    /// Hands the whole response to quinn, and returns the length of its body.
    async fn respond(
        &self,
        charge: Charge,
        entry: &mut LogEntry,
        stream: &mut SendStream,
    ) -> Result<u64, BoxError> {
        let request = &entry.request;
        let (status, mut frames, mut body) = match self.respond_from_cache(request) {
            Some((frame, body)) => (StatusCode::OK, frame, body),
            None => {
                let (parts, body) = self.server.respond(request, &self.account).await.into_parts();
                (parts.status, head::emit_response(parts.status, &parts.headers), body)
            }
        };
        let len = body.len();
        let reservation = cost::settle(charge, request, frames.capacity(), &body);
        entry.begin(status, reservation.clone(), len);
        if len == 0 {
            // With no body, the headers are the chunk that keeps the response's reservation.
            stream.write_chunk(reservation.chunk(frames, None)).await?;
            return Ok(len);
        }

        // One frame has the whole body, so if fewer bytes follow, no client takes it for complete.
        frames::emit_header(&mut frames, frames::DATA, len);
        if len <= SMALL_BODY_BYTES
            && let Some(whole) = body.take_ready(&reservation)
        {
            self.write(stream, &mut [frames.into(), whole]).await?;
            entry.queued_bytes = len;
            return Ok(len);
        }
        stream.write_chunk(frames.into()).await?;
        // Streaming takes a large future, which the box keeps out of a small response's own.
        Box::pin(self.stream_body(body, &reservation, entry, stream)).await?;
        Ok(len)
    }

    /// The `HEADERS` frame and the body for a plain `GET` of a cached file.
    ///
    /// Making and encoding the headers is much of a small request's cost, so only the first such
    /// request for a cached file does it.
    fn respond_from_cache(&self, request: &Request<()>) -> Option<(Vec<u8>, Body)> {
        let Shared { site, cache, .. } = &*self.server.0;
        let hit = site.plain_hit(request, &self.account, cache)?;
        let head = hit.attachment().get_or_init(|| {
            let mut headers = site.headers_for(request, &hit);
            headers.remove(header::DATE);
            head::emit_response(StatusCode::OK, &headers).into()
        });
        let mut frame = Vec::with_capacity(head.len() + HEAD_SUFFIX_BYTES);
        frame.extend_from_slice(head);
        head::append_field(&mut frame, &header::DATE, &date_now());
        Some((frame, hit.into_body()))
    }

    async fn stream_body(
        &self,
        mut body: Body,
        reservation: &Arc<Reservation>,
        entry: &mut LogEntry,
        stream: &mut SendStream,
    ) -> Result<(), BoxError> {
        let is_large = body.len() > SMALL_BODY_BYTES;
        let mut in_flight = 0u64;
        let log_failure =
            |error: &std::io::Error| tracing::warn!(path = ?entry.request.uri().path(), "{error}");
        while let Some(chunk) = body.next(reservation).await.inspect_err(log_failure)? {
            let len = chunk.len() as u64;
            if is_large {
                // quinn counts a chunk against the send window until everything up to the chunk's
                // end is acknowledged. So the window is needed most just after a loss, when the
                // congestion window has been cut, and this estimate follows a cut only slowly.
                let cwnd = self.quic.stats().path.cwnd;
                in_flight = in_flight.saturating_sub(len / 4).max(cwnd + len);
                self.quic.set_send_window(self.server.0.budget.send_window(in_flight));
            }
            self.write(stream, &mut [chunk]).await?;
            entry.queued_bytes += len;
        }
        Ok(())
    }

    /// Writes all of `chunks`. What does not fit at once had to wait for the reader, and so counts
    /// as the reader's progress.
    async fn write(&self, stream: &mut SendStream, chunks: &mut [Bytes]) -> Result<(), WriteError> {
        let mut done = stream.write_chunks(chunks).await?.chunks;
        while done < chunks.len() {
            let written = stream.write_chunks(&mut chunks[done..]).await?;
            self.account.activity.note_taken(written.bytes);
            done += written.chunks;
        }
        Ok(())
    }

    /// Reads the request to its end. Dropping an unread stream would send `STOP_SENDING`, which
    /// curl takes for an error.
    async fn discard_body(&self, reader: &mut MessageReader) {
        let read_to_end = async {
            let mut total = 0;
            while let Some(chunk) = poll_fn(|cx| reader.poll_body(cx)).await? {
                total += chunk.len();
                if total > MAX_REQUEST_BODY_BYTES {
                    reader.stop(Code::H3_NO_ERROR);
                    break;
                }
            }
            Ok(())
        };
        match within_timeout(read_to_end).await {
            Some(Ok(())) => {}
            Some(Err(fault)) => reader.enforce(&self.quic, &fault),
            None => reader.stop(Code::H3_NO_ERROR),
        }
    }
}

/// Answers a request that cannot be read. RFC 9114 allows a response to a malformed request, and a
/// response tells the client more than a reset does.
async fn refuse(stream: &mut ResponseStream<'_>, fault: &Fault) {
    let code = match fault {
        Fault::Violation(violation) => violation.code,
        Fault::Quic(_) => Code::H3_REQUEST_INCOMPLETE,
    };
    let status = match code {
        Code::H3_MESSAGE_ERROR => StatusCode::BAD_REQUEST,
        Code::H3_EXCESSIVE_LOAD => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        _ => {
            stream.reset(code);
            return;
        }
    };
    let frame = head::emit_response(status, &HeaderMap::new());
    if let Some(Ok(())) = within_timeout(stream.quic().write_chunk(frame.into())).await {
        stream.finish();
    }
}

fn is_delivered(stopped: Result<Option<VarInt>, StoppedError>) -> bool {
    match stopped {
        Ok(code) => code.is_none(),
        // A client that has everything may close without acknowledging the end.
        Err(StoppedError::ConnectionLost(ConnectionError::ApplicationClosed(close))) => {
            [Code(0), Code::H3_NO_ERROR].contains(&close.error_code.into())
        }
        Err(_) => false,
    }
}

/// Waits up to [`REQUEST_TIMEOUT`] for `future`. A future that is ready at once costs no timer.
async fn within_timeout<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    match poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => Box::pin(timeout(REQUEST_TIMEOUT, future)).await.ok(),
    }
}
