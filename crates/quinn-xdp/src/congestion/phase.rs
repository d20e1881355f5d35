//! The phases of the controller, and the window that each asks for.
//!
//! ```text
//! Startup ──> Cruise <──> ProbeUp
//! any phase ──> ProbeRtt ──> Cruise
//! ```

use super::{
    loss::has_queue,
    model::{Model, RTT_FLOOR_SECONDS},
    round::Round,
};

/// Startup's window, in BDPs. quinn paces a window out over most of a round trip, so it takes this
/// much to double the rate in each.
const STARTUP_GAIN: f64 = 2.7;
/// The same once a queue shows, which stays within a buffer of one BDP.
const QUEUED_STARTUP_GAIN: f64 = 1.7;
/// The queue that cruising keeps, in BDPs, so that the bottleneck never waits for us.
const CRUISE_QUEUE: f64 = 0.15;
/// ProbeUp's window, as a multiple of cruising's.
const PROBE_UP_GAIN: f64 = 1.35;
/// A search for bandwidth ends after three rounds in which the rate has not grown by these factors.
const STARTUP_GROWTH: f64 = 1.25;
const PROBE_UP_GROWTH: f64 = 1.2;
const FLAT_ROUNDS: u8 = 3;
/// The least time between two of ProbeRtt.
const PROBE_RTT_INTERVAL_SECONDS: f64 = 5.0;
const PROBE_RTT_INTERVAL_ROUNDS: f64 = 16.0;
/// ProbeRtt lasts at least this long, so that the flows at a bottleneck overlap in it.
const PROBE_RTT_SECONDS: f64 = 0.2;
/// It lasts while the round trip falls, up to this many rounds.
const MAX_PROBE_RTT_ROUNDS: u32 = 5;
/// A round trip that falls to this share of the one before shows a queue that is draining.
const DRAINING: f64 = 0.93;

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// Doubles the rate in each round, until it stops growing.
    Startup(Search),
    /// Sends at the model's bandwidth, until this time on the clock.
    Cruise { until: f64 },
    /// Sends more, to see whether the path takes it.
    ProbeUp(Search),
    /// Sends little, to see the round trip without our queue.
    ProbeRtt(RttProbe),
}

/// Follows a rising rate until it levels off.
#[derive(Clone, Copy, Debug, Default)]
struct Search {
    best_rate: f64,
    flat_rounds: u8,
}

impl Search {
    fn starting_at(rate: f64) -> Self {
        Self { best_rate: rate, flat_rounds: 0 }
    }

    /// Returns `None` once the rate has levelled off.
    fn after(mut self, round: &Round, growth: f64) -> Option<Self> {
        if round.rate > growth * self.best_rate {
            return Some(Self::starting_at(round.rate));
        }
        self.flat_rounds += u8::from(!round.is_app_limited);
        (self.flat_rounds < FLAT_ROUNDS).then_some(self)
    }
}

#[derive(Clone, Copy, Debug)]
struct RttProbe {
    /// The delivery rate and the window just before the probe.
    rate: f64,
    window: f64,
    started: f64,
    rounds: u32,
    lowest_rtt: f64,
}

/// Times are in seconds, and sizes in bytes.
#[derive(Clone, Debug)]
pub(super) struct Phases {
    pub(super) model: Model,
    phase: Phase,
    last_round: Round,
    /// Runs only while the window limits the sender, so an idle connection forgets nothing, and
    /// does not probe when it has something to send again.
    clock: f64,
    /// The times on that clock of the last ProbeRtt, and of the last congestion.
    rtt_measured_at: f64,
    congested_at: Option<f64>,
    /// The consecutive rounds whose rate and round trip were both far from the model's, and their time.
    slow_rounds: u8,
    slow_seconds: f64,
    /// Moving averages of the rate, over about the length of ProbeRtt, and of the round trip, over
    /// about a second.
    mean_rate: f64,
    mean_rtt: f64,
}

impl Phases {
    pub(super) fn new() -> Self {
        Self {
            model: Model::default(),
            phase: Phase::Startup(Search::default()),
            last_round: Round::default(),
            clock: 0.0,
            rtt_measured_at: 0.0,
            congested_at: None,
            slow_rounds: 0,
            slow_seconds: 0.0,
            mean_rate: 0.0,
            mean_rtt: 0.0,
        }
    }

    pub(super) fn last_rtt(&self) -> f64 {
        self.last_round.rtt
    }

    pub(super) fn is_starting(&self) -> bool {
        matches!(self.phase, Phase::Startup(_))
    }

    pub(super) fn is_probing_rtt(&self) -> bool {
        matches!(self.phase, Phase::ProbeRtt(_))
    }

