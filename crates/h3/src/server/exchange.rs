//! One HTTP/3 request and its response.

use std::{
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::{Request, StatusCode};
use quinn::{ConnectionError, RecvStream, SendStream, StoppedError, VarInt, WriteError};

use super::{
    Server, Shared, cost,
    log_entry::LogEntry,
    refusal::refuse,
    request_stream::RequestStream,
    response_stream::{EndedStreams, ResponseStream},
    scheduler::{SMALL_BODY_BYTES, Scheduler, Ticket},
    stream_limit::StreamLimit,
};
use crate::{
    budget::{Account, Charge, Heads, Reservation},
    latch::latched,
    lock,
    protocol::{Code, Priority, Violation, frames, head},
    site::{Body, Moment},
};

/// Past this many responses, even a small one takes its turn if it has a priority. Together they
/// would delay an urgent response that follows them.
const MAX_UNSCHEDULED_RESPONSES: usize = 16;

/// Why a response was cut short.
enum Cut {
    /// The client has stopped the stream, or the connection has closed.
    Stopped,
    /// The server resets the stream with this code, of its own accord.
    Broken(Code),
}

impl From<WriteError> for Cut {
    fn from(_: WriteError) -> Self {
        Self::Stopped
    }
}

impl From<Violation> for Cut {
    fn from(violation: Violation) -> Self {
        Self::Broken(violation.code)
    }
}

/// A moment by which quinn had received a number of a connection's `STREAM` frames.
struct Arrival {
    stream_frames: u64,
    moment: Moment,
}

/// What the requests of one connection share.
pub(super) struct QuicClient {
    pub(super) server: Server,
    pub(super) quic: quinn::Connection,
    pub(super) account: Arc<Account>,
    pub(super) heads: Heads,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) stream_limit: StreamLimit,
    pub(super) ended: EndedStreams,
    /// The number of requests that were malformed or abandoned, or whose files failed. quinn keeps
    /// a few bytes for each until the connection ends.
    pub(super) broken_requests: AtomicUsize,
    latest_arrival: Mutex<Option<Arrival>>,
}

impl QuicClient {
    pub(super) fn new(server: Server, quic: quinn::Connection, account: Arc<Account>) -> Self {
        let stream_limit = StreamLimit::new(server.0.limits.streams);
        Self {
            account,
            server,
            quic,
            heads: Heads::default(),
            scheduler: Arc::new(Scheduler::new(stream_limit.widest())),
            stream_limit,
            ended: EndedStreams::default(),
            broken_requests: AtomicUsize::new(0),
            latest_arrival: Mutex::new(None),
        }
    }

    /// Reads a request and answers it.
    pub(super) async fn answer(self: Arc<Self>, send: SendStream, recv: RecvStream) {
        let mut stream = ResponseStream::new(send, &self.ended);
        let mut incoming = RequestStream::new(recv, &self);
        let request = match incoming.read_head().await {
            Ok(request) => request,
            Err(violation) => {
                let remains = incoming.remains.take();
                // A refusal may have to wait, and should not keep the buffer of a head meanwhile.
                drop(incoming);
                let request = remains.map_or_else(head::unknown_request, |remains| *remains);
                Box::pin(refuse(&self, &mut stream, violation, request)).await;
                return;
            }
        };
        let charge = match self.admit(&mut incoming, &request).await {
            Ok(charge) => charge,
            Err(violation) => {
                let request = head::abridge_request(request);
                Box::pin(refuse(&self, &mut stream, violation, request)).await;
                return;
            }
        };
        let mut entry = self.log_entry(request);
        let outcome = self.deliver(charge, &mut entry, &mut incoming, &mut stream).await;
        drop(entry);
        let outcome = match outcome {
            Ok(()) => incoming.end().await.map_err(Cut::from),
            Err(cut) => Err(cut),
        };
        match outcome {
            Ok(()) => {}
            Err(Cut::Stopped) => stream.reset(Code::H3_REQUEST_CANCELLED),
            Err(Cut::Broken(code)) => {
                tracing::debug!(%code, "a response was cut short");
                self.broken_requests.fetch_add(1, Relaxed);
                stream.reset(code);
            }
        }
    }

    pub(super) fn log_entry(&self, request: Request<()>) -> LogEntry {
        LogEntry::new(&self.server, || self.quic.remote_address(), request)
    }

    /// Waits for room in the budget, and for the end of a request that may yet prove malformed.
    async fn admit(
        &self,
        incoming: &mut RequestStream<'_>,
        request: &Request<()>,
    ) -> Result<Charge, Violation> {
        let memory = cost::of_admission(&self.server.0.site, request);
        let Some(charge) = incoming.beside(pin!(self.account.admit(memory))).await? else {
            incoming.stop(Code::H3_REQUEST_REJECTED);
            return Err(Code::H3_REQUEST_REJECTED.because("too many requests wait for room"));
        };
        // Any other method is refused whatever its body, and its client should know that early.
        if incoming.has_unchecked_length() && matches!(request.method().as_str(), "GET" | "HEAD") {
            incoming.end().await?;
        }
        Ok(charge)
    }

