//! What a SYN asks for, and the initial sequence number that answers it.

use std::hash::{BuildHasher, RandomState};

use smoltcp::wire::{TcpRepr, TcpSeqNumber};

use super::time::Nanos;
use crate::addresses::FourTuple;

/// The segment size of a peer whose SYN names none (RFC 9293, 3.7.1).
pub(super) const DEFAULT_SEGMENT_SIZE: u16 = 536;
/// Initial sequence numbers rise by one in this time, as Linux's do.
const TICK: Nanos = 64;
/// The least number of ticks between one initial sequence number and the next.
const MIN_STEP_TICKS: u64 = 64;
/// A larger window scale is taken as this one (RFC 7323, 2.3).
const MAX_WINDOW_SCALE: u8 = 14;

/// All that must be remembered of a peer's SYN.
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
            window_scale: segment.window_scale.map(|scale| scale.min(MAX_WINDOW_SCALE)),
            sack_permitted: segment.sack_permitted,
        }
    }
}

/// Initial sequence numbers that are a clock plus a keyed hash of the addresses (RFC 6528, section 3).
///
/// The hash keeps an attacker from predicting them. The clock gives a copy of an old SYN a new number, which
/// the copy of its ACK then fails to acknowledge.
pub(super) struct IsnGenerator {
    /// All workers of a port have the same key.
    key: RandomState,
    /// The clock's part of the latest number.
    ticks: u64,
}

impl IsnGenerator {
    pub(super) fn new(key: RandomState) -> Self {
        Self { key, ticks: 0 }
    }

    pub(super) fn next(&mut self, tuple: &FourTuple, now: Nanos) -> TcpSeqNumber {
        // A coarse system clock can stand still for the whole life of a connection.
        self.ticks = (now / TICK).max(self.ticks + MIN_STEP_TICKS);
        TcpSeqNumber(self.key.hash_one(tuple).wrapping_add(self.ticks) as i32)
    }
}
