//! Decides when the adaptive wait spins: after traffic, and only while spinning catches packets.
//!
//! A spin that catches nothing is worse than wasted where the driver's NAPI thread or the peer
//! shares the core, since it holds up the very packet that it waits for.

use crate::time::Nanos;

/// A spin that catches a packet earns this much credit, and one that does not costs [`MISS_COST`].
///
/// So spinning goes on while two spins in five catch a packet. It then survives a client that waits
/// in turn for our quick reply and for its own slow user.
const CATCH_CREDIT: u8 = 3;
const MISS_COST: u8 = 2;
const MAX_CREDIT: u8 = 16;
/// Traffic prolongs a spin, but this many spin times without a catch count as a miss. Otherwise a
/// socket that only sends would spin for ever.
const SPIN_TIMES_PER_MISS: Nanos = 2;
/// Without credit, trials are this many spin times apart, so they take 2% of a core at most.
const SPIN_TIMES_PER_TRIAL: Nanos = 50 * SPIN_TIMES_PER_MISS;

pub(super) struct Spin {
    /// How long a spin lasts after the latest traffic.
    time: Nanos,
    /// When the current spin ends. `None` while the task sleeps.
    until: Option<Nanos>,
    /// When the current spin counts as a miss, unless it catches a frame first.
    miss_at: Option<Nanos>,
    /// The latest look found nothing, so the next frame is one that spinning caught.
    waiting: bool,
    credit: u8,
    next_trial: Nanos,
}

impl Spin {
    pub(super) fn new(time: Nanos) -> Self {
        Self { time, until: None, miss_at: None, waiting: false, credit: MAX_CREDIT, next_trial: 0 }
    }

    /// Whether traffic would start a spin.
    pub(super) fn would_start(&self, now: Nanos) -> bool {
        self.credit > 0 || now >= self.next_trial
    }

    /// Says whether to spin now. `traffic` is whether any has passed since the last call.
    pub(super) fn goes_on(&mut self, traffic: bool, now: Nanos) -> bool {
        if traffic && (self.until.is_some() || self.would_start(now)) {
            self.until = Some(now + self.time);
        }
        let Some(until) = self.until else {
            return false;
        };
        let miss_at = *self.miss_at.get_or_insert(now + SPIN_TIMES_PER_MISS * self.time);
        if now >= until.min(miss_at) {
            self.credit = self.credit.saturating_sub(MISS_COST);
            self.miss_at = None;
            if now >= until || self.credit == 0 {
                self.until = None;
                self.waiting = false;
                self.next_trial = now + SPIN_TIMES_PER_TRIAL * self.time;
            }
        }
        self.until.is_some()
    }

    /// Takes the outcome of one turn of spinning.
    pub(super) fn looked(&mut self, arrived: bool) {
        if std::mem::replace(&mut self.waiting, !arrived) && arrived {
            self.credit = (self.credit + CATCH_CREDIT).min(MAX_CREDIT);
            self.miss_at = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: Nanos = 100;

    /// Plays packets that come after these gaps in turn, and returns the share of the time that
    /// was spent spinning and the share of the packets that it caught.
    fn play(spin: &mut Spin, now: &mut Nanos, gaps: &[Nanos]) -> (f64, f64) {
        let started = *now;
        let mut spun = 0;
        let mut caught = 0;
        for &gap in gaps.iter().cycle().take(1000) {
            for tick in 0..gap {
                if spin.goes_on(tick == 0, *now + tick) {
                    spin.looked(tick == gap - 1);
                    (spun, caught) = (spun + 1, caught + u32::from(tick == gap - 1));
                }
            }
            *now += gap;
        }
        (f64::from(spun) / (*now - started) as f64, f64::from(caught) / 1000.0)
    }

    #[test]
    fn spinning_stops_while_it_catches_nothing_and_resumes_when_it_would() {
        let mut spin = Spin::new(TIME);
        let mut now = 0;
        assert_eq!(play(&mut spin, &mut now, &[60]), (1.0, 1.0));
        let (spun, caught) = play(&mut spin, &mut now, &[150]);
        assert!(spun < 0.03 && caught == 0.0, "{spun}");
        assert!(play(&mut spin, &mut now, &[60]).1 > 0.8);
    }

    #[test]
    fn a_socket_that_only_sends_stops_spinning() {
        let mut spin = Spin::new(TIME);
        let mut turn = |now: &Nanos| {
            let spinning = spin.goes_on(now.is_multiple_of(TIME / 2), *now);
            spin.looked(false);
            spinning
        };
        assert!((0..1_000_000).filter(&mut turn).count() < 25_000);
    }

    #[test]
    fn quick_replies_are_caught_between_long_pauses() {
        let mut spin = Spin::new(TIME);
        let mut now = 0;
        assert_eq!(play(&mut spin, &mut now, &[60, 1000]).1, 0.5);
    }
}
