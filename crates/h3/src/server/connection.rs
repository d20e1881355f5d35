//! One HTTP/3 connection and its requests.

use std::{error::Error, pin::pin, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use h3::{
    error::{Code, StreamError},
    server::RequestResolver,
};
use http::Response;
use quinn::{ConnectionError, StoppedError};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::{self, JoinSet},
    time::{Instant, sleep, timeout},
};

use super::{PATIENCE, Server, record::Record, settle};
use crate::{
    budget::{Account, Charge, MIN_WINDOW},
    latch::latched,
    transport::{BidiStream, Transport, Writer, code_of},
};

/// The most of a request's body that is read, only to be discarded.
const MAX_REQUEST_BODY: usize = 64 << 10;

/// Requests that end before their headers. h3 remembers each for the life of the connection.
const MAX_UNREAD: usize = 1000;

/// Requests of one connection whose headers are being read, or that wait for a place.
const MAX_UNADMITTED: usize = 8;

type Stream = h3::server::RequestStream<BidiStream, Bytes>;

/// The requests that are being answered.
#[derive(Default)]
struct Requests {
    tasks: JoinSet<bool>,
    writers: HashMap<task::Id, Writer>,
}

impl Requests {
    fn start(
        &mut self,
        server: &Server,
        connection: &quinn::Connection,
        account: &Arc<Account>,
        turn: OwnedSemaphorePermit,
        (request, writer): (RequestResolver<Transport, Bytes>, Writer),
    ) {
        let (server, connection, account) = (server.clone(), connection.clone(), account.clone());
        let task =
            self.tasks.spawn(answer(server, connection, account, turn, request, writer.clone()));
        self.writers.insert(task.id(), writer);
    }

    /// Waits for one to end, and says whether it could be read.
    async fn next(&mut self) -> Option<bool> {
        let (id, read) =
            self.tasks.join_next_with_id().await?.unwrap_or_else(|error| (error.id(), false));
        self.writers.remove(&id);
        Some(read)
    }
}

/// Serves until the connection ends, is evicted, or `cut` becomes true.
pub(super) async fn serve(
    server: Server,
    connection: quinn::Connection,
    mut cut: watch::Receiver<bool>,
) {
    connection.set_send_window(MIN_WINDOW);
    let (account, mut requests) = (Account::open(&server.0.budget), Requests::default());
    // h3 closes the connection when it is dropped, so it must outlive the reason that we give.
    let mut h3 = None;
    tokio::select! {
        outcome = run(&server, &connection, &account, &mut h3, &mut requests) => {
            if let Err(error) = outcome && !error.is_h3_no_error() {
                tracing::debug!(peer = %connection.remote_address(), error = ?error.to_string(), "a connection failed");
            }
            // Each response learns for itself how a closed connection left it.
            if connection.close_reason().is_some() {
                _ = timeout(Duration::from_millis(100), async { while requests.next().await.is_some() {} }).await;
            }
        }
        () = latched(account.evicted()) => {
            tracing::debug!(peer = %connection.remote_address(), "evicted a stalled connection");
            connection.close(code_of(Code::H3_EXCESSIVE_LOAD.value()), b"the server needs the room that unread responses take");
        }
        true = latched(async { cut.wait_for(|cut| *cut).await.is_ok() }) => {
            requests.tasks.shutdown().await;
            while !requests.writers.values().all(Writer::is_closed) && connection.close_reason().is_none() {
                sleep(Duration::from_millis(10)).await;
            }
            connection.close(code_of(Code::H3_REQUEST_CANCELLED.value()), b"shutting down");
        }
    }
}

