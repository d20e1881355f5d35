//! What a SYN asks for, and the initial sequence number that can remember it (RFC 4987, 3.6).

use std::hash::{BuildHasher, RandomState};

use smoltcp::wire::{TcpRepr, TcpSeqNumber};

use super::time::{Nanos, SECOND};
use crate::ends::Ends;

/// A cookie holds from one to two of these.
pub(super) const COOKIE_PERIOD: Nanos = 32 * SECOND;
/// The segment sizes that a cookie can name. The first is assumed if a SYN names none.
const SEGMENT_SIZES: [u16; 8] = [536, 1200, 1300, 1360, 1400, 1440, 1460, 8940];
const NO_SCALE: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Syn {
    pub(super) sequence: TcpSeqNumber,
    pub(super) max_segment: u16,
    pub(super) window_scale: Option<u8>,
    pub(super) sack_permitted: bool,
}

impl Syn {
    pub(super) fn of(segment: &TcpRepr<'_>) -> Self {
        Self {
            sequence: segment.seq_number,
            max_segment: segment.max_seg_size.unwrap_or(SEGMENT_SIZES[0]),
            window_scale: segment.window_scale.map(|scale| scale.min(14)),
            sack_permitted: segment.sack_permitted,
        }
    }
}

/// The key of a port's initial sequence numbers, which all of its workers share.
#[derive(Clone, Default)]
pub(crate) struct Cookies(RandomState);

impl Cookies {
    /// 24 bits of keyed hash, and the SYN's options in the other 8.
    pub(super) fn issue(&self, ends: &Ends, syn: &Syn, now: Nanos) -> TcpSeqNumber {
        let size = SEGMENT_SIZES.iter().rposition(|&size| size <= syn.max_segment).unwrap_or(0);
        let scale = syn.window_scale.map_or(NO_SCALE, u32::from);
        let options = (size as u32) << 5 | scale << 1 | u32::from(syn.sack_permitted);
        self.sign(ends, syn.sequence, options, now / COOKIE_PERIOD)
    }

    /// The SYN at `sequence` for which `cookie` was issued lately, with its segment size rounded down.
    pub(super) fn redeem(
        &self,
        ends: &Ends,
        sequence: TcpSeqNumber,
        cookie: TcpSeqNumber,
        now: Nanos,
    ) -> Option<Syn> {
        let (options, period) = (cookie.0 as u32 & 0xff, now / COOKIE_PERIOD);
        let mut periods = [period, period.saturating_sub(1)].into_iter();
        periods.any(|period| self.sign(ends, sequence, options, period) == cookie).then(|| Syn {
            sequence,
            max_segment: SEGMENT_SIZES[options as usize >> 5],
            window_scale: Some(options >> 1 & 0xf).filter(|&it| it != NO_SCALE).map(|it| it as u8),
            sack_permitted: options & 1 != 0,
        })
    }

    /// For a connection that we open.
    pub(super) fn initial(&self, ends: &Ends, now: Nanos) -> TcpSeqNumber {
        TcpSeqNumber(self.0.hash_one((ends, now)) as i32)
    }

    fn sign(&self, ends: &Ends, sequence: TcpSeqNumber, options: u32, period: u64) -> TcpSeqNumber {
        let hash = self.0.hash_one((ends, sequence.0, options, period)) as u32;
        TcpSeqNumber((hash << 8 | options) as i32)
    }
}
