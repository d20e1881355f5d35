//! The traffic that belongs to a socket.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use qxdp_wire::{Protocol, Verify};

use crate::address::widen;

/// Names a socket. No number is used twice.
pub type SocketId = u64;

/// A socket's addresses, and the options that decide which datagrams are its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// A TCP socket's datagrams are whole segments.
    pub protocol: Protocol,
    /// As the kernel reports it.
    pub local: SocketAddr,
    /// The peer of a connected socket, as the kernel reports it.
    pub peer: Option<SocketAddr>,
    /// An IPv6 wildcard also takes IPv4.
    pub dual_stack: bool,
    /// From `SO_REUSEPORT`: sockets with equal claims divide the flows among them.
    pub reuse_port: bool,
    /// From `SO_BINDTODEVICE`.
    pub device: Option<u32>,
    /// Which checksums the socket needs verified.
    pub verify: Verify,
}

impl Claim {
    /// The claim of a UDP socket that is bound with no options.
    pub fn new(local: SocketAddr) -> Self {
        Self {
            protocol: Protocol::Udp,
            local,
            peer: None,
            dual_stack: local.is_ipv6(),
            reuse_port: false,
            device: None,
            verify: Verify::All,
        }
    }

    /// The local port.
    pub fn port(&self) -> u16 {
        self.local.port()
    }

    /// Whether the socket is bound to `destination`, which is as on the wire and never mapped.
    #[inline]
    pub fn accepts(&self, destination: SocketAddr) -> bool {
        destination.port() == self.local.port()
            && match self.local.ip().to_canonical() {
                IpAddr::V4(ip) if ip.is_unspecified() => destination.is_ipv4(),
                IpAddr::V6(ip) if ip.is_unspecified() => destination.is_ipv6() || self.dual_stack,
                ip => ip == destination.ip(),
            }
    }

    /// Whether a kernel socket would send to `peer` rather than fail.
    #[inline]
    pub(crate) fn reaches(&self, peer: SocketAddr) -> bool {
        peer.port() != 0
            && match self.local {
                SocketAddr::V4(_) => peer.is_ipv4(),
                SocketAddr::V6(_) => self.dual_stack || peer.ip().to_canonical().is_ipv6(),
            }
    }

    /// An address from the wire, as a kernel socket would report it.
    #[inline]
    pub(crate) fn present(&self, address: SocketAddr, ifindex: u32) -> SocketAddr {
        if self.local.is_ipv4() {
            return address;
        }
        let ip = widen(address.ip());
        let scope = if ip.is_unicast_link_local() { ifindex } else { 0 };
        SocketAddrV6::new(ip, address.port(), 0, scope).into()
    }
}
