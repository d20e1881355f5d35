//! The addresses that name a connection, and its way.

use std::net::SocketAddr;

/// IPv4 is never mapped into IPv6 here, and only the peer has a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ends {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

/// Where a segment goes, and by which way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) ends: Ends,
    /// The peer's segments come through the kernel, which may have to undo a translation.
    pub(crate) through_kernel: bool,
}

impl Ends {
    #[inline]
    pub(crate) fn new(local: SocketAddr, peer: SocketAddr) -> Self {
        Self { local: (local.ip().to_canonical(), local.port()).into(), peer: canonical(peer) }
    }

    /// The bytes of the IP header before each segment.
    pub(crate) fn ip_header_len(&self) -> usize {
        if self.peer.is_ipv4() { 20 } else { 40 }
    }

    /// As a kernel socket of IPv6, or else of IPv4, would report them.
    pub(crate) fn present(self, ipv6: bool) -> Self {
        let present = |address| match address {
            SocketAddr::V4(v4) if ipv6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            address => address,
        };
        Self { local: present(self.local), peer: present(self.peer) }
    }
}

#[inline]
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => {
            std::net::SocketAddrV6::new(*v6.ip(), v6.port(), 0, v6.scope_id()).into()
        }
        address => (address.ip().to_canonical(), address.port()).into(),
    }
}
