//! Reads the parts of the policy that have no events.

use std::{io, sync::Arc};

use qxdp_engine::Claim;
use qxdp_wire::Protocol;

use super::{
    Rulings,
    cgroups::Cgroups,
    devices::Devices,
    netfilter::{Conntrack, Firewall},
    reader::Reader,
    sockets::SocketPolicy,
};
use crate::{
    host::{Topology, Translations},
    watched::Watched,
};

/// An interface's way to read the policy after it has dropped its capabilities.
pub(crate) struct PolicySources {
    reader: Arc<Reader>,
    cgroups: Cgroups,
    is_bypassed: bool,
}

impl PolicySources {
    /// Starts the helper process. NAT and IPsec need it even if the policy `is_bypassed`.
    pub(crate) fn open(is_bypassed: bool) -> io::Result<Self> {
        let reader = Arc::new(Reader::start_helper()?);
        Ok(Self { cgroups: Cgroups::new(reader.clone()), reader, is_bypassed })
    }

    pub(crate) fn reader(&self) -> &Arc<Reader> {
        &self.reader
    }

    pub(crate) fn is_bypassed(&self) -> bool {
        self.is_bypassed
    }

    /// `None` if the policy is bypassed.
    pub(crate) fn read_devices(&self, topology: &Topology) -> Option<Devices> {
        (!self.is_bypassed).then(|| Devices::read(&self.reader, topology))
    }

    /// A socket that is not adopted must have been made by this thread.
    pub(crate) fn read_socket(&self, claim: &Claim, watched: Option<Arc<Watched>>) -> SocketPolicy {
        // A socket's own options are the caller's wish and not the host's, so they are never bypassed.
        SocketPolicy::read((!self.is_bypassed).then_some(&self.cgroups), claim, watched)
    }

    /// Reads the programs of our sockets' cgroups, and returns whether any ruling has changed.
    pub(crate) fn read_cgroups(&self) -> bool {
        self.cgroups.read_again()
    }
}

/// The strictest rulings that a UDP socket of this thread would meet. This needs `CAP_NET_ADMIN`.
///
/// Without a `port`, a netfilter rule counts if it could match any.
pub(crate) fn survey_policy(topology: &Topology, port: Option<u16>) -> Rulings {
    let reader = Arc::new(Reader::Direct);
    let mut firewall = Firewall::default();
    firewall.read_nftables(&reader);
    firewall.read_legacy(&reader);
    let (translations, _) = Translations::open(&reader, false);
    let conntrack =
        Conntrack { misses_translations: !translations.is_complete(), shares_port: false };
    let mut rulings = firewall.assess(Protocol::Udp, port, topology, conntrack, false).rulings;
    rulings.tighten(Cgroups::new(reader.clone()).get(None).rulings(Protocol::Udp));
    let devices = Devices::read(&reader, topology);
    for device in &topology.routed {
        rulings.tighten(devices.rulings(device.index, true));
    }
    rulings
}
