//! Decides when the adaptive wait spins: only while spinning makes the packets come faster.
//!
//! A peer that waits for each reply sends its next request sooner if we spin. Any other traffic
//! comes when it comes, and a spin that catches such a packet has only burnt the time before it.
//! Nothing in a packet tells the two apart, so the task tries both ways. It measures the *pace*, the
//! time for each packet, over a few *samples* of each way, and keeps the better for ever longer.

use crate::time::{MILLISECOND, Nanos};

/// A sample lasts at least this many spin times, and has at least this many packets.
const SAMPLE_SPIN_TIMES: Nanos = 4;
const SAMPLE_PACKETS: u64 = 8;
/// The samples of each way that are compared. Spinning must win with all of them.
const SAMPLES: usize = 3;
/// Spinning must shorten the pace by one part in this many.
const GAIN_DIVISOR: Nanos = 8;
/// The way that wins is kept for a *run*, which grows to this multiple of a trial.
const LONGEST_RUN: usize = 512;
/// Where the load swings, spinning wins many a trial by luck. So its runs grow slowly, and only one
/// of this length, which takes five wins in a row, makes the runs of sleeping short again.
const PROVEN_RUN: usize = 16;
/// Spinning could catch little of traffic whose pace is over this many spin times.
const SPARSE_SPIN_TIMES: Nanos = 2;
/// A sample this long holds a pause, and what follows a pause may be other traffic.
const PAUSE_TIME: Nanos = 100 * MILLISECOND;

pub(super) struct Spin {
    /// How long a spin lasts after the latest traffic.
    time: Nanos,
    /// When the current spin ends.
    until: Nanos,
    /// Traffic starts a spin.
    is_on: bool,
    /// The count of packets at the last turn.
    packets_seen: u64,
    /// The time and the count of packets when the current sample began.
    sample_start: (Nanos, u64),
    /// The latest samples, newest first.
    paces: [Nanos; SAMPLES],
    /// During a trial, the last samples of the way that had won.
    paces_to_beat: Option<[Nanos; SAMPLES]>,
    /// The samples until the current run or trial ends.
    samples_left: usize,
    /// The lengths of the latest run of each way, as multiples of a trial. The first is 0 once
    /// spinning has lost.
    spinning_run: usize,
    sleeping_run: usize,
}

impl Spin {
    pub(super) fn new(time: Nanos) -> Self {
        Self {
            time,
            until: 0,
            is_on: false,
            packets_seen: 0,
            sample_start: (0, 0),
            paces: [Nanos::MAX; SAMPLES],
            paces_to_beat: None,
            samples_left: SAMPLES,
            spinning_run: 0,
            sleeping_run: 1,
        }
    }

    /// Whether traffic would start a spin.
    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    /// Says whether to spin now. `packets` counts all that the rings have sent and received.
    pub(super) fn goes_on(&mut self, packets: u64, now: Nanos) -> bool {
        if std::mem::replace(&mut self.packets_seen, packets) != packets {
            self.until = now + self.time;
            let elapsed = now.saturating_sub(self.sample_start.0);
            let count = packets.saturating_sub(self.sample_start.1);
            if elapsed >= SAMPLE_SPIN_TIMES * self.time && count >= SAMPLE_PACKETS {
                self.sample_start = (now, packets);
                self.add_sample(elapsed / count, elapsed);
            }
        }
        self.is_on && now < self.until
    }

    fn add_sample(&mut self, pace: Nanos, elapsed: Nanos) {
        self.paces.rotate_right(1);
        self.paces[0] = pace;
        let is_sparse = self.paces.iter().all(|&pace| pace > SPARSE_SPIN_TIMES * self.time);
        if elapsed >= PAUSE_TIME.max(2 * SAMPLE_SPIN_TIMES * self.time) {
            self.sleeping_run = 0;
            return self.start_run(false);
        }
        if is_sparse && self.is_on && self.paces_to_beat.is_none() {
            return self.start_run(false);
        }
        self.samples_left = self.samples_left.saturating_sub(1);
        if self.samples_left > 0 {
            return;
        }
        match self.paces_to_beat {
            Some(paces_to_beat) => self.end_trial(paces_to_beat),
            None if is_sparse => {}
            None => {
                self.paces_to_beat = Some(self.paces);
                self.samples_left = SAMPLES;
                self.is_on = !self.is_on;
            }
        }
    }

    fn end_trial(&mut self, paces_to_beat: [Nanos; SAMPLES]) {
        let (spinning, sleeping) =
            if self.is_on { (self.paces, paces_to_beat) } else { (paces_to_beat, self.paces) };
        let beats_sleeping =
            |pace: &Nanos| sleeping.iter().all(|&slow| *pace < slow - slow / GAIN_DIVISOR);
        self.start_run(spinning.iter().all(beats_sleeping));
    }

