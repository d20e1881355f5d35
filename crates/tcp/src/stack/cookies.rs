//! Initial sequence numbers that remember a SYN in our place, during a flood (RFC 4987, 3.6).
//!
//! A cookie holds in the generation that issued it and in the next. Cookies that have started a
//! connection are recorded for as long, so that a copy of the ACK cannot start another. When the
//! record is full its generation ends early: cookies then expire sooner, but none is forgotten.

use std::{
    hash::{BuildHasher, RandomState},
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use foldhash::HashSet;
use qxdp_udp::internal::lock;
use smoltcp::wire::TcpSeqNumber;

use super::{
    handshake::{DEFAULT_SEGMENT_SIZE, IsnGenerator, Syn},
    time::{Nanos, SECOND},
};
use crate::addresses::FourTuple;

/// The longest that a generation lasts.
pub(super) const COOKIE_PERIOD: Nanos = 32 * SECOND;
/// The most cookies that are spent in one generation. Two such records take 2.3 MiB.
const MAX_SPENT_COOKIES: usize = 100_000;
/// The segment sizes that a cookie can name.
const SEGMENT_SIZES: [u16; 8] = [DEFAULT_SEGMENT_SIZE, 1200, 1300, 1360, 1400, 1440, 1460, 8940];
/// Stands for a SYN without a window scale. Real scales end at 14.
const NO_SCALE: u32 = 15;

/// The key of a port's initial sequence numbers, and its spent cookies. Its workers share both.
#[derive(Clone, Default)]
pub(crate) struct Cookies(Arc<Shared>);

#[derive(Default)]
struct Shared {
    key: RandomState,
    /// The generations that have ended early. It changes only while `spent` is locked.
    ended_early: AtomicU64,
    spent: Mutex<Spent>,
}

/// A cookie that we have issued lately, and that may have been spent.
pub(super) struct Cookie {
    /// The SYN that the cookie answered, with its segment size rounded down.
    pub(super) syn: Syn,
    generation: u64,
    signature: u64,
}

impl Cookies {
    /// The numbers for handshakes that need no cookie.
    pub(super) fn isn_generator(&self) -> IsnGenerator {
        IsnGenerator::new(self.0.key.clone())
    }

    /// Makes the sequence number for a SYN-ACK.
    ///
    /// Its high 24 bits are a keyed hash. The low 8 hold the SYN's options: 3 bits for the segment
    /// size, 4 for the window scale, and 1 for SACK.
    pub(super) fn issue(&self, tuple: &FourTuple, syn: &Syn, now: Nanos) -> TcpSeqNumber {
        let size = SEGMENT_SIZES.iter().rposition(|&size| size <= syn.max_segment).unwrap_or(0);
        let scale = syn.window_scale.map_or(NO_SCALE, u32::from);
        let options = (size as u32) << 5 | scale << 1 | u32::from(syn.sack_permitted);
        encode(self.sign(tuple, syn.sequence, options, self.generation(now)), options)
    }

    /// Checks that `number` was issued lately for a SYN at `sequence`.
    pub(super) fn verify(
        &self,
        tuple: &FourTuple,
        sequence: TcpSeqNumber,
        number: TcpSeqNumber,
        now: Nanos,
    ) -> Option<Cookie> {
        let options = number.0 as u32 & 0xff;
        let scale = options >> 1 & 0xf;
        let syn = Syn {
            sequence,
            max_segment: SEGMENT_SIZES[options as usize >> 5],
            window_scale: (scale != NO_SCALE).then_some(scale as u8),
            sack_permitted: options & 1 != 0,
        };
        let current = self.generation(now);
        for generation in [current, current.saturating_sub(1)] {
            let signature = self.sign(tuple, sequence, options, generation);
            if encode(signature, options) == number {
                return Some(Cookie { syn, generation, signature });
            }
        }
        None
    }

    /// Records that a cookie starts a connection. This returns true only once for a cookie, whichever worker asks.
    pub(super) fn spend(&self, cookie: &Cookie, now: Nanos) -> bool {
        let mut spent = lock(&self.0.spent);
        spent.advance(self.generation(now));
        // Another worker may have ended a generation since the cookie was verified.
        let has_expired = cookie.generation + 1 < spent.generation;
        if has_expired
            || spent.previous.contains(&cookie.signature)
            || !spent.current.insert(cookie.signature)
        {
            return false;
        }
        if spent.current.len() >= MAX_SPENT_COOKIES {
            self.0.ended_early.fetch_add(1, Ordering::Relaxed);
            let next = spent.generation + 1;
            spent.advance(next);
        }
        true
    }

    fn generation(&self, now: Nanos) -> u64 {
        now / COOKIE_PERIOD + self.0.ended_early.load(Ordering::Relaxed)
    }

    fn sign(
        &self,
        tuple: &FourTuple,
        sequence: TcpSeqNumber,
        options: u32,
        generation: u64,
    ) -> u64 {
        self.0.key.hash_one((tuple, sequence.0, options, generation))
    }
}

fn encode(signature: u64, options: u32) -> TcpSeqNumber {
    TcpSeqNumber(((signature as u32) << 8 | options) as i32)
}

/// The signatures of the cookies that were spent in `generation` and in the one before.
#[derive(Default)]
struct Spent {
    generation: u64,
    current: HashSet<u64>,
    previous: HashSet<u64>,
}

impl Spent {
    /// Workers read the clock at different times, so `generation` may be one that has passed.
    fn advance(&mut self, generation: u64) {
        if generation > self.generation {
            mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
            self.generation = generation;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_record_expires_its_cookies_and_leaves_room_for_new_ones() {
        let cookies = Cookies::default();
        let tuple = FourTuple::new(([192, 0, 2, 1], 80).into(), ([192, 0, 2, 2], 9).into());
        let fresh = |serial: usize| {
            let sequence = TcpSeqNumber(serial as i32);
            let syn = Syn { sequence, max_segment: 536, window_scale: None, sack_permitted: true };
            cookies.verify(&tuple, sequence, cookies.issue(&tuple, &syn, 0), 0).unwrap()
        };
        let first = fresh(0);
        assert!(cookies.spend(&first, 0));
        for serial in 1..MAX_SPENT_COOKIES * 5 / 2 {
            assert!(cookies.spend(&fresh(serial), 0));
            assert!(!cookies.spend(&first, 0));
        }
        let spent = lock(&cookies.0.spent);
        assert_eq!(spent.previous.len(), MAX_SPENT_COOKIES);
        assert_eq!(spent.current.len(), MAX_SPENT_COOKIES / 2);
    }
}
