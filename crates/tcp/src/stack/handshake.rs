//! What a SYN asks for, and the initial sequence number that answers it.

use std::hash::{BuildHasher, RandomState};

use smoltcp::wire::{TcpRepr, TcpSeqNumber};

use super::time::Nanos;
use crate::ends::Ends;

/// The segment size of a peer whose SYN names none (RFC 9293, 3.7.1).
pub(super) const DEFAULT_SEGMENT_SIZE: u16 = 536;
/// Initial sequence numbers rise by one in this time, as Linux's do.
const TICK: Nanos = 64;
/// The least number of ticks between one initial sequence number and the next.
const LEAST_STEP: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Syn {
    pub(super) sequence: TcpSeqNumber,
    pub(super) max_segment: u16,
    pub(super) window_scale: Option<u8>,
    pub(super) sack_permitted: bool,
}

impl Syn {
    pub(super) fn of(segment: &TcpRepr<'_>) -> Self {
        let max_segment = segment.max_seg_size.filter(|&size| size > 0);
        Self {
            sequence: segment.seq_number,
            max_segment: max_segment.unwrap_or(DEFAULT_SEGMENT_SIZE),
            window_scale: segment.window_scale.map(|scale| scale.min(14)),
            sack_permitted: segment.sack_permitted,
        }
    }
}

/// Initial sequence numbers that are a clock plus a keyed hash of the ends (RFC 6528, section 3).
///
/// The hash keeps them from a stranger. The clock gives a copy of an old SYN a new number, which
/// the copy of its ACK then fails to acknowledge.
pub(super) struct InitialNumbers {
    /// All workers of a port have the same key.
    key: RandomState,
    ticks: u64,
}

impl InitialNumbers {
    pub(super) fn new(key: RandomState) -> Self {
        Self { key, ticks: 0 }
    }

    pub(super) fn next(&mut self, ends: &Ends, now: Nanos) -> TcpSeqNumber {
        // A coarse system clock can stand still for the whole life of a connection.
        self.ticks = (now / TICK).max(self.ticks + LEAST_STEP);
        TcpSeqNumber(self.key.hash_one(ends).wrapping_add(self.ticks) as i32)
    }
}
