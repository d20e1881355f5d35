//! What one NIC's `BINDINGS` map must hold for a port.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use qxdp_engine::{Claim, LEAST_OVERHEAD_BYTES};
use qxdp_wire::Protocol;

use super::{ClaimedSocket, Port, SteeredNic};
use crate::{
    host::{HostPolicy, RoutedDevice, Treatment},
    nic::layout::{
        Admission, BY_CONNECTION, Binding, FlowId, NEEDS_LEASE, ONLY_CONNECTED, PICKED, SPILLS,
        WILDCARD,
    },
};

/// Linux's own default buffer is below this. A ring that is smaller still was somebody's choice.
const USUAL_BUFFER_BYTES: usize = 256 << 10;

/// A wildcard socket becomes one entry for each address, so the program needs one exact lookup.
pub(super) struct Entries<'a> {
    pub(super) bindings: HashMap<Binding, Admission>,
    policy: &'a HostPolicy,
    nic_index: u32,
    max_packet: usize,
    rx_ring: usize,
    /// The part of an admission that all of the NIC's entries share.
    common: Admission,
}

impl<'a> Entries<'a> {
    /// Starts with an entry of port 0 for each local IPv4 address, which marks it as our own.
    pub(super) fn new(policy: &'a HostPolicy, nic: &SteeredNic) -> Self {
        let local = policy.topology.routed.iter().flat_map(|device| &device.addresses).copied();
        let common = Admission::new(nic.index, local.clone());
        let marks = local.filter(IpAddr::is_ipv4).map(|ip| (Binding::new(ip, 0, 0), common));
        Self {
            bindings: marks.collect(),
            policy,
            nic_index: nic.index,
            max_packet: nic.max_packet,
            rx_ring: nic.rx_ring,
            common,
        }
    }

    /// Adds a port's entries and its `connected` flows. Returns whether the port has any entry.
    pub(super) fn add_port(&mut self, port: &Port, connected: &mut HashMap<FlowId, u8>) -> bool {
        let topology = &self.policy.topology;
        let earlier_len = self.bindings.len();
        for device in &topology.routed {
            // A bond drops what arrives at a port that it holds in reserve, so we must not take it.
            if !topology.interfaces[usize::from(device.exit)].is_carried_by(self.nic_index) {
                continue;
            }
            let max_packet = (device.mtu as usize).min(self.max_packet) as u16;
            let admission =
                self.common.for_device(device.index, device.mac, max_packet, device.vlan.is_none());
            let mut tags = vec![device.vlan.unwrap_or(0)];
            // Where the NIC takes the tag off, the address says which VLAN it should have been, and
            // the flow's lease shows that it was.
            if device.vlan.is_some() && topology.stripping.contains(&self.nic_index) {
                tags.push(0);
            }
            for ((protocol, local), conditions) in self.conditions_on(device, port, connected) {
                for &tag in &tags {
                    let binding = Binding::new(local.ip(), local.port(), tag).of(protocol);
                    // Devices without a tag come first, and keep an address that a VLAN has too.
                    self.bindings.entry(binding).or_insert(Admission { conditions, ..admission });
                }
            }
        }
        self.bindings.len() > earlier_len
    }

    /// The addresses at which a port is steered on a device, each with its conditions.
    fn conditions_on(
        &self,
        device: &RoutedDevice,
        port: &Port,
        connected: &mut HashMap<FlowId, u8>,
    ) -> HashMap<(Protocol, SocketAddr), u32> {
        let mut steered = HashMap::new();
        let mut in_kernel = Vec::new();
        for socket in port.sockets.values() {
            let Claim { protocol, peer, .. } = socket.claim;
            // User space cannot tell which VLAN a frame came by, so only a socket that is tied to
            // an untagged device, or to none, can be steered.
            let is_elsewhere = |index| index != device.index || device.vlan.is_some();
            if socket.claim.device.is_some_and(is_elsewhere) {
                continue;
            }
            for local in self.addresses_of(&socket.claim, device) {
                let treatment = self.inbound_treatment(socket, port, device, local);
                if treatment == Treatment::Kernel {
                    in_kernel.push((protocol, local));
                    continue;
                }
                // An address takes only connected flows until a socket on it has no peer.
                let conditions = steered.entry((protocol, local)).or_insert(ONLY_CONNECTED);
                if treatment == Treatment::Leased {
                    *conditions |= NEEDS_LEASE;
                }
                *conditions |= self.conditions_for_options(socket);
                if local.ip().is_unspecified() {
                    *conditions |= WILDCARD | NEEDS_LEASE;
                }
                match peer {
                    Some(peer) => _ = connected.insert(FlowId::new(protocol, local, peer), 0),
                    None => *conditions &= !ONLY_CONNECTED,
                }
            }
        }
        // The program cannot leave one socket's flows to the kernel and take another's, so the
        // strictest socket on an address decides for all.
        for address in in_kernel {
            steered.remove(&address);
        }
        steered
    }

    fn conditions_for_options(&self, socket: &ClaimedSocket) -> u32 {
        let options = socket.policy.options;
        let mut conditions = 0;
        if options.is_picked {
            conditions |= PICKED;
        }
        if options.is_picked_by_connection {
            conditions |= BY_CONNECTION;
        }
        if options.buffer_bytes > (self.rx_ring * LEAST_OVERHEAD_BYTES).max(USUAL_BUFFER_BYTES) {
            conditions |= SPILLS;
        }
        conditions
    }

    /// A local route makes a whole prefix ours. A wildcard socket gets that through an entry for the
    /// unspecified address, since the kernel shows by a flow's lease that its address is local.
    fn addresses_of(&self, claim: &Claim, device: &RoutedDevice) -> Vec<SocketAddr> {
        let bound = claim.local.ip().to_canonical();
        let mut addresses = device.addresses.clone();
        for prefix in &self.policy.topology.local_prefixes {
            addresses.push(match prefix.addr() {
                _ if prefix.contains(&bound) && !bound.is_unspecified() => bound,
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            });
        }
        let addresses = addresses.into_iter().map(|ip| SocketAddr::new(ip, claim.port()));
        addresses.filter(|&local| claim.accepts(local)).collect()
    }

    fn inbound_treatment(
        &self,
        socket: &ClaimedSocket,
        port: &Port,
        device: &RoutedDevice,
        local: SocketAddr,
    ) -> Treatment {
        let ClaimedSocket { claim, policy } = socket;
        // A packet arrives without a mark, unless a rule gives it one.
        let mark = (!port.netfilter.sets_marks).then_some(0);
        if self.policy.ipsec.cover_inbound(claim.protocol, local, mark) {
            return Treatment::Kernel;
        }
        let rulings =
            self.policy.rulings(claim, policy, &port.netfilter, device.index, local.is_ipv4());
        rulings.inbound.treatment
    }
}
