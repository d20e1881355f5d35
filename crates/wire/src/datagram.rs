//! Reading a UDP datagram out of an Ethernet frame.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, IpNumber, Ipv4Header, Ipv4HeaderSlice,
    Ipv6Header, Ipv6HeaderSlice, SingleVlanHeader, SingleVlanHeaderSlice, UdpHeader,
    UdpHeaderSlice,
};

use crate::{
    checksum::{self, Sum},
    ecn::Ecn,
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
    /// The bytes after the UDP header.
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
    #[inline]
    pub fn parse(frame: &'a [u8], verify: Verify) -> Result<Self, ParseError> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame).map_err(malformed)?;
        let (mut ether_type, mut rest) = (ethernet.ether_type(), &frame[Ethernet2Header::LEN..]);
        if ether_type == EtherType::VLAN_TAGGED_FRAME {
            let tag = SingleVlanHeaderSlice::from_slice(rest).map_err(malformed)?;
            (ether_type, rest) = (tag.ether_type(), &rest[SingleVlanHeader::LEN..]);
        }
        let ip = match ether_type {
            EtherType::IPV4 => Packet::parse_v4(rest)?,
            EtherType::IPV6 => Packet::parse_v6(rest)?,
            _ => return Err(ParseError::Unsupported),
        };

        let udp = UdpHeaderSlice::from_slice(ip.payload).map_err(malformed)?;
        let segment = ip.payload.get(..udp.length().into());
        let segment = segment.ok_or(ParseError::Malformed)?;
        let payload = segment.get(UdpHeader::LEN..).ok_or(ParseError::Malformed)?;
        match udp.checksum() {
            0 if ip.source.is_ipv6() => return Err(ParseError::Checksum),
            0 => {}
            _ if verify == Verify::Headers => {}
            field => {
                let pseudo = checksum::portable(ip.addresses)
                    + Sum::word(IpNumber::UDP.0.into())
                    + Sum::word(udp.length());
                // A sender on this host leaves the pseudo-header's sum for a NIC to finish, and a
                // virtual link has no NIC.
                if field != pseudo.fold() && (pseudo + checksum::sum(segment)).finish() != 0 {
                    return Err(ParseError::Checksum);
                }
            }
        }
        Ok(Self {
            source: SocketAddr::new(ip.source, udp.source_port()),
            destination: SocketAddr::new(ip.destination, udp.destination_port()),
            ecn: ip.ecn,
            payload,
        })
    }
}

/// Which checksums [`Datagram::parse`] verifies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// The IPv4 header's and UDP's.
    All,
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

struct Packet<'a> {
    source: IpAddr,
    destination: IpAddr,
    /// Both addresses, as the pseudo-header has them.
    addresses: &'a [u8],
    ecn: Ecn,
    payload: &'a [u8],
}

impl<'a> Packet<'a> {
    #[inline]
    fn parse_v4(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let header = Ipv4HeaderSlice::from_slice(bytes).map_err(malformed)?;
        if header.protocol() != IpNumber::UDP
            || header.is_fragmenting_payload()
            || !header.options().is_empty()
        {
            return Err(ParseError::Unsupported);
        }
        if checksum::portable(&bytes[..Ipv4Header::MIN_LEN]).finish() != 0 {
            return Err(ParseError::Checksum);
        }
        let payload = bytes.get(Ipv4Header::MIN_LEN..header.total_len().into());
        Ok(Self {
            source: header.source_addr().into(),
            destination: header.destination_addr().into(),
            addresses: &bytes[12..Ipv4Header::MIN_LEN],
            ecn: Ecn::from_bits(bytes[1]),
            payload: payload.ok_or(ParseError::Malformed)?,
        })
    }

    #[inline]
    fn parse_v6(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let header = Ipv6HeaderSlice::from_slice(bytes).map_err(malformed)?;
        if header.next_header() != IpNumber::UDP {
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

fn malformed<E>(_: E) -> ParseError {
    ParseError::Malformed
}
