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

/// What a [`Server`](crate::Server) allows.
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
