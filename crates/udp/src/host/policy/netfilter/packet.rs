//! What is known in advance of the packets that could take the rings: our own end.

use std::net::IpAddr;

use qxdp_wire::Protocol;

use crate::host::{netlink::encode_ip, topology::Topology};

pub(super) const INET: u8 = libc::NFPROTO_INET as u8;
pub(super) const IPV4: u8 = libc::NFPROTO_IPV4 as u8;
pub(super) const IPV6: u8 = libc::NFPROTO_IPV6 as u8;
pub(super) const NETDEV: u8 = libc::NFPROTO_NETDEV as u8;

// The bits of `ct state`.
const STATE_INVALID: u32 = 1;
const STATE_ESTABLISHED: u32 = 2;
const STATE_NEW: u32 = 8;
const STATE_UNTRACKED: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Inbound,
    Outbound,
}

/// Something that a rule can test, and whose value we may know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    /// Bytes of the IP header.
    Network {
        offset: usize,
        len: usize,
    },
    /// Bytes of the ports.
    Transport {
        offset: usize,
        len: usize,
    },
    /// One of nftables' `NFT_META_` keys.
    Meta(i32),
    ConntrackState,
    /// The `RTN_` type of the destination address.
    DestinationType,
}

/// The packets of one port, in one direction and one address family.
pub(super) struct Packet {
    pub(super) family: u8,
    pub(super) direction: Direction,
    protocol: Protocol,
    port: Option<u16>,
    /// The addresses that our end can have. If the list is empty, it can have any.
    addresses: Vec<IpAddr>,
    /// The index and the name of each device that routes can name. If empty, any device.
    devices: Vec<(u32, String)>,
    /// `devices` with the NICs and bonds beneath them, whose own hooks see the packets too.
    stack: Vec<(u32, String)>,
}

impl Packet {
    /// A packet for each family that the devices have an address of.
    pub(super) fn all(
        topology: &Topology,
        protocol: Protocol,
        port: Option<u16>,
        direction: Direction,
    ) -> Vec<Self> {
        let known = topology.routed.iter().flat_map(|device| &device.addresses).copied();
        // With a local prefix, our end can have addresses that no list holds.
        let known: Vec<_> = known.filter(|_| topology.local_prefixes.is_empty()).collect();
        let devices = topology.routed.iter().map(|device| (device.index, device.name.clone()));
        let packet = |family| Self {
            family,
            direction,
            protocol,
            port,
            addresses: known
                .iter()
                .copied()
                .filter(|ip| ip.is_ipv4() == (family == IPV4))
                .collect(),
            devices: devices.clone().collect(),
            stack: topology.stack.iter().map(|link| (link.index, link.name.clone())).collect(),
        };
        let packets = [IPV4, IPV6].into_iter().map(packet);
        packets.filter(|packet| known.is_empty() || !packet.addresses.is_empty()).collect()
    }

    /// The packet as a hook on one of `names` sees it, unless it passes none of those devices.
    ///
    /// An empty list stands for all devices.
    pub(super) fn on_devices(&self, names: &[String]) -> Option<Self> {
        let is_named = |(_, name): &&(u32, String)| names.is_empty() || names.contains(name);
        let devices: Vec<_> = self.stack.iter().filter(is_named).cloned().collect();
        if devices.is_empty() && !self.stack.is_empty() {
            return None;
        }
        Some(Self { devices, addresses: self.addresses.clone(), stack: Vec::new(), ..*self })
    }

    /// Whether these bytes of the IP header are the same throughout a flow on the rings.
    pub(super) fn is_constant(&self, offset: usize, len: usize) -> bool {
        // IPv4 has its version, its fragment field, its protocol and its addresses. IPv6 has its
        // next header and its addresses.
        let constant: &[_] =
            if self.family == IPV4 { &[0..1, 6..8, 9..10, 12..20] } else { &[6..7, 8..40] };
        constant.iter().any(|part| part.start <= offset && offset.saturating_add(len) <= part.end)
    }

    /// The values that a field can have, or none if that is not known.
    pub(super) fn values(&self, field: Field) -> Vec<Vec<u8>> {
        let (protocol_at, source_at, destination_at, ethertype) = match self.family {
            IPV4 => (9, 12, 16, libc::ETH_P_IP as u16),
            _ => (6, 8, 24, libc::ETH_P_IPV6 as u16),
        };
        let (address_at, port_at, index_key, name_key) = match self.direction {
            Direction::Inbound => (destination_at, 2, libc::NFT_META_IIF, libc::NFT_META_IIFNAME),
            Direction::Outbound => (source_at, 0, libc::NFT_META_OIF, libc::NFT_META_OIFNAME),
        };
        // The `len` bytes at `offset` of a header, if they lie within a field that begins at `start`.
        let part = |whole: &[u8], start: usize, offset: usize, len: usize| {
            Some(whole.get(offset.checked_sub(start)?..)?.get(..len)?.to_vec())
        };
        let is_inbound = self.direction == Direction::Inbound;
        let devices = self.devices.iter();
        match field {
            Field::Network { offset, len: 1 } if offset == protocol_at => {
                vec![vec![self.protocol.number()]]
            }
            Field::Network { offset, len } => {
                let addresses = self.addresses.iter().map(|&ip| encode_ip(ip).1);
                addresses.filter_map(|bytes| part(&bytes, address_at, offset, len)).collect()
            }
            Field::Transport { offset, len } => {
                let port = self.port.map(u16::to_be_bytes);
                Vec::from_iter(port.and_then(|bytes| part(&bytes, port_at, offset, len)))
            }
            Field::Meta(libc::NFT_META_L4PROTO) => vec![vec![self.protocol.number()]],
            Field::Meta(libc::NFT_META_NFPROTO) => vec![vec![self.family]],
            Field::Meta(libc::NFT_META_PROTOCOL) => vec![ethertype.to_be_bytes().into()],
            Field::Meta(libc::NFT_META_PKTTYPE) if is_inbound => vec![vec![libc::PACKET_HOST]],
            Field::Meta(key) if key == index_key => {
                devices.map(|(index, _)| index.to_ne_bytes().into()).collect()
            }
            Field::Meta(key) if key == name_key => {
                devices.map(|(_, name)| name.as_bytes().into()).collect()
            }
            Field::Meta(_) => Vec::new(),
            Field::ConntrackState => {
                let mut states = vec![STATE_NEW, STATE_ESTABLISHED, STATE_UNTRACKED];
                // Conntrack finds a well-formed packet invalid only by TCP's window.
                states.extend((self.protocol == Protocol::Tcp).then_some(STATE_INVALID));
                states.into_iter().map(|state| state.to_ne_bytes().into()).collect()
            }
            Field::DestinationType => {
                let kind = if is_inbound { libc::RTN_LOCAL } else { libc::RTN_UNICAST };
                vec![u32::from(kind).to_ne_bytes().into()]
            }
        }
    }
}
