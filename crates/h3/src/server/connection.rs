//! One HTTP/3 connection and its requests.

use std::{error::Error, pin::pin};

use bytes::{Buf, Bytes};
use h3::{
    error::{Code, StreamError},
    server::RequestResolver,
};
use http::Response;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{PATIENCE, Server, access::Record};
use crate::transport::{BidiStream, Transport, Writer};

/// The unacknowledged bytes that all connections together may hold, and the bounds for each.
const SEND_BUDGET: u64 = 128 << 20;
const MIN_WINDOW: u64 = 64 << 10;
const MAX_WINDOW: u64 = 16 << 20;
/// The most of a request's body that is read, only to be discarded.
const MAX_REQUEST_BODY: usize = 64 << 10;

/// Requests that end before their headers. h3 remembers each for the life of the connection.
const MAX_UNREAD: usize = 1000;

type Stream = h3::server::RequestStream<BidiStream, Bytes>;

pub(super) async fn serve(server: Server, connection: quinn::Connection) {
    connection.set_send_window(MIN_WINDOW);
    if let Err(error) = run(server, &connection).await
        && !error.is_h3_no_error()
    {
        tracing::debug!(peer = %connection.remote_address(), error = ?error.to_string(), "a connection failed");
    }
}

async fn run(
    server: Server,
    connection: &quinn::Connection,
) -> Result<(), h3::error::ConnectionError> {
    let limits = server.0.limits;
    let transport =
        Transport::new(connection.clone(), (2 * u64::from(limits.header_bytes)).max(1024));
    let latest = transport.latest_writer();
    let mut builder = h3::server::builder();
    builder.max_field_section_size(limits.header_bytes.into()).send_grease(false);
    let Ok(built) = timeout(PATIENCE, builder.build(transport)).await else {
        return Ok(());
    };
    let mut h3: h3::server::Connection<_, Bytes> = built?;

    let mut requests = JoinSet::new();
    let (mut stopped, mut idle) = (pin!(server.stopped()), pin!(sleep(limits.idle_timeout)));
    let (mut last_active, mut unread) = (Instant::now(), 0);
    loop {
        tokio::select! {
            biased;
            Some(answered) = requests.join_next() => match answered {
                Ok(true) => last_active = Instant::now(),
                _ if unread == MAX_UNREAD => break,
                _ => unread += 1,
            },
            accepted = h3.accept() => match accepted?.zip(latest.replace(None)) {
                Some((request, writer)) => {
                    requests.spawn(answer(server.clone(), connection.clone(), request, writer));
                }
                None => break,
            },
            () = &mut stopped => break,
            () = &mut idle => match limits.idle_timeout.checked_sub(last_active.elapsed()) {
                _ if !requests.is_empty() => idle.set(sleep(limits.idle_timeout)),
                Some(left) => idle.set(sleep(left)),
                None => break,
            },
        }
    }

    // GOAWAY names the first request that will not be answered, which h3 counts from the last one.
    if let Ok(sent) = timeout(PATIENCE, h3.shutdown(1)).await {
        sent?;
    }
    // Closing discards what is unsent, so the frame needs a moment to leave.
    let moment = sleep(connection.rtt());
    requests.spawn(async move {
        moment.await;
        true
    });
    let mut accepting = true;
    while !requests.is_empty() {
        tokio::select! {
            _ = requests.join_next() => {}
            accepted = h3.accept(), if accepting => {
                accepting = accepted?.is_some();
                latest.replace(None).inspect(|writer| writer.reset(Code::H3_REQUEST_REJECTED));
            }
        }
    }
    Ok(())
}

/// Ends when the client has the whole response, since closing earlier would discard the rest.
///
/// Returns whether the request could be read.
async fn answer(
    server: Server,
    connection: quinn::Connection,
    request: RequestResolver<Transport, Bytes>,
    writer: Writer,
) -> bool {
    let mut guard = ResetOnDrop(Some(&writer));
    let stream = match timeout(PATIENCE, request.resolve_request()).await {
        Ok(Ok((request, mut stream))) => {
            let mut record = Record::new(server.clone(), connection.remote_address(), request);
            if let Err(error) =
                respond(&server, &connection, &mut record, &mut stream, &writer).await
            {
                tracing::debug!(error = ?error.to_string(), "a response was cut short");
                return true;
            }
            Some(stream)
        }
        // h3 or the transport has answered these two already.
        Ok(Err(StreamError::HeaderTooBig { .. })) => None,
        Ok(Err(StreamError::StreamError { code, .. })) if code == Code::H3_MESSAGE_ERROR => None,
        Ok(Err(StreamError::Undefined { .. })) if writer.refuse(true) => None,
        _ => return false,
    };
    guard.0 = None;
    let (acknowledged, read) = (writer.finish(), stream.is_some());
    if let Some(stream) = stream {
        discard_request_body(stream).await;
    }
    acknowledged.await;
    read
}

async fn respond(
    server: &Server,
    connection: &quinn::Connection,
    record: &mut Record,
    stream: &mut Stream,
    writer: &Writer,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (head, mut body) = server.0.site.respond(&record.request).await.into_parts();
    record.status = head.status;
    stream.send_response(Response::from_parts(head, ())).await?;
    if body.len() > 0 {
        writer.start_data(body.len()).await?;
    }
    let sender = (body.len() > MIN_WINDOW / 16).then(|| server.0.senders.enter());
    let log_failure =
        |error: &std::io::Error| tracing::warn!(path = ?record.request.uri().path(), "{error}");
    while let Some(chunk) = body.next().await.inspect_err(log_failure)? {
        if sender.is_some() {
            connection.set_send_window(send_window(connection, server.0.senders.get()));
        }
        let len = chunk.len() as u64;
        writer.write(chunk).await?;
        record.bytes += len;
    }
    record.complete = true;
    Ok(())
}

/// As TCP does, buffer twice what the network holds, but only a fair share of the memory.
fn send_window(connection: &quinn::Connection, senders: usize) -> u64 {
    let wanted = connection.stats().path.cwnd.saturating_mul(2);
    wanted.min(SEND_BUDGET / senders.max(1) as u64).clamp(MIN_WINDOW, MAX_WINDOW)
}

/// Dropping an unread request sends `STOP_SENDING`, which curl takes for an error.
async fn discard_request_body(mut stream: Stream) {
    let read_to_end = async {
        let mut total = 0;
        while total <= MAX_REQUEST_BODY
            && let Ok(Some(chunk)) = stream.recv_data().await
        {
            total += chunk.remaining();
        }
    };
    _ = timeout(PATIENCE, read_to_end).await;
    stream.stop_sending(Code::H3_NO_ERROR);
}

/// quinn finishes a dropped stream cleanly, which would make a cut response look whole.
struct ResetOnDrop<'a>(Option<&'a Writer>);

impl Drop for ResetOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(writer) = self.0 {
            writer.reset(Code::H3_INTERNAL_ERROR);
        }
    }
}
