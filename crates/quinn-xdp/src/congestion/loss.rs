//! Tells the losses of congestion from those of a radio link, and from packets that are only late.
//!
//! The path is *calm* while it shows no queue, and has not been congested without one at this load.
//! A packet that is lost then was lost at random. Any other loss is congestion, unless the calm
//! losses are frequent enough to account for it. A run of losses is congestion in either case.

use super::round::Round;

/// A smaller rise of the round trip is noise. CoDel's target, of 5 ms, is above it.
const NOISE_SECONDS: f64 = 0.003;
/// The share of the last congested window below which the path is calm. After one flow's cut and
/// another's, Cubic needs 85% of its window to fill the path again.
const CALM_WINDOW: f64 = 0.8;
/// The share of packets that a calm path may lose.
const CALM_TOLERANCE: f64 = 0.05;
/// The share that we may lose on top of the random losses.
const OWN_TOLERANCE: f64 = 0.03;
/// The share that may be lost at a policer, whose drops come with no queue and can pass for random.
const POLICED_TOLERANCE: f64 = 0.02;
/// The losses beyond the tolerated share that make a run.
const RUN_PACKETS: f64 = 5.0;
/// A bottleneck with a queue would have shown it before overflowing, so there a run is more likely
/// the radio's, up to this length and a quarter of the window.
const RADIO_RUN_PACKETS: f64 = 20.0;
/// The time in which the counts of a calm path fade to a third.
const MEMORY_SECONDS: f64 = 10.0;
/// How long a path is taken to have almost no queue, after it has overflowed without showing one.
const SHALLOW_SECONDS: f64 = 20.0;

/// The connection at the moment of a loss or an ACK.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// The window, in packets.
    pub(super) window: f64,
    /// The standing round trip. This and the model's three figures below are in seconds.
    pub(super) rtt: f64,
    pub(super) base_rtt: f64,
    pub(super) shortest_rtt: f64,
    pub(super) jitter: f64,
    /// Whether a queue showed a moment ago.
    pub(super) had_queue: bool,
}

impl Load {
    /// Whether a queue stands, beyond any that the model already holds.
    pub(super) fn has_queue(&self) -> bool {
        has_queue(self.rtt, self.shortest_rtt) && self.rtt > self.base_rtt + self.margin()
    }

    /// How far jitter alone may take a round trip above the model's.
    fn margin(&self) -> f64 {
        (1.5 * self.jitter).max(0.001)
    }
}

/// Whether `rtt` is longer than `base_rtt` by more than noise.
pub(super) fn has_queue(rtt: f64, base_rtt: f64) -> bool {
    rtt > base_rtt + NOISE_SECONDS.max(base_rtt / 32.0)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Random,
    /// A loss or a few, which came where congestion was likely.
    Congestion,
    /// More losses than chance explains.
    Overflow,
    /// No loss, but an ECN mark.
    Marked,
}

/// What is known of the bottleneck's queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Buffer {
    #[default]
    Unknown,
    Visible,
    /// The queue is too short to see, and drops the tails of ordinary bursts. Those drops look
    /// random, but a flow that ignores them starves Cubic.
    Shallow {
        seconds_left: f64,
    },
    /// No queue shows, but short bursts get through, as they do at a policer.
    Invisible,
}

#[derive(Clone, Debug, Default)]
pub(super) struct LossJudge {
    /// The load at the last congestion.
    congested: Option<Load>,
    /// Whether that congestion was only inferred from a loss or a few.
    was_inferred: bool,
    buffer: Buffer,
    /// The consecutive rounds that have shown a queue.
    queued_rounds: u8,
    calm: CalmCounts,
    /// The packets lost beyond the tolerated share, which is a CUSUM.
    excess: f64,
}

/// The packets that were delivered while the path was calm, and the losses among them.
#[derive(Clone, Debug, Default)]
struct CalmCounts {
    delivered: f64,
    losses: f64,
    /// The longest round trip of the model at any of the losses.
    base_rtt: f64,
}

impl CalmCounts {
    /// The added packets keep an early loss from counting for too much.
    fn loss_rate(&self) -> f64 {
        self.losses / (self.delivered + 100.0)
    }
}

impl LossJudge {
    pub(super) fn on_delivered(&mut self, packets: f64, load: Load) {
        // A model that has since found a shorter round trip had a queue in it, so it was not calm.
        if has_queue(self.calm.base_rtt, load.base_rtt)
            && self.calm.base_rtt > load.base_rtt + load.margin()
        {
            self.calm = CalmCounts::default();
        }
        let is_calm = self.is_calm(load);
        if is_calm {
            self.calm.delivered += packets;
        }
        let rate = self.calm.loss_rate();
        let tolerance = if is_calm { CALM_TOLERANCE } else { rate + rate.min(OWN_TOLERANCE) };
        let most =
            if self.buffer == Buffer::Invisible { POLICED_TOLERANCE } else { CALM_TOLERANCE };
        let tolerance = tolerance.min(most);
        self.excess = (self.excess - tolerance * packets).max(0.0);
    }

