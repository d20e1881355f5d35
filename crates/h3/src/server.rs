//! The server: the limits, the counters and the shutdown that its endpoints and listeners share.

mod access;
mod connection;
mod exchange;
mod listener;
mod outgoing;
mod quic;
mod record;
mod source_filter;
mod stats;
mod tcp;

use std::{
    fmt,
    net::IpAddr,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderMap, Request, Response};
use quinn::{TransportConfig, VarInt, crypto::rustls::QuicServerConfig};
use tokio::sync::watch;

use crate::{
    Identities, Identity, Site, TlsError,
    budget::{Account, Budget, Charge, Place},
    site::{Body, Cache},
};
pub use access::Access;
pub use listener::Listener;
pub use source_filter::SourceFilter;
pub use stats::{ConnectionStats, Stats};
use stats::{Counters, Gauge, Member};

/// The memory of a response apart from its headers and data: its task and its stream's state.
const RESPONSE_OVERHEAD: usize = 6 << 10;
/// The memory of a header field apart from its text.
const FIELD_OVERHEAD: usize = 128;
/// Smaller budgets are raised to this, so that a listing fits.
const LEAST_MEMORY: usize = 16 << 20;
/// The cache of small files gets one part in so many of the budget.
const CACHE_SHARE: usize = 16;
/// The time that a client has to finish its handshake, and to send a request's headers.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a retired server waits for a request that a client is likely to be sending.
const LAST_CALL: Duration = Duration::from_secs(2);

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
    /// Bytes of memory for all responses together: their state, their listings and their
    /// unacknowledged data. 512 MiB by default, and at least 16 MiB. A sixteenth of it is kept for
    /// the cache of small files.
    ///
    /// Descriptors are bounded likewise, by `RLIMIT_NOFILE` as it is when the server is made. When
    /// either runs short, or a place for a connection does, the connections whose readers have
    /// made no progress for longest are closed, though never within 2 seconds.
    pub response_memory: usize,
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
            response_memory: 512 << 20,
        }
    }
}

/// Serves a [`Site`] on any number of endpoints. Clones share their limits and their shutdown.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

