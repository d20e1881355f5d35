//! The controller that quinn calls. It joins the phases, the judge of losses and the ceiling.

use std::{any::Any, mem, time::Instant};

use quinn::congestion::{Controller, ControllerMetrics};
use quinn_proto::RttEstimator;

use super::{
    PACKETS_PER_ACK,
    ceiling::{BETA, Ceiling},
    loss::{Load, LossJudge, Verdict, has_queue},
    phase::Phases,
    round::{MIN_ROUND_PACKETS, Round, RoundMeter, StandingRtt, seconds},
};

/// The most that RFC 9002 allows: ten packets of the largest size that Ethernet carries.
const INITIAL_WINDOW_BYTES: f64 = 10.0 * ETHERNET_PAYLOAD_BYTES;
const ETHERNET_PAYLOAD_BYTES: f64 = 1472.0;
/// The least that the model asks for on a local path. A smaller window draws no ACK until the
/// peer's timer fires, which there takes many round trips. quinn keeps less than the window in
/// flight, so this has a packet to spare.
const LOCAL_WINDOW_PACKETS: f64 = (PACKETS_PER_ACK + 1) as f64;
/// A path is local if its round trip is shorter than a delayed ACK: 1 ms, and a tick of the timer.
const LOCAL_RTT_SECONDS: f64 = 0.002;
/// Congestion leaves at least this window, which keeps two packets in flight.
const MIN_WINDOW_PACKETS: f64 = 3.0;
/// The most that the window grows for each byte acknowledged. Under quinn's pacing, Startup needs
/// more than Cubic's 1 to double its rate in each round.
const STARTUP_GROWTH: f64 = 1.4;
/// A burst would not fit in a shallow queue if it has this many bytes, and takes this long at the
/// path's bandwidth.
const LONG_BURST_BYTES: f64 = 8.0 * 1200.0;
const LONG_BURST_SECONDS: f64 = 0.005;

/// Sizes are in bytes, and times in seconds.
#[derive(Clone, Debug)]
pub(super) struct Bbr {
    window: f64,
    mtu: f64,
    meter: RoundMeter,
    phases: Phases,
    judge: LossJudge,
    /// `None` until there has been congestion.
    ceiling: Option<Ceiling>,
    recovery: Option<Recovery>,
    standing_rtt: StandingRtt,
    is_local: bool,
    /// What has been delivered since a queue last showed.
    bytes_since_queue: f64,
    /// What the ACK that is being read has acknowledged so far.
    acked_bytes: f64,
}

/// The last congestion. Packets that were sent before it belong to it, and cause no second cut.
#[derive(Clone, Copy, Debug)]
struct Recovery {
    started: Instant,
    /// The window at the start, less what has been lost of it.
    carried: f64,
    /// The least that the ceiling may be lowered to.
    floor: f64,
}

impl Bbr {
    pub(super) fn new(now: Instant, mtu: u16) -> Self {
        Self {
            window: INITIAL_WINDOW_BYTES,
            mtu: mtu.into(),
            meter: RoundMeter::new(now),
            phases: Phases::new(),
            judge: LossJudge::default(),
            ceiling: None,
            recovery: None,
            standing_rtt: StandingRtt::default(),
            is_local: false,
            bytes_since_queue: f64::INFINITY,
            acked_bytes: 0.0,
        }
    }

    fn load(&self) -> Load {
        let model = &self.phases.model;
        let rtt = self.standing_rtt.get();
        let base_rtt = if model.has_rtt() { model.rtt() } else { model.rtt().max(rtt) };
        Load {
            window: self.window / self.mtu,
            rtt,
            base_rtt,
            shortest_rtt: model.shortest_rtt(),
            jitter: model.jitter(),
            // quinn declares a loss a quarter of a round trip after the packets around it arrive.
            had_queue: self.bytes_since_queue < 0.3 * self.window,
        }
    }

