//! Accepting QUIC connections on an endpoint, and draining them.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use quinn::{Endpoint, Incoming, ServerConfig, TransportConfig, VarInt};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{interval, timeout},
};

use super::{Server, Shared, handshake, join_all};
use crate::{ALPN, Identities, MAX_UNI_STREAMS, TlsError, protocol::Code};

/// How long the resets of cut responses may take to reach the client.
const RESET_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the endpoint may take to send the closes of its last connections.
const ENDPOINT_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
/// How often the cache is emptied of what has expired, in case no request comes to do that.
const CACHE_SWEEP_PERIOD: Duration = Duration::from_secs(10);

impl Server {
    /// The configuration for an endpoint: `transport`, with this server's limits laid over it.
    ///
    /// `identities` is one [`Identity`](crate::Identity), or [`Identities`] for certificates that
    /// are several or that change. TLS secrets are written to `SSLKEYLOGFILE`, if that is set.
    ///
    /// All of a server's configurations share their sessions and their address tokens, so a client
    /// can return to any endpoint and send its requests in 0-RTT. The server remembers
    /// [`Limits::sessions`](crate::Limits::sessions) clients, for a day each.
    ///
    /// # Errors
    ///
    /// Fails if TLS cannot be set up, as when the system gives no random numbers.
    pub fn quic_config(
        &self,
        identities: impl Into<Identities>,
        mut transport: TransportConfig,
    ) -> Result<ServerConfig, TlsError> {
        let limits = &self.0.limits;
        // Requests have no body that we want, so the windows need hold little more than headers.
        let stream_window = limits.header_bytes.saturating_mul(4).max(64 << 10);
        let idle_timeout = limits.idle_timeout.try_into().unwrap_or(VarInt::MAX.into());
        transport
            .max_concurrent_bidi_streams(limits.streams.into())
            .max_concurrent_uni_streams(MAX_UNI_STREAMS)
            .stream_receive_window(stream_window.into())
            .receive_window(stream_window.saturating_mul(4).into())
            .datagram_receive_buffer_size(None)
            .max_idle_timeout(Some(idle_timeout));

        let tls = identities.into().server_config(&[&rustls::version::TLS13], &[ALPN])?;
        let mut config = self.0.resumption.for_quic(tls)?;
        config
            .transport_config(Arc::new(transport))
            .max_incoming(4096)
            .incoming_buffer_size_total(16 << 20);
        Ok(config)
    }

    /// Serves HTTP/3 until [`shutdown`](Self::shutdown) has drained, or the endpoint is closed.
    pub async fn serve(&self, endpoint: Endpoint) {
        let mut connections = JoinSet::new();
        let mut stopped = pin!(self.until_stopped());
        let cut = watch::Sender::new(false);
        let mut sweeps = interval(CACHE_SWEEP_PERIOD);
        loop {
            tokio::select! {
                _ = sweeps.tick() => self.0.cache.expire(Instant::now()),
                incoming = endpoint.accept() => match incoming {
                    Some(incoming) => self.admit(incoming, &mut connections, &cut),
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
            // quinn sends no close while the congestion window is full, so each connection first
            // resets its responses.
            cut.send_replace(true);
            _ = timeout(RESET_TIMEOUT, join_all(&mut connections)).await;
        }
        endpoint.close(Code::H3_REQUEST_CANCELLED.into(), b"shutting down");
        connections.shutdown().await;
        _ = timeout(ENDPOINT_CLOSE_TIMEOUT, endpoint.wait_idle()).await;
    }

    /// Answers a client's first packet with a Retry, a refusal, or a task for its connection.
    fn admit(&self, incoming: Incoming, connections: &mut JoinSet<()>, cut: &watch::Sender<bool>) {
        let Shared { handshakes, quic, .. } = &*self.0;
        if self.is_crowded() && !incoming.remote_address_validated() {
            quic.retries.fetch_add(1, Relaxed);
            _ = incoming.retry();
            return;
        }
        let Some(slot) = self.take_connection_slot(quic) else {
            let peer = incoming.remote_address();
            tracing::debug!(%peer, "refused a connection over the limit");
            incoming.refuse();
            return;
        };

        // Choosing may take system calls, so it comes after the checks that turn a flood away.
        let config = self.0.choose_config.get().and_then(|choose| choose(&incoming));
        let server = self.clone();
        let handshaking = handshakes.enter();
        let cut = cut.subscribe();
        connections.spawn(async move {
            handshake::accept_and_serve(&server, incoming, config, handshaking, cut).await;
            drop(slot);
        });
    }

    /// Whether a client must prove its address before it gets a connection.
    ///
    /// Forged addresses can thus take at most half of the connections, and can evict nobody.
    fn is_crowded(&self) -> bool {
        let Shared { limits, handshakes, .. } = &*self.0;
        handshakes.get() >= limits.handshakes.min(limits.connections.div_ceil(2))
            || self.open_connections() >= limits.connections
    }
}