    /// The window that the phase asks for, after Startup.
    pub(super) fn target(&self, mtu: f64) -> f64 {
        // This term gives a small flow more queue for its size than a large one, and so moves the
        // flows at a bottleneck towards equal shares.
        let bdp = self.model.bdp();
        let evening_out = 1.5 * (bdp * mtu).sqrt() + 2.0 * mtu;
        let cruising = self.cruise_gain() * bdp + evening_out + self.model.extra_acked();
        match self.phase {
            Phase::Startup(_) | Phase::Cruise { .. } => cruising,
            Phase::ProbeUp(_) => PROBE_UP_GAIN * cruising,
            Phase::ProbeRtt(probe) => probe.rate * self.model.lowest_rtt() / 2.0,
        }
    }

    /// The window that Startup asks for, given a fresher BDP and round trip than the model's.
    pub(super) fn startup_target(&self, window: f64, bdp: f64, rtt: f64, mtu: f64) -> f64 {
        let is_queued = has_queue(rtt, 1.05 * self.model.rtt());
        let extra = self.model.extra_acked() + 4.0 * mtu;
        if is_queued && self.model.has_rtt() && !self.last_round.is_app_limited {
            QUEUED_STARTUP_GAIN * bdp + extra
        } else {
            window.max(STARTUP_GAIN * bdp + extra)
        }
    }

    /// Updates the model and the phase. Returns the window, which a change of phase may restore.
    pub(super) fn on_round(&mut self, round: Round, window: f64, mtu: f64) -> f64 {
        let previous = std::mem::replace(&mut self.last_round, round);
        self.update_model(&round, &previous, mtu);
        let is_draining = round.rtt < DRAINING * previous.rtt;
        let others_drain = is_draining && round.bytes > DRAINING * previous.bytes;
        self.phase = match self.phase {
            Phase::ProbeRtt(probe) => return self.continue_rtt_probe(probe, is_draining, window),
            _ if self.needs_rtt_probe(others_drain) => Phase::ProbeRtt(RttProbe {
                // One round alone may have met a stall.
                rate: round.rate.max(if self.is_slow() { previous.rate } else { self.mean_rate }),
                window,
                started: self.clock,
                rounds: 0,
                lowest_rtt: f64::MAX,
            }),
            Phase::Startup(search) => match search.after(&round, STARTUP_GROWTH) {
                Some(search) => Phase::Startup(search),
                None => {
                    self.model.discount_bursts(mtu);
                    self.cruise()
                }
            },
            Phase::ProbeUp(search) => {
                search.after(&round, PROBE_UP_GROWTH).map_or(self.cruise(), Phase::ProbeUp)
            }
            Phase::Cruise { until } if self.clock >= until => {
                self.model.start_cycle(round.rate);
                Phase::ProbeUp(Search::starting_at(round.rate))
            }
            cruise => cruise,
        };
        window
    }

    /// Slows Startup down to ProbeUp's pace, if its last round had a standing queue.
    pub(super) fn on_loss_in_startup(&mut self, mtu: f64) {
        if self.model.has_rtt() && has_queue(self.last_round.rtt, 1.05 * self.model.rtt()) {
            self.model.discount_bursts(mtu);
            self.phase = Phase::ProbeUp(Search::starting_at(self.last_round.rate));
        }
    }

    /// Ends any search for bandwidth.
    pub(super) fn on_congestion(&mut self, mtu: f64) {
        if self.is_starting() && self.model.has_rtt() {
            self.model.discount_bursts(mtu);
        }
        self.congested_at = Some(self.clock);
        if matches!(self.phase, Phase::Startup(_) | Phase::ProbeUp(_)) {
            self.phase = self.cruise();
        }
    }

    /// Searches for the bandwidth from the beginning.
    pub(super) fn restart(&mut self) {
        self.model.set_bandwidth(0.0);
        self.phase = Phase::Startup(Search::default());
    }

