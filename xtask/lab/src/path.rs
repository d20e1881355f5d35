//! A model of a network path: when each datagram arrives, and which never do.
//!
//! Time is an argument, so the model serves a relay and a simulation alike. A datagram meets random
//! loss first, then the bottleneck and its [`Queue`], and last the delays.

mod codel;

use std::time::{Duration, Instant};

use codel::CoDel;

/// The IPv4 and UDP headers, which take their part of the rate.
const HEADER_BYTES: usize = 28;

/// A path whose two directions are alike.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The round trip while nothing is queued or late.
    pub round_trip: Duration,
    /// The bottleneck's rate, in IP packets.
    pub bits_per_second: f64,
    /// What the bottleneck does with more than that rate.
    pub queue: Queue,
    /// The share of datagrams that are lost at random.
    pub loss: f64,
    /// The share of datagrams that are late, and so are overtaken by those behind them.
    pub reordering: f64,
    /// How late those datagrams are.
    pub lateness: Duration,
    /// The most that a datagram is delayed at random. As on a radio link that retransmits, the
    /// datagrams behind it wait too.
    pub jitter: Duration,
    /// If this is not zero, datagrams arrive only at multiples of it, as Wi-Fi sends them in batches.
    pub batching: Duration,
    /// Paths with the same seed lose and delay the same datagrams, counted from the first.
    pub seed: u64,
}

/// What a bottleneck does with traffic above its rate.
#[derive(Clone, Copy, Debug)]
pub enum Queue {
    /// Drops a datagram that would wait this long.
    DropTail(Duration),
    /// CoDel with its usual settings. It marks the datagrams that allow ECN, and drops the others.
    CoDel,
    /// A token bucket of this many bytes, with no queue.
    Policer(usize),
}

impl Path {
    /// A path with a drop-tail queue, which neither loses nor delays datagrams at random.
    pub const fn new(mbit_per_second: f64, round_trip: Duration, queue: Duration) -> Self {
        Self {
            round_trip,
            bits_per_second: mbit_per_second * 1e6,
            queue: Queue::DropTail(queue),
            loss: 0.0,
            reordering: 0.0,
            lateness: Duration::ZERO,
            jitter: Duration::ZERO,
            batching: Duration::ZERO,
            seed: 0,
        }
    }

    /// The two directions, whose random events are independent.
    pub fn directions(self) -> [Bottleneck; 2] {
        let mut seeds = fastrand::Rng::with_seed(self.seed);
        [(); 2].map(|()| Bottleneck {
            counts: PathCounts::default(),
            path: self,
            random: seeds.fork(),
            free_at: None,
            last_due: None,
            codel: CoDel::default(),
        })
    }

    fn time_to_send(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(8.0 * bytes as f64 / self.bits_per_second)
    }
}

/// One direction of a [`Path`].
#[derive(Debug)]
pub struct Bottleneck {
    /// What it has done so far.
    pub counts: PathCounts,
    /// The path, which a caller may change between datagrams.
    pub path: Path,
    random: fastrand::Rng,
    /// When the last queued datagram will have left, or a policer's bucket will be full again.
    free_at: Option<Instant>,
    /// When the last datagram that keeps its place will arrive.
    last_due: Option<Instant>,
    codel: CoDel,
}

/// A datagram that gets through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// When it arrives.
    pub due: Instant,
    /// Whether it arrives with ECN's mark of congestion.
    pub is_marked: bool,
}

impl Bottleneck {
    /// What becomes of a UDP payload of `len` bytes that is sent at `now`. `None` means a drop.
    pub fn carry(&mut self, now: Instant, len: usize, allows_ecn: bool) -> Option<Arrival> {
        // Every datagram draws the same numbers, so that no drop shifts the fate of later ones.
        let is_lost = self.random.f64() < self.path.loss;
        let is_late = self.random.f64() < self.path.reordering;
        let jitter = self.path.jitter.mul_f64(self.random.f64());

        self.counts.sent += 1;
        if is_lost {
            self.counts.random_losses += 1;
            return None;
        }
        let Some(mut arrival) = self.pass_queue(now, len + HEADER_BYTES, allows_ecn) else {
            self.counts.queue_drops += 1;
            return None;
        };
        arrival.due += self.path.round_trip / 2 + jitter;
        if let Some(last_due) = self.last_due {
            let gap = arrival.due.saturating_duration_since(last_due).as_nanos();
            let gap = gap.next_multiple_of(self.path.batching.as_nanos().max(1));
            arrival.due = last_due + Duration::from_nanos(gap as u64);
        }
        self.last_due = Some(arrival.due);
        if is_late {
            arrival.due += self.path.lateness;
        }
        Some(arrival)
    }

