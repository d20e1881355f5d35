//! Decides which addresses and ports the XDP program takes from the kernel.

use std::{collections::HashMap, net::SocketAddr, os::fd::OwnedFd};

use super::{ipsec::Policies, topology::Topology};
use crate::{
    program::{
        Bindings,
        layout::{Admission, Binding},
    },
    rx::Claim,
};

/// An Ethernet header with one VLAN tag.
const TAGGED_HEADER: usize = 18;

pub(crate) struct Steering {
    /// Closing this detaches the program.
    link: Option<OwnedFd>,
    bindings: Bindings,
    frame_capacity: usize,
    claims: HashMap<u64, Claim>,
    topology: Topology,
    policies: Policies,
}

impl Steering {
    pub(crate) fn new(link: OwnedFd, bindings: Bindings, frame_capacity: usize) -> Self {
        Self {
            link: Some(link),
            bindings,
            frame_capacity,
            claims: HashMap::new(),
            topology: Topology::default(),
            policies: Policies::default(),
        }
    }

    pub(crate) fn claim(&mut self, socket: u64, claim: Claim) {
        self.claims.insert(socket, claim);
        self.apply();
    }

    pub(crate) fn release(&mut self, socket: u64) {
        self.claims.remove(&socket);
        self.apply();
    }

    pub(crate) fn follow(&mut self, topology: &Topology, policies: &Policies) {
        (self.topology, self.policies) = (topology.clone(), policies.clone());
        self.apply();
    }

    pub(crate) fn detach(&mut self) {
        self.link = None;
    }

    /// A wildcard becomes one entry for each address, so the program needs one exact lookup.
    fn apply(&mut self) {
        let mut wanted = HashMap::new();
        for port in &self.topology.ports {
            let max_packet = (port.mtu as usize).min(self.frame_capacity - TAGGED_HEADER) as u16;
            let local = self.topology.ports.iter().flat_map(|port| &port.addresses);
            let admission = Admission::new(port.mac, max_packet, local.copied());
            for &ip in &port.addresses {
                let binding = |port, vlan| Binding::new(ip, port, vlan);
                if ip.is_ipv4() {
                    wanted.insert(binding(0, 0), admission);
                }
                for claim in self.claims.values() {
                    let local = SocketAddr::new(ip, claim.port());
                    // User space cannot tell which device a frame came by, so only a socket that
                    // is tied to the interface itself, or to none, can be steered.
                    let device =
                        claim.device.is_none_or(|index| index == port.index && port.vlan.is_none());
                    if device && claim.accepts(local) && !self.policies.cover_inbound(local) {
                        wanted.insert(binding(claim.port(), port.vlan.unwrap_or(0)), admission);
                    }
                }
            }
        }
        self.bindings.replace(&wanted);
    }
}
