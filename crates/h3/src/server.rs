//! Accepting connections, within limits, and stopping gracefully.

mod access;
mod connection;
mod tcp;

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use quinn::{Endpoint, Incoming, TransportConfig, VarInt, crypto::rustls::QuicServerConfig};
use tokio::{sync::watch, task::JoinSet, time::timeout};

use crate::{Identity, Site, TlsError, transport::code_of};
pub use access::Access;

/// The time that a client has to finish its handshake, and to send a request's headers.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a [`Server`] allows.
///
/// ```
/// let mut limits = qxdp_h3::Limits::default();
/// limits.connections = 100;
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Open connections, over all endpoints and listeners. More are refused. 10,000 by default.
    pub connections: usize,
    /// Unfinished handshakes, past which a client must prove its address with a Retry. 64 by
    /// default.
    pub handshakes: usize,
    /// Requests at once on one connection. 100 by default.
    pub streams: u32,
    /// Bytes of headers in a request. More get a 431. 16 KiB by default.
    pub header_bytes: u32,
    /// How long a connection may have no request, or no packet. 30 seconds by default.
    pub idle_timeout: Duration,
    /// How long [`Server::shutdown`] lets responses finish. 10 seconds by default.
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 10_000,
            handshakes: 64,
            streams: 100,
            header_bytes: 16 << 10,
            idle_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(10),
        }
    }
}

/// Serves a [`Site`] on any number of endpoints. Clones share their limits and their shutdown.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

type Log = Box<dyn Fn(&Access<'_>) + Send + Sync>;

struct Shared {
    site: Site,
    limits: Limits,
    log: OnceLock<Log>,
    stopping: watch::Sender<bool>,
    connections: Gauge,
    handshakes: Gauge,
    /// Connections with a large response under way.
    senders: Gauge,
}

impl Server {
    /// Makes a server that is not yet listening.
    pub fn new(site: Site, limits: Limits) -> Self {
        Self(Arc::new(Shared {
            site,
            limits,
            log: OnceLock::new(),
            stopping: watch::Sender::new(false),
            connections: Gauge::default(),
            handshakes: Gauge::default(),
            senders: Gauge::default(),
        }))
    }

    /// Calls `log` as each response ends. It must not block. A server keeps its first log.
    #[must_use]
    pub fn access_log(self, log: impl Fn(&Access<'_>) + Send + Sync + 'static) -> Self {
        _ = self.0.log.set(Box::new(log));
        self
    }

    /// The configuration for an endpoint: `transport`, with this server's limits laid over it.
    ///
    /// TLS secrets are written to `SSLKEYLOGFILE`, if that is set.
    pub fn quic_config(
        &self,
        identity: &Identity,
        mut transport: TransportConfig,
    ) -> Result<quinn::ServerConfig, TlsError> {
        let limits = &self.0.limits;
        let stream_window = limits.header_bytes.saturating_mul(4).max(64 << 10);
        transport
            .max_concurrent_bidi_streams(limits.streams.into())
            .max_concurrent_uni_streams(8u32.into())
            .stream_receive_window(stream_window.into())
            .receive_window(stream_window.saturating_mul(4).into())
            .datagram_receive_buffer_size(None)
            .max_idle_timeout(Some(limits.idle_timeout.try_into().unwrap_or(VarInt::MAX.into())));
        let crypto = QuicServerConfig::try_from(identity.server_config(crate::ALPN)?)
            .map_err(TlsError::other)?;
        let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
        config
            .transport_config(Arc::new(transport))
            .max_incoming(4096)
            .incoming_buffer_size_total(16 << 20);
        Ok(config)
    }

    /// Serves HTTP/3 until [`shutdown`](Self::shutdown) has drained, or the endpoint is closed.
    pub async fn serve(&self, endpoint: Endpoint) {
        let mut connections = JoinSet::new();
        let mut stopped = std::pin::pin!(self.stopped());
        loop {
            tokio::select! {
                incoming = endpoint.accept() => match incoming {
                    Some(incoming) => self.admit(incoming, &mut connections),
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
        }
        endpoint.close(code_of(h3::error::Code::H3_REQUEST_CANCELLED.value()), b"shutting down");
        connections.shutdown().await;
        _ = timeout(Duration::from_millis(500), endpoint.wait_idle()).await;
    }

    /// Refuses new connections, sends `GOAWAY` on the open ones, and lets their responses finish.
    pub fn shutdown(&self) {
        self.0.stopping.send_replace(true);
    }

    fn admit(&self, incoming: Incoming, connections: &mut JoinSet<()>) {
        let Shared { limits, handshakes, .. } = &*self.0;
        // Forged addresses can then take only a few of the places.
        let crowded = handshakes.get() >= limits.handshakes.min(limits.connections.div_ceil(2));
        if crowded && !incoming.remote_address_validated() {
            _ = incoming.retry();
            return;
        }
        let place = self.0.connections.enter();
        if place.position > limits.connections {
            tracing::debug!(peer = %incoming.remote_address(), "refused a connection over the limit");
            return incoming.refuse();
        }
        let (server, handshake) = (self.clone(), handshakes.enter());
        connections.spawn(async move {
            let connected = timeout(PATIENCE, incoming.into_future()).await;
            drop(handshake);
            match connected {
                Ok(Ok(connection)) => connection::serve(server, connection).await,
                Ok(Err(error)) => tracing::debug!(error = ?error.to_string(), "a handshake failed"),
                Err(_) => tracing::debug!("a handshake took too long"),
            }
            drop(place);
        });
    }

    async fn stopped(&self) {
        _ = self.0.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("site", &self.0.site)
            .field("limits", &self.0.limits)
            .finish()
    }
}

/// Counts the [`Place`]s that exist.
#[derive(Default)]
struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    fn enter(&self) -> Place {
        Place { position: self.0.fetch_add(1, Relaxed) + 1, count: self.0.clone() }
    }

    fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

struct Place {
    /// The count, with this place, when it was taken.
    position: usize,
    count: Arc<AtomicUsize>,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
    }
}
