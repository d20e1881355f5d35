//! What a server allows its clients.

use std::time::Duration;

/// The time that a client has to finish its handshake, and to let us open a control stream.
///
/// A successor that stalls can cause an outage of 5 s, and a client whose timer has backed off
/// through that may be silent for as long again.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// The time that a client has to get on with its requests' headers, and to send a request's body.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The time that a client has for each step of closing a connection.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a retired server waits for a request that a client is likely to be sending.
pub(super) const RETIREMENT_GRACE: Duration = Duration::from_secs(2);
/// For how many idle timeouts a client may go on reading after its last response has been sent. A
/// client buffers megabytes, and may discard them when its connection closes.
const READING_IDLE_TIMEOUTS: u32 = 10;

/// Smaller budgets for responses are raised to this, so that a listing fits.
pub(super) const MIN_RESPONSE_MEMORY_BYTES: usize = 16 << 20;
/// What a connection takes beside its responses, if its client is honest.
const CONNECTION_BYTES: usize = 100 << 10;
/// What a place in [`Limits::sessions`] takes in both stores, with server names of usual length.
const SESSION_BYTES: usize = 800;
/// [`Limits::within`] allows this many connections however little memory there is.
const MIN_CONNECTIONS: usize = 16;

/// What a [`Server`](crate::Server) allows.
///
/// ```
/// let mut limits = qxdp_h3::Limits::default();
/// limits.connections = 100;
///
/// let small = qxdp_h3::Limits::within(64 << 20);
/// assert_eq!(small.response_memory, 32 << 20);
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
    ///
    /// A client that has had a response is asked to close, and has ten times as long to finish
    /// reading.
    pub idle_timeout: Duration,
    /// How long [`Server::shutdown`](crate::Server::shutdown) lets responses finish. 10 seconds by
    /// default.
    pub drain_timeout: Duration,
    /// Bytes of memory for all responses together: their state, their listings and their
    /// unacknowledged data. 512 MiB by default, and at least 16 MiB. A sixteenth of it is kept for
    /// the cache of small files.
    ///
    /// Descriptors are bounded likewise, by `RLIMIT_NOFILE` as it is when the server is made. When
    /// either runs short, or a place for a connection does, the connections whose readers have
    /// made no progress for longest are closed, though never within 2 seconds.
    pub response_memory: usize,
    /// Clients that can resume their sessions over QUIC, and as many with the session IDs of TLS
    /// 1.2. Past it, the oldest is forgotten. 131,072 by default.
    pub sessions: usize,
}

impl Limits {
    /// The default limits, lowered until all that they allow fits into `memory` bytes.
    ///
    /// Responses get up to a half, sessions up to an eighth, and connections the rest.
    pub fn within(memory: usize) -> Self {
        let mut limits = Self::default();
        limits.response_memory =
            (memory / 2).clamp(MIN_RESPONSE_MEMORY_BYTES, limits.response_memory);
        limits.sessions = limits.sessions.min(memory / 8 / SESSION_BYTES);
        let rest = memory.saturating_sub(limits.response_memory + limits.sessions * SESSION_BYTES);
        limits.connections = (rest / CONNECTION_BYTES).clamp(MIN_CONNECTIONS, limits.connections);
        limits
    }

    /// How long after its last response a connection is left open for its client to close.
    pub(super) fn reading_time(&self) -> Duration {
        self.idle_timeout.saturating_mul(READING_IDLE_TIMEOUTS)
    }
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
            sessions: 1 << 17,
        }
    }
}