    /// The window that the model asks for.
    fn target(&self, now: Instant, load: Load) -> f64 {
        let target = if self.phases.is_starting() {
            // The model's bandwidth is a round old, and Startup has doubled since.
            let bdp = self.phases.model.bandwidth() * load.base_rtt;
            let bdp = bdp.max(self.meter.delivered_in(load.base_rtt, now));
            let bdp = bdp.max(if self.phases.model.has_rtt() { 0.0 } else { INITIAL_WINDOW_BYTES });
            self.phases.startup_target(self.window, bdp, load.rtt, self.mtu)
        } else {
            self.phases.target(self.mtu)
        };
        let floor = if self.is_local { self.local_window() } else { 0.0 };
        target.max(floor).max((MIN_ROUND_PACKETS + 1.0) * self.mtu)
    }

    fn local_window(&self) -> f64 {
        LOCAL_WINDOW_PACKETS * self.mtu.max(ETHERNET_PAYLOAD_BYTES)
    }

    fn on_round(&mut self, round: Round) {
        self.window = self.phases.on_round(round, self.window, self.mtu);
        let model = &self.phases.model;
        let shows_queue = self.load().has_queue() && has_queue(round.rtt, model.rtt());
        self.judge.on_round(&round, shows_queue);
        if let Some(ceiling) = &mut self.ceiling {
            ceiling.on_round(&round, self.window, round.rtt - model.lowest_rtt(), self.mtu);
        }
    }

    /// Returns `None` if the window is to stay as it is.
    fn judge_loss(&mut self, lost: f64, load: Load) -> Option<Verdict> {
        match self.judge.judge((lost / self.mtu).ceil(), load) {
            // A cut that still leaves the path full costs nothing, so it needs no proof.
            Verdict::Random if self.is_cut_free() => Some(Verdict::Congestion),
            Verdict::Random => {
                let is_held_back = self.window < self.phases.model.bdp();
                if is_held_back && self.judge.doubts_last_congestion(load) {
                    self.ceiling = None;
                }
                None
            }
            // Startup's own bursts look like a queue, and it has had no time to learn the losses.
            Verdict::Congestion if self.phases.is_starting() => {
                self.phases.on_loss_in_startup(self.mtu);
                None
            }
            // A queue that a smaller window has not shortened is not ours, and may be no queue.
            Verdict::Congestion if self.judge.was_cut_in_vain(load) => {
                let rtt = self.phases.last_rtt();
                self.phases.model.set_rtt(rtt);
                None
            }
            verdict => Some(verdict),
        }
    }

    fn is_cut_free(&self) -> bool {
        !self.phases.is_starting() && BETA * self.window > self.phases.model.bdp()
    }

    fn cut(&mut self, now: Instant, lost: f64, load: Load) {
        let model = &self.phases.model;
        // If our window accounts for the whole queue, then nobody needs room, and giving up the
        // queue is enough. So a random loss that is taken for congestion costs nothing.
        let is_own_queue = (load.has_queue() || load.had_queue)
            && self.window > 1.07 * model.bdp()
            && load.rtt.min(self.phases.last_rtt()) * model.bandwidth() < 1.04 * self.window;
        let floor = if is_own_queue {
            model.bdp()
        } else {
            (self.window / 3.0).max(INITIAL_WINDOW_BYTES.min(BETA * self.window))
        };
        let bytes = floor.max(BETA * self.window);
        // Congestion that comes sooner than before means that another flow is growing. A lower
        // limit leaves it room, as Cubic's fast convergence does.
        let is_yielding = self.ceiling.as_ref().is_some_and(|old| self.window < old.limit());
        let limit = if is_yielding { bytes.midpoint(self.window) } else { self.window };
        self.recovery = Some(Recovery { started: now, carried: self.window - lost, floor });
        self.set_ceiling(bytes, limit);
    }

