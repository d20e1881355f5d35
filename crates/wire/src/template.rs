//! Prebuilt headers for the frames of one flow.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IpDscp, IpNumber, Ipv4Header, Ipv6Header, SingleVlanHeader,
    TcpHeader, UdpHeader, VlanId,
};

use crate::{
    checksum::{self, Sum},
    ecn::Ecn,
    protocol::Protocol,
};

const MAX_HEADER_BYTES: usize =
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
    /// Gives IPv6 packets a flow label, which is a hash of this seed, the addresses and UDP's ports.
    pub label_seed: Option<u32>,
    /// Whether to compute UDP checksums. IPv6 and TCP always have them.
    pub checksum: bool,
    /// For TCP, each payload is a segment with its own ports and a checksum of zero.
    pub protocol: Protocol,
}

impl Flow {
    /// A UDP flow with zero MAC addresses, no tag, a hop limit of 64 and checksums.
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            source,
            destination,
            source_mac: [0; 6],
            destination_mac: [0; 6],
            vlan: None,
            hop_limit: 64,
            dscp: 0,
            label_seed: None,
            checksum: true,
            protocol: Protocol::Udp,
        }
    }
}

/// The headers of a [`Flow`], lacking only lengths, ECN and checksums.
///
/// IPv4 packets carry don't-fragment and an identification of 0, as RFC 6864 allows.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    bytes: [u8; MAX_HEADER_BYTES],
    ip_offset: u8,
    transport_offset: u8,
    /// The bytes in use. For TCP they end at `transport_offset`, since the payload has the header.
    len: u8,
    ipv4: bool,
    protocol: Protocol,
    checksum: Checksum,
    /// The sum of the IPv4 header, whose length, ECN and checksum are still zero.
    ip_sum: u16,
    /// The sum of the pseudo-header, without its length.
    pseudo_sum: u16,
    /// The sum of the ports in a UDP header.
    port_sum: u16,
    label_seed: Option<u32>,
}

impl Template {
    /// Builds the headers. `None` if the address families differ, or a field is out of range.
    pub fn new(flow: &Flow) -> Option<Self> {
        let ipv4 = flow.source.is_ipv4();
        let is_udp = flow.protocol == Protocol::Udp;
        let omitted = !flow.checksum && ipv4 && is_udp;
        let mut template = Self {
            bytes: [0; MAX_HEADER_BYTES],
            ip_offset: 0,
            transport_offset: 0,
            len: 0,
            ipv4,
            protocol: flow.protocol,
            checksum: if omitted { Checksum::Omitted } else { Checksum::Computed },
            ip_sum: 0,
            pseudo_sum: 0,
            port_sum: 0,
            label_seed: flow.label_seed.filter(|_| !ipv4),
        };
        template.push_link(flow)?;
        template.ip_offset = template.len;
        let addresses = template.push_ip(flow)?;
        template.pseudo_sum = (addresses + Sum::word(flow.protocol.number().into())).fold();
        template.transport_offset = template.len;
        if is_udp {
            let udp = UdpHeader {
                source_port: flow.source.port(),
                destination_port: flow.destination.port(),
                length: 0,
                checksum: 0,
            };
            template.port_sum = template.push(&udp.to_bytes()).fold();
        }
        template.write_flow_label();
        Some(template)
    }

    /// The same headers for a device that finishes each checksum, at [`checksum_position`].
    ///
    /// [`checksum_position`]: Self::checksum_position
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub fn offloaded(self) -> Self {
        Self { checksum: Checksum::Offloaded, ..self }
    }

    /// Where in a frame the transport header starts, and how far into that its checksum is.
    #[doc(hidden)]
    #[inline]
    pub fn checksum_position(&self) -> (usize, usize) {
        (self.transport_offset.into(), self.protocol.checksum_offset())
    }

    /// The offset of the payload in a frame.
    #[inline]
    pub fn header_len(&self) -> usize {
        self.len.into()
    }

    /// The bytes of headers that count against the MTU: for UDP, 28 under IPv4 and 48 under IPv6.
    #[doc(hidden)]
    #[inline]
    pub fn overhead(&self) -> usize {
        (self.len - self.ip_offset).into()
    }

