//! Accepting QUIC connections on an endpoint, and draining them.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use quinn::{Endpoint, Incoming, ServerConfig};
use tokio::{sync::watch, task::JoinSet, time::timeout};

use super::{PATIENCE, Server, Shared, connection};
use crate::protocol::Code;

/// How long the resets of cut responses may take to reach the client.
const FAREWELL: Duration = Duration::from_secs(2);

impl Server {
    /// Serves HTTP/3 until [`shutdown`](Self::shutdown) has drained, or the endpoint is closed.
    pub async fn serve(&self, endpoint: Endpoint) {
        self.serve_with(endpoint, |_| None).await;
    }

    /// Like [`serve`](Self::serve), where `choose` may give a client another configuration.
    ///
    /// That should be a clone of the endpoint's, with the `transport` of another
    /// [`quic_config`](Self::quic_config), so that it has the same keys and this server's limits.
    pub async fn serve_with(
        &self,
        endpoint: Endpoint,
        choose: impl Fn(&Incoming) -> Option<Arc<ServerConfig>>,
    ) {
        let mut connections = JoinSet::new();
        let mut stopped = std::pin::pin!(self.stopped());
        let cut = watch::Sender::new(false);
        loop {
            tokio::select! {
                incoming = endpoint.accept() => match incoming {
                    Some(incoming) => self.admit(choose(&incoming), incoming, &mut connections, &cut),
                    None => break,
                },
                Some(_) = connections.join_next() => {}
                () = &mut stopped => break,
            }
        }
        let drain = async {
            while !connections.is_empty() {
                tokio::select! {
                    Some(incoming) = endpoint.accept() => incoming.refuse(),
                    _ = connections.join_next() => {}
                }
            }
        };
        if timeout(self.0.limits.drain_timeout, drain).await.is_err() {
            tracing::warn!(connections = connections.len(), "the time to drain is over; closing");
            // quinn sends no close while the congestion window is full, so the responses go first.
            cut.send_replace(true);
            _ = timeout(FAREWELL, async { while connections.join_next().await.is_some() {} }).await;
        }
        endpoint.close(Code::H3_REQUEST_CANCELLED.into(), b"shutting down");
        connections.shutdown().await;
        _ = timeout(Duration::from_millis(500), endpoint.wait_idle()).await;
    }

    fn admit(
        &self,
        config: Option<Arc<ServerConfig>>,
        incoming: Incoming,
        connections: &mut JoinSet<()>,
        cut: &watch::Sender<bool>,
    ) {
        let Shared { limits, handshakes, quic, .. } = &*self.0;
        // Forged addresses can then take only a few of the places, and evict nobody.
        let crowded = handshakes.get() >= limits.handshakes.min(limits.connections.div_ceil(2));
        if (crowded || self.connections() >= limits.connections)
            && !incoming.remote_address_validated()
        {
            quic.retries.fetch_add(1, Relaxed);
            _ = incoming.retry();
            return;
        }
        let Some(member) = self.enter(quic) else {
            tracing::debug!(peer = %incoming.remote_address(), "refused a connection over the limit");
            return incoming.refuse();
        };
        let (server, handshake, cut) = (self.clone(), handshakes.enter(), cut.subscribe());
        connections.spawn(async move {
            let connecting = match config {
                Some(config) => incoming.accept_with(config),
                None => incoming.accept(),
            };
            let connected = timeout(PATIENCE, async { connecting?.await }).await;
            drop(handshake);
            server.0.quic.count_handshake(matches!(connected, Ok(Ok(_))));
            match connected {
                Ok(Ok(connection)) => connection::serve(server, connection, cut).await,
                Ok(Err(error)) => tracing::debug!(error = ?error.to_string(), "a handshake failed"),
                Err(_) => tracing::debug!("a handshake took too long"),
            }
            drop(member);
        });
    }
}
