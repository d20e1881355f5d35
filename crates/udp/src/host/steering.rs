//! Decides which addresses and ports the XDP program takes from the kernel, and on what terms.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use qxdp_engine::{Claim, NicId, SocketId};
use qxdp_wire::Protocol;

use super::{
    conntrack::Targets,
    ipsec::Policies,
    topology::{RoutedDevice, Topology},
};
use crate::{
    host::policy::{
        Ruling, Rulings, Treatment,
        devices::Devices,
        netfilter::{Assessment, Conntrack, Firewall},
        sockets::SocketPolicy,
    },
    nic::{
        device::quote,
        program::{
            Bindings, ConnectedFlows, Leases,
            layout::{Admission, Binding, FlowId, NEEDS_LEASE, ONLY_CONNECTED, WILDCARD},
        },
    },
};

/// Call [`reassess`](Self::reassess) after changing a public field.
pub(crate) struct Steering {
    pub(crate) firewall: Firewall,
    pub(super) targets: Targets,
    /// Some flows may be translated without our knowing.
    pub(super) misses_translations: bool,
    /// The kernel has refused a packet of these protocols, for no reason that we can read.
    pub(crate) refused: HashSet<Protocol>,
    nics: HashMap<NicId, SteeredNic>,
    leases: Arc<Leases>,
    connected: ConnectedFlows,
    sockets: HashMap<SocketId, Socket>,
    topology: Topology,
    policies: Policies,
    /// `None` if the host's policy is bypassed.
    devices: Option<Devices>,
    /// Some socket of the host has an IPsec policy of its own.
    some_have_ipsec: bool,
    /// For each claimed port.
    assessments: HashMap<(Protocol, u16), Assessment>,
    /// The rulings that were last logged for each protocol, and for each port that a peer dials.
    reported: HashMap<(Protocol, Option<u16>), Rulings>,
    /// The program takes at least one address and port.
    steers: bool,
}

struct Socket {
    claim: Claim,
    policy: SocketPolicy,
}

/// One NIC's program.
pub(crate) struct SteeredNic {
    pub(crate) index: u32,
    pub(crate) bindings: Bindings,
    /// The longest IP packet that is steered.
    pub(crate) max_packet: usize,
}

impl Steering {
    pub(crate) fn new(leases: Arc<Leases>, connected: ConnectedFlows) -> Self {
        Self {
            firewall: Firewall::default(),
            targets: Targets::default(),
            misses_translations: false,
            refused: HashSet::new(),
            nics: HashMap::new(),
            leases,
            connected,
            sockets: HashMap::new(),
            topology: Topology::default(),
            policies: Policies::default(),
            devices: None,
            some_have_ipsec: false,
            assessments: HashMap::new(),
            reported: HashMap::new(),
            steers: false,
        }
    }

    /// Its traffic is steered from the next [`follow`](Self::follow).
    pub(crate) fn add_nic(&mut self, id: NicId, nic: SteeredNic) {
        self.nics.insert(id, nic);
    }

    /// Leaves a NIC's traffic to the kernel, even if its program stays on the hook.
    pub(crate) fn remove_nic(&mut self, id: NicId) {
        if let Some(mut nic) = self.nics.remove(&id) {
            nic.bindings.replace(&HashMap::new());
        }
    }

    /// Without a `policy`, the socket keeps the one that it has.
    pub(crate) fn claim(&mut self, id: SocketId, claim: Claim, policy: Option<SocketPolicy>) {
        let earlier = self.sockets.remove(&id).map(|socket| socket.policy);
        self.sockets.insert(id, Socket { claim, policy: policy.or(earlier).unwrap_or_default() });
        let port = (claim.protocol, claim.port());
        if !self.assessments.contains_key(&port) {
            self.assessments.insert(port, self.assess(claim.protocol, claim.port()));
        }
        self.apply();
        self.report(id);
    }

    pub(crate) fn release(&mut self, id: SocketId) {
        let port_of = |socket: &Socket| (socket.claim.protocol, socket.claim.port());
        if let Some(port) = self.sockets.remove(&id).as_ref().map(port_of)
            && self.sockets.values().all(|socket| port_of(socket) != port)
        {
            self.assessments.remove(&port);
        }
        self.apply();
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.topology
    }

