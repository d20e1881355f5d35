//! What is known of the path: its bandwidth, and its round trip without a queue of ours.

use super::round::Round;

/// The model takes no round trip for shorter than this. Timers fire on milliseconds
/// and threads wait for cores, so on a local network the path's own delay says little.
pub(super) const RTT_FLOOR_SECONDS: f64 = 0.004;
/// ACKs stall when either end waits for a core, or a radio for its turn. The window covers stalls up
/// to this long, and the time in which one fades to a third is the second figure.
const MAX_STALL_SECONDS: f64 = 0.04;
const STALL_MEMORY_SECONDS: f64 = 1.0;

/// Rates are in bytes a second, and times in seconds.
#[derive(Clone, Debug, Default)]
pub(super) struct Model {
    /// The highest delivery rate in this cycle of probing, and in the one before.
    rates: [f64; 2],
    /// The lowest mean round trip since it was last measured. It includes other flows' queue.
    rtt: Option<f64>,
    /// The lowest that `rtt` has ever been.
    lowest_rtt: f64,
    /// The shortest round trip of any one packet since `rtt` was last measured.
    shortest_rtt: Option<f64>,
    /// The least that a round's mean round trip has lately been above its shortest. A queue adds to
    /// that spread in some rounds, and jitter does in all.
    jitter: Option<f64>,
    /// The longest recent stall of the ACKs, which fades with time.
    stall: f64,
}

impl Model {
    pub(super) fn bandwidth(&self) -> f64 {
        self.rates[0].max(self.rates[1])
    }

    pub(super) fn has_rtt(&self) -> bool {
        self.rtt.is_some()
    }

    pub(super) fn rtt(&self) -> f64 {
        self.rtt.unwrap_or(RTT_FLOOR_SECONDS)
    }

    pub(super) fn lowest_rtt(&self) -> f64 {
        self.lowest_rtt.max(RTT_FLOOR_SECONDS)
    }

    /// The bandwidth-delay product, in bytes.
    pub(super) fn bdp(&self) -> f64 {
        self.bandwidth() * self.rtt()
    }

    /// The share of the round trip that is spent behind other flows' packets.
    pub(super) fn foreign_share(&self) -> f64 {
        1.0 - self.lowest_rtt() / self.rtt()
    }

    pub(super) fn shortest_rtt(&self) -> f64 {
        self.shortest_rtt.unwrap_or(0.0).max(RTT_FLOOR_SECONDS)
    }

    pub(super) fn jitter(&self) -> f64 {
        self.jitter.unwrap_or(0.0)
    }

    /// The bytes that keep the path full through a stall, which the draft calls `extra_acked`.
    ///
    /// Other flows' queue keeps the path full too, and their bursts look like stalls.
    pub(super) fn extra_acked(&self) -> f64 {
        self.bandwidth() * self.stall * (1.0 - self.foreign_share())
    }

    pub(super) fn note_rate(&mut self, rate: f64) {
        self.rates[0] = self.rates[0].max(rate);
    }

    /// Forgets the cycle before last. `rate` is the latest sample.
    pub(super) fn start_cycle(&mut self, rate: f64) {
        self.rates = [rate, self.rates[0]];
    }

    pub(super) fn set_bandwidth(&mut self, rate: f64) {
        self.rates = [rate; 2];
    }

    pub(super) fn note_rtts(&mut self, round: &Round, mtu: f64) {
        self.shortest_rtt = Some(lowest(self.shortest_rtt, round.shortest_rtt));
        if round.has_reliable_rtt(mtu) {
            self.set_rtt(lowest(self.rtt, round.rtt));
            let allowed = self.jitter.map(|jitter| 1.05 * jitter + 1e-5);
            self.jitter = Some(lowest(allowed, round.rtt - round.shortest_rtt));
        }
    }

    pub(super) fn note_stalls(&mut self, round: &Round, mtu: f64) {
        self.stall *= STALL_MEMORY_SECONDS / (STALL_MEMORY_SECONDS + round.duration);
        if !round.is_app_limited {
            // On a slow link, a packet may ordinarily wait for the time of a few others.
            let stall = round.largest_rise - 4.0 * mtu / self.bandwidth();
            self.stall = self.stall.max(stall.min(MAX_STALL_SECONDS));
        }
    }

    /// Startup sends bursts of ten packets, so on a slow link its round trips include a wait behind
    /// half of a burst. This takes that wait out, once the bandwidth is known.
    pub(super) fn discount_bursts(&mut self, mtu: f64) {
        let time_to_send = mtu / self.bandwidth();
        let rtt = (self.rtt() - 5.0 * time_to_send).max(self.shortest_rtt() + time_to_send);
        self.set_rtt(self.rtt().min(rtt));
    }

    /// Takes the result of a probe, which replaces what was known.
    pub(super) fn set_probed_rtts(&mut self, rtt: f64, shortest_rtt: f64) {
        self.set_rtt(rtt);
        self.shortest_rtt = Some(shortest_rtt);
    }

    /// Takes a round trip that had no queue of ours, even if it is longer than the known one.
    pub(super) fn set_rtt(&mut self, rtt: f64) {
        self.lowest_rtt = if self.has_rtt() { self.lowest_rtt.min(rtt) } else { rtt };
        self.rtt = Some(rtt.max(RTT_FLOOR_SECONDS));
    }
}

fn lowest(known: Option<f64>, sample: f64) -> f64 {
    known.map_or(sample, |known| known.min(sample))
}
