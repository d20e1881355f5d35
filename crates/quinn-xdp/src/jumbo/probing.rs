//! Gives MTU discovery its turn on a connection that always has something to send.
//!
//! quinn sends a probe only when it can send nothing else. A sender that is limited by its CPU
//! gets there only in its first few round trips, which is too few for a search up to a jumbo MTU.
//! So this wraps the congestion controller, and reports a full window once whenever a probe is due.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use quinn::congestion::{Controller, ControllerFactory, ControllerMetrics};
use quinn_proto::RttEstimator;

/// A pause that finds no probe due lasts until the next ACK, so there are only so many before the
/// MTU first grows, and so many after each time that it does. A size takes three probes to fail.
const FIRST_PAUSES: u8 = 24;
const LATER_PAUSES: u8 = 4;
/// No handshake has so many packets. Its own leave the flight without the controller's hearing.
const FIRST_PACKET: u64 = 64;
/// A probe's fate is known once three later packets are acknowledged. This allows for a few ACKs
/// of our own before the probe.
const PACKETS_TO_RESOLVE: u64 = 6;

pub(super) struct ProbingFactory {
    pub(super) inner: Arc<dyn ControllerFactory + Send + Sync>,
    /// The size at which the search ends.
    pub(super) largest: u16,
}

impl ControllerFactory for ProbingFactory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(Probing {
            inner: self.inner.clone().build(now, mtu),
            search: Search {
                mtu,
                largest: self.largest,
                pauses_left: FIRST_PAUSES,
                due_at: FIRST_PACKET,
                acked_bytes: 0,
                step: Step::Wait,
            },
            pause: AtomicBool::new(false),
        })
    }
}

struct Probing {
    inner: Box<dyn Controller>,
    search: Search,
    /// The next look at the window is to find it full.
    pause: AtomicBool,
}

#[derive(Clone, Copy)]
struct Search {
    mtu: u16,
    largest: u16,
    pauses_left: u8,
    /// The packet whose acknowledgement makes the next probe due.
    due_at: u64,
    /// By the ACK that is being read.
    acked_bytes: u64,
    step: Step,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Wait,
    /// The sender is to pause after its next batch.
    Due,
    /// It was told to pause after this packet.
    Told(u64),
}

impl Probing {
    /// Counts a pause that has been taken. One that has not is called off, since the packets whose
    /// ACK was to end it may have left the flight.
    fn settle(&mut self) {
        let search = &mut self.search;
        if let Step::Told(packet) = search.step {
            search.step = Step::Wait;
            if !std::mem::take(self.pause.get_mut()) {
                search.pauses_left = search.pauses_left.saturating_sub(1);
                search.due_at = packet + PACKETS_TO_RESOLVE;
            }
        }
    }
}

impl Controller for Probing {
    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        // Several packets are more than an ACK of ours, so an ACK or a timeout follows them.
        if self.search.step == Step::Due && bytes > self.search.mtu.into() {
            self.search.step = Step::Told(last_packet);
            *self.pause.get_mut() = true;
        }
        self.inner.on_sent(now, bytes, last_packet);
    }

    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        app_limited: bool,
        rtt: &RttEstimator,
    ) {
        self.search.acked_bytes += bytes;
        self.inner.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, acked: Option<u64>) {
        self.inner.on_end_acks(now, in_flight, app_limited, acked);
        self.settle();
        let search = &mut self.search;
        // A sender that runs out of data or of window pauses by itself. In slow start, this ACK
        // may have doubled a window that was full.
        let used = in_flight + std::mem::take(&mut search.acked_bytes);
        let is_due = search.pauses_left > 0
            && acked >= Some(search.due_at)
            && !app_limited
            && used < self.inner.window() / 3;
        search.step = if is_due { Step::Due } else { Step::Wait };
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        self.settle();
        self.inner.on_congestion_event(now, sent, persistent, lost);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.settle();
        let search = &mut self.search;
        // Next to nothing is left to find at the size of an ordinary link, in either family.
        let goes_on = mtu > search.mtu && mtu < search.largest && !(1452..=1472).contains(&mtu);
        search.pauses_left = if goes_on { LATER_PAUSES } else { 0 };
        search.mtu = mtu;
        self.inner.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        if self.pause.load(Relaxed) && self.pause.swap(false, Relaxed) {
            return self.search.mtu.into();
        }
        self.inner.window()
    }

    fn metrics(&self) -> ControllerMetrics {
        self.inner.metrics()
    }

    /// A copy is for a new path, which has nothing in flight.
    fn clone_box(&self) -> Box<dyn Controller> {
        let search = Search { step: Step::Wait, ..self.search };
        Box::new(Self { inner: self.inner.clone_box(), search, pause: AtomicBool::new(false) })
    }

    fn initial_window(&self) -> u64 {
        self.inner.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self.inner.into_any()
    }
}

#[cfg(test)]
mod tests {
    use quinn::congestion::CubicConfig;

    use super::*;

    const WINDOW: u64 = 1 << 20;

    struct Rig {
        controller: Box<dyn Controller>,
        sent: u64,
    }

    impl Rig {
        fn new() -> Self {
            let mut cubic = CubicConfig::default();
            cubic.initial_window(WINDOW);
            let factory = Arc::new(ProbingFactory { inner: Arc::new(cubic), largest: 8952 });
            Self { controller: factory.build(Instant::now(), 1212), sent: 100 }
        }

        /// Hears of all packets so far, and sends some more.
        fn round(&mut self, in_flight: u64, app_limited: bool, packets: u64) {
            self.controller.on_end_acks(Instant::now(), in_flight, app_limited, Some(self.sent));
            self.controller.on_sent(Instant::now(), packets * 1200, self.sent + packets);
            self.sent += 40;
        }

        fn pauses(&mut self, in_flight: u64, app_limited: bool, packets: u64) -> u8 {
            let pauses = |_: &u8| {
                self.round(in_flight, app_limited, packets);
                let first = self.controller.window();
                assert_eq!(self.controller.window(), WINDOW);
                first < WINDOW
            };
            (0..100).filter(pauses).count() as u8
        }
    }

    #[test]
    fn only_a_sender_that_never_pauses_is_made_to_and_only_while_the_search_gains() {
        let mut rig = Rig::new();
        assert_eq!([rig.pauses(0, true, 10), rig.pauses(WINDOW / 2, false, 10)], [0, 0]);
        assert_eq!(rig.pauses(0, false, 10), FIRST_PAUSES);
        for (mtu, pauses) in [(1331, 4), (1452, 0), (5082, 4), (8952, 0), (1200, 0)] {
            rig.controller.on_mtu_update(mtu);
            assert_eq!(rig.pauses(0, false, 10), pauses, "at {mtu}");
        }
    }

    #[test]
    fn there_is_no_pause_unless_an_ack_is_sure_to_end_it() {
        let mut rig = Rig::new();
        assert_eq!(rig.pauses(0, false, 1), 0);
        rig.round(0, false, 10);
        assert_eq!(rig.controller.clone_box().window(), WINDOW);
        rig.round(0, false, 0);
        assert_eq!(rig.controller.window(), WINDOW);
        rig.round(0, false, 10);
        rig.controller.on_congestion_event(Instant::now(), Instant::now(), false, 12_000);
        assert!(rig.controller.window() > WINDOW / 2);
    }
}