    pub(crate) fn follow(
        &mut self,
        topology: &Topology,
        policies: &Policies,
        devices: Option<Devices>,
    ) {
        self.topology = topology.clone();
        self.policies = policies.clone();
        self.devices = devices;
        self.reassess();
    }

    /// Takes what has been polled, and looks for socket filters. Says whether anything has changed.
    pub(crate) fn follow_polled(
        &mut self,
        devices: Option<Devices>,
        some_have_ipsec: bool,
    ) -> bool {
        let mut changed = (&devices, some_have_ipsec) != (&self.devices, self.some_have_ipsec);
        self.devices = devices;
        self.some_have_ipsec = some_have_ipsec;
        for socket in self.sockets.values_mut() {
            changed |= socket.policy.look_for_filter();
        }
        changed
    }

    /// Brings the programs up to date. Returns whether netfilter now means anything else for a port.
    pub(crate) fn reassess(&mut self) -> bool {
        let ports = self.assessments.keys();
        let assessments: HashMap<_, _> = ports
            .map(|&(protocol, port)| ((protocol, port), self.assess(protocol, port)))
            .collect();
        let changed = assessments != self.assessments;
        self.assessments = assessments;
        self.apply();
        for id in self.sockets.keys().copied().collect::<Vec<_>>() {
            self.report(id);
        }
        changed
    }

    pub(crate) fn is_claimed(&self, protocol: Protocol, port: u16) -> bool {
        self.assessments.contains_key(&(protocol, port))
    }

    /// What netfilter means for a socket, with the rulings of all sources for one of the devices.
    pub(crate) fn assessment(&self, id: SocketId, device: u32) -> Option<Assessment> {
        let socket = self.sockets.get(&id)?;
        let assessment = self.assessments.get(&(socket.claim.protocol, socket.claim.port()))?;
        Some(Assessment { rulings: self.rulings(socket, assessment, device, false), ..*assessment })
    }

