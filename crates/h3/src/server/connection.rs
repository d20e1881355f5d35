//! One HTTP/3 connection: taking its requests, and closing it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Waker},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{LAST_CALL, PATIENCE, Server, exchange::Client};
use crate::{
    budget::{Account, MIN_WINDOW},
    latch::latched,
    protocol::{Code, control::Control},
};

/// Requests that are malformed or abandoned, past which the client is sent away.
const MAX_UNREADABLE: usize = 1000;
/// Requests of one connection whose headers are being read, or that wait for a place.
const MAX_UNADMITTED: usize = 8;
/// How often a closing connection looks whether the client has everything.
const CLOSING_PERIOD: Duration = Duration::from_millis(10);
/// In a `GOAWAY`, this stream ID rejects no request (RFC 9114, section 5.2).
const LAST_STREAM: u64 = (1 << 62) - 4;
/// Beside three round trips, the time for requests that crossed such a `GOAWAY` to arrive.
const CROSSING_TIME: Duration = Duration::from_millis(500);

/// Serves until the connection ends, is evicted, or `cut` becomes true.
pub(super) async fn serve(server: Server, quic: quinn::Connection, mut cut: watch::Receiver<bool>) {
    quic.set_send_window(MIN_WINDOW);
    let opening = Control::open(&quic, server.0.limits.header_bytes as usize);
    let Ok(Ok((mut control, _))) = timeout(PATIENCE, opening).await else {
        return quic.close(Code::H3_STREAM_CREATION_ERROR.into(), b"no control stream is allowed");
    };
    let account = Account::open(&server.0.budget);
    let client =
        Arc::new(Client { server, quic, account, ended: <_>::default(), unreadable: 0.into() });
    let mut requests = Requests { client: client.clone(), tasks: JoinSet::new(), next_stream: 0 };
    let Client { server, quic, account, ended, .. } = &*client;

    let run = async {
        let over = async {
            tokio::select! {
                () = server.stopped() => false,
                () = account.idle(server.0.limits.idle_timeout) => false,
                _ = quic.closed() => false,
                () = server.until_retired_is(true) => true,
            }
        };
        let retired = tokio::select! {
            biased;
            retired = latched(over) => retired,
            () = requests.accept(LAST_STREAM) => false,
        };
        if retired {
            Box::pin(requests.give_notice(&mut control)).await;
        }
        requests.drain(&mut control).await;
    };
    tokio::select! {
        biased;
        () = latched(account.evicted()) => {
            tracing::debug!(peer = %quic.remote_address(), "evicted a stalled connection");
            quic.close(Code::H3_EXCESSIVE_LOAD.into(), b"the server needs the room that unread responses take");
        }
        true = latched(async { cut.wait_for(|cut| *cut).await.is_ok() }) => {
            requests.tasks.shutdown().await;
            ended.reset(Code::H3_INTERNAL_ERROR);
            acknowledged(&client).await;
            quic.close(Code::H3_REQUEST_CANCELLED.into(), b"shutting down");
        }
        () = run => {}
    }
}

struct Requests {
    client: Arc<Client>,
    /// For those that have had to wait.
    tasks: JoinSet<()>,
    /// The ID of the first stream that has not been accepted.
    next_stream: u64,
}

impl Requests {
    /// Starts requests until the connection closes, too many were unreadable, or `last` has come.
    async fn accept(&mut self, last: u64) {
        // While requests wait for room, the later ones stay with QUIC, under its flow control.
        let turns = Arc::new(Semaphore::new(MAX_UNADMITTED));
        while self.client.unreadable.load(Relaxed) <= MAX_UNREADABLE
            && self.next_stream <= last
            && let Ok(turn) = turns.clone().acquire_owned().await
            && let Ok((send, recv)) = self.client.quic.accept_bi().await
        {
            self.next_stream = u64::from(send.id()) + 4;
            // Most responses are whole after this poll, before quinn next looks for data to send.
            let mut answer = Box::pin(self.client.clone().answer(turn, send, recv));
            if answer.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                while self.tasks.try_join_next().is_some() {}
                self.tasks.spawn(answer);
            }
        }
    }

    /// Tells the client to start no more requests, and takes those that it has started.
    async fn give_notice(&mut self, control: &mut Control) {
        // A client that is sent away before its first request may report a failure.
        _ = timeout(LAST_CALL, self.accept(0)).await;
        _ = timeout(PATIENCE, control.go_away(LAST_STREAM)).await;
        _ = timeout(CROSSING_TIME + 3 * self.client.quic.rtt(), self.accept(LAST_STREAM)).await;
    }

    /// Sends `GOAWAY`, and waits until the client has every response, or has gone.
    async fn drain(&mut self, control: &mut Control) {
        let quic = &self.client.quic;
        let finish = async {
            _ = timeout(PATIENCE, control.go_away(self.next_stream)).await;
            // Closing discards what is unsent, so the frame needs a moment to leave.
            sleep(quic.rtt()).await;
            while self.tasks.join_next().await.is_some() {}
            // What remains then is resets, which a client need never acknowledge.
            tokio::select! {
                () = acknowledged(&self.client) => {}
                () = async { sleep(PATIENCE).await; self.client.account.idle(PATIENCE).await } => {}
            }
        };
        let reject = async {
            while let Ok((mut send, mut recv)) = quic.accept_bi().await {
                _ = send.reset(Code::H3_REQUEST_REJECTED.into());
                _ = recv.stop(Code::H3_REQUEST_REJECTED.into());
            }
        };
        tokio::select! {
            biased;
            () = reject => {}
            () = finish => return,
        }
        // Each response learns for itself how a closed connection left it.
        let logged = async { while self.tasks.join_next().await.is_some() {} };
        _ = timeout(Duration::from_millis(100), logged).await;
    }
}

async fn acknowledged(client: &Client) {
    while !client.ended.are_acknowledged() && client.quic.close_reason().is_none() {
        sleep(CLOSING_PERIOD).await;
    }
}
