//! Decides which addresses and ports the XDP program takes from the kernel, and on what terms.
//!
//! [`Steering`] holds the sockets' claims and the latest [`HostPolicy`]. From those, [`entries`]
//! works out what each NIC's maps must hold, and [`report`] explains the outcome to an operator.
//!
//! A port's entries depend on no other port. So binding or closing a socket rewrites only its own
//! port, and only a change of the host rewrites them all.

mod entries;
mod report;

use std::{collections::HashMap, sync::Arc};

use entries::Entries;
use qxdp_engine::{Claim, NicId, SocketId};
use qxdp_wire::Protocol;
use report::RulingLog;

use super::program::{Bindings, ConnectedFlows, Leases};
use crate::host::{Assessment, HostPolicy, SocketPolicy};

pub(super) struct Steering {
    /// Call [`reassess`](Self::reassess) after changing this.
    pub(super) policy: HostPolicy,
    ports: HashMap<PortId, Port>,
    port_of_socket: HashMap<SocketId, PortId>,
    nics: HashMap<NicId, SteeredNic>,
    connected: ConnectedFlows,
    leases: Arc<Leases>,
    /// A map had no room for an entry, so every port is tried again at the next change.
    has_overflowed: bool,
    log: RulingLog,
}

/// One NIC's program.
pub(super) struct SteeredNic {
    pub(super) index: u32,
    pub(super) bindings: Bindings,
    /// The longest IP packet that is steered.
    pub(super) max_packet: usize,
    /// The entries in each of its receive rings.
    pub(super) rx_ring: usize,
}

type PortId = (Protocol, u16);

/// A port that at least one socket has claimed.
struct Port {
    netfilter: Assessment,
    sockets: HashMap<SocketId, ClaimedSocket>,
    /// Some NIC's program has an entry for the port.
    is_steered: bool,
}

struct ClaimedSocket {
    claim: Claim,
    policy: SocketPolicy,
}

impl Steering {
    pub(super) fn new(leases: Arc<Leases>, connected: ConnectedFlows) -> Self {
        Self {
            policy: HostPolicy::default(),
            ports: HashMap::new(),
            port_of_socket: HashMap::new(),
            nics: HashMap::new(),
            connected,
            leases,
            has_overflowed: false,
            log: RulingLog::default(),
        }
    }

    /// The NIC's traffic is steered from the next [`reassess`](Self::reassess).
    pub(super) fn add_nic(&mut self, id: NicId, nic: SteeredNic) {
        self.nics.insert(id, nic);
    }

    /// Leaves a NIC's traffic to the kernel, even if its program stays on the hook.
    pub(super) fn remove_nic(&mut self, id: NicId) {
        if let Some(mut nic) = self.nics.remove(&id) {
            nic.bindings.clear();
        }
    }

    /// Adds a socket's claim, or changes it. Without a `policy`, the socket keeps its own.
    pub(super) fn claim(&mut self, id: SocketId, claim: Claim, policy: Option<SocketPolicy>) {
        let port_id = (claim.protocol, claim.port());
        let earlier = self.remove_socket(id);
        let mut changed_ports = vec![claim.port()];
        changed_ports.extend(earlier.as_ref().map(|socket| socket.claim.port()));
        changed_ports.dedup();
        let mut policy = policy.or(earlier.map(|socket| socket.policy)).unwrap_or_default();
        policy.read_options(&claim);

        let port = self.ports.entry(port_id).or_insert_with(|| Port {
            netfilter: self.policy.assess(claim.protocol, claim.port()),
            sockets: HashMap::new(),
            is_steered: false,
        });
        let rulings = self.policy.strictest_rulings(&claim, &policy, &port.netfilter);
        port.sockets.insert(id, ClaimedSocket { claim, policy });
        self.port_of_socket.insert(id, port_id);
        self.write_maps(changed_ports);
        self.log.note(&self.policy, port_id, rulings);
    }

    pub(super) fn release(&mut self, id: SocketId) {
        if let Some(socket) = self.remove_socket(id) {
            self.write_maps(vec![socket.claim.port()]);
        }
    }

