//! Reading a UDP datagram or a TCP segment out of an Ethernet frame.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, Ipv4Header, Ipv4HeaderSlice, Ipv6Header,
    Ipv6HeaderSlice, SingleVlanHeader, SingleVlanHeaderSlice, TcpHeaderSlice, UdpHeader,
    UdpHeaderSlice,
};

use crate::{
    checksum::{self, Sum},
    ecn::Ecn,
    protocol::Protocol,
};

/// A UDP datagram, borrowed from the memory that it arrived in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram<'a> {
    /// The sender.
    pub source: SocketAddr,
    /// The address and port that the sender dialled.
    pub destination: SocketAddr,
    /// The congestion mark.
    pub ecn: Ecn,
    /// The bytes after the UDP header, or all of a TCP segment.
    pub payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// A datagram that did not come from a frame, such as one read from a kernel socket.
    #[inline]
    pub fn new(source: SocketAddr, destination: SocketAddr, ecn: Ecn, payload: &'a [u8]) -> Self {
        Self { source, destination, ecn, payload }
    }

    /// Reads an unfragmented packet without IP options, behind at most one VLAN tag.
    ///
    /// As in Linux, the IP length bounds the packet and then the UDP length bounds the payload.
    ///
    /// # Errors
    ///
    /// The frame is cut short, is not plain UDP, or fails a checksum that `verify` names.
    #[inline(always)]
    pub fn parse(frame: &'a [u8], verify: Verify) -> Result<Self, ParseError> {
        let ip = Packet::parse(frame, Protocol::Udp)?;
        let udp = UdpHeaderSlice::from_slice(ip.payload).map_err(malformed)?;
        let segment = ip.payload.get(..udp.length().into());
        let segment = segment.ok_or(ParseError::Malformed)?;
        let payload = segment.get(UdpHeader::LEN..).ok_or(ParseError::Malformed)?;
        match udp.checksum() {
            // Zero means that the sender computed no checksum, which only IPv4 allows (RFC 8200, 8.1).
            0 if ip.source.is_ipv6() => return Err(ParseError::Checksum),
            0 => {}
            _ if verify == Verify::Headers => {}
            field => verify_checksum(Protocol::Udp, ip.addresses, segment, field, verify)?,
        }
        Ok(Self {
            source: SocketAddr::new(ip.source, udp.source_port()),
            destination: SocketAddr::new(ip.destination, udp.destination_port()),
            ecn: ip.ecn,
            payload,
        })
    }

    /// Like [`parse`](Self::parse) for TCP, whose checksum is verified even under [`Verify::Headers`].
    ///
    /// # Errors
    ///
    /// The frame is cut short, is not plain TCP, or has a wrong checksum.
    #[inline(never)]
    pub fn parse_tcp(frame: &'a [u8], verify: Verify) -> Result<Self, ParseError> {
        Packet::parse(frame, Protocol::Tcp)?.into_segment(verify)
    }

    /// Like [`parse_tcp`](Self::parse_tcp), for a segment that a raw socket has received.
    ///
    /// Its checksum may be unfinished, since the kernel leaves it so in segments that GRO has merged.
    ///
    /// # Errors
    ///
    /// The segment is cut short, or has a wrong checksum.
    #[doc(hidden)]
    pub fn from_tcp(
        source: IpAddr,
        destination: IpAddr,
        segment: &'a [u8],
    ) -> Result<Self, ParseError> {
        // The zeroes that lengthen an IPv4 address add nothing to a sum.
        let addresses = [source, destination].map(|ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        let addresses = addresses.as_flattened();
        let packet = Packet { source, destination, addresses, ecn: Ecn::NotEct, payload: segment };
        // The packet borrows `addresses`, so its datagram cannot be returned as it is.
        let Datagram { source, destination, ecn, .. } = packet.into_segment(Verify::Finished)?;
        Ok(Self { source, destination, ecn, payload: segment })
    }
}

/// Which checksums [`Datagram::parse`] verifies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// The IPv4 header's and UDP's.
    All,
    /// The same, unless the checksum is only the pseudo-header's sum.
    ///
    /// A sender leaves that in the field for its NIC to finish, and a virtual link has no NIC.
    Finished,
    /// Only the IPv4 header's, for protocols that authenticate their payload.
    Headers,
}

/// Why a frame holds no datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// A header is cut short, or its lengths disagree.
    #[error("a header is cut short, or its lengths disagree")]
    Malformed,
    /// The frame holds another protocol, a fragment, or IP options.
    #[error("the frame is not plain UDP")]
    Unsupported,
    /// A checksum is wrong, or missing under IPv6.
    #[error("a checksum is wrong")]
    Checksum,
}