async fn run(
    server: &Server,
    connection: &quinn::Connection,
    account: &Arc<Account>,
    h3: &mut Option<h3::server::Connection<Transport, Bytes>>,
    requests: &mut Requests,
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
    let h3 = h3.insert(built?);

    // While requests wait for room, the later ones stay with QUIC, under its flow control.
    let (mut waiting, turns) = (None, Arc::new(Semaphore::new(MAX_UNADMITTED)));
    let (mut stopped, mut idle) =
        (pin!(latched(server.stopped())), pin!(sleep(limits.idle_timeout)));
    let (mut last_active, mut unread) = (Instant::now(), 0);
    loop {
        tokio::select! {
            biased;
            Some(answered) = requests.next() => match answered {
                true => last_active = Instant::now(),
                _ if unread == MAX_UNREAD => break,
                _ => unread += 1,
            },
            accepted = h3.accept(), if waiting.is_none() => {
                let Some(request) = accepted?.zip(latest.replace(None)) else {
                    break;
                };
                match turns.clone().try_acquire_owned() {
                    Ok(turn) => requests.start(server, connection, account, turn, request),
                    Err(_) => waiting = Some(request),
                }
            }
            Ok(turn) = async { turns.clone().acquire_owned().await }, if waiting.is_some() => {
                if let Some(request) = waiting.take() {
                    requests.start(server, connection, account, turn, request);
                }
            }
            _ = connection.closed(), if waiting.is_some() => return Ok(()),
            () = &mut stopped => break,
            () = &mut idle => match limits.idle_timeout.checked_sub(last_active.elapsed()) {
                _ if !requests.tasks.is_empty() => idle.set(sleep(limits.idle_timeout)),
                Some(left) => idle.set(sleep(left)),
                None => break,
            },
        }
    }

    if let Some((_, writer)) = waiting {
        writer.reset(Code::H3_REQUEST_REJECTED);
    }
    // GOAWAY names the first request that will not be answered, which h3 counts from the last one.
    if let Ok(sent) = timeout(PATIENCE, h3.shutdown(1)).await {
        sent?;
    }
    // Closing discards what is unsent, so the frame needs a moment to leave.
    let moment = sleep(connection.rtt());
    requests.tasks.spawn(async move {
        moment.await;
        true
    });
    let mut accepting = true;
    while !requests.tasks.is_empty() {
        tokio::select! {
            _ = requests.next() => {}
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
    account: Arc<Account>,
    turn: OwnedSemaphorePermit,
    request: RequestResolver<Transport, Bytes>,
    writer: Writer,
) -> bool {
    let mut guard = ResetOnDrop(Some(&writer));
    let (request, mut stream) = match timeout(PATIENCE, request.resolve_request()).await {
        Ok(Ok(resolved)) => resolved,
        Ok(Err(error)) => {
            // h3 or the transport has answered the first two already.
            let answered = match error {
                StreamError::HeaderTooBig { .. } => true,
                StreamError::StreamError { code, .. } => code == Code::H3_MESSAGE_ERROR,
                StreamError::Undefined { .. } => writer.refuse(true),
                _ => false,
            };
            if answered {
                guard.0 = None;
                _ = writer.finish().await;
            }
            return false;
        }
        Err(_) => return false,
    };
    let Some(charge) = account.admit(server.admission_cost(&request)).await else {
        guard.0 = None;
        writer.reset(Code::H3_REQUEST_REJECTED);
        return true;
    };
    drop(turn);
    let mut record = Record::new(server.clone(), connection.remote_address(), request);
    if let Err(error) =
        respond(&server, &connection, charge, &mut record, &mut stream, &writer).await
    {
        tracing::debug!(error = ?error.to_string(), "a response was cut short");
        return true;
    }
    let acknowledged = writer.finish();
    let log = async move {
        record.complete = match acknowledged.await {
            Ok(stopped) => stopped.is_none(),
            // A client that has everything may close without acknowledging the end.
            Err(StoppedError::ConnectionLost(ConnectionError::ApplicationClosed(close))) => {
                [0, Code::H3_NO_ERROR.value()].contains(&close.error_code.into())
            }
            Err(_) => false,
        };
        drop(record);
    };
    tokio::join!(log, discard_request_body(stream));
    guard.0 = None;
    true
}

async fn respond(
    server: &Server,
    connection: &quinn::Connection,
    charge: Charge,
    record: &mut Record,
    stream: &mut Stream,
    writer: &Writer,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    // Finding a file takes a large future, which a response that is stalled need not keep.
    let response = Box::pin(server.0.site.respond(&record.request, charge.account())).await;
    let place = settle(charge, &record.request, &response);
    let (head, mut body) = response.into_parts();
    record.begin(head.status, place.clone(), body.len());
    stream.send_response(Response::from_parts(head, ())).await?;
    if body.len() > 0 {
        writer.start_data(body.len()).await?;
    }
    let (large, mut in_use) = (body.len() > MIN_WINDOW / 16, 0u64);
    let log_failure =
        |error: &std::io::Error| tracing::warn!(path = ?record.request.uri().path(), "{error}");
    while let Some(chunk) = body.next(&place).await.inspect_err(log_failure)? {
        let len = chunk.len() as u64;
        if large {
            // quinn counts a chunk against the window until all up to its end is acknowledged. So
            // the most room is needed just after a loss, and this follows a cut only slowly.
            in_use = in_use.saturating_sub(len / 4).max(connection.stats().path.cwnd + len);
            connection.set_send_window(server.0.budget.send_window(in_use));
        }
        writer.write(chunk, |taken| place.account().note_taken(taken)).await?;
        record.queued += len;
    }
    Ok(())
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
