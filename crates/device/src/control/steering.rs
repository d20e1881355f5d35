//! Decides which addresses and ports the XDP program takes from the kernel.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use qxdp_engine::{Claim, Nanos, NicId, SocketId};
use qxdp_wire::Protocol;

use super::{
    ipsec::Policies,
    netfilter::{Assessment, Firewall, Treatment},
    topology::{RoutedDevice, Topology},
};
use crate::{
    device::quote,
    program::{
        Bindings, Leases,
        layout::{Admission, Binding, FlowId},
    },
};

pub(crate) struct Steering {
    nics: HashMap<NicId, SteeredNic>,
    pub(super) leases: Leases,
    /// The flows of connected sockets, whose leases never end.
    connected: HashSet<FlowId>,
    claims: HashMap<SocketId, Claim>,
    topology: Topology,
    policies: Policies,
    /// Call [`reassess`](Self::reassess) after changing it.
    pub(crate) firewall: Firewall,
    /// For each claimed port.
    assessments: HashMap<(Protocol, u16), Assessment>,
    /// What has been logged about netfilter. There are only so many sentences.
    reported: HashSet<String>,
    /// The program takes at least one address and port.
    steers: bool,
}

/// One NIC's program.
pub(crate) struct SteeredNic {
    pub(crate) index: u32,
    pub(crate) bindings: Bindings,
    /// The longest IP packet that is steered.
    pub(crate) max_packet: usize,
}

impl Steering {
    pub(crate) fn new(leases: Leases) -> Self {
        Self {
            nics: HashMap::new(),
            leases,
            connected: HashSet::new(),
            claims: HashMap::new(),
            topology: Topology::default(),
            policies: Policies::default(),
            firewall: Firewall::default(),
            assessments: HashMap::new(),
            reported: HashSet::new(),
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

    pub(crate) fn claim(&mut self, socket: SocketId, claim: Claim) {
        self.claims.insert(socket, claim);
        self.assess(claim.protocol, claim.port());
        self.apply();
    }

    pub(crate) fn release(&mut self, socket: SocketId) {
        let port_of = |claim: &Claim| (claim.protocol, claim.port());
        if let Some(port) = self.claims.remove(&socket).as_ref().map(port_of)
            && self.claims.values().all(|claim| port_of(claim) != port)
        {
            self.assessments.remove(&port);
        }
        self.apply();
    }

    pub(crate) fn follow(&mut self, topology: &Topology, policies: &Policies) {
        self.topology = topology.clone();
        self.policies = policies.clone();
        if !self.reassess() {
            self.apply();
        }
    }

    /// Returns whether anything has changed for any port.
    pub(crate) fn reassess(&mut self) -> bool {
        let before = std::mem::take(&mut self.assessments);
        before.keys().for_each(|&(protocol, port)| self.assess(protocol, port));
        let changed = self.assessments != before;
        if changed {
            self.apply();
        }
        changed
    }

    /// `None` unless the port is claimed.
    pub(crate) fn assessment(&self, protocol: Protocol, port: u16) -> Option<&Assessment> {
        self.assessments.get(&(protocol, port))
    }

    /// Why no packet can take AF_XDP though a NIC is attached, if none can.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let controllers = self.topology.interfaces.iter().map(|it| it.controller.as_ref());
        if let Some(controller) =
            controllers.collect::<Option<Vec<_>>>().and_then(|mut all| all.pop())
        {
            return Some(format!(
                "it is a port of {controller}, which takes its packets: open {} instead",
                quote(controller)
            ));
        }
        let active: Vec<_> = self.topology.carriers().filter(|it| it.active).collect();
        let is_attached = |index| self.nics.values().any(|nic| nic.index == index);
        if let Some(first) =
            active.first().filter(|_| !active.iter().any(|it| is_attached(it.link.index)))
        {
            return Some(format!(
                "its packets pass {}, which has none of our sockets: open it again, or follow devices",
                first.link.name
            ));
        }
        let causes = self
            .assessments
            .values()
            .map(|port| port.cause.filter(|_| port.treatment == Treatment::Kernel));
        let cause = causes.collect::<Option<Vec<_>>>()?.pop()?;
        Some(format!("{cause} cannot be honoured there"))
    }

    /// Why no packet is likely to take AF_XDP, though one could.
    pub(crate) fn doubt(&self) -> Option<&'static str> {
        let is_served = self.topology.routed.iter().any(|device| !device.addresses.is_empty());
        if !self.topology.has_address {
            Some("it has no address of its own: open the device that has, such as a macvlan on it")
        } else if !self.claims.is_empty() && is_served && !self.steers {
            Some("its sockets are bound to other devices' addresses, or IPsec policies cover them")
        } else {
            None
        }
    }

