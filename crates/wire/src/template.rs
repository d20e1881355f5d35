//! Prebuilt headers for the frames of one flow.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IpDscp, IpNumber, Ipv4Header, Ipv6Header, SingleVlanHeader,
    UdpHeader, VlanId,
};

use crate::{
    checksum::{self, Sum},
    ecn::Ecn,
};

const MAX_HEADERS: usize =
    Ethernet2Header::LEN + SingleVlanHeader::LEN + Ipv6Header::LEN + UdpHeader::LEN;

/// Everything that the frames of one flow have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flow {
    /// Our address and port.
    pub source: SocketAddr,
    /// The peer's address and port.
    pub destination: SocketAddr,
    /// The MAC address of the sending device.
    pub source_mac: [u8; 6],
    /// The MAC address of the next hop.
    pub destination_mac: [u8; 6],
    /// An 802.1Q tag to add.
    pub vlan: Option<u16>,
    /// The IPv4 time to live or the IPv6 hop limit.
    pub hop_limit: u8,
    /// The differentiated services code point, below 64.
    pub dscp: u8,
    /// Whether to compute UDP checksums. IPv6 always has them.
    pub checksum: bool,
}

impl Flow {
    /// A flow with zero MAC addresses, no tag, a hop limit of 64 and checksums.
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            source,
            destination,
            source_mac: [0; 6],
            destination_mac: [0; 6],
            vlan: None,
            hop_limit: 64,
            dscp: 0,
            checksum: true,
        }
    }
}

/// The headers of a [`Flow`], lacking only lengths, ECN and checksums.
///
/// IPv4 packets carry don't-fragment and an identification of 0, as RFC 6864 allows.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    bytes: [u8; MAX_HEADERS],
    ip_offset: u8,
    len: u8,
    ipv4: bool,
    checksum: bool,
    ip_sum: u16,
    udp_sum: u16,
}

impl Template {
    /// Builds the headers. `None` if the address families differ, or a field is out of range.
    pub fn new(flow: &Flow) -> Option<Self> {
        let ipv4 = flow.source.is_ipv4();
        let mut template = Self {
            bytes: [0; MAX_HEADERS],
            ip_offset: 0,
            len: 0,
            ipv4,
            checksum: flow.checksum || !ipv4,
            ip_sum: 0,
            udp_sum: 0,
        };
        template.push_link(flow)?;
        template.ip_offset = template.len;
        let addresses = template.push_ip(flow)?;
        let udp = UdpHeader {
            source_port: flow.source.port(),
            destination_port: flow.destination.port(),
            length: 0,
            checksum: 0,
        };
        let ports = template.push(&udp.to_bytes());
        template.udp_sum = (addresses + Sum::word(IpNumber::UDP.0.into()) + ports).fold();
        Some(template)
    }

    /// The offset of the payload in a frame.
    #[inline]
    pub fn header_len(&self) -> usize {
        self.len.into()
    }

    /// The bytes of IP and UDP headers, which count against the MTU: 28 for IPv4, 48 for IPv6.
    #[inline]
    pub fn overhead(&self) -> usize {
        (self.len - self.ip_offset).into()
    }

    /// Points the frames at another next hop. No checksum covers the MAC address.
    #[inline]
    pub fn set_destination_mac(&mut self, mac: [u8; 6]) {
        self.bytes[..6].copy_from_slice(&mac);
    }

    /// Points the frames at another address and port, for far less than a new template costs.
    ///
    /// Returns false, and changes nothing, if `destination` is of the other address family.
    #[inline]
    pub fn set_destination(&mut self, destination: SocketAddr) -> bool {
        // In both families the destination address is the last field before the UDP header.
        let udp = self.header_len() - UdpHeader::LEN;
        let address = match (destination.ip(), self.ipv4) {
            (IpAddr::V4(ip), true) => {
                let change = self.replace(udp - 4, ip.octets());
                self.ip_sum = (Sum::word(self.ip_sum) + change).fold();
                change
            }
            (IpAddr::V6(ip), false) => self.replace(udp - 16, ip.octets()),
            _ => return false,
        };
        let port = self.replace(udp + 2, destination.port().to_be_bytes());
        self.udp_sum = (Sum::word(self.udp_sum) + address + port).fold();
        true
    }

    /// Writes a whole frame and returns its length, or `None` if it does not fit.
    #[inline]
    pub fn emit(&self, frame: &mut [u8], payload: &[u8], ecn: Ecn) -> Option<usize> {
        let (headers, body) = self.split(frame, payload.len())?;
        let sum = if self.checksum {
            Some(checksum::copy_and_sum(body, payload))
        } else {
            body.copy_from_slice(payload);
            None
        };
        Some(self.write_headers(headers, payload.len(), sum, ecn))
    }

