//! The maps that say which packets the program steers.

use std::{
    collections::HashMap,
    hash::Hash,
    net::{IpAddr, SocketAddr},
};

use aya::{
    Pod,
    maps::{self, MapData},
};
use qxdp_engine::widen;
use qxdp_wire::Protocol;

use super::{
    layout::{self, Admission, Binding, FlowId},
    object::os_error,
};

/// The addresses and ports that the program steers.
pub(crate) type Bindings = PortMap<Binding, Admission>;
/// The flows of connected sockets. The values mean nothing.
pub(crate) type ConnectedFlows = PortMap<FlowId, u8>;

/// A hash map of the program's, whose entries are replaced port by port.
pub(crate) struct PortMap<K, V> {
    map: maps::HashMap<MapData, K, V>,
    /// A copy of the map by local port, which spares the system calls for unchanged entries.
    installed: HashMap<u16, HashMap<K, V>>,
    /// Gives a key's local port, in network byte order.
    port_of: fn(&K) -> u16,
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> PortMap<K, V> {
    pub(super) fn new(map: maps::HashMap<MapData, K, V>, port_of: fn(&K) -> u16) -> Self {
        Self { map, installed: HashMap::new(), port_of }
    }

    /// Makes `wanted` the entries of `ports`, and returns whether they all fit.
    ///
    /// The traffic for an entry that does not fit goes to the kernel.
    pub(crate) fn replace(&mut self, ports: &[u16], wanted: &HashMap<K, V>) -> bool {
        for port in ports {
            let Some(entries) = self.installed.get_mut(port) else {
                continue;
            };
            entries.retain(|key, _| wanted.contains_key(key) || self.map.remove(key).is_err());
            if entries.is_empty() {
                self.installed.remove(port);
            }
        }
        // Port 0 goes first: without its entries, the program would take a forged local source for
        // a peer.
        let mut in_order: Vec<_> = wanted.iter().collect();
        in_order.sort_unstable_by_key(|(key, _)| (self.port_of)(key));
        for (key, value) in in_order {
            let entries = self.installed.entry(u16::from_be((self.port_of)(key))).or_default();
            if entries.get(key) == Some(value) {
                continue;
            }
            if let Err(error) = self.map.insert(key, value, 0) {
                let error = os_error(error);
                let limit = layout::MAX_BINDINGS;
                tracing::warn!(%error, limit, "some addresses and ports go through the kernel");
                return false;
            }
            entries.insert(*key, *value);
        }
        true
    }

    pub(crate) fn clear(&mut self) {
        let ports: Vec<_> = self.installed.keys().copied().collect();
        self.replace(&ports, &HashMap::new());
    }
}

impl Binding {
    pub(crate) fn new(ip: IpAddr, port: u16, vlan: u16) -> Self {
        Self { address: words(ip), port: port.to_be(), tag: vlan }
    }

    pub(crate) fn of(self, protocol: Protocol) -> Self {
        Self { tag: self.tag | protocol_bit(protocol), ..self }
    }
}

impl Admission {
    /// What all entries of a NIC have in common. By itself it admits nothing.
    pub(crate) fn new(ifindex: u32, local: impl Iterator<Item = IpAddr>) -> Self {
        let bits = local.filter(IpAddr::is_ipv4).map(|ip| layout::address_bit(words(ip)));
        let own_addresses = bits.fold(0, |all, bit| all | bit);
        Self {
            own_addresses,
            mac: [0; 3],
            max_packet: 0,
            ifindex,
            device: 0,
            conditions: 0,
            link_local: 0,
        }
    }

    pub(crate) fn for_device(
        self,
        device: u32,
        mac: [u8; 6],
        max_packet: u16,
        link_local: bool,
    ) -> Self {
        let mac = std::array::from_fn(|at| u16::from_ne_bytes([mac[2 * at], mac[2 * at + 1]]));
        Self { device, mac, max_packet, link_local: link_local.into(), ..self }
    }
}

impl FlowId {
    #[inline]
    pub(crate) fn new(protocol: Protocol, local: SocketAddr, peer: SocketAddr) -> Self {
        Self {
            local: words(local.ip()),
            peer: words(peer.ip()),
            local_port: local.port().to_be(),
            peer_port: peer.port().to_be(),
            protocol: protocol_bit(protocol).into(),
        }
    }
}

#[inline]
fn protocol_bit(protocol: Protocol) -> u16 {
    if protocol == Protocol::Tcp { layout::TCP_PORT } else { 0 }
}

#[inline]
fn words(ip: IpAddr) -> layout::Address {
    widen(ip).segments().map(u16::to_be)
}
