//! Follows the interfaces, the NICs beneath them and their addresses.

use std::{io, mem, sync::atomic::Ordering};

use qxdp_engine::Message;

use super::Announcer;
use crate::{
    host::{Gso, IpsecPolicies, Netlink, Topology},
    lock::lock,
    modes::{Datapath, XdpMode},
    nic::attached::Attached,
};

pub(super) struct DeviceWatcher {
    netlink: Netlink,
    topology: Topology,
    /// An event may have changed the topology, which has yet to be read again.
    is_outdated: bool,
    /// For each interface, the longest frame that all of its NICs can send, or 0 if none can send.
    frame_capacities: Vec<usize>,
    /// No mode was named, so bulk may leave the rings.
    chooses_paths: bool,
}

impl DeviceWatcher {
    pub(super) fn open(attached: &Attached, mode: XdpMode) -> io::Result<Self> {
        let mut netlink = Netlink::route()?;
        let topology = read_topology(attached, &mut netlink)?;
        Ok(Self {
            netlink,
            topology,
            is_outdated: false,
            frame_capacities: Vec::new(),
            chooses_paths: mode == XdpMode::Auto,
        })
    }

    pub(super) fn topology(&self) -> &Topology {
        &self.topology
    }

    pub(super) fn frame_capacities(&self) -> &[usize] {
        &self.frame_capacities
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub(super) fn note_event(&mut self, kind: u16, payload: &[u8]) {
        self.is_outdated |= self.topology.is_affected_by(kind, payload);
    }

    pub(super) fn lose_track(&mut self) {
        self.is_outdated = true;
    }

    /// Reads the topology. If it has changed, returns the earlier one.
    pub(super) fn read(&mut self, attached: &Attached) -> Option<Topology> {
        let read = read_topology(attached, &mut self.netlink);
        self.is_outdated = read.is_err();
        match read {
            Ok(topology) if topology == self.topology => None,
            Ok(topology) => {
                log_changes(&self.topology, &topology);
                Some(mem::replace(&mut self.topology, topology))
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read the network devices; will retry");
                None
            }
        }
    }

    /// Tells the shards which NICs send for each interface, and the steering what to steer.
    pub(super) fn publish(
        &mut self,
        attached: &Attached,
        ipsec: &IpsecPolicies,
        announcer: &mut Announcer,
    ) {
        attached.status.is_running.store(self.topology.is_running(), Ordering::Relaxed);

        let nics = attached.nics();
        let mut exits = Vec::new();
        self.frame_capacities.clear();
        for interface in &self.topology.interfaces {
            let senders =
                nics.iter().filter(|nic| nic.senders > 0 && interface.is_carried_by(nic.index));
            let capacity = senders.clone().map(|nic| nic.packet_capacity).min();
            self.frame_capacities.push(capacity.unwrap_or(0));
            exits.push(senders.map(|nic| nic.id).collect());
        }
        let break_evens: Vec<_> = nics
            .iter()
            .filter(|_| self.chooses_paths)
            .map(|nic| {
                let gso = self.topology.gso.iter().find(|&&(index, _)| index == nic.index);
                Message::BreakEven(nic.id, gso.and_then(|&(_, gso)| break_even(nic.datapath, gso)))
            })
            .collect();
        drop(nics);
        for message in break_evens {
            announcer.tell(message);
        }
        announcer.tell(Message::Exits(exits));

        let _reading = lock(&attached.reading_devices);
        let devices = attached.policy.read_devices(&self.topology);
        let mut steering = lock(&attached.steering);
        steering.policy.topology.clone_from(&self.topology);
        steering.policy.ipsec.clone_from(ipsec);
        steering.policy.devices = devices;
        steering.reassess();
    }
}

/// The length above which a train costs less than a NIC's ring, if it ever does.
///
/// A NIC that does not segment UDP leaves the kernel a buffer to make for each datagram, which is
/// about what a copy mode costs, and more than zero-copy does. `docs/performance.md` has the figures.
fn break_even(datapath: Datapath, gso: Gso) -> Option<usize> {
    match (datapath, gso) {
        (_, Gso::Unsupported) | (Datapath::ZeroCopy, Gso::Software) => None,
        (Datapath::ZeroCopy, Gso::Offloaded) => Some(6),
        (_, Gso::Software) => Some(16),
        (_, Gso::Offloaded) => Some(4),
    }
}

fn read_topology(attached: &Attached, netlink: &mut Netlink) -> io::Result<Topology> {
    let bound: Vec<_> = attached.nics().iter().map(|nic| nic.index).collect();
    Topology::read(netlink, &attached.named(), &bound)
}

fn log_changes(before: &Topology, after: &Topology) {
    for (before, after) in before.interfaces.iter().zip(&after.interfaces) {
        let interface = &after.name;
        match (before.is_running(), after.is_running()) {
            (true, false) if after.link.is_some() => tracing::warn!(interface, "the link is down"),
            (false, true) => tracing::info!(interface, "the link is up"),
            (true, true) if !before.active_carriers().eq(after.active_carriers()) => {
                let active = after.carriers.iter().filter(|carrier| carrier.active);
                let names: Vec<_> = active.map(|carrier| &carrier.link.name).collect();
                tracing::info!(interface, "its packets now pass {names:?}");
            }
            _ => {}
        }
    }
}
