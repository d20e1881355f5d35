//! A model of a network path: when each datagram arrives, and which never do.
//!
//! Time is an argument, so the model serves a relay and a simulation alike.

use std::time::{Duration, Instant};

/// The IPv4 and UDP headers, which take their part of the rate.
const HEADER_BYTES: usize = 28;

/// A path whose two directions are alike.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The round trip while nothing is queued.
    pub round_trip: Duration,
    /// The bottleneck's rate, in IP packets.
    pub bits_per_second: f64,
    /// A datagram that would wait this long at the bottleneck is dropped.
    pub queue: Duration,
    /// The share of datagrams that are lost at random, before the bottleneck.
    pub loss: f64,
    /// Paths with the same seed lose the same datagrams, counted from the first.
    pub seed: u64,
}

impl Path {
    /// The two directions, which lose datagrams independently.
    pub fn directions(self) -> [Bottleneck; 2] {
        let mut seeds = fastrand::Rng::with_seed(self.seed);
        [(); 2].map(|()| Bottleneck {
            counts: PathCounts::default(),
            path: self,
            random: seeds.fork(),
            free_at: None,
        })
    }
}

/// One direction of a [`Path`].
#[derive(Debug)]
pub struct Bottleneck {
    /// What it has done so far.
    pub counts: PathCounts,
    path: Path,
    random: fastrand::Rng,
    /// When the last queued datagram will have left.
    free_at: Option<Instant>,
}

impl Bottleneck {
    /// When a UDP payload of `len` bytes that is sent at `now` arrives, unless it is dropped.
    pub fn carry(&mut self, now: Instant, len: usize) -> Option<Instant> {
        self.counts.sent += 1;
        if self.random.f64() < self.path.loss {
            self.counts.random_losses += 1;
            return None;
        }
        let turn = self.free_at.map_or(now, |free_at| free_at.max(now));
        if turn >= now + self.path.queue {
            self.counts.queue_drops += 1;
            return None;
        }
        let bits = 8.0 * (len + HEADER_BYTES) as f64;
        let left = turn + Duration::from_secs_f64(bits / self.path.bits_per_second);
        self.free_at = Some(left);
        Some(left + self.path.round_trip / 2)
    }
}

/// The datagrams of one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct PathCounts {
    /// All the datagrams that entered the path.
    pub sent: u64,
    /// The datagrams lost at random.
    pub random_losses: u64,
    /// The datagrams that found the queue full.
    pub queue_drops: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    /// This path takes a millisecond for each payload of 972 bytes.
    const PATH: Path = Path {
        round_trip: Duration::from_millis(50),
        bits_per_second: 8e6,
        queue: Duration::from_millis(3),
        loss: 0.0,
        seed: 0,
    };

    #[test]
    fn a_burst_is_spread_out_and_its_tail_is_dropped() {
        let [mut bottleneck, _] = PATH.directions();
        let now = Instant::now();
        let delays = [(); 4].map(|()| bottleneck.carry(now, 972).map(|due| due - now));
        assert_eq!(delays, [Some(26 * MS), Some(27 * MS), Some(28 * MS), None]);
        assert_eq!(bottleneck.counts.queue_drops, 1);
        assert_eq!(bottleneck.carry(now + 10 * MS, 972), Some(now + 36 * MS));
    }

    #[test]
    fn the_seed_decides_which_datagrams_are_lost() {
        let lost = |seed| {
            let [mut bottleneck, _] = Path { loss: 0.01, seed, ..PATH }.directions();
            let now = Instant::now();
            Vec::from_iter((0..10_000).filter(|&n| bottleneck.carry(now + n * MS, 972).is_none()))
        };
        assert!((70..130).contains(&lost(1).len()));
        assert_eq!(lost(1), lost(1));
        assert_ne!(lost(1), lost(2));
    }
}