    fn start_run(&mut self, is_on: bool) {
        let run = if is_on {
            self.spinning_run = (2 * self.spinning_run).clamp(1, LONGEST_RUN);
            self.spinning_run
        } else {
            let was_proven = std::mem::take(&mut self.spinning_run) >= PROVEN_RUN;
            let longer = (4 * self.sleeping_run).clamp(1, LONGEST_RUN);
            self.sleeping_run = if was_proven { 1 } else { longer };
            self.sleeping_run
        };
        self.is_on = is_on;
        self.samples_left = run * SAMPLES;
        self.paces_to_beat = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{MICROSECOND, SECOND};

    const TIME: Nanos = 100 * MICROSECOND;
    /// A task that sleeps sees a packet this much later.
    const WAKE_TIME: Nanos = 20 * MICROSECOND;

    /// A server that answers each packet at once.
    struct Server {
        spin: Spin,
        now: Nanos,
        packets: u64,
    }

    impl Server {
        fn new() -> Self {
            Self { spin: Spin::new(TIME), now: 0, packets: 0 }
        }

        /// Runs for `time`. `next` gives each arrival from the one before and the time of its reply.
        ///
        /// Returns the share of the time that was spent spinning, and of the packets that it caught.
        fn play(&mut self, time: Nanos, mut next: impl FnMut(Nanos, Nanos) -> Nanos) -> (f64, f64) {
            let end = self.now + time;
            let first = self.packets;
            let mut arrival = self.now;
            let mut spun = 0;
            let mut caught = 0;
            while self.now < end {
                arrival = next(arrival, self.now);
                let gap = arrival.saturating_sub(self.now);
                let spins = self.spin.goes_on(self.packets, self.now);
                let is_caught = spins && gap < TIME;
                spun += if spins { gap.min(TIME) } else { 0 };
                caught += u32::from(is_caught);
                self.now += if is_caught || gap == 0 { gap } else { gap + WAKE_TIME };
                self.packets += 2;
            }
            (spun as f64 / time as f64, f64::from(2 * caught) / (self.packets - first) as f64)
        }

        fn ping_pong(&mut self, time: Nanos) -> f64 {
            self.play(time, |_, reply| reply + 30 * MICROSECOND).1
        }
    }

    #[test]
    fn a_peer_that_waits_for_each_reply_is_caught_by_spinning() {
        assert!(Server::new().ping_pong(SECOND) > 0.99);
    }

    #[test]
    fn evenly_spaced_arrivals_are_not_spun_for() {
        for micros in [5, 15, 30, 60, 99, 150, 400, 1000, 200_000] {
            let mut server = Server::new();
            let gap = micros * MICROSECOND;
            let (spun, _) = server.play(200_000 * gap, |last, _| last + gap);
            // That is 4% of a server that needs 8 µs for each packet.
            let limit = 0.04 * 8.0 / micros as f64;
            assert!(spun < limit, "{micros} µs apart: {spun}");
        }
    }

    #[test]
    fn random_arrivals_are_seldom_spun_for() {
        let mut random = fastrand::Rng::with_seed(1);
        for mean in [10e3, 30e3, 100e3, 300e3] {
            let gap = |last, _| last + (-mean * (1.0 - random.f64()).ln()) as Nanos;
            let (spun, _) = Server::new().play(30 * SECOND, gap);
            assert!(spun < 0.005, "{mean} ns apart: {spun}");
        }
    }

    /// The acknowledgements of downloads come like this. One sample then says much about the next,
    /// so spinning wins many a trial by luck.
    #[test]
    fn arrivals_whose_rate_swings_are_seldom_spun_for() {
        let mut random = fastrand::Rng::with_seed(1);
        for swing_time in [MILLISECOND, 3 * MILLISECOND, 10 * MILLISECOND] {
            let mut gap = 0;
            let mut changes_at = 0;
            let next = |last, _| {
                if last >= changes_at {
                    gap = random.u64(20..200) * MICROSECOND;
                    changes_at = last + random.u64(..2 * swing_time);
                }
                last + gap
            };
            let (spun, _) = Server::new().play(60 * SECOND, next);
            assert!(spun < 0.002, "swings of {swing_time} ns: {spun}");
        }
    }

    #[test]
    fn the_wait_follows_a_change_of_traffic() {
        let mut server = Server::new();
        let steady = |last, _| last + 50 * MICROSECOND;
        server.play(5 * SECOND, steady);
        server.ping_pong(SECOND);
        assert!(server.ping_pong(SECOND) > 0.99);

        server.play(SECOND, steady);
        assert!(server.play(SECOND, steady).0 < 0.01);

        // After a pause, the first trial comes at once.
        server.now += SECOND;
        assert!(server.ping_pong(50 * MILLISECOND) > 0.8);
    }
}
