//! Decides when the adaptive wait spins: after traffic, and only while spinning catches packets.
//!
//! A spin that catches nothing is worse than wasted where the driver's NAPI thread or the peer
//! shares the core, since it holds up the very packet that it waits for.

use crate::time::Nanos;

/// With these weights, spinning goes on while two spins in five catch a packet. So it survives a
/// client that waits in turn for a quick reply and for its own slow user.
const CATCH: u8 = 3;
const MISS: u8 = 2;
const MAX_CREDIT: u8 = 16;
/// Traffic draws a spin out, but after this many spin times without a catch it counts as a miss.
const PATIENCE: Nanos = 2;
/// Without credit, trials are this many spin times apart, so they take 2% of a core at most.
const TRIAL_GAP: Nanos = 50 * PATIENCE;

pub(super) struct Spin {
    time: Nanos,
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
        if now >= until.min(*self.miss_at.get_or_insert(now + PATIENCE * self.time)) {
            self.credit = self.credit.saturating_sub(MISS);
            self.miss_at = None;
            if now >= until || self.credit == 0 {
                self.until = None;
                self.waiting = false;
                self.next_trial = now + TRIAL_GAP * self.time;
            }
        }
        self.until.is_some()
    }

    /// Takes the outcome of one turn of spinning.
    pub(super) fn looked(&mut self, arrived: bool) {
        if std::mem::replace(&mut self.waiting, !arrived) && arrived {
            self.credit = (self.credit + CATCH).min(MAX_CREDIT);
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
        let (started, mut spun, mut caught) = (*now, 0, 0);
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
        let (mut spin, mut now) = (Spin::new(TIME), 0);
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
        let (mut spin, mut now) = (Spin::new(TIME), 0);
        assert_eq!(play(&mut spin, &mut now, &[60, 1000]).1, 0.5);
    }
}