    /// Sends the response, and waits for its acknowledgement if anything depends on that.
    async fn deliver(
        &self,
        charge: Charge,
        entry: &mut LogEntry,
        incoming: &mut RequestStream<'_>,
        stream: &mut ResponseStream<'_>,
    ) -> Result<(), Cut> {
        let has_priority = incoming.signals.has_priority;
        let body_len = incoming
            .beside(pin!(self.respond(charge, has_priority, entry, stream.quic())))
            .await??;
        stream.finish();
        // The log needs to know how a response ends, and a large response that the client stops
        // must be reset to free its data. Any other needs no task to wait for its end.
        if body_len > SMALL_BODY_BYTES || entry.is_logged() {
            let stopped = incoming.beside(pin!(stream.quic().stopped())).await?;
            if let Ok(Some(_)) = stopped {
                stream.reset(Code::H3_REQUEST_CANCELLED);
            }
            entry.is_complete = is_delivered(stopped);
        }
        Ok(())
    }

    /// Hands the whole response to quinn, and returns the length of its body.
    async fn respond(
        &self,
        charge: Charge,
        has_priority: bool,
        entry: &mut LogEntry,
        stream: &mut SendStream,
    ) -> Result<u64, Cut> {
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
            let head = &mut [reservation.chunk(frames, None)];
            self.write_first(stream, head).await?;
            return Ok(len);
        }

        // One frame has the whole body, so if fewer bytes follow, no client takes it for complete.
        frames::emit_header(&mut frames, frames::DATA, len);
        if len <= SMALL_BODY_BYTES
            && self.needs_no_turn(has_priority)
            && let Some(whole) = body.take_ready(&reservation)
        {
            self.write_first(stream, &mut [frames.into(), whole]).await?;
            entry.queued_bytes = len;
            return Ok(len);
        }
        self.write_first(stream, &mut [frames.into()]).await?;
        // Streaming takes a large future, which the box keeps out of a small response's own.
        Box::pin(self.stream_body(body, &reservation, entry, stream)).await?;
        Ok(len)
    }

    /// The `HEADERS` frame and the body for a plain `GET` of a cached file.
    fn respond_from_cache(&self, request: &Request<()>) -> Option<(Vec<u8>, Body)> {
        let Shared { site, cache, .. } = &*self.server.0;
        let hit = site.plain_hit(request, || self.arrival(), &self.account, cache)?;
        let frame = hit.attachment().frame(|| site.headers_for(request, &hit));
        Some((frame, hit.into_body()))
    }

    /// A moment by which every request that has been read so far had arrived.
    ///
    /// The moment stays the same until quinn receives more of any stream. So the requests that came
    /// together share it, and one check of a file serves them all.
    fn arrival(&self) -> Moment {
        let stream_frames = self.quic.stats().frame_rx.stream;
        let mut latest = lock(&self.latest_arrival);
        latest.take_if(|latest| latest.stream_frames != stream_frames);
        latest.get_or_insert_with(|| Arrival { stream_frames, moment: Moment::now() }).moment
    }

    /// Whether a small body can go with its head, ahead of whatever the scheduler orders.
    fn needs_no_turn(&self, has_priority: bool) -> bool {
        let is_crowded =
            has_priority && self.account.activity.responses() > MAX_UNSCHEDULED_RESPONSES;
        !is_crowded && !self.scheduler.has_large_responses()
    }

    /// Writes all of `chunks`, ahead of every body.
    pub(super) async fn write_first(
        &self,
        stream: &mut SendStream,
        chunks: &mut [Bytes],
    ) -> Result<(), WriteError> {
        let polled =
            pin!(stream.write_chunks(chunks)).poll(&mut Context::from_waker(Waker::noop()))?;
        let done = if let Poll::Ready(written) = polled { written.chunks } else { 0 };
        if done == chunks.len() {
            return Ok(());
        }
        // Flow control holds the rest back, and only the scheduler can keep the bodies from taking
        // the credit that comes next.
        Box::pin(async {
            let ticket = Ticket::for_head(self, stream);
            for chunk in &mut chunks[done..] {
                ticket.write(stream, std::mem::take(chunk)).await?;
            }
            Ok(())
        })
        .await
    }

    async fn stream_body(
        &self,
        mut body: Body,
        reservation: &Arc<Reservation>,
        entry: &mut LogEntry,
        stream: &mut SendStream,
    ) -> Result<(), Cut> {
        let ticket =
            Ticket::for_body(self, stream, Priority::of(entry.request.headers()), body.len());
        // A write would tell of a stop too, but the next one may be a long way off.
        let stopped = latched(stream.stopped());
        let write = async {
            loop {
                let chunk = match ticket.aside(body.next(reservation)).await {
                    Ok(Some(chunk)) => chunk,
                    Ok(None) => return Ok(()),
                    Err(error) => {
                        tracing::warn!(path = ?entry.request.uri().path(), "{error}");
                        return Err(Cut::Broken(Code::H3_INTERNAL_ERROR));
                    }
                };
                let len = chunk.len() as u64;
                ticket.write(stream, chunk).await?;
                entry.queued_bytes += len;
            }
        };
        tokio::select! {
            biased;
            outcome = write => outcome,
            _ = stopped => Err(Cut::Stopped),
        }
    }
}

fn is_delivered(stopped: Result<Option<VarInt>, StoppedError>) -> bool {
    match stopped {
        Ok(code) => code.is_none(),
        // A client that has everything may close without acknowledging the end.
        Err(StoppedError::ConnectionLost(ConnectionError::ApplicationClosed(close))) => {
            !Code::from(close.error_code).is_error()
        }
        Err(_) => false,
    }
}
