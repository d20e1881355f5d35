//! The server: the limits, the counters and the shutdown that its endpoints and listeners share.

mod access;
mod cached_head;
mod connection;
mod cost;
mod exchange;
mod handshake;
mod limits;
mod listener;
mod log_entry;
mod quic;
mod refusal;
mod request_stream;
mod response_stream;
mod scheduler;
mod source_filter;
mod stats;
mod stream_limit;
mod tcp;

use std::{
    fmt,
    net::IpAddr,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use http::{Request, Response};
use quinn::{Incoming, ServerConfig};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{
    Site,
    budget::{Account, Budget},
    site::{Body, Cache},
    tls::Resumption,
};
pub use access::Access;
use cached_head::CachedHead;
pub use limits::Limits;
use limits::{CLOSE_TIMEOUT, MIN_RESPONSE_MEMORY_BYTES};
pub use listener::Listener;
pub use source_filter::SourceFilter;
pub use stats::{ConnectionStats, Stats};
use stats::{Counters, Gauge, GaugeGuard};

/// Serves a [`Site`] on any number of endpoints. Clones share their limits, their shutdown, and
/// the sessions that clients resume.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

type Log = Box<dyn Fn(&Access<'_>) + Send + Sync>;
type ChooseConfig = Box<dyn Fn(&Incoming) -> Option<Arc<ServerConfig>> + Send + Sync>;

struct Shared {
    site: Site,
    cache: Cache<CachedHead>,
    limits: Limits,
    log: OnceLock<Log>,
    choose_config: OnceLock<ChooseConfig>,
    filter: OnceLock<Box<dyn SourceFilter>>,
    filter_changes: watch::Sender<()>,
    stopping: watch::Sender<bool>,
    retired: watch::Sender<bool>,
    budget: Arc<Budget>,
    resumption: Resumption,
    /// The QUIC handshakes under way.
    handshakes: Gauge,
    quic: Counters,
    tcp: Counters,
}

impl Server {
    /// Makes a server that is not yet listening.
    pub fn new(site: Site, limits: Limits) -> Self {
        let memory = limits.response_memory.max(MIN_RESPONSE_MEMORY_BYTES);
        let cache_memory = memory / 16;
        Self(Arc::new(Shared {
            cache: Cache::new(cache_memory, cost::of_headers(site.extra_headers())),
            site,
            limits,
            log: OnceLock::new(),
            choose_config: OnceLock::new(),
            filter: OnceLock::new(),
            filter_changes: watch::Sender::new(()),
            stopping: watch::Sender::new(false),
            retired: watch::Sender::new(false),
            budget: Arc::new(Budget::new(memory - cache_memory)),
            resumption: Resumption::new(limits.sessions),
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

    /// Lets `choose` give a QUIC client another configuration than its endpoint's. It must not
    /// block. A server keeps its first.
    ///
    /// `choose` is asked only about a client that is about to be accepted, and never about one that
    /// gets a Retry or is refused. It should return another result of
    /// [`quic_config`](Self::quic_config), so that the client gets this server's limits and can
    /// resume its session.
    #[must_use]
    pub fn choose_config(
        self,
        choose: impl Fn(&Incoming) -> Option<Arc<ServerConfig>> + Send + Sync + 'static,
    ) -> Self {
        _ = self.0.choose_config.set(Box::new(choose));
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

    /// Refuses new connections, sends `GOAWAY` on the open ones, and lets their responses finish.
    ///
    /// A client that has had a response is left to close its connection, since it may still be
    /// reading. [`Limits::drain_timeout`] bounds the wait.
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
            evictions: budget.evictor.evictions(),
        }
    }

    /// Counts a new connection if it is within the limit, or if a stalled one can be evicted for
    /// it.
    fn take_connection_slot(&self, counters: &Counters) -> Option<GaugeGuard> {
        // Counting before the test keeps two workers from both taking the last slot.
        let slot = counters.open.enter();
        if self.open_connections() <= self.0.limits.connections || self.0.budget.evictor.evict_one()
        {
            return Some(slot);
        }
        counters.refused.fetch_add(1, Relaxed);
        None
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

    fn open_connections(&self) -> usize {
        self.0.quic.open.get() + self.0.tcp.open.get()
    }

    async fn respond(&self, request: &Request<()>, account: &Arc<Account>) -> Response<Body> {
        self.0.site.respond(request, account, &self.0.cache).await
    }

    async fn until_retired_is(&self, wanted: bool) {
        _ = self.0.retired.subscribe().wait_for(|retired| *retired == wanted).await;
    }

    async fn until_stopped(&self) {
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

/// Waits for every task. Unlike `JoinSet::join_all`, it leaves the set to a caller that gives up.
async fn join_all(tasks: &mut JoinSet<()>) {
    while tasks.join_next().await.is_some() {}
}

/// Ends once a client that was asked to close has had its time, and has no response under way.
async fn until_unresponsive(account: &Account) {
    sleep(CLOSE_TIMEOUT).await;
    account.activity.idle_for(CLOSE_TIMEOUT).await;
}
