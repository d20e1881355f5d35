//! Datagrams on their way out. They keep this one form from the caller to the ring or the kernel.

use std::net::{IpAddr, SocketAddr};

use qxdp_wire::Ecn;

/// The most payload that one send with GSO takes. A NIC segments a packet only while that, with
/// its Ethernet, VLAN, IPv6 and UDP headers, is under 64 KiB.
const MAX_GSO_BYTES: usize = 65_535 - 18 - 40 - 8;

/// One or more datagrams for one peer.
///
/// [`new`](Self::new) makes a single datagram. To send several in one call, put their payloads back
/// to back and set [`segment_size`](Self::segment_size), as with the kernel's GSO.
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
    /// The number and length of datagrams whose payloads a [`Fill`] writes.
    in_place: Option<(usize, usize)>,
}

/// Writes the payload of one datagram, given its index in the transmit.
pub type Fill<'a> = dyn FnMut(usize, &mut [u8]) + 'a;

impl<'a> Transmit<'a> {
    /// The most datagrams in one transmit.
    pub const MAX_SEGMENTS: usize = 64;

    /// One datagram with no congestion mark.
    #[inline]
    pub fn new(destination: SocketAddr, contents: &'a [u8]) -> Self {
        Self {
            destination,
            source_ip: None,
            ecn: Ecn::NotEct,
            contents,
            segment_size: None,
            in_place: None,
        }
    }

    /// `count` datagrams of `len` bytes, which have no contents until a [`Fill`] writes them.
    #[doc(hidden)]
    #[inline]
    pub fn in_place(destination: SocketAddr, count: usize, len: usize) -> Self {
        Self { in_place: Some((count, len)), ..Self::new(destination, &[]) }
    }

    /// The most datagrams of `size` bytes that the kernel takes in one call.
    #[doc(hidden)]
    #[inline]
    pub fn segments_per_call(size: usize) -> usize {
        // GSO cannot make empty datagrams.
        MAX_GSO_BYTES.checked_div(size).unwrap_or(1).clamp(1, Self::MAX_SEGMENTS)
    }

    /// The number of datagrams, and the length of all but the last.
    #[doc(hidden)]
    #[inline]
    pub fn segments(&self) -> (usize, usize) {
        if let Some(segments) = self.in_place {
            return segments;
        }
        let bytes = self.contents.len();
        match self.segment_size {
            Some(size) if size > 0 && size < bytes => (bytes.div_ceil(size), size),
            _ => (1, bytes),
        }
    }

    /// The payloads of `count` datagrams, starting with the one at index `first`.
    ///
    /// `size` is the length that [`segments`](Self::segments) gave, which spares a division.
    #[doc(hidden)]
    #[inline]
    pub fn payloads(&self, first: usize, count: usize, size: usize) -> &'a [u8] {
        let rest = &self.contents[first * size..];
        &rest[..rest.len().min(count * size)]
    }

    /// The bytes in all payloads.
    #[inline]
    pub(crate) fn payload_bytes(&self) -> usize {
        self.in_place.map_or(self.contents.len(), |(count, len)| count * len)
    }
}
