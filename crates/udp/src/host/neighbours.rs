//! Turns the kernel's neighbour table into changes for the shards' copies of it.

use std::collections::HashSet;

use qxdp_engine::{Neighbour, NextHop, widen};

use super::{
    netlink::{Attributes, Netlink, u16_at, u32_at},
    topology::Topology,
};

/// The length of `ndmsg`, which starts with the family, and where it has its other fields.
const HEADER: usize = 12;
const NDM_IFINDEX_AT: usize = 4;
const NDM_STATE_AT: usize = 8;
const NDM_FLAGS_AT: usize = 10;
/// Further neighbours are reached through the kernel, which by default keeps only 1,024.
const MAX_NEIGHBOURS: usize = 65_536;

type Change = (NextHop, Option<Neighbour>);

/// The neighbours that the shards have been told of.
#[derive(Default)]
pub(crate) struct Neighbours(HashSet<NextHop>);

impl Neighbours {
    /// Takes an event, and returns what to tell the shards.
    pub(crate) fn apply(
        &mut self,
        kind: u16,
        message: &[u8],
        topology: &Topology,
    ) -> Option<Change> {
        let (next_hop, neighbour) = parse(message)?;
        let is_ours = topology.routed.iter().any(|device| device.index == next_hop.device);
        let has_room = self.0.len() < MAX_NEIGHBOURS || self.0.contains(&next_hop);
        if neighbour.is_none() || kind != libc::RTM_NEWNEIGH || !is_ours || !has_room {
            return self.0.remove(&next_hop).then_some((next_hop, None));
        }
        self.0.insert(next_hop);
        Some((next_hop, neighbour))
    }

    /// Reads the whole table. If that fails, every neighbour is left to the kernel.
    pub(crate) fn read(&mut self, netlink: &mut Netlink, topology: &Topology) -> Vec<Change> {
        let mut changes: Vec<_> = self.0.drain().map(|next_hop| (next_hop, None)).collect();
        let each = |(known, found): &mut (Self, Vec<Change>), message: &[u8]| {
            found.extend(known.apply(libc::RTM_NEWNEIGH, message, topology));
        };
        match netlink.dump(libc::RTM_GETNEIGH, &[0; HEADER], each) {
            Ok((known, found)) => {
                *self = known;
                changes.extend(found);
            }
            Err(error) => tracing::warn!(%error, "cannot read the neighbour table"),
        }
        changes
    }
}

pub(super) fn parse(message: &[u8]) -> Option<Change> {
    let family = i32::from(*message.first()?);
    let flags = *message.get(NDM_FLAGS_AT)?;
    if ![libc::AF_INET, libc::AF_INET6].contains(&family) || flags & libc::NTF_PROXY != 0 {
        return None;
    }
    let attributes = Attributes::after(HEADER, message);
    let address = widen(attributes.ip(libc::NDA_DST)?);
    let state = u16_at(message, NDM_STATE_AT)?;
    let resolved =
        state != libc::NUD_NONE && state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) == 0;
    let mac = attributes.bytes(libc::NDA_LLADDR).and_then(|mac| mac.try_into().ok());
    let neighbour = mac.map(|mac| Neighbour { mac, stale: state & libc::NUD_STALE != 0 });
    Some((
        NextHop { device: u32_at(message, NDM_IFINDEX_AT)?, address },
        neighbour.filter(|_| resolved),
    ))
}
