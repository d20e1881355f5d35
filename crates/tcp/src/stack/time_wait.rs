//! The connections in TIME-WAIT, in a fixed amount of memory.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use smoltcp::wire::TcpSeqNumber;

use super::{
    challenge::ChallengeLimit,
    time::{Nanos, SECOND},
};
use crate::addresses::FourTuple;

const TIME_WAIT_DURATION: Nanos = 60 * SECOND;

/// A connection's addresses hash to one slot, and it evicts the connection that had that slot.
///
/// An evicted peer that repeats its FIN gets a reset in place of an acknowledgement. Copies of its old
/// segments are still refused, since a new handshake has a new initial sequence number.
pub(super) struct TimeWait {
    slots: Box<[TimeWaitEntry]>,
    hasher: RandomState,
}

/// What is kept of a connection. It is aligned so that a look-up reads one cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub(super) struct TimeWaitEntry {
    /// A hash of the connection's addresses.
    tuple_hash: u64,
    expires_at: Nanos,
    /// The number after our FIN.
    pub(super) send_next: TcpSeqNumber,
    /// The number after the peer's FIN.
    pub(super) receive_next: TcpSeqNumber,
    pub(super) challenges: ChallengeLimit,
}

impl TimeWaitEntry {
    pub(super) fn end(&mut self) {
        self.expires_at = 0;
    }
}

impl TimeWait {
    /// With 16 slots for each connection that may be open, up to 2 MiB.
    pub(super) fn new(max_connections: usize) -> Self {
        let slots = 16 * max_connections.min(4096).next_power_of_two();
        Self { slots: vec![TimeWaitEntry::default(); slots].into(), hasher: RandomState::default() }
    }

    pub(super) fn insert(
        &mut self,
        tuple: &FourTuple,
        send_next: TcpSeqNumber,
        receive_next: TcpSeqNumber,
        now: Nanos,
    ) {
        let tuple_hash = self.hasher.hash_one(tuple);
        *self.slot(tuple_hash) = TimeWaitEntry {
            tuple_hash,
            expires_at: now + TIME_WAIT_DURATION,
            send_next,
            receive_next,
            challenges: ChallengeLimit::default(),
        };
    }

    pub(super) fn find(&mut self, tuple: &FourTuple, now: Nanos) -> Option<&mut TimeWaitEntry> {
        let tuple_hash = self.hasher.hash_one(tuple);
        Some(self.slot(tuple_hash))
            .filter(|slot| slot.tuple_hash == tuple_hash && now < slot.expires_at)
    }

    fn slot(&mut self, tuple_hash: u64) -> &mut TimeWaitEntry {
        &mut self.slots[tuple_hash as usize & (self.slots.len() - 1)]
    }
}