    /// Like [`emit`](Self::emit), but `fill` writes the `len` payload bytes, which start as zeroes.
    #[inline]
    pub fn emit_with(
        &self,
        frame: &mut [u8],
        len: usize,
        ecn: Ecn,
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<usize> {
        let (headers, body) = self.split(frame, len)?;
        body.fill(0);
        fill(body);
        let sum = self.checksum.then(|| checksum::sum(body));
        Some(self.write_headers(headers, len, sum, ecn))
    }

    /// Like [`emit`](Self::emit), but fills one buffer after another, as a jumbo frame needs.
    ///
    /// The first buffer must hold the headers, and each one that is filled before the payload
    /// ends must have an even length. Otherwise, or if the buffers run out, this returns `None`.
    pub fn emit_across<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a mut [u8]>,
        payload: &[u8],
        ecn: Ecn,
    ) -> Option<usize> {
        if payload.len() > self.max_payload() {
            return None;
        }
        let mut buffers = buffers.into_iter();
        let (headers, mut room) = buffers.next()?.split_at_mut_checked(self.header_len())?;
        let (mut rest, mut sum) = (payload, Sum::default());
        loop {
            let (part, later) = rest.split_at(room.len().min(rest.len()));
            match self.checksum {
                true => sum = sum + checksum::copy_and_sum(&mut room[..part.len()], part),
                false => room[..part.len()].copy_from_slice(part),
            }
            if later.is_empty() {
                let sum = self.checksum.then_some(sum);
                return Some(self.write_headers(headers, payload.len(), sum, ecn));
            }
            // The sums of the parts add up only if each starts on a word.
            room = buffers.next().filter(|_| part.len() % 2 == 0)?;
            rest = later;
        }
    }

    /// What the 16-bit length fields allow.
    #[inline]
    fn max_payload(&self) -> usize {
        usize::from(u16::MAX) - if self.ipv4 { self.overhead() } else { UdpHeader::LEN }
    }

    /// Overwrites a field, and returns what that adds to a sum which covers it.
    #[inline]
    fn replace<const N: usize>(&mut self, offset: usize, value: [u8; N]) -> Sum {
        let field = &mut self.bytes[offset..][..N];
        let change = checksum::portable(field).negate() + checksum::portable(&value);
        field.copy_from_slice(&value);
        change
    }

    #[inline]
    fn split<'a>(&self, frame: &'a mut [u8], len: usize) -> Option<(&'a mut [u8], &'a mut [u8])> {
        if len > self.max_payload() {
            return None;
        }
        let (headers, rest) = frame.split_at_mut_checked(self.header_len())?;
        Some((headers, rest.get_mut(..len)?))
    }

    #[inline]
    fn write_headers(&self, headers: &mut [u8], len: usize, sum: Option<Sum>, ecn: Ecn) -> usize {
        headers.copy_from_slice(&self.bytes[..self.header_len()]);
        let (ip, udp) = headers[self.ip_offset.into()..].split_at_mut(self.overhead() - 8);
        let udp_len = (UdpHeader::LEN + len) as u16;
        if self.ipv4 {
            let total = udp_len + Ipv4Header::MIN_LEN_U16;
            let sum = Sum::word(self.ip_sum) + Sum::word(ecn as u16) + Sum::word(total);
            ip[1] |= ecn as u8;
            ip[2..4].copy_from_slice(&total.to_be_bytes());
            ip[10..12].copy_from_slice(&sum.finish().to_be_bytes());
        } else {
            ip[1] |= (ecn as u8) << 4;
            ip[4..6].copy_from_slice(&udp_len.to_be_bytes());
        }
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        if let Some(payload) = sum {
            // The length counts twice: in the pseudo-header and in the header.
            let sum = Sum::word(self.udp_sum) + Sum::word(udp_len) + Sum::word(udp_len) + payload;
            let field = match sum.finish() {
                0 => 0xffff,
                field => field,
            };
            udp[6..8].copy_from_slice(&field.to_be_bytes());
        }
        self.header_len() + len
    }

    fn push_link(&mut self, flow: &Flow) -> Option<()> {
        let ether_type = if self.ipv4 { EtherType::IPV4 } else { EtherType::IPV6 };
        let ethernet = Ethernet2Header {
            source: flow.source_mac,
            destination: flow.destination_mac,
            ether_type: flow.vlan.map_or(ether_type, |_| EtherType::VLAN_TAGGED_FRAME),
        };
        self.push(&ethernet.to_bytes());
        if let Some(vlan) = flow.vlan {
            let tag = SingleVlanHeader {
                vlan_id: VlanId::try_new(vlan).ok()?,
                ether_type,
                ..SingleVlanHeader::default()
            };
            self.push(&tag.to_bytes());
        }
        Some(())
    }

    /// Returns the sum of the two addresses.
    fn push_ip(&mut self, flow: &Flow) -> Option<Sum> {
        let dscp = IpDscp::try_new(flow.dscp).ok()?;
        match (flow.source.ip(), flow.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let header = Ipv4Header {
                    dscp,
                    total_len: 0,
                    dont_fragment: true,
                    time_to_live: flow.hop_limit,
                    protocol: IpNumber::UDP,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv4Header::default()
                };
                self.ip_sum = self.push(&header.to_bytes()).fold();
                Some(checksum::portable(&header.source) + checksum::portable(&header.destination))
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let mut header = Ipv6Header {
                    next_header: IpNumber::UDP,
                    hop_limit: flow.hop_limit,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv6Header::default()
                };
                header.set_dscp(dscp);
                self.push(&header.to_bytes());
                Some(checksum::portable(&header.source) + checksum::portable(&header.destination))
            }
            _ => None,
        }
    }

    /// Appends a header and returns its sum.
    fn push(&mut self, header: &[u8]) -> Sum {
        self.bytes[self.len.into()..][..header.len()].copy_from_slice(header);
        self.len += header.len() as u8;
        checksum::portable(header)
    }
}
