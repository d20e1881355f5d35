//! One HTTP/3 connection: taking its requests, and closing it.
//!
//! A connection accepts requests until it is idle, or the server stops or retires. Then it drains:
//! it sends `GOAWAY`, rejects later requests, and waits until the client has every response. Last,
//! it waits for the client to close, since a client such as quic-go discards what its caller has
//! not read when the server closes. Eviction, and the end of the server's time to drain, close it
//! from any phase.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Waker},
    time::Duration,
};

use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    Server,
    exchange::QuicClient,
    join_all,
    limits::{CLOSE_TIMEOUT, HANDSHAKE_TIMEOUT, RETIREMENT_GRACE},
    until_unresponsive,
};
use crate::{
    budget::Account,
    latch::latched,
    protocol::{
        Code,
        control::{Control, Reprioritize},
    },
};

/// A client is sent away once more of its requests than this were malformed, abandoned or failed.
const MAX_BROKEN_REQUESTS: usize = 1000;
/// How often a closing connection checks for acknowledgements. quinn announces none for a reset.
const ACK_POLL_PERIOD: Duration = Duration::from_millis(10);
/// In a `GOAWAY`, this stream ID rejects no request (RFC 9114, section 5.2).
const LAST_STREAM: u64 = (1 << 62) - 4;
/// Beside three round trips, the time for requests that crossed such a `GOAWAY` to arrive.
const CROSSING_TIME: Duration = Duration::from_millis(500);
/// How long the responses of a closed connection may take to end and be logged.
const LOG_TIMEOUT: Duration = Duration::from_millis(100);

/// Serves until the connection ends, is evicted, or `cut` becomes true.
pub(super) async fn serve(
    server: Server,
    quic: quinn::Connection,
    account: Arc<Account>,
    mut cut: watch::Receiver<bool>,
) {
    // The scheduler and the budget limit what quinn holds, so that no response's head has to wait.
    quic.set_send_window(u64::MAX);
    let client = Arc::new(QuicClient::new(server, quic, account));
    let header_bytes = client.server.0.limits.header_bytes as usize;
    let opening = Control::open(&client.quic, header_bytes, Some(reprioritize(&client)));
    let Some((control, _)) = timeout(HANDSHAKE_TIMEOUT, opening).await.ok().and_then(Result::ok)
    else {
        client.quic.close(Code::H3_STREAM_CREATION_ERROR.into(), b"no control stream is allowed");
        return;
    };
    let mut requests = Requests { client: client.clone(), control, tasks: JoinSet::new() };
    let QuicClient { quic, account, ended, .. } = &*client;

    tokio::select! {
        biased;
        () = latched(account.eviction.raised()) => {
            tracing::debug!(peer = %quic.remote_address(), "evicted a stalled connection");
            let reason = b"the server needs the room that unread responses take";
            quic.close(Code::H3_EXCESSIVE_LOAD.into(), reason);
        }
        true = latched(async { cut.wait_for(|cut| *cut).await.is_ok() }) => {
            let is_delivered = requests.tasks.is_empty() && ended.are_acknowledged();
            let code = if is_delivered { Code::H3_NO_ERROR } else { Code::H3_REQUEST_CANCELLED };
            requests.tasks.shutdown().await;
            ended.reset(Code::H3_REQUEST_CANCELLED);
            until_acknowledged(&client).await;
            quic.close(code.into(), b"shutting down");
        }
        () = requests.run(&client) => {}
    }
}

/// Passes the client's `PRIORITY_UPDATE` frames on to the scheduler.
fn reprioritize(client: &Arc<QuicClient>) -> Reprioritize {
    let client = Arc::downgrade(client);
    Box::new(move |stream, priority| {
        let Some(client) = client.upgrade() else {
            return true;
        };
        client.scheduler.update(stream, priority);
        client.stream_limit.may_allow(stream)
    })
}

/// How a connection stops taking requests.
#[derive(PartialEq)]
enum Ending {
    AtOnce,
    /// Another process serves the port, so the client is given time to move without a failure.
    WithNotice,
}

struct Requests {
    client: Arc<QuicClient>,
    /// The tasks of the responses that have had to wait. It is dropped before `control`, whose
    /// drop closes the connection.
    tasks: JoinSet<()>,
    control: Control,
}

impl Requests {
    async fn run(&mut self, client: &QuicClient) {
        let ending = tokio::select! {
            biased;
            ending = latched(until_ending(client)) => ending,
            () = self.accept(LAST_STREAM) => Ending::AtOnce,
        };
        if ending == Ending::WithNotice {
            // Few connections come here, so the box keeps this future out of the others' tasks.
            Box::pin(self.give_notice()).await;
        }
        let crossed_by = Instant::now() + self.crossing_time();
        self.drain().await;
        if client.account.activity.has_responded()
            && client.broken_requests.load(Relaxed) <= MAX_BROKEN_REQUESTS
        {
            Box::pin(self.linger(crossed_by)).await;
        }
    }