    pub(super) fn on_round(&mut self, round: &Round, shows_queue: bool) {
        let kept = MEMORY_SECONDS / (MEMORY_SECONDS + round.duration);
        self.calm.delivered *= kept;
        self.calm.losses *= kept;

        // One slow round may be a thread that waited for a core.
        self.queued_rounds = if shows_queue { self.queued_rounds.saturating_add(1) } else { 0 };
        self.buffer = match self.buffer {
            _ if self.queued_rounds >= 2 => Buffer::Visible,
            Buffer::Shallow { seconds_left } if seconds_left > round.duration => {
                Buffer::Shallow { seconds_left: seconds_left - round.duration }
            }
            Buffer::Shallow { .. } => Buffer::Unknown,
            buffer => buffer,
        };
    }

    pub(super) fn judge(&mut self, packets: f64, load: Load) -> Verdict {
        let is_calm = self.is_calm(load);
        self.excess += packets;
        let is_radio = is_calm && self.buffer == Buffer::Visible;
        let run = if is_radio {
            (load.window / 4.0).clamp(RUN_PACKETS, RADIO_RUN_PACKETS)
        } else {
            RUN_PACKETS
        };
        if self.excess >= run {
            return Verdict::Overflow;
        }
        if matches!(self.buffer, Buffer::Shallow { .. }) {
            return Verdict::Congestion;
        }
        if is_calm {
            // Losses that come close to a run may be the tails of bursts, and are no evidence.
            if self.excess <= RUN_PACKETS - 2.0 {
                self.calm.losses += 1.0;
                self.calm.base_rtt = self.calm.base_rtt.max(load.base_rtt);
            }
            return Verdict::Random;
        }
        // A queue that comes and goes well below the last congestion is jitter.
        let is_jitter = !load.has_queue() && self.is_short_of_congestion(load);
        if is_jitter || self.is_lossy(load.window) { Verdict::Random } else { Verdict::Congestion }
    }

    /// `takes_bursts` says that the path has delivered a burst which no shallow queue would hold.
    /// A policer does that, though it shows no queue either.
    pub(super) fn on_congestion(&mut self, verdict: Verdict, load: Load, takes_bursts: bool) {
        let saw_queue = load.has_queue() || (load.had_queue && self.buffer == Buffer::Visible);
        if verdict == Verdict::Overflow && !saw_queue {
            let shallow = Buffer::Shallow { seconds_left: SHALLOW_SECONDS };
            self.buffer = if takes_bursts { Buffer::Invisible } else { shallow };
        }
        self.congested = Some(load);
        self.was_inferred = verdict == Verdict::Congestion;
        self.excess = 0.0;
        if verdict == Verdict::Overflow {
            // The first loss of a run may have been counted as random.
            self.calm.losses = (self.calm.losses - 1.0).max(0.0);
        }
    }

    /// Whether the last congestion was inferred on a path that has since proved lossy.
    pub(super) fn doubts_last_congestion(&self, load: Load) -> bool {
        let Some(congested) = self.congested else { return false };
        self.was_inferred
            && self.calm.losses > 2.5
            && self.is_lossy(congested.window.max(load.window))
    }

    /// Whether the queue is as long as at the last congestion, although the window is clearly smaller.
    pub(super) fn was_cut_in_vain(&self, load: Load) -> bool {
        let has_fallen = self.congested.is_some_and(|congested| has_queue(congested.rtt, load.rtt));
        load.has_queue() && self.is_short_of_congestion(load) && !has_fallen
    }

    /// Reno loses 1.5 packets in the square of its window. A path that loses twice that at random
    /// would keep a Cubic flow from using any room that we made.
    fn is_lossy(&self, window: f64) -> bool {
        self.calm.losses > 1.5 && self.calm.loss_rate() * window * window > 3.0
    }

    fn is_calm(&self, load: Load) -> bool {
        if load.has_queue() || load.had_queue {
            return false;
        }
        // Where congestion shows no queue, only the window tells how near it is.
        self.buffer == Buffer::Visible
            || self.congested.is_none()
            || self.is_short_of_congestion(load)
    }

    fn is_short_of_congestion(&self, load: Load) -> bool {
        self.congested.is_some_and(|congested| load.window < CALM_WINDOW * congested.window)
    }
}