    fn assess(&mut self, protocol: Protocol, port: u16) {
        if self.assessments.contains_key(&(protocol, port)) {
            return;
        }
        let assessment = self.firewall.assess(protocol, Some(port), &self.topology);
        // Without addresses, any rule might match.
        if let Some(device) = self.topology.routed.first() {
            let (interface, mut is_news) =
                (&device.name, |text: &String| self.reported.insert(text.clone()));
            if let Some(treatment) = assessment.describe_treatment().filter(&mut is_news) {
                tracing::info!(interface, %protocol, port, "netfilter: {treatment}");
            }
            if let Some(skipped) = assessment.describe_skipped().filter(&mut is_news) {
                tracing::warn!(
                    interface,
                    %protocol,
                    port,
                    "netfilter has rules that could match, but {skipped}"
                );
            }
        }
        self.assessments.insert((protocol, port), assessment);
    }

    fn apply(&mut self) {
        let (mut nics, mut connected) = (std::mem::take(&mut self.nics), HashSet::new());
        self.steers = false;
        for nic in nics.values_mut() {
            let wanted = self.bindings_for(nic, &mut connected);
            self.steers |= wanted.keys().any(|binding| binding.port != 0);
            nic.bindings.replace(&wanted);
        }
        self.nics = nics;
        self.connected.difference(&connected).for_each(|&flow| self.leases.revoke(flow));
        connected.difference(&self.connected).for_each(|&flow| self.leases.grant(flow, Nanos::MAX));
        self.connected = connected;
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
            let admission = common.for_device(device.mac, max_packet, device.vlan.is_none());
            // Where the NIC takes the tag off, the address alone says which VLAN it was.
            let hidden = device.vlan.filter(|_| stripping.contains(&nic.index)).map(|_| 0);
            let tags = [device.vlan.unwrap_or(0)].into_iter().chain(hidden);
            let mut steered = HashMap::new();
            for (&ip, claim) in device
                .addresses
                .iter()
                .flat_map(|ip| self.claims.values().map(move |claim| (ip, claim)))
            {
                let local = SocketAddr::new(ip, claim.port());
                let Some(tracked) = self.tracking(claim, device, local) else {
                    continue;
                };
                // Only a connected socket's own flow is steered, so the kernel deals with the others.
                *steered.entry((claim.protocol, local)).or_insert(true) &=
                    tracked || claim.peer.is_some();
                connected
                    .extend(claim.peer.filter(|_| !tracked).map(|peer| FlowId::new(local, peer)));
            }
            for ((protocol, local), tracked) in steered {
                for tag in tags.clone() {
                    let entry =
                        wanted.entry(Binding::new(local.ip(), local.port(), tag).of(protocol));
                    entry.or_insert(Admission { tracked: tracked.into(), ..admission });
                }
            }
        }
        wanted
    }

    /// Whether netfilter must see each of a socket's flows first, or `None` if none is steered.
    fn tracking(&self, claim: &Claim, device: &RoutedDevice, local: SocketAddr) -> Option<bool> {
        let netfilter = self.assessment(claim.protocol, claim.port())?;
        // User space cannot tell which VLAN a frame came by, so only a socket that is tied to an
        // untagged device, or to none, can be steered.
        let tied = claim.device.is_none_or(|index| index == device.index && device.vlan.is_none());
        let mark = Some(0).filter(|_| !netfilter.sets_marks);
        let open = netfilter.treatment != Treatment::Kernel
            && !self.policies.cover_inbound(claim.protocol, local, mark);
        (tied && open && claim.accepts(local)).then_some(netfilter.treatment == Treatment::Tracked)
    }
}