    /// Starts requests until the connection closes, too many were broken, or `last` has come.
    async fn accept(&mut self, last: u64) {
        let QuicClient { quic, account, stream_limit, broken_requests, .. } = &*self.client;
        while broken_requests.load(Relaxed) <= MAX_BROKEN_REQUESTS
            && stream_limit.next_stream() <= last
        {
            // While requests wait for room, the later ones stay with QUIC, under its flow control.
            account.until_admitted().await;
            if stream_limit.is_widened() {
                account.until_fewer_responses(stream_limit.responses).await;
            }
            let Ok((send, recv)) = quic.accept_bi().await else {
                return;
            };
            stream_limit.note_accepted(send.id().into());
            // Most responses are whole after one poll, before quinn next looks for data to send,
            // and so need no task. The waker may do nothing, since a new task is polled anyway.
            let mut answer = Box::pin(self.client.clone().answer(send, recv));
            if answer.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                while self.tasks.try_join_next().is_some() {}
                self.tasks.spawn(answer);
                stream_limit.widen_for(self.tasks.len(), quic);
            }
        }
    }

    /// Tells the client to start no more requests, and takes those that it has started.
    async fn give_notice(&mut self) {
        // A client that is sent away before its first request may report a failure.
        _ = timeout(RETIREMENT_GRACE, self.accept(0)).await;
        _ = timeout(CLOSE_TIMEOUT, self.control.go_away(LAST_STREAM)).await;
        _ = timeout(self.crossing_time(), self.accept(LAST_STREAM)).await;
    }

    fn crossing_time(&self) -> Duration {
        CROSSING_TIME + 3 * self.client.quic.rtt()
    }

    /// Sends `GOAWAY`, and waits until the client has every response, or has gone.
    async fn drain(&mut self) {
        let quic = &self.client.quic;
        let finish = async {
            let next_stream = self.client.stream_limit.next_stream();
            _ = timeout(CLOSE_TIMEOUT, self.control.go_away(next_stream)).await;
            // Closing discards what is unsent, so the frame needs a moment to leave.
            sleep(quic.rtt()).await;
            join_all(&mut self.tasks).await;
            // A client need never acknowledge what remains, so the wait has a limit.
            tokio::select! {
                () = until_acknowledged(&self.client) => {}
                () = until_unresponsive(&self.client.account) => {}
            }
        };
        let reject_until_closed = async { while reject_next(quic).await {} };
        tokio::select! {
            biased;
            () = reject_until_closed => {}
            () = finish => return,
        }
        // The connection has closed. Each response works out for itself whether it was delivered.
        _ = timeout(LOG_TIMEOUT, join_all(&mut self.tasks)).await;
    }

    /// Waits for the client to close. Requests that crossed the `GOAWAY` come before `crossed_by`.
    async fn linger(&self, crossed_by: Instant) {
        let QuicClient { server, quic, account, .. } = &*self.client;
        // A client that ignores `GOAWAY` makes a new connection only once this one has closed.
        let until_ignored = async {
            while reject_next(quic).await {
                if Instant::now() > crossed_by {
                    // Closing discards what is unsent, so the rejection needs a moment to leave.
                    sleep(quic.rtt()).await;
                    return;
                }
            }
        };
        tokio::select! {
            () = until_ignored => {}
            () = account.activity.linger_for(server.0.limits.reading_time()) => {}
        }
    }
}

/// Rejects the next request, or returns `false` once the connection has closed.
async fn reject_next(quic: &quinn::Connection) -> bool {
    let Ok((mut send, mut recv)) = quic.accept_bi().await else {
        return false;
    };
    _ = send.reset(Code::H3_REQUEST_REJECTED.into());
    _ = recv.stop(Code::H3_REQUEST_REJECTED.into());
    true
}

async fn until_ending(client: &QuicClient) -> Ending {
    let QuicClient { server, quic, account, .. } = client;
    tokio::select! {
        () = server.until_stopped() => Ending::AtOnce,
        () = account.activity.idle_for(server.0.limits.idle_timeout) => Ending::AtOnce,
        _ = quic.closed() => Ending::AtOnce,
        () = server.until_retired_is(true) => Ending::WithNotice,
    }
}

async fn until_acknowledged(client: &QuicClient) {
    while !client.ended.are_acknowledged() && client.quic.close_reason().is_none() {
        sleep(ACK_POLL_PERIOD).await;
    }
}