    /// Returns the datagram as it leaves the bottleneck.
    fn pass_queue(&mut self, now: Instant, bytes: usize, allows_ecn: bool) -> Option<Arrival> {
        let turn = self.free_at.map_or(now, |free_at| free_at.max(now));
        let wait = turn - now;
        let sent = turn + self.path.time_to_send(bytes);
        let mut is_marked = false;
        match self.path.queue {
            Queue::DropTail(limit) if wait >= limit => return None,
            Queue::DropTail(_) => {}
            Queue::CoDel => {
                is_marked = self.codel.signals(turn, wait, sent - turn);
                if wait >= codel::LIMIT || (is_marked && !allows_ecn) {
                    return None;
                }
            }
            Queue::Policer(bucket) => {
                if sent - now > self.path.time_to_send(bucket) {
                    return None;
                }
                self.free_at = Some(sent);
                return Some(Arrival { due: now, is_marked });
            }
        }
        self.free_at = Some(sent);
        self.counts.waited += wait;
        self.counts.marks += u64::from(is_marked);
        Some(Arrival { due: sent, is_marked })
    }
}

/// The datagrams of one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct PathCounts {
    /// All the datagrams that entered the path.
    pub sent: u64,
    /// The datagrams lost at random.
    pub random_losses: u64,
    /// The datagrams that the bottleneck dropped.
    pub queue_drops: u64,
    /// The datagrams that the bottleneck marked.
    pub marks: u64,
    /// The sum of all waits in the queue.
    pub waited: Duration,
}

impl PathCounts {
    /// The mean wait in the queue, of the datagrams that got through.
    pub fn mean_wait(&self) -> Duration {
        let delivered = self.sent - self.random_losses - self.queue_drops;
        self.waited.div_f64(delivered.max(1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    /// This path takes a millisecond for each payload of 972 bytes.
    const PATH: Path = Path::new(8.0, Duration::from_millis(50), Duration::from_millis(3));

    /// The delay in milliseconds of each of `count` datagrams, which are sent `gap` apart.
    fn delays(path: Path, count: u32, gap: Duration) -> (Vec<Option<u128>>, PathCounts) {
        let [mut bottleneck, _] = path.directions();
        let start = Instant::now();
        let delays = (0..count).map(|index| {
            let now = start + index * gap;
            Some((bottleneck.carry(now, 972, false)?.due - now).as_millis())
        });
        (delays.collect(), bottleneck.counts)
    }

    #[test]
    fn a_burst_is_spread_out_and_its_tail_is_dropped() {
        let (delays, counts) = delays(PATH, 4, Duration::ZERO);
        assert_eq!(delays, [Some(26), Some(27), Some(28), None]);
        assert_eq!((counts.queue_drops, counts.mean_wait()), (1, MS));
    }

    #[test]
    fn the_seed_decides_which_datagrams_are_lost() {
        let run = |seed| delays(Path { loss: 0.01, seed, ..PATH }, 10_000, MS);
        assert!((70..130).contains(&run(1).1.random_losses));
        assert_eq!(run(1).0, run(1).0);
        assert_ne!(run(1).0, run(2).0);
    }

    #[test]
    fn a_policer_passes_its_bucket_and_then_its_rate_without_delay() {
        let policed = Path { queue: Queue::Policer(10_000), ..PATH };
        assert_eq!(delays(policed, 12, Duration::ZERO).0[9..], [Some(25), None, None]);
        assert!((488..=492).contains(&delays(policed, 1000, MS / 2).1.queue_drops));
    }

    #[test]
    fn late_datagrams_are_overtaken_but_jitter_keeps_the_order() {
        let is_in_order = |path| {
            let (delays, _) = delays(path, 1000, MS);
            (0..).zip(delays).map(|(sent, delay)| sent + delay.unwrap()).is_sorted()
        };
        assert!(!is_in_order(Path { reordering: 0.02, lateness: 3 * MS, ..PATH }));
        let jittery = Path { jitter: 30 * MS, ..PATH };
        assert!(is_in_order(jittery));
        let (delays, _) = delays(jittery, 100, 40 * MS);
        assert!(delays.iter().all(|delay| (26..=56).contains(&delay.unwrap())));
        assert!(delays.contains(&Some(28)) && delays.contains(&Some(54)), "{delays:?}");
    }

    #[test]
    fn codel_spares_a_burst_and_signals_a_standing_queue() {
        let path = Path { queue: Queue::CoDel, ..PATH };
        assert_eq!(delays(path, 90, Duration::ZERO).1.queue_drops, 0);
        assert!(delays(path, 2000, MS * 9 / 10).1.queue_drops > 20);

        let [mut bottleneck, _] = path.directions();
        let now = Instant::now();
        assert!((0..500).all(|_| bottleneck.carry(now, 972, true).is_some()));
        assert!(bottleneck.counts.marks > 3);
    }
}
