//! The addresses that name a connection, and the way that its segments take.

use std::net::SocketAddr;

/// A connection's two addresses and ports, in one spelling, so that they can be a key.
///
/// IPv4 is never mapped into IPv6 here, and only the peer has a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FourTuple {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

/// Where a segment goes, and by which way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) tuple: FourTuple,
    /// The peer's segments come through the kernel, which may have to undo a translation.
    pub(crate) through_kernel: bool,
}

impl FourTuple {
    #[inline]
    pub(crate) fn new(local: SocketAddr, peer: SocketAddr) -> Self {
        Self { local: (local.ip().to_canonical(), local.port()).into(), peer: canonical(peer) }
    }

    /// The bytes of the IP header before each segment.
    pub(crate) fn ip_header_len(&self) -> usize {
        if self.peer.is_ipv4() { 20 } else { 40 }
    }

    /// The addresses as a kernel socket would report them. An IPv6 socket maps IPv4 into IPv6.
    pub(crate) fn as_reported(self, is_ipv6_socket: bool) -> Self {
        let report = |address| match address {
            SocketAddr::V4(v4) if is_ipv6_socket => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            address => address,
        };
        Self { local: report(self.local), peer: report(self.peer) }
    }
}

/// Unmaps IPv4, and drops the flow label. Only a link-local address keeps its scope.
#[inline]
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => {
            std::net::SocketAddrV6::new(*v6.ip(), v6.port(), 0, v6.scope_id()).into()
        }
        address => (address.ip().to_canonical(), address.port()).into(),
    }
}
