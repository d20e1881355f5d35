//! One HTTP/3 request and its response.

use std::{
    error::Error,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use quinn::{ConnectionError, RecvStream, SendStream, StoppedError, WriteError};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{
    PATIENCE, Server, Shared,
    outgoing::{Ended, Outgoing},
    record::Record,
    settle,
};
use crate::{
    budget::{Account, Charge, MIN_WINDOW, Place},
    protocol::{Code, Fault, MessageReader, frames, head},
    site::{Body, date_now},
};

/// A body up to this size leaves the send window as it is.
const SMALL_BODY: u64 = MIN_WINDOW / 16;
/// The most of a request's body that is read, only to be discarded.
const MAX_REQUEST_BODY: usize = 64 << 10;

/// What the requests of one connection share.
pub(super) struct Client {
    pub(super) server: Server,
    pub(super) quic: quinn::Connection,
    pub(super) account: Arc<Account>,
    pub(super) ended: Ended,
    /// Requests that were malformed, or that ended before their headers.
    pub(super) unreadable: AtomicUsize,
}

impl Client {
    /// `turn` is held until the request has been read and has a place in the budget.
    pub(super) async fn answer(
        self: Arc<Self>,
        turn: OwnedSemaphorePermit,
        send: SendStream,
        recv: RecvStream,
    ) {
        let (server, mut outgoing) = (&self.server, Outgoing::new(send, &self.ended));
        let mut reader = MessageReader::request(recv, server.0.limits.header_bytes as usize);
        let request = match patiently(poll_fn(|cx| reader.poll_head(cx, head::parse_request))).await
        {
            Some(Ok(request)) => request,
            unread => {
                self.unreadable.fetch_add(1, Relaxed);
                if let Some(Err(fault)) = unread {
                    reader.enforce(&self.quic, &fault);
                    refuse(&mut outgoing, &fault).await;
                }
                return;
            }
        };
        let Some(charge) = self.account.admit(server.admission_cost(&request)).await else {
            reader.stop(Code::H3_REQUEST_REJECTED);
            return outgoing.reset(Code::H3_REQUEST_REJECTED);
        };
        drop(turn);
        let mut record = Record::new(server, || self.quic.remote_address(), request);
        let is_large = match self.respond(charge, &mut record, outgoing.stream()).await {
            Ok(is_large) => is_large,
            Err(error) => {
                return tracing::debug!(error = ?error.to_string(), "a response was cut short");
            }
        };
        outgoing.finish();
        let follow = async move {
            // Otherwise nothing depends on how it ends, and it needs no task to wait for that.
            if is_large || record.is_logged() {
                let stopped = outgoing.stream().stopped().await;
                if let Ok(Some(code)) = stopped {
                    outgoing.reset(code.into());
                }
                record.complete = is_delivered(stopped);
            }
            drop(record);
        };
        tokio::join!(biased; follow, self.discard_body(&mut reader));
    }

    /// Hands the whole response to quinn, and says whether it is large.
    async fn respond(
        &self,
        charge: Charge,
        record: &mut Record,
        stream: &mut SendStream,
    ) -> Result<bool, Box<dyn Error + Send + Sync>> {
        let (request, Shared { site, cache, .. }) = (&record.request, &*self.server.0);
        let (status, mut frames, mut body) =
            match site.respond_again(request, &self.account, cache, head::emit_response) {
                Some((mut frame, body)) => {
                    head::append_field(&mut frame, &header::DATE, &date_now());
                    (StatusCode::OK, frame, body)
                }
                None => {
                    let (parts, body) =
                        self.server.respond(request, &self.account).await.into_parts();
                    (parts.status, head::emit_response(parts.status, &parts.headers), body)
                }
            };
        let place = settle(charge, request, frames.capacity(), &body);
        record.begin(status, place.clone(), body.len());
        if body.len() == 0 {
            // The response keeps its place until quinn lets go of its last chunk.
            stream.write_chunk(place.chunk(frames, None)).await?;
            return Ok(false);
        }
        // One frame has the whole body, so if fewer bytes follow, no client takes it for complete.
        frames::emit_header(&mut frames, frames::DATA, body.len());
        let len = body.len();
        if len <= SMALL_BODY
            && let Some(whole) = body.take_ready(&place)
        {
            self.write(stream, &mut [frames.into(), whole]).await?;
            record.queued = len;
            return Ok(false);
        }
        stream.write_chunk(frames.into()).await?;
        // A large future, which a small response need not carry.
        Box::pin(self.stream_body(body, &place, record, stream)).await?;
        Ok(len > SMALL_BODY)
    }

    async fn stream_body(
        &self,
        mut body: Body,
        place: &Arc<Place>,
        record: &mut Record,
        stream: &mut SendStream,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (large, mut in_use) = (body.len() > SMALL_BODY, 0u64);
        let log_failure =
            |error: &std::io::Error| tracing::warn!(path = ?record.request.uri().path(), "{error}");
        while let Some(chunk) = body.next(place).await.inspect_err(log_failure)? {
            let len = chunk.len() as u64;
            if large {
                // quinn counts a chunk against the window until all up to its end is acknowledged.
                // So the most room is needed just after a loss, and this follows a cut only slowly.
                in_use = in_use.saturating_sub(len / 4).max(self.quic.stats().path.cwnd + len);
                self.quic.set_send_window(self.server.0.budget.send_window(in_use));
            }
            self.write(stream, &mut [chunk]).await?;
            record.queued += len;
        }
        Ok(())
    }

    /// Counts each part that had to wait for the reader as progress.
    async fn write(&self, stream: &mut SendStream, chunks: &mut [Bytes]) -> Result<(), WriteError> {
        let mut done = stream.write_chunks(chunks).await?.chunks;
        while done < chunks.len() {
            let written = stream.write_chunks(&mut chunks[done..]).await?;
            self.account.note_taken(written.bytes);
            done += written.chunks;
        }
        Ok(())
    }

    /// Dropping an unread request sends `STOP_SENDING`, which curl takes for an error.
    async fn discard_body(&self, reader: &mut MessageReader) {
        let read_to_end = async {
            let mut total = 0;
            while total <= MAX_REQUEST_BODY {
                match poll_fn(|cx| reader.poll_body(cx)).await? {
                    Some(chunk) => total += chunk.len(),
                    None => return Ok(true),
                }
            }
            Ok(false)
        };
        match patiently(read_to_end).await {
            Some(Ok(true)) => {}
            Some(Err(fault)) => reader.enforce(&self.quic, &fault),
            _ => reader.stop(Code::H3_NO_ERROR),
        }
    }
}

/// RFC 9114 allows a response to a malformed request, which tells more than a reset.
async fn refuse(outgoing: &mut Outgoing<'_>, fault: &Fault) {
    let status = match fault {
        Fault::Violation(violation) => match violation.code {
            Code::H3_MESSAGE_ERROR => StatusCode::BAD_REQUEST,
            Code::H3_EXCESSIVE_LOAD => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            code => return outgoing.reset(code),
        },
        Fault::Quic(_) => return outgoing.reset(Code::H3_REQUEST_INCOMPLETE),
    };
    let frame = head::emit_response(status, &HeaderMap::new());
    if let Some(Ok(())) = patiently(outgoing.stream().write_chunk(frame.into())).await {
        outgoing.finish();
    }
}

fn is_delivered(stopped: Result<Option<quinn::VarInt>, StoppedError>) -> bool {
    match stopped {
        Ok(code) => code.is_none(),
        // A client that has everything may close without acknowledging the end.
        Err(StoppedError::ConnectionLost(ConnectionError::ApplicationClosed(close))) => {
            [Code(0), Code::H3_NO_ERROR].contains(&close.error_code.into())
        }
        Err(_) => false,
    }
}

/// Waits for the client for a limited time. A future that is ready costs no timer.
async fn patiently<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    match poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => Box::pin(timeout(PATIENCE, future)).await.ok(),
    }
}
