//! The whole policy as it was last read, and what it means for one socket.

use std::{collections::HashSet, net::Ipv4Addr};

use qxdp_engine::Claim;
use qxdp_wire::Protocol;

use super::{
    Ruling, Rulings, Treatment,
    devices::Devices,
    netfilter::{Assessment, Conntrack, Firewall},
    sockets::SocketPolicy,
};
use crate::host::{IpsecPolicies, NatTargets, Topology};

/// Whoever reads a source stores the result here. No method makes a system call.
#[derive(Default)]
pub(crate) struct HostPolicy {
    pub(crate) topology: Topology,
    pub(crate) firewall: Firewall,
    /// `None` if the host's policy is bypassed.
    pub(crate) devices: Option<Devices>,
    pub(crate) ipsec: IpsecPolicies,
    /// Some socket of the host has an IPsec policy of its own.
    pub(crate) some_socket_has_ipsec: bool,
    pub(crate) nat_targets: NatTargets,
    /// Some flows may be translated without our knowing.
    pub(crate) misses_translations: bool,
    /// The kernel has refused a packet of these protocols, for no reason that we can read.
    pub(crate) refused: HashSet<Protocol>,
}

impl HostPolicy {
    pub(crate) fn is_bypassed(&self) -> bool {
        self.devices.is_none()
    }

    /// What netfilter means for a port. This walks every rule, so callers keep the result.
    pub(crate) fn assess(&self, protocol: Protocol, port: u16) -> Assessment {
        let mut addresses = self.topology.routed.iter().flat_map(|device| &device.addresses);
        let conntrack = Conntrack {
            misses_translations: self.misses_translations,
            // Only UDP flows are mirrored from conntrack.
            shares_port: protocol == Protocol::Udp
                && addresses.any(|&ip| self.nat_targets.contains((ip, port).into())),
        };
        let bypass = self.is_bypassed();
        let mut assessment =
            self.firewall.assess(protocol, Some(port), &self.topology, conntrack, bypass);
        if self.refused.contains(&protocol) {
            let ruling = Ruling::leased("an output filter that refused a packet");
            assessment.rulings.outbound.tighten(ruling);
        }
        assessment
    }

    /// The rulings of all sources for a socket on one device, in one address family.
    pub(crate) fn rulings(
        &self,
        claim: &Claim,
        socket: &SocketPolicy,
        netfilter: &Assessment,
        device: u32,
        ipv4: bool,
    ) -> Rulings {
        let mut rulings = netfilter.rulings;
        rulings.tighten(socket.rulings(claim.protocol, self.some_socket_has_ipsec));
        if let Some(devices) = &self.devices {
            rulings.tighten(devices.rulings(device, ipv4));
        }
        rulings
    }

    /// The strictest rulings that a socket meets on any device.
    pub(crate) fn strictest_rulings(
        &self,
        claim: &Claim,
        socket: &SocketPolicy,
        netfilter: &Assessment,
    ) -> Rulings {
        let takes_ipv4 = claim.local.ip().to_canonical().is_ipv4()
            || claim.accepts((Ipv4Addr::UNSPECIFIED, claim.port()).into());
        let mut strictest = Rulings::default();
        for device in &self.topology.routed {
            strictest.tighten(self.rulings(claim, socket, netfilter, device.index, takes_ipv4));
        }
        strictest
    }

    /// Why the kernel's own TCP must serve a port, if it must.
    pub(crate) fn objection_to_tcp(
        &self,
        claim: &Claim,
        socket: &SocketPolicy,
    ) -> Option<&'static str> {
        if self.ipsec.select_by_port(Protocol::Tcp, claim.port()) {
            return Some("an IPsec policy that names a port");
        }
        let netfilter = self.assess(Protocol::Tcp, claim.port());
        let ruling = self.strictest_rulings(claim, socket, &netfilter).strictest();
        (ruling.treatment == Treatment::Kernel).then_some(ruling.cause)
    }
}
