//! The bound that congestion puts on the window, which the draft calls `inflight_longterm`.
//!
//! The ceiling falls and recovers as Cubic's window does (RFC 9438), which is what makes room for
//! Cubic flows. It rises faster than that in two cases, where Cubic would need minutes.

use super::round::Round;

/// Cubic's multiplicative decrease.
pub(super) const BETA: f64 = 0.7;
/// Cubic's scale, in packets for each second cubed.
const C: f64 = 0.4;
/// The least growth, in packets for each round trip. Cubic has 0.53, but Cubic also answers the
/// losses that we excuse.
const ALPHA: f64 = 0.4;
/// Past this multiple of the old limit, the path has changed, and the growth is exponential.
const SURGE_THRESHOLD: f64 = 1.1;
const SURGE_GAIN: f64 = 1.5;

/// Sizes are in bytes.
#[derive(Clone, Debug)]
pub(super) struct Ceiling {
    bytes: f64,
    /// The ceiling just after the cut.
    start: f64,
    /// The window at which congestion is expected again.
    limit: f64,
    /// The seconds and the rounds for which the ceiling has held the window back.
    seconds: f64,
    rounds: f64,
    /// The exponential growth in the last round, or 0.
    surge: f64,
    /// The growth over the round under way.
    step: f64,
}

impl Ceiling {
    pub(super) fn new(bytes: f64, limit: f64) -> Self {
        Self { bytes, start: bytes, limit, seconds: 0.0, rounds: 0.0, surge: 0.0, step: 0.0 }
    }

    pub(super) fn bytes(&self) -> f64 {
        self.bytes
    }

    pub(super) fn start(&self) -> f64 {
        self.start
    }

    pub(super) fn limit(&self) -> f64 {
        self.limit
    }

    /// Spreads a round's growth over its ACKs, since a single step would leave as a burst.
    pub(super) fn on_acked(&mut self, bytes: f64) {
        self.bytes += self.step * bytes / self.bytes;
    }

    /// Sets the next round's growth. `queue` is the seconds that the last round spent in a queue.
    pub(super) fn on_round(&mut self, round: &Round, window: f64, queue: f64, mtu: f64) {
        // A ceiling that was not reached has not been tested.
        if round.is_app_limited || window < 0.9 * self.bytes {
            self.step = 0.0;
            return;
        }
        self.seconds += round.duration;
        self.rounds += 1.0;
        let plateau = ((self.limit - self.start) / mtu / C).cbrt();
        let cubic = self.limit + C * (self.seconds + round.rtt - plateau).powi(3) * mtu;
        let reno = self.start + ALPHA * self.rounds * mtu;
        if self.bytes > SURGE_THRESHOLD * self.limit + 4.0 * mtu {
            self.surge = (SURGE_GAIN * self.surge).max(mtu).min(self.bytes / 2.0);
        }
        // Behind a long queue, rounds are slow and shares would take minutes to even out. So the
        // ceiling gains a hundredth for each 10 ms of queue, and the model keeps the share fair.
        let catching_up = self.bytes * (queue - 0.02).min(0.3);
        let step = (cubic.max(reno) - self.bytes).max(self.surge).max(catching_up);
        self.step = step.min(self.bytes / 2.0);
    }
}
