//! A TCP segment on its way out.

use std::net::{IpAddr, SocketAddr};

/// A TCP segment for [`SegmentSocket::send`](crate::SegmentSocket::send).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Segment<'a> {
    /// Our address.
    pub source: IpAddr,
    /// The peer, as the socket reports it.
    pub destination: SocketAddr,
    /// The TCP header, with a checksum of zero, and the data.
    pub bytes: &'a [u8],
    /// It must take the kernel, as the reply to a segment that NAT may have translated.
    pub through_kernel: bool,
}

impl<'a> Segment<'a> {
    /// A segment that may take AF_XDP.
    pub fn new(source: IpAddr, destination: SocketAddr, bytes: &'a [u8]) -> Self {
        Self { source, destination, bytes, through_kernel: false }
    }
}
