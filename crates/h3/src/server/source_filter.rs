//! Which sources a server talks to over TCP.

use std::net::IpAddr;

/// Judges the sources of TCP connections. QUIC's packets are filtered beneath the endpoint.
///
/// Neither method may block.
pub trait SourceFilter: Send + Sync + 'static {
    /// Whether to take one more connection or request from `source`, which a rate may count.
    fn admits(&self, source: IpAddr) -> bool;

    /// Whether `source` is banned, whatever its rate. Its connections are then reset.
    fn bans(&self, source: IpAddr) -> bool;
}
