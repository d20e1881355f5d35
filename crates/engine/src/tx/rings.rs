//! A shard's transmit rings, one for each NIC, and the choice among them.

use super::ring::Ring;
use crate::message::NicId;

#[derive(Default)]
pub(super) struct Rings {
    all: Vec<Ring>,
    /// For each exit, its NICs.
    exits: Vec<Vec<NicId>>,
    /// The same as indexes of `all`, without the NICs that have no ring here.
    choices: Vec<Vec<usize>>,
    /// The ring that is serviced first next time, so that none takes all of a rate cap.
    first: usize,
}

impl Rings {
    /// The ring carries nothing until an exit names its NIC.
    pub(super) fn add(&mut self, ring: Ring) {
        self.all.push(ring);
        self.update();
    }

    /// Gives a NIC no more transmits.
    pub(super) fn withdraw(&mut self, nic: NicId) {
        for exit in &mut self.exits {
            exit.retain(|&other| other != nic);
        }
        self.update();
    }

    pub(super) fn remove(&mut self, nic: NicId) -> Option<Ring> {
        let ring = self.all.extract_if(.., |ring| ring.nic == nic).last();
        self.update();
        ring
    }

    pub(super) fn set_exits(&mut self, exits: &[Vec<NicId>]) {
        exits.clone_into(&mut self.exits);
        self.update();
    }

    /// The ring for a flow, unless it cannot send now. `hash` keeps a flow on one port of a bond.
    #[inline]
    pub(super) fn choose(&mut self, exit: u8, hash: impl FnOnce() -> u64) -> Option<&mut Ring> {
        let index = match self.choices.get(usize::from(exit))?[..] {
            [] => return None,
            [only] => only,
            // Scaling the hash to the range is cheaper than a remainder.
            ref several => several[((u128::from(hash()) * several.len() as u128) >> 64) as usize],
        };
        Some(&mut self.all[index]).filter(|ring| ring.is_usable())
    }

    pub(super) fn of(&mut self, nic: NicId) -> Option<&mut Ring> {
        self.all.iter_mut().find(|ring| ring.nic == nic)
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &Ring> {
        self.all.iter()
    }

    #[inline]
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Ring> {
        self.all.iter_mut()
    }

    /// All rings, starting with another one each time.
    #[inline]
    pub(super) fn in_turn(&mut self) -> impl Iterator<Item = &mut Ring> {
        self.first = if self.first + 1 < self.all.len() { self.first + 1 } else { 0 };
        let (later, sooner) = self.all.split_at_mut(self.first);
        sooner.iter_mut().chain(later)
    }

    fn update(&mut self) {
        let index = |nic: &NicId| self.all.iter().position(|ring| ring.nic == *nic);
        self.choices =
            self.exits.iter().map(|exit| exit.iter().filter_map(index).collect()).collect();
        for ring in &mut self.all {
            ring.set_running(self.exits.iter().any(|exit| exit.contains(&ring.nic)));
        }
    }
}