    fn update_model(&mut self, round: &Round, previous: &Round, mtu: f64) {
        // While another flow pauses, the queue shrinks and our rate rises in proportion. That rate
        // is no share that we can keep, and the larger flow would gain most by believing it.
        let is_cruising = matches!(self.phase, Phase::Cruise { .. });
        let is_windfall = is_cruising && round.rtt < 0.9 * self.mean_rtt;
        let lasting_share = if is_windfall { round.rtt / self.mean_rtt } else { 1.0 };
        self.model.note_rate(lasting_share * round.rate);
        self.model.note_rtts(round, mtu);
        self.model.note_stalls(round, mtu);
        // A rate that could still grow by half had no queue of ours in it. Under jitter, this
        // replaces a lucky early sample, which would hold the window far too low.
        let had_room = self.is_starting() && round.rate > 1.5 * previous.rate;
        if had_room && previous.has_reliable_rtt(mtu) && round.has_reliable_rtt(mtu) {
            self.model.set_rtt(previous.rtt.min(round.rtt));
        }
        if !round.is_app_limited {
            self.clock += round.duration;
            let weight = |seconds| round.duration / (round.duration + seconds);
            self.mean_rate += weight(PROBE_RTT_SECONDS) * (round.rate - self.mean_rate);
            self.mean_rtt += weight(1.0) * (round.rtt - self.mean_rtt);
        }
        // On a local network there is nothing to measure.
        if !has_queue(round.shortest_rtt, RTT_FLOOR_SECONDS) {
            self.rtt_measured_at = self.clock;
        }
        let is_slow = !round.is_app_limited
            && 1.5 * round.rate < self.model.bandwidth()
            && round.shortest_rtt > 1.5 * self.cruise_gain() * self.model.rtt();
        self.slow_seconds = if is_slow { self.slow_seconds + round.duration } else { 0.0 };
        self.slow_rounds = if is_slow { self.slow_rounds.saturating_add(1) } else { 0 };
    }

    /// A stall makes one round slow, or on a short path a few.
    fn is_slow(&self) -> bool {
        self.slow_rounds >= 2 && self.slow_seconds > PROBE_RTT_SECONDS
    }

    fn needs_rtt_probe(&self, others_drain: bool) -> bool {
        // Either the bandwidth has fallen or a queue that is not ours has grown. A probe tells which.
        if self.is_slow() {
            return true;
        }
        let round = &self.last_round;
        if round.is_app_limited || self.is_starting() {
            return false;
        }
        let age = self.clock - self.rtt_measured_at;
        let interval = PROBE_RTT_INTERVAL_SECONDS.max(PROBE_RTT_INTERVAL_ROUNDS * round.rtt);
        // A queue that drains with no loss to explain it means that another flow is probing. Flows
        // that probed apart would each take the others' queue for the path, and it would grow.
        let follows_loss = self.congested_at.is_some_and(|at| self.clock < at + 8.0 * round.rtt);
        let joins = others_drain && !follows_loss && self.model.foreign_share() > 0.2;
        age > if joins { 0.3 * interval } else { interval }
    }

    fn continue_rtt_probe(&mut self, mut probe: RttProbe, is_draining: bool, window: f64) -> f64 {
        let round = self.last_round;
        // The first round delivers packets from before the probe.
        if probe.rounds > 0 {
            probe.lowest_rtt = probe.lowest_rtt.min(round.rtt);
        }
        let awaits_others = is_draining
            && probe.rounds < MAX_PROBE_RTT_ROUNDS
            && round.rtt > 1.25 * self.model.lowest_rtt();
        let is_over = self.clock >= probe.started + PROBE_RTT_SECONDS && !awaits_others;
        if probe.rounds == 0 || !(is_over || round.is_app_limited) {
            probe.rounds += 1;
            self.phase = Phase::ProbeRtt(probe);
            return window;
        }

        let queue_was_ours = probe.lowest_rtt < 1.25 * self.model.rtt();
        if queue_was_ours && probe.rate < 0.7 * self.model.bandwidth() {
            self.model.set_bandwidth(probe.rate);
        }
        self.model.set_probed_rtts(probe.lowest_rtt, round.shortest_rtt);
        self.rtt_measured_at = self.clock;
        self.slow_rounds = 0;
        self.phase = self.cruise();
        // Behind a foreign queue the probe's window is tiny, and growing back would take seconds.
        if self.model.foreign_share() > 0.3 { probe.window } else { window }
    }

    /// A flow's share of a bottleneck is its share of the queue, so beside a flow that fills the
    /// queue we keep as much there as it does. Only such a flow makes a long queue overflow. Flows
    /// of our own kind never do, and so do not outbid each other.
    fn cruise_gain(&self) -> f64 {
        let is_filled = self.congested_at.is_some() && self.model.foreign_share() > 0.45;
        let matched = if is_filled { self.model.foreign_share() } else { 0.0 };
        1.0 + CRUISE_QUEUE.max(matched)
    }

    /// Cruising lasts 2 to 3 seconds, or 40 to 80 rounds if that is less, and at least six rounds.
    fn cruise(&self) -> Phase {
        // The low digits of a measurement are random enough to keep flows from probing in step.
        let random = (self.last_round.rtt * 1e5).fract();
        let seconds = (2.0 + random).min(40.0 * (1.0 + random) * self.model.rtt());
        Phase::Cruise { until: self.clock + seconds.max(0.5).max(6.0 * self.last_round.rtt) }
    }
}