    /// Lowers the ceiling further if the path has carried less of the window than that, as it does
    /// when Startup overshoots. The draft's headroom of 15% is left free.
    fn deepen_cut(&mut self, recovery: Recovery) {
        let bytes = recovery.floor.max(0.85 * recovery.carried);
        if self.ceiling.as_ref().is_some_and(|ceiling| bytes < ceiling.start()) {
            self.set_ceiling(bytes, bytes / BETA);
        }
    }

    fn set_ceiling(&mut self, bytes: f64, limit: f64) {
        let bytes = bytes.max(MIN_WINDOW_PACKETS * self.mtu);
        self.ceiling = Some(Ceiling::new(bytes, limit.max(bytes)));
        self.window = self.window.min(bytes);
    }
}

impl Controller for Bbr {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, _: bool, _: &RttEstimator) {
        let rtt = seconds(sent, now);
        self.meter.on_ack(sent, bytes as f64, rtt);
        self.acked_bytes += bytes as f64;
        self.standing_rtt.note(rtt);
        if rtt < LOCAL_RTT_SECONDS && !self.is_local && self.ceiling.is_none() {
            self.is_local = true;
            self.window = self.window.max(self.local_window());
        }
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, _: Option<u64>) {
        let acked = mem::take(&mut self.acked_bytes);
        self.meter.note_use((in_flight as f64 + acked) / self.window, app_limited);
        if let Some(round) = self.meter.on_end_acks(now) {
            self.on_round(round);
        }
        let load = self.load();
        self.bytes_since_queue =
            if load.has_queue() { 0.0 } else { self.bytes_since_queue + acked };
        self.judge.on_delivered(acked / self.mtu, load);

        let growth = if self.phases.is_starting() { STARTUP_GROWTH } else { 1.0 };
        self.window = self.target(now, load).min(self.window + growth * acked);
        if let Some(ceiling) = &mut self.ceiling {
            ceiling.on_acked(acked);
            self.window = self.window.min(ceiling.bytes());
        }
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost: u64) {
        let lost = lost as f64;
        if is_persistent {
            self.window = MIN_WINDOW_PACKETS * self.mtu;
            self.ceiling = None;
            self.recovery = Some(Recovery { started: now, carried: 0.0, floor: 0.0 });
            self.phases.restart();
            return;
        }
        if let Some(recovery) = self.recovery.as_mut().filter(|old| sent <= old.started) {
            recovery.carried -= lost;
            let recovery = *recovery;
            self.deepen_cut(recovery);
            return;
        }

        // ProbeRtt has already cut the window by more than congestion would.
        if self.phases.is_probing_rtt() {
            return;
        }

        let load = self.load();
        // An event with no lost bytes is an ECN mark, which always means congestion.
        let is_mark = lost == 0.0;
        let verdict = if is_mark { Some(Verdict::Marked) } else { self.judge_loss(lost, load) };
        let Some(verdict) = verdict else { return };
        let model = &self.phases.model;
        let takes_bursts = self.meter.longest_burst()
            > (LONG_BURST_SECONDS * model.bandwidth()).max(LONG_BURST_BYTES);
        self.judge.on_congestion(verdict, load, takes_bursts);
        // A flow whose slow start has just filled a long queue has left us a sliver of it. The
        // overflow is that flow's, and giving way would keep us starved for a minute.
        let is_starved =
            model.foreign_share() > 0.5 && self.window < model.bandwidth() * load.rtt / 3.0;
        if is_mark || !is_starved {
            self.cut(now, lost, load);
        }
        self.phases.on_congestion(self.mtu);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu.into();
    }

    fn window(&self) -> u64 {
        self.window.max(MIN_WINDOW_PACKETS * self.mtu) as u64
    }

    fn metrics(&self) -> ControllerMetrics {
        let mut metrics = ControllerMetrics::default();
        metrics.congestion_window = self.window();
        metrics.ssthresh = self.ceiling.as_ref().map(|ceiling| ceiling.bytes() as u64);
        metrics
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        INITIAL_WINDOW_BYTES as u64
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
