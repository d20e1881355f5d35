//! The connections in TIME-WAIT, in a fixed amount of memory.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use smoltcp::wire::TcpSeqNumber;

use super::{
    challenge::ChallengeLimit,
    time::{Nanos, SECOND},
};
use crate::ends::Ends;

const DURATION: Nanos = 60 * SECOND;

/// Each connection has one slot, and takes it over from whoever had it. A peer that repeats its FIN
/// after that gets a reset in place of an acknowledgement. Refusing copies of old segments does not
/// depend on a slot, since a new handshake has a new initial sequence number.
pub(super) struct TimeWait {
    slots: Box<[Waiting]>,
    hasher: RandomState,
}

/// What is kept of a connection. It is aligned so that a look-up reads one cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub(super) struct Waiting {
    /// A hash of the ends.
    owner: u64,
    expires_at: Nanos,
    /// The number after our FIN.
    pub(super) send_next: TcpSeqNumber,
    /// The number after the peer's FIN.
    pub(super) receive_next: TcpSeqNumber,
    pub(super) challenges: ChallengeLimit,
}

impl Waiting {
    pub(super) fn end(&mut self) {
        self.expires_at = 0;
    }
}

impl TimeWait {
    /// With 16 slots for each connection that may be open, up to 2 MiB.
    pub(super) fn new(max_connections: usize) -> Self {
        let slots = 16 * max_connections.min(4096).next_power_of_two();
        Self { slots: vec![Waiting::default(); slots].into(), hasher: RandomState::default() }
    }

    pub(super) fn insert(
        &mut self,
        ends: &Ends,
        send_next: TcpSeqNumber,
        receive_next: TcpSeqNumber,
        now: Nanos,
    ) {
        let owner = self.hasher.hash_one(ends);
        *self.slot(owner) = Waiting {
            owner,
            expires_at: now + DURATION,
            send_next,
            receive_next,
            challenges: ChallengeLimit::default(),
        };
    }

    pub(super) fn find(&mut self, ends: &Ends, now: Nanos) -> Option<&mut Waiting> {
        let owner = self.hasher.hash_one(ends);
        Some(self.slot(owner)).filter(|slot| slot.owner == owner && now < slot.expires_at)
    }

    fn slot(&mut self, owner: u64) -> &mut Waiting {
        &mut self.slots[owner as usize & (self.slots.len() - 1)]
    }
}
