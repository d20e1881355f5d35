//! What callers say about datagrams, and are told.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use qxdp_wire::{Datagram, Ecn};

/// One or more datagrams for one peer.
///
/// ```
/// use qxdp_udp::{Ecn, Transmit};
///
/// let mut transmit = Transmit::new("192.0.2.1:7000".parse()?, b"onetwosix");
/// transmit.segment_size = Some(3);
/// transmit.ecn = Ecn::Ect0;
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transmit<'a> {
    /// The peer.
    pub destination: SocketAddr,
    /// The address to send from. By default, the bound address or the route's.
    pub source_ip: Option<IpAddr>,
    /// The congestion mark.
    pub ecn: Ecn,
    /// The payload, or the payloads back to back.
    pub contents: &'a [u8],
    /// Cuts `contents` into at most [`MAX_SEGMENTS`](Self::MAX_SEGMENTS) datagrams of this size.
    /// The last may be shorter.
    pub segment_size: Option<usize>,
}

impl<'a> Transmit<'a> {
    /// The most datagrams in one transmit.
    pub const MAX_SEGMENTS: usize = 64;

    /// One datagram with no congestion mark.
    #[inline]
    pub fn new(destination: SocketAddr, contents: &'a [u8]) -> Self {
        Self { destination, source_ip: None, ecn: Ecn::NotEct, contents, segment_size: None }
    }

    /// The number of datagrams, and the length of all but the last.
    #[inline]
    pub(crate) fn segments(&self) -> (usize, usize) {
        let bytes = self.contents.len();
        match self.segment_size {
            Some(size) if size > 0 && size < bytes => (bytes.div_ceil(size), size),
            _ => (1, bytes),
        }
    }
}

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
