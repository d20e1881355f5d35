//! A shard's copy of the kernel's neighbour table.
//!
//! The kernel sees none of our traffic, so it lets an entry go stale. One transmit through the
//! kernel then makes it probe the neighbour, which needs no capability.

use std::net::Ipv6Addr;

use foldhash::HashMap;

/// A gateway, or a peer on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHop {
    /// The index of the device.
    pub device: u32,
    /// IPv4 is mapped into IPv6.
    pub address: Ipv6Addr,
}

/// An entry of the kernel's neighbour table that has a MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// The address.
    pub mac: [u8; 6],
    /// The kernel would use the address, and then check it.
    pub stale: bool,
}

#[derive(Default)]
pub(super) struct Neighbours(HashMap<NextHop, ([u8; 6], State)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Fresh,
    /// A peer that has just sent its first packet is in this state, so its reply stays fast.
    Stale,
    /// Stale and in use. Transmits take the kernel until it has accepted one.
    Probing,
}

impl Neighbours {
    /// The MAC address to send to and whether it is fresh, or `None` to use the kernel.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        next_hop: NextHop,
        probe: &mut Option<NextHop>,
    ) -> Option<([u8; 6], bool)> {
        let (mac, state) = self.0.get_mut(&next_hop)?;
        match state {
            State::Fresh => return Some((*mac, true)),
            State::Stale => *state = State::Probing,
            State::Probing => {
                *probe = Some(next_hop);
                return None;
            }
        }
        Some((*mac, false))
    }

    pub(super) fn probed(&mut self, next_hop: NextHop) {
        if let Some((_, state @ State::Probing)) = self.0.get_mut(&next_hop) {
            *state = State::Fresh;
        }
    }

    pub(super) fn set(&mut self, next_hop: NextHop, neighbour: Option<Neighbour>) {
        match neighbour {
            Some(Neighbour { mac, stale: true }) => self.0.insert(next_hop, (mac, State::Stale)),
            Some(Neighbour { mac, stale: false }) => self.0.insert(next_hop, (mac, State::Fresh)),
            None => self.0.remove(&next_hop),
        };
    }
}
