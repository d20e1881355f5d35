//! Decides which addresses and ports the XDP program takes from the kernel.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    os::fd::OwnedFd,
};

use qxdp_engine::{Claim, Nanos, SocketId};

use super::{
    ipsec::Policies,
    netfilter::{Assessment, Firewall, Treatment},
    topology::Topology,
};
use crate::{
    device::quote,
    program::{
        Bindings, Leases,
        layout::{Admission, Binding, FlowId},
    },
};

pub(crate) struct Steering {
    /// Closing this detaches the program. Afterwards it says why that was done.
    link: Result<OwnedFd, String>,
    bindings: Bindings,
    pub(super) leases: Leases,
    /// The flows of connected sockets, whose leases never end.
    connected: HashSet<FlowId>,
    /// The longest IP packet that is steered.
    max_packet: usize,
    claims: HashMap<SocketId, Claim>,
    topology: Topology,
    policies: Policies,
    /// Call [`reassess`](Self::reassess) after changing it.
    pub(crate) firewall: Firewall,
    /// For each claimed port.
    assessments: HashMap<u16, Assessment>,
    /// What has been logged about netfilter. There are only so many sentences.
    reported: HashSet<String>,
    /// The program takes at least one address and port.
    steers: bool,
}

impl Steering {
    pub(crate) fn new(
        link: OwnedFd,
        bindings: Bindings,
        leases: Leases,
        max_packet: usize,
    ) -> Self {
        Self {
            link: Ok(link),
            bindings,
            leases,
            connected: HashSet::new(),
            max_packet,
            claims: HashMap::new(),
            topology: Topology::default(),
            policies: Policies::default(),
            firewall: Firewall::default(),
            assessments: HashMap::new(),
            reported: HashSet::new(),
            steers: false,
        }
    }

    pub(crate) fn claim(&mut self, socket: SocketId, claim: Claim) {
        self.claims.insert(socket, claim);
        self.assess(claim.port());
        self.apply();
    }

    pub(crate) fn release(&mut self, socket: SocketId) {
        if let Some(port) = self.claims.remove(&socket).map(|claim| claim.port())
            && self.claims.values().all(|claim| claim.port() != port)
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
        before.keys().for_each(|&port| self.assess(port));
        let changed = self.assessments != before;
        if changed {
            self.apply();
        }
        changed
    }

    /// `None` unless the port is claimed and the program attached.
    pub(crate) fn assessment(&self, port: u16) -> Option<&Assessment> {
        self.assessments.get(&port).filter(|_| self.link.is_ok())
    }

    pub(crate) fn detach(&mut self, reason: String) {
        if self.link.is_ok() {
            self.link = Err(reason);
        }
    }

    /// Why no packet can take AF_XDP, if none can.
    pub(crate) fn obstacle(&self) -> Option<String> {
        if let Err(reason) = &self.link {
            return Some(reason.clone());
        }
        if let Some(controller) = &self.topology.controller {
            return Some(format!(
                "it is a port of {controller}, which takes its packets: open {} instead",
                quote(controller)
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
        let has_ports = self.topology.ports.iter().any(|port| !port.addresses.is_empty());
        if !self.topology.has_address {
            Some("it has no address of its own: open the device that has, such as a macvlan on it")
        } else if !self.claims.is_empty() && has_ports && !self.steers {
            Some("its sockets are bound to other devices' addresses, or IPsec policies cover them")
        } else {
            None
        }
    }

    fn assess(&mut self, port: u16) {
        if self.assessments.contains_key(&port) {
            return;
        }
        let assessment = self.firewall.assess(Some(port), &self.topology);
        // Without addresses, any rule might match.
        if let (Some(link), false) = (&self.topology.link, self.topology.ports.is_empty()) {
            let (interface, mut is_news) =
                (&link.name, |text: &String| self.reported.insert(text.clone()));
            if let Some(treatment) = assessment.describe_treatment().filter(&mut is_news) {
                tracing::info!(interface, port, "netfilter: {treatment}");
            }
            if let Some(skipped) = assessment.describe_skipped().filter(&mut is_news) {
                tracing::warn!(
                    interface,
                    port,
                    "netfilter has rules that could match, but {skipped}"
                );
            }
        }
        self.assessments.insert(port, assessment);
    }

    /// A wildcard becomes one entry for each address, so the program needs one exact lookup.
    fn apply(&mut self) {
        let (mut wanted, mut connected) = (HashMap::new(), HashSet::new());
        let ifindex = self.topology.link.as_ref().map_or(0, |link| link.index);
        self.steers = false;
        for port in &self.topology.ports {
            let max_packet = (port.mtu as usize).min(self.max_packet) as u16;
            let local = self.topology.ports.iter().flat_map(|port| &port.addresses);
            let admission = Admission::new(ifindex, port.mac, max_packet, local.copied());
            for &ip in &port.addresses {
                let binding = |port, vlan| Binding::new(ip, port, vlan);
                if ip.is_ipv4() {
                    wanted.insert(binding(0, 0), admission);
                }
                for claim in self.claims.values() {
                    let Some(netfilter) = self.assessments.get(&claim.port()) else {
                        continue;
                    };
                    let local = SocketAddr::new(ip, claim.port());
                    // User space cannot tell which device a frame came by, so only a socket that
                    // is tied to the interface itself, or to none, can be steered.
                    let device =
                        claim.device.is_none_or(|index| index == port.index && port.vlan.is_none());
                    let mark = Some(0).filter(|_| !netfilter.sets_marks);
                    let open = netfilter.treatment != Treatment::Kernel
                        && !self.policies.cover_inbound(local, mark);
                    if !device || !open || !claim.accepts(local) {
                        continue;
                    }
                    self.steers = true;
                    let binding = binding(claim.port(), port.vlan.unwrap_or(0));
                    let tracked = netfilter.treatment == Treatment::Tracked;
                    let Some(peer) = claim.peer else {
                        wanted.insert(binding, Admission { tracked: tracked.into(), ..admission });
                        continue;
                    };
                    // Only its own flow is steered, so the kernel still deals with the others.
                    wanted.entry(binding).or_insert(Admission { tracked: 1, ..admission });
                    if !tracked {
                        connected.insert(FlowId::new(local, peer));
                    }
                }
            }
        }
        self.connected.difference(&connected).for_each(|&flow| self.leases.revoke(flow));
        connected.difference(&self.connected).for_each(|&flow| self.leases.grant(flow, Nanos::MAX));
        self.connected = connected;
        self.bindings.replace(&wanted);
    }
}
