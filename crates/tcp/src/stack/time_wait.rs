//! The connections in TIME-WAIT, in a fixed amount of memory.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::time::{Nanos, SECOND};
use crate::ends::Ends;

const DURATION: Nanos = 60 * SECOND;

/// Each connection has one slot, and takes it over from whoever had it. A peer that repeats its FIN
/// after that gets a reset in place of an acknowledgement.
pub(super) struct TimeWait {
    /// A hash of the ends, and when it expires.
    slots: Box<[(u64, Nanos)]>,
    hasher: RandomState,
}

impl TimeWait {
    /// With 16 slots for each connection that may be open, up to 1 MiB.
    pub(super) fn new(max_connections: usize) -> Self {
        let slots = 16 * max_connections.min(4096).next_power_of_two();
        Self { slots: vec![(0, 0); slots].into(), hasher: RandomState::default() }
    }

    pub(super) fn insert(&mut self, ends: &Ends, now: Nanos) {
        let hash = self.hasher.hash_one(ends);
        self.slots[hash as usize & (self.slots.len() - 1)] = (hash, now + DURATION);
    }

    pub(super) fn contains(&self, ends: &Ends, now: Nanos) -> bool {
        let hash = self.hasher.hash_one(ends);
        let (owner, expiry) = self.slots[hash as usize & (self.slots.len() - 1)];
        owner == hash && now < expiry
    }
}
