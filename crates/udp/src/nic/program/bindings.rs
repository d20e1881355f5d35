//! The maps that say which packets the program steers.

use std::{
    collections,
    net::{IpAddr, SocketAddr},
};

use aya::maps::{HashMap, MapData};
use qxdp_engine::widen;
use qxdp_wire::Protocol;

use super::{
    error::os_error,
    layout::{
        Admission, Binding, FlowId, {self},
    },
};

/// The addresses and ports that the program steers.
pub(crate) struct Bindings {
    map: HashMap<MapData, Binding, Admission>,
    installed: collections::HashMap<Binding, Admission>,
}

impl Bindings {
    pub(super) fn new(map: HashMap<MapData, Binding, Admission>) -> Self {
        Self { map, installed: collections::HashMap::new() }
    }

    /// Makes the map hold `wanted`. Traffic for an entry that does not fit goes to the kernel.
    pub(crate) fn replace(&mut self, wanted: &collections::HashMap<Binding, Admission>) {
        let stale = |binding: &Binding| !wanted.contains_key(binding);
        self.installed.retain(|binding, _| !stale(binding) || self.map.remove(binding).is_err());
        let mut changed: Vec<_> = wanted
            .iter()
            .filter(|&(binding, new)| self.installed.get(binding) != Some(new))
            .collect();
        // Without the entries of port 0, the program would take a forged local source for a peer.
        changed.sort_unstable_by_key(|(binding, _)| binding.port);
        for (binding, admission) in changed {
            if let Err(error) = self.map.insert(binding, admission, 0) {
                let (error, limit) = (os_error(error), layout::MAX_BINDINGS);
                tracing::warn!(%error, limit, "some addresses and ports go through the kernel");
                return;
            }
            self.installed.insert(*binding, *admission);
        }
    }
}

/// The flows of connected sockets.
pub(crate) struct ConnectedFlows {
    map: HashMap<MapData, FlowId, u8>,
    installed: collections::HashSet<FlowId>,
}

impl ConnectedFlows {
    pub(super) fn new(map: HashMap<MapData, FlowId, u8>) -> Self {
        Self { map, installed: collections::HashSet::new() }
    }

    /// Makes the map hold `wanted`. A write that fails leaves a flow with the kernel.
    pub(crate) fn replace(&mut self, wanted: collections::HashSet<FlowId>) {
        for flow in self.installed.difference(&wanted) {
            _ = self.map.remove(flow);
        }
        for flow in wanted.difference(&self.installed) {
            _ = self.map.insert(flow, 0, 0);
        }
        self.installed = wanted;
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