type Log = Box<dyn Fn(&Access<'_>) + Send + Sync>;

struct Shared {
    site: Site,
    cache: Cache,
    limits: Limits,
    log: OnceLock<Log>,
    filter: OnceLock<Box<dyn SourceFilter>>,
    filter_changes: watch::Sender<()>,
    stopping: watch::Sender<bool>,
    retired: watch::Sender<bool>,
    budget: Arc<Budget>,
    handshakes: Gauge,
    quic: Counters,
    tcp: Counters,
}

impl Server {
    /// Makes a server that is not yet listening.
    pub fn new(site: Site, limits: Limits) -> Self {
        let memory = limits.response_memory.max(LEAST_MEMORY);
        Self(Arc::new(Shared {
            cache: Cache::new(memory / CACHE_SHARE, headers_cost(site.extra_headers())),
            site,
            limits,
            log: OnceLock::new(),
            filter: OnceLock::new(),
            filter_changes: watch::Sender::new(()),
            stopping: watch::Sender::new(false),
            retired: watch::Sender::new(false),
            budget: Arc::new(Budget::new(memory - memory / CACHE_SHARE)),
            handshakes: Gauge::default(),
            quic: Counters::default(),
            tcp: Counters::default(),
        }))
    }

    /// Calls `log` as each response ends. It must not block. A server keeps its first log.
    #[must_use]
    pub fn access_log(self, log: impl Fn(&Access<'_>) + Send + Sync + 'static) -> Self {
        _ = self.0.log.set(Box::new(log));
        self
    }

    /// Asks `filter` about each TCP connection, and each request on one. A server keeps its first.
    ///
    /// A connection that is not admitted is reset before it gets a byte or counts against a limit.
    /// A request that is not admitted gets a 429, unless its source is banned.
    #[must_use]
    pub fn source_filter(self, filter: impl SourceFilter) -> Self {
        _ = self.0.filter.set(Box::new(filter));
        self
    }

    /// Resets the open TCP connections whose sources the [filter](Self::source_filter) now bans.
    pub fn recheck_sources(&self) {
        self.0.filter_changes.send_replace(());
    }

    /// The configuration for an endpoint: `transport`, with this server's limits laid over it.
    ///
    /// TLS secrets are written to `SSLKEYLOGFILE`, if that is set.
    pub fn quic_config(
        &self,
        identity: &Identity,
        transport: TransportConfig,
    ) -> Result<quinn::ServerConfig, TlsError> {
        self.quic_config_for(&Identities::new(identity.clone()), transport)
    }

    /// Like [`quic_config`](Self::quic_config), for certificates that are several or that change.
    pub fn quic_config_for(
        &self,
        identities: &Identities,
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
        let crypto = QuicServerConfig::try_from(
            identities.server_config(&[&rustls::version::TLS13], &[crate::ALPN])?,
        )
        .map_err(TlsError::other)?;
        let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
        config
            .transport_config(Arc::new(transport))
            .max_incoming(4096)
            .incoming_buffer_size_total(16 << 20);
        Ok(config)
    }

    /// Refuses new connections, sends `GOAWAY` on the open ones, and lets their responses finish.
    pub fn shutdown(&self) {
        self.0.stopping.send_replace(true);
    }

    /// Leaves new clients to another process that has the same ports, or with `false` takes them
    /// again.
    ///
    /// A retired server accepts nothing over TCP, and asks each client to move to a new connection.
    /// Responses take as long as they need. QUIC handshakes that still reach it are answered.
    pub fn set_retired(&self, retired: bool) {
        self.0.retired.send_replace(retired);
    }

    /// The counters of all its endpoints and listeners.
    pub fn stats(&self) -> Stats {
        let Shared { budget, quic, tcp, .. } = &*self.0;
        Stats {
            quic: quic.read(),
            tcp: tcp.read(),
            response_memory: budget.memory.used(),
            descriptors: budget.descriptors.used(),
            descriptor_limit: budget.descriptors.limit,
            evictions: budget.evictions.load(Relaxed),
        }
    }

    /// Takes a place for a connection: a free one, or that of a reader which has stalled.
    fn enter(&self, counters: &Counters) -> Option<Member> {
        let member = counters.open.enter();
        let admitted = self.connections() <= self.0.limits.connections || self.0.budget.evict_one();
        counters.refused.fetch_add((!admitted).into(), Relaxed);
        admitted.then_some(member)
    }

    fn admits(&self, source: IpAddr) -> bool {
        self.0.filter.get().is_none_or(|filter| filter.admits(source))
    }

    fn bans(&self, source: IpAddr) -> bool {
        self.0.filter.get().is_some_and(|filter| filter.bans(source))
    }

    async fn until_banned(&self, source: IpAddr) {
        let mut changes = self.0.filter_changes.subscribe();
        // Asking for admission lets the filter count the drop.
        _ = changes.wait_for(|()| self.bans(source) && !self.admits(source)).await;
    }

    fn connections(&self) -> usize {
        self.0.quic.open.get() + self.0.tcp.open.get()
    }

    /// The most memory that the response to `request` can take before its body starts.
    fn admission_cost(&self, request: &Request<()>) -> usize {
        // A redirect repeats the target, percent-encoded.
        let own_headers = 12 * (FIELD_OVERHEAD + 64) + 3 * target_len(request);
        request_cost(request) + own_headers + headers_cost(self.0.site.extra_headers())
    }

    async fn respond(&self, request: &Request<()>, account: &Arc<Account>) -> Response<Body> {
        self.0.site.respond(request, account, &self.0.cache).await
    }

    async fn until_retired_is(&self, wanted: bool) {
        _ = self.0.retired.subscribe().wait_for(|retired| *retired == wanted).await;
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

/// Lowers a response's charge from the cost of admission to what it really holds.
///
/// `head` is the memory of the response's headers.
fn settle(mut charge: Charge, request: &Request<()>, head: usize, body: &Body) -> Arc<Place> {
    let (memory, descriptors) = body.holdings();
    charge.shrink_to(request_cost(request) + head + memory, descriptors);
    Place::new(charge)
}

fn request_cost(request: &Request<()>) -> usize {
    let line = request.method().as_str().len() + target_len(request);
    RESPONSE_OVERHEAD + line + headers_cost(request.headers())
}

fn headers_cost(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD).sum()
}

fn target_len(request: &Request<()>) -> usize {
    let uri = request.uri();
    uri.authority().map_or(0, |host| host.as_str().len())
        + uri.path_and_query().map_or(0, |target| target.as_str().len())
}
