//! What a caller is told about a received datagram.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use qxdp_wire::{Datagram, Ecn};

/// The details of a received datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecvMeta {
    /// The sender.
    pub source: SocketAddr,
    /// The address that the sender dialled, which a reply should come from.
    pub destination_ip: IpAddr,
    /// The congestion mark.
    pub ecn: Ecn,
    /// The bytes copied. What did not fit the buffer is lost, as with a kernel socket.
    pub len: usize,
    /// The length of each datagram in the buffer but the last, which may be shorter. Never 0.
    pub stride: usize,
}

impl RecvMeta {
    #[inline]
    pub(crate) fn copy(datagram: &Datagram<'_>, buffer: &mut [u8]) -> Self {
        let len = datagram.payload.len().min(buffer.len());
        buffer[..len].copy_from_slice(&datagram.payload[..len]);
        Self {
            source: datagram.source,
            destination_ip: datagram.destination.ip(),
            ecn: datagram.ecn,
            len,
            stride: len.max(1),
        }
    }
}

impl Default for RecvMeta {
    fn default() -> Self {
        Self {
            source: (Ipv6Addr::UNSPECIFIED, 0).into(),
            destination_ip: Ipv6Addr::UNSPECIFIED.into(),
            ecn: Ecn::NotEct,
            len: 0,
            stride: 1,
        }
    }
}