    /// Points the frames at another next hop. No checksum covers the MAC address.
    #[doc(hidden)]
    #[inline]
    pub fn set_destination_mac(&mut self, mac: [u8; 6]) {
        self.bytes[..6].copy_from_slice(&mac);
    }

    /// Points the frames at another address and port, for far less than a new template costs.
    ///
    /// Returns false, and changes nothing, if `destination` is of the other address family.
    #[inline]
    pub fn set_destination(&mut self, destination: SocketAddr) -> bool {
        // In both families the destination address is the last field of the IP header.
        let transport = usize::from(self.transport_offset);
        let address = match (destination.ip(), self.ipv4) {
            (IpAddr::V4(ip), true) => {
                let change = self.replace(transport - 4, ip.octets());
                self.ip_sum = (Sum::word(self.ip_sum) + change).fold();
                change
            }
            (IpAddr::V6(ip), false) => self.replace(transport - 16, ip.octets()),
            _ => return false,
        };
        self.pseudo_sum = (Sum::word(self.pseudo_sum) + address).fold();
        if self.protocol == Protocol::Udp {
            let port = self.replace(transport + 2, destination.port().to_be_bytes());
            self.port_sum = (Sum::word(self.port_sum) + port).fold();
        }
        self.write_flow_label();
        true
    }

    /// Writes a whole frame and returns its length, or `None` if it does not fit.
    #[inline]
    pub fn emit(&self, frame: &mut [u8], payload: &[u8], ecn: Ecn) -> Option<usize> {
        let sum = self.copy(self.body(frame, payload.len())?, payload);
        self.write_headers(frame, payload.len(), sum, ecn)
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
        let body = self.body(frame, len)?;
        // The frame still holds an earlier packet, which must not leak through bytes that `fill` skips.
        body.fill(0);
        fill(body);
        let sum = match self.checksum {
            Checksum::Computed => checksum::sum(body),
            _ => Sum::default(),
        };
        self.write_headers(frame, len, sum, ecn)
    }

