//! A QUIC connection's handshake, during which the connection is already served.
//!
//! Serving starts as soon as the client's hello is whole. Our settings thus leave with the first
//! flight, and so do the responses to a returning client's early requests. No request changes
//! anything and no ticket works twice, so none has to wait or get a 425 (RFC 8470).
//!
//! Until the handshake is complete, the client's address may be forged. So the connection counts
//! as a handshake, has only the handshake's time, and draws on the budget only while most is free.

use std::{future::pending, pin::pin, sync::Arc};

use quinn::{Connection, ConnectionError, Incoming, ServerConfig, ZeroRttAccepted};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{Server, connection, limits::HANDSHAKE_TIMEOUT, stats::GaugeGuard};
use crate::{budget::Account, protocol::Code};

/// Serves one client until its connection ends. `handshaking` is dropped as the handshake ends.
pub(super) async fn accept_and_serve(
    server: &Server,
    incoming: Incoming,
    config: Option<Arc<ServerConfig>>,
    handshaking: GaugeGuard,
    cut: watch::Receiver<bool>,
) {
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    let end_handshake = |outcome: Result<(), Failure>| {
        drop(handshaking);
        server.0.quic.count_handshake(outcome.is_ok());
        if let Err(error) = outcome {
            tracing::debug!(error = ?error.to_string(), "a handshake failed");
        }
    };
    let (quic, ended) = match before(deadline, accept(incoming, config)).await {
        Ok(accepted) => accepted,
        Err(failure) => return end_handshake(Err(failure)),
    };

    let account = Account::open(&server.0.budget);
    account.set_unproven(true);
    let mut serving = pin!(connection::serve(server.clone(), quic.clone(), account.clone(), cut));
    let mut is_served = false;
    let serve_early = async {
        // A client that is sent away before it has finished connecting would report a failure. So
        // a server that stops or retires lets the handshake end first.
        tokio::select! {
            biased;
            () = server.until_stopped() => {}
            () = server.until_retired_is(true) => {}
            () = &mut serving => is_served = true,
        }
        pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = before(deadline, until_complete(&quic, ended)) => outcome,
        never = serve_early => never,
    };

    if outcome.is_ok() {
        account.set_unproven(false);
    } else if quic.close_reason().is_none() {
        quic.close(Code::H3_REQUEST_CANCELLED.into(), b"the handshake took too long");
    }
    end_handshake(outcome);
    // Even after a failure, the responses that have begun must end and be logged.
    if !is_served {
        serving.await;
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("it took too long")]
    TimedOut,
    #[error(transparent)]
    Quic(#[from] ConnectionError),
}

/// Returns the connection once the client's hello is whole, with a future for the handshake's end.
async fn accept(
    incoming: Incoming,
    config: Option<Arc<ServerConfig>>,
) -> Result<(Connection, ZeroRttAccepted), ConnectionError> {
    let mut connecting = match config {
        Some(config) => incoming.accept_with(config)?,
        None => incoming.accept()?,
    };
    // The hello says how many streams we may open, and quinn wakes no task that asked before then.
    connecting.handshake_data().await?;
    // quinn refuses this only to a client.
    connecting.into_0rtt().map_err(|_| ConnectionError::LocallyClosed)
}

async fn until_complete(quic: &Connection, ended: ZeroRttAccepted) -> Result<(), ConnectionError> {
    // On a server, this ends in the same way whether the handshake succeeds or fails.
    ended.await;
    match quic.close_reason() {
        // The client may have closed just after it finished. TLS exports keys only once it has.
        Some(error) if quic.export_keying_material(&mut [0], b"", b"").is_err() => Err(error),
        _ => Ok(()),
    }
}

async fn before<T>(
    deadline: Instant,
    step: impl Future<Output = Result<T, ConnectionError>>,
) -> Result<T, Failure> {
    Ok(timeout_at(deadline, step).await.map_err(|_| Failure::TimedOut)??)
}