    pub(super) fn is_claimed(&self, protocol: Protocol, port: u16) -> bool {
        self.ports.contains_key(&(protocol, port))
    }

    /// What netfilter means for a socket, with the rulings of all sources on one of the devices.
    pub(super) fn assessment(&self, id: SocketId, device: u32) -> Option<Assessment> {
        let port = self.ports.get(self.port_of_socket.get(&id)?)?;
        let ClaimedSocket { claim, policy } = port.sockets.get(&id)?;
        // The address family matters only for receiving, and the caller asks about sending.
        let rulings = self.policy.rulings(claim, policy, &port.netfilter, device, false);
        Some(Assessment { rulings, ..port.netfilter })
    }

    /// Returns whether any socket's options call for anything new, which no event announces.
    pub(super) fn read_socket_options(&mut self) -> bool {
        let mut has_changed = false;
        for socket in self.ports.values_mut().flat_map(|port| port.sockets.values_mut()) {
            has_changed |= socket.policy.read_options(&socket.claim);
        }
        has_changed
    }

    /// Reads one socket's options and applies them. Returns whether they call for anything new.
    pub(super) fn read_options_of(&mut self, id: SocketId) -> bool {
        let port = self.port_of_socket.get(&id).and_then(|port_id| self.ports.get_mut(port_id));
        let Some(ClaimedSocket { claim, policy }) = port.and_then(|port| port.sockets.get_mut(&id))
        else {
            return false;
        };
        let claim = *claim;
        let has_changed = policy.read_options(&claim);
        if has_changed {
            self.claim(id, claim, None);
        }
        has_changed
    }

    /// Applies a changed policy. Returns whether netfilter now means anything else for a port.
    pub(super) fn reassess(&mut self) -> bool {
        let mut has_changed = false;
        for (&(protocol, number), port) in &mut self.ports {
            let netfilter = self.policy.assess(protocol, number);
            has_changed |= netfilter != port.netfilter;
            port.netfilter = netfilter;
        }
        self.write_maps(self.ports.keys().map(|&(_, number)| number).collect());
        self.leases.set_has_wildcards(!self.policy.topology.local_prefixes.is_empty());
        for (port_id, rulings) in self.rulings_of_sockets().collect::<Vec<_>>() {
            self.log.note(&self.policy, port_id, rulings);
        }
        has_changed
    }

    fn remove_socket(&mut self, id: SocketId) -> Option<ClaimedSocket> {
        let port_id = self.port_of_socket.remove(&id)?;
        let port = self.ports.get_mut(&port_id)?;
        let socket = port.sockets.remove(&id);
        if port.sockets.is_empty() {
            self.ports.remove(&port_id);
        }
        socket
    }

    /// Rewrites the entries of these port numbers, for both protocols, in every NIC's maps.
    fn write_maps(&mut self, mut numbers: Vec<u16>) {
        if self.has_overflowed {
            numbers.extend(self.ports.keys().map(|&(_, number)| number));
        }
        // The entries of port 0 mark the local addresses, and no port is safe without them.
        numbers.push(0);
        numbers.sort_unstable();
        numbers.dedup();

        let mut all: Vec<_> =
            self.nics.values().map(|nic| Entries::new(&self.policy, nic)).collect();
        let mut connected = HashMap::new();
        for port_id in
            numbers.iter().flat_map(|&port| [(Protocol::Udp, port), (Protocol::Tcp, port)])
        {
            let Some(port) = self.ports.get_mut(&port_id) else {
                continue;
            };
            if port.sockets.values().any(|socket| socket.policy.options.is_picked) {
                self.leases.picks().enable();
            }
            port.is_steered = false;
            for entries in &mut all {
                port.is_steered |= entries.add_port(port, &mut connected);
            }
        }

        // `all` is in the order of `self.nics`, which has not changed since.
        let mut fits = true;
        for (nic, entries) in self.nics.values_mut().zip(all) {
            fits &= nic.bindings.replace(&numbers, &entries.bindings);
        }
        fits &= self.connected.replace(&numbers, &connected);
        self.has_overflowed = !fits;
    }
}