    /// Like [`emit`](Self::emit), but fills one buffer after another, as a jumbo frame needs.
    ///
    /// The first buffer must hold the headers, and each one that is filled before the payload
    /// ends must have an even length. Otherwise, or if the buffers run out, this returns `None`.
    #[doc(hidden)]
    pub fn emit_across<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a mut [u8]>,
        payload: &[u8],
        ecn: Ecn,
    ) -> Option<usize> {
        if !self.carries(payload.len()) {
            return None;
        }
        let mut buffers = buffers.into_iter();
        let first = buffers.next()?;
        let mut room = first.get_mut(self.header_len()..)?;
        let mut rest = payload;
        let mut sum = Sum::default();
        loop {
            let (part, later) = rest.split_at(room.len().min(rest.len()));
            sum = sum + self.copy(&mut room[..part.len()], part);
            if later.is_empty() {
                return self.write_headers(first, payload.len(), sum, ecn);
            }
            // The sums of the parts add up only if each starts on a word.
            if part.len() % 2 != 0 {
                return None;
            }
            room = buffers.next()?;
            rest = later;
        }
    }

    /// Whether a payload of `len` bytes fits the 16-bit length fields, and for TCP holds a header.
    #[inline]
    fn carries(&self, len: usize) -> bool {
        // IPv4's length counts the IP header, and IPv6's does not.
        let counted_from = if self.ipv4 { self.ip_offset } else { self.transport_offset };
        let max_len = usize::from(u16::MAX) - usize::from(self.len - counted_from);
        len <= max_len && (self.protocol == Protocol::Udp || len >= TcpHeader::MIN_LEN)
    }

    /// Copies `source`, and returns its sum if the checksum needs it.
    #[inline]
    fn copy(&self, target: &mut [u8], source: &[u8]) -> Sum {
        if self.checksum == Checksum::Computed {
            return checksum::copy_and_sum(target, source);
        }
        target.copy_from_slice(source);
        Sum::default()
    }

    /// The sums already cover the addresses and ports, so they stand in for those in the hash.
    #[inline]
    fn write_flow_label(&mut self) {
        let Some(seed) = self.label_seed else {
            return;
        };
        let sums = u32::from(self.pseudo_sum) << 16 | u32::from(self.port_sum);
        // A label of 0 would mean that there is none (RFC 6437, 2).
        let label = ((sums ^ seed).wrapping_mul(0x9e37_79b9) >> 12).max(1);
        let [_, high, middle, low] = label.to_be_bytes();
        let header = &mut self.bytes[usize::from(self.ip_offset)..];
        header[1] = header[1] & 0xf0 | high;
        header[2] = middle;
        header[3] = low;
    }

    /// Overwrites a field, and returns what that adds to a sum which covers it.
    #[inline]
    fn replace<const N: usize>(&mut self, offset: usize, value: [u8; N]) -> Sum {
        let field = &mut self.bytes[offset..][..N];
        let change = checksum::portable(field).negate() + checksum::portable(&value);
        field.copy_from_slice(&value);
        change
    }

    /// The part of `frame` for a payload of `len` bytes, if such a payload is possible.
    #[inline]
    fn body<'a>(&self, frame: &'a mut [u8], len: usize) -> Option<&'a mut [u8]> {
        frame.get_mut(self.header_len()..)?.get_mut(..len).filter(|_| self.carries(len))
    }

    /// Writes the headers before a payload of `len` bytes, whose sum is `payload`, and returns the
    /// packet's length. `frame` has room for the headers, and after that the start of the payload.
    #[inline]
    fn write_headers(&self, frame: &mut [u8], len: usize, payload: Sum, ecn: Ecn) -> Option<usize> {
        frame[..self.header_len()].copy_from_slice(&self.bytes[..self.header_len()]);
        let (headers, transport) = frame.split_at_mut(self.transport_offset.into());
        let ip = &mut headers[self.ip_offset.into()..];
        let transport_len = (usize::from(self.len - self.transport_offset) + len) as u16;
        if self.ipv4 {
            let total = transport_len + Ipv4Header::MIN_LEN_U16;
            let sum = Sum::word(self.ip_sum) + Sum::word(ecn as u16) + Sum::word(total);
            // ECN is the low two bits of byte 1. The total length is at 2, and the checksum at 10.
            ip[1] |= ecn as u8;
            ip[2..4].copy_from_slice(&total.to_be_bytes());
            ip[10..12].copy_from_slice(&sum.finish().to_be_bytes());
        } else {
            // The traffic class ends in the middle of byte 1, and the payload length is at 4.
            ip[1] |= (ecn as u8) << 4;
            ip[4..6].copy_from_slice(&transport_len.to_be_bytes());
        }
        let mut header = Sum::default();
        if self.protocol == Protocol::Udp {
            transport[4..6].copy_from_slice(&transport_len.to_be_bytes());
            header = Sum::word(self.port_sum) + Sum::word(transport_len);
        }
        // UDP's length is summed twice: in its own header, and in the pseudo-header.
        let pseudo = Sum::word(self.pseudo_sum) + Sum::word(transport_len);
        let field = match self.checksum {
            Checksum::Omitted => 0,
            Checksum::Offloaded => pseudo.fold(),
            Checksum::Computed => match (pseudo + header + payload).finish() {
                // In UDP, zero would mean no checksum, so its other spelling is sent (RFC 768).
                0 if self.protocol == Protocol::Udp => 0xffff,
                field => field,
            },
        };
        let at = self.protocol.checksum_offset();
        transport.get_mut(at..at + 2)?.copy_from_slice(&field.to_be_bytes());
        Some(self.header_len() + len)
    }

    /// Appends the Ethernet header and any VLAN tag.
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

    /// Appends the IP header, and returns the sum of its two addresses.
    fn push_ip(&mut self, flow: &Flow) -> Option<Sum> {
        let dscp = IpDscp::try_new(flow.dscp).ok()?;
        match (flow.source.ip(), flow.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let header = Ipv4Header {
                    dscp,
                    total_len: 0,
                    dont_fragment: true,
                    time_to_live: flow.hop_limit,
                    protocol: IpNumber(flow.protocol.number()),
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv4Header::default()
                };
                self.ip_sum = self.push(&header.to_bytes()).fold();
                Some(checksum::portable(&header.source) + checksum::portable(&header.destination))
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let mut header = Ipv6Header {
                    next_header: IpNumber(flow.protocol.number()),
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

/// What a template puts in the UDP or TCP checksum field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Checksum {
    Computed,
    /// The field holds zero, which only UDP over IPv4 allows.
    Omitted,
    /// The field holds the sum of the pseudo-header, and the device adds the rest.
    Offloaded,
}