/// An IP packet whose header has been checked.
struct Packet<'a> {
    source: IpAddr,
    destination: IpAddr,
    /// Both addresses, as the pseudo-header has them.
    addresses: &'a [u8],
    ecn: Ecn,
    payload: &'a [u8],
}

// The parsers are always inlined. With two callers, LLVM would otherwise keep them as functions,
// which test `protocol` for each packet.
impl<'a> Packet<'a> {
    #[inline(always)]
    fn parse(frame: &'a [u8], protocol: Protocol) -> Result<Self, ParseError> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame).map_err(malformed)?;
        let mut ether_type = ethernet.ether_type();
        let mut rest = &frame[Ethernet2Header::LEN..];
        if ether_type == EtherType::VLAN_TAGGED_FRAME {
            let tag = SingleVlanHeaderSlice::from_slice(rest).map_err(malformed)?;
            ether_type = tag.ether_type();
            rest = &rest[SingleVlanHeader::LEN..];
        }
        match ether_type {
            EtherType::IPV4 => Self::parse_v4(rest, protocol),
            EtherType::IPV6 => Self::parse_v6(rest, protocol),
            _ => Err(ParseError::Unsupported),
        }
    }

    #[inline]
    fn into_segment(self, verify: Verify) -> Result<Datagram<'a>, ParseError> {
        let tcp = TcpHeaderSlice::from_slice(self.payload).map_err(malformed)?;
        verify_checksum(Protocol::Tcp, self.addresses, self.payload, tcp.checksum(), verify)?;
        Ok(Datagram {
            source: SocketAddr::new(self.source, tcp.source_port()),
            destination: SocketAddr::new(self.destination, tcp.destination_port()),
            ecn: self.ecn,
            payload: self.payload,
        })
    }

    #[inline(always)]
    fn parse_v4(bytes: &'a [u8], protocol: Protocol) -> Result<Self, ParseError> {
        let header = Ipv4HeaderSlice::from_slice(bytes).map_err(malformed)?;
        if header.protocol().0 != protocol.number()
            || header.is_fragmenting_payload()
            || !header.options().is_empty()
        {
            return Err(ParseError::Unsupported);
        }
        if checksum::portable(&bytes[..Ipv4Header::MIN_LEN]).finish() != 0 {
            return Err(ParseError::Checksum);
        }
        // The frame may be longer than the packet, since Ethernet pads short frames.
        let payload = bytes.get(Ipv4Header::MIN_LEN..header.total_len().into());
        Ok(Self {
            source: header.source_addr().into(),
            destination: header.destination_addr().into(),
            addresses: &bytes[12..Ipv4Header::MIN_LEN],
            ecn: Ecn::from_bits(bytes[1]),
            payload: payload.ok_or(ParseError::Malformed)?,
        })
    }

    #[inline(always)]
    fn parse_v6(bytes: &'a [u8], protocol: Protocol) -> Result<Self, ParseError> {
        let header = Ipv6HeaderSlice::from_slice(bytes).map_err(malformed)?;
        if header.next_header().0 != protocol.number() {
            return Err(ParseError::Unsupported);
        }
        let payload = bytes[Ipv6Header::LEN..].get(..header.payload_length().into());
        Ok(Self {
            source: header.source_addr().into(),
            destination: header.destination_addr().into(),
            addresses: &bytes[8..Ipv6Header::LEN],
            ecn: Ecn::from_bits(header.traffic_class()),
            payload: payload.ok_or(ParseError::Malformed)?,
        })
    }
}

/// Checks a UDP or TCP checksum. `field` is the value that `segment` holds.
#[inline(always)]
fn verify_checksum(
    protocol: Protocol,
    addresses: &[u8],
    segment: &[u8],
    field: u16,
    verify: Verify,
) -> Result<(), ParseError> {
    let len = u16::try_from(segment.len()).map_err(malformed)?;
    let pseudo_header =
        checksum::portable(addresses) + Sum::word(protocol.number().into()) + Sum::word(len);
    let is_unfinished = verify == Verify::Finished && field == pseudo_header.fold();
    if is_unfinished || (pseudo_header + checksum::sum(segment)).finish() == 0 {
        Ok(())
    } else {
        Err(ParseError::Checksum)
    }
}

fn malformed<E>(_: E) -> ParseError {
    ParseError::Malformed
}