    /// Why the kernel's own TCP must serve a port, if it must.
    pub(crate) fn objection_to_tcp(
        &self,
        claim: Claim,
        policy: SocketPolicy,
    ) -> Option<&'static str> {
        if self.policies.select_by_port(Protocol::Tcp, claim.port()) {
            return Some("an IPsec policy that names a port");
        }
        let assessment = self.assess(Protocol::Tcp, claim.port());
        let ruling = self.summary(&Socket { claim, policy }, &assessment).strictest();
        (ruling.treatment == Treatment::Kernel).then_some(ruling.cause)
    }

    /// Whether a raw socket would send a TCP flow past an IPsec policy, which it cannot match by port.
    pub(crate) fn hides_ports_from_ipsec(&self, local: SocketAddr, peer: SocketAddr) -> bool {
        self.policies.cover_outbound_by_port(Protocol::Tcp, local, peer)
    }

    /// Why no packet can take AF_XDP though a NIC is attached, if none can.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let controllers = self.topology.interfaces.iter().map(|named| named.controller.as_ref());
        if let Some(controller) =
            controllers.collect::<Option<Vec<_>>>().and_then(|mut all| all.pop())
        {
            return Some(format!(
                "it is a port of {controller}, which takes its packets: open {} instead",
                quote(controller)
            ));
        }
        let active: Vec<_> = self.topology.carriers().filter(|carrier| carrier.active).collect();
        let is_attached = |index| self.nics.values().any(|nic| nic.index == index);
        if let Some(first) = active.first()
            && !active.iter().any(|carrier| is_attached(carrier.link.index))
        {
            return Some(format!(
                "its packets pass {}, which has none of our sockets: open it again, or follow devices",
                first.link.name
            ));
        }
        let is_in_kernel = |rulings: &Rulings| {
            rulings.inbound.treatment.min(rulings.outbound.treatment) == Treatment::Kernel
        };
        let mut all = self.summaries().map(|(_, rulings)| rulings).peekable();
        let first = *all.peek()?;
        all.all(|rulings| is_in_kernel(&rulings))
            .then(|| format!("{} cannot be honoured there", first.inbound.cause))
    }

    /// What the host's policy keeps in the kernel, if that is any direction of any socket.
    pub(crate) fn restriction(&self) -> Option<String> {
        let restricted = self
            .summaries()
            .filter(|(_, rulings)| rulings.strictest().treatment == Treatment::Kernel);
        let (claim, rulings) = restricted.min_by_key(|(claim, _)| claim.port())?;
        Some(format!("on {} port {}, {rulings}", claim.protocol, claim.port()))
    }

    /// Why no packet is likely to take AF_XDP, though one could.
    pub(crate) fn doubt(&self) -> Option<&'static str> {
        let is_served = self.topology.routed.iter().any(|device| !device.addresses.is_empty());
        if !self.topology.has_address {
            Some("it has no address of its own: open the device that has, such as a macvlan on it")
        } else if !self.sockets.is_empty() && is_served && !self.steers {
            Some("its sockets are bound to other devices' addresses, or IPsec policies cover them")
        } else {
            None
        }
    }

    fn assess(&self, protocol: Protocol, port: u16) -> Assessment {
        let mut addresses = self.topology.routed.iter().flat_map(|device| &device.addresses);
        let conntrack = Conntrack {
            misses_translations: self.misses_translations,
            // Only UDP flows are mirrored from conntrack.
            shares_port: protocol == Protocol::Udp
                && addresses.any(|&ip| self.targets.contains((ip, port).into())),
        };
        let bypass = self.devices.is_none();
        let mut assessment =
            self.firewall.assess(protocol, Some(port), &self.topology, conntrack, bypass);
        if self.refused.contains(&protocol) {
            let ruling = Ruling::leased("an output filter that refused a packet");
            assessment.rulings.outbound.tighten(ruling);
        }
        assessment
    }

    fn rulings(&self, socket: &Socket, netfilter: &Assessment, device: u32, ipv4: bool) -> Rulings {
        let mut rulings = netfilter.rulings;
        rulings.tighten(socket.policy.rulings(socket.claim.protocol, self.some_have_ipsec));
        if let Some(devices) = &self.devices {
            rulings.tighten(devices.rulings(device, ipv4));
        }
        rulings
    }

    /// The strictest rulings that a socket meets on any device.
    fn summary(&self, socket: &Socket, netfilter: &Assessment) -> Rulings {
        let ipv4 = socket.claim.local.ip().to_canonical().is_ipv4()
            || socket.claim.accepts((Ipv4Addr::UNSPECIFIED, socket.claim.port()).into());
        let mut summary = Rulings::default();
        for device in &self.topology.routed {
            summary.tighten(self.rulings(socket, netfilter, device.index, ipv4));
        }
        summary
    }

    fn summaries(&self) -> impl Iterator<Item = (Claim, Rulings)> {
        self.sockets.values().filter_map(|socket| {
            let netfilter = self.assessments.get(&(socket.claim.protocol, socket.claim.port()))?;
            Some((socket.claim, self.summary(socket, netfilter)))
        })
    }

    /// Logs a socket's treatment, unless that has been said.
    fn report(&mut self, id: SocketId) {
        /// A client may open any number of ports, so past this many they share one line.
        const MOST_PORTS: usize = 16;

        let (socket, Some(device)) = (&self.sockets[&id], self.topology.routed.first()) else {
            return;
        };
        let (protocol, port) = (socket.claim.protocol, socket.claim.port());
        let rulings = self.summary(socket, &self.assessments[&(protocol, port)]);
        let has_own_line =
            self.reported.len() < MOST_PORTS || self.reported.contains_key(&(protocol, Some(port)));
        if self.reported.insert((protocol, has_own_line.then_some(port)), rulings) == Some(rulings)
        {
            return;
        }
        let interface = &device.name;
        if self.devices.is_none() && rulings == Rulings::default() {
            tracing::info!(interface, "{protocol} port {port}: the host's policy is bypassed");
        } else {
            tracing::info!(interface, "{protocol} port {port}: {rulings}");
        }
    }

    fn apply(&mut self) {
        let mut nics = std::mem::take(&mut self.nics);
        let mut connected = HashSet::new();
        self.steers = false;
        for nic in nics.values_mut() {
            let wanted = self.bindings_for(nic, &mut connected);
            self.steers |= wanted.keys().any(|binding| binding.port != 0);
            nic.bindings.replace(&wanted);
        }
        self.nics = nics;
        self.connected.replace(connected);
        self.leases.set_has_wildcards(!self.topology.local_prefixes.is_empty());
    }

    /// A wildcard becomes one entry for each address, so the program needs one exact lookup.
    ///
    /// A port that its bond holds in reserve gets none, since the bond drops what arrives there.
    fn bindings_for(
        &self,
        nic: &SteeredNic,
        connected: &mut HashSet<FlowId>,
    ) -> HashMap<Binding, Admission> {
        let Topology { interfaces, routed, stripping, .. } = &self.topology;
        let is_carried = |device: &&RoutedDevice| {
            interfaces[usize::from(device.exit)].active_carriers().any(|index| index == nic.index)
        };
        let local = routed.iter().flat_map(|device| &device.addresses).copied();
        let common = Admission::new(nic.index, local.clone());
        let mut wanted: HashMap<_, _> =
            local.filter(IpAddr::is_ipv4).map(|ip| (Binding::new(ip, 0, 0), common)).collect();
        for device in routed.iter().filter(is_carried) {
            let max_packet = (device.mtu as usize).min(nic.max_packet) as u16;
            let admission =
                common.for_device(device.index, device.mac, max_packet, device.vlan.is_none());
            // Where the NIC takes the tag off, the address says which VLAN it should have been, and
            // the flow's lease shows that it was.
            let hidden = device.vlan.filter(|_| stripping.contains(&nic.index)).map(|_| 0);
            let tags = [device.vlan.unwrap_or(0)].into_iter().chain(hidden);
            for ((protocol, local), conditions) in self.terms_on(device, connected) {
                for tag in tags.clone() {
                    let binding = Binding::new(local.ip(), local.port(), tag).of(protocol);
                    wanted.entry(binding).or_insert(Admission { conditions, ..admission });
                }
            }
        }
        wanted
    }

    /// The addresses and ports that are steered on a device, each with its conditions.
    fn terms_on(
        &self,
        device: &RoutedDevice,
        connected: &mut HashSet<FlowId>,
    ) -> HashMap<(Protocol, SocketAddr), u32> {
        let mut terms = HashMap::new();
        let mut in_kernel = Vec::new();
        for socket in self.sockets.values() {
            let Claim { protocol, peer, .. } = socket.claim;
            for local in self.addresses_of(&socket.claim, device) {
                let mut conditions = match self.treatment(socket, device, local) {
                    Some(Treatment::Direct) => 0,
                    Some(Treatment::Leased) => NEEDS_LEASE,
                    // The rings cannot leave one socket's flows to the kernel and take the others'.
                    Some(Treatment::Kernel) => {
                        in_kernel.push((protocol, local));
                        continue;
                    }
                    None => continue,
                };
                if local.ip().is_unspecified() {
                    conditions |= WILDCARD | NEEDS_LEASE;
                }
                let shared = terms.entry((protocol, local)).or_insert(ONLY_CONNECTED);
                *shared |= conditions;
                match peer {
                    Some(peer) => _ = connected.insert(FlowId::new(protocol, local, peer)),
                    None => *shared &= !ONLY_CONNECTED,
                }
            }
        }
        for address in in_kernel {
            terms.remove(&address);
        }
        terms
    }

    /// A local route makes a whole prefix ours. A wildcard socket gets that through an entry for the
    /// unspecified address, since the kernel shows by a flow's lease that its address is local.
    fn addresses_of(&self, claim: &Claim, device: &RoutedDevice) -> Vec<SocketAddr> {
        let bound = claim.local.ip().to_canonical();
        let mut addresses = device.addresses.clone();
        for prefix in &self.topology.local_prefixes {
            addresses.push(match prefix.addr() {
                _ if prefix.contains(&bound) && !bound.is_unspecified() => bound,
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            });
        }
        let addresses = addresses.into_iter().map(|ip| SocketAddr::new(ip, claim.port()));
        addresses.filter(|&local| claim.accepts(local)).collect()
    }

    /// How a socket receives at one address of a device, or `None` if it is tied to another device.
    fn treatment(
        &self,
        socket: &Socket,
        device: &RoutedDevice,
        local: SocketAddr,
    ) -> Option<Treatment> {
        let claim = &socket.claim;
        // User space cannot tell which VLAN a frame came by, so only a socket that is tied to an
        // untagged device, or to none, can be steered.
        if claim.device.is_some_and(|index| index != device.index || device.vlan.is_some()) {
            return None;
        }
        let netfilter = self.assessments.get(&(claim.protocol, claim.port()))?;
        let mark = Some(0).filter(|_| !netfilter.sets_marks);
        if self.policies.cover_inbound(claim.protocol, local, mark) {
            return Some(Treatment::Kernel);
        }
        Some(self.rulings(socket, netfilter, device.index, local.is_ipv4()).inbound.treatment)
    }
}
