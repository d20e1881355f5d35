//! Gives MTU discovery its turn on a connection that always has something to send.
//!
//! quinn sends a probe only when it can send nothing else. A sender that is limited by its CPU
//! gets there only in its first few round trips, which is too few for a search up to a jumbo MTU.
//! So this wraps the congestion controller, and reports a full window whenever a probe is due.
//!
//! The pause lasts until the last packet before it is acknowledged. Reading the window must not end
//! it, since `Connection::stats` reads the window too, and may get there before the sender does.

use std::{any::Any, sync::Arc, time::Instant};

use quinn::congestion::{Controller, ControllerFactory, ControllerMetrics};
use quinn_proto::RttEstimator;

/// Each pause idles the sender for about a round trip, so their number is limited. This many are
/// allowed before the MTU first grows, since each size that is too large takes three probes to fail.
const FIRST_PAUSES: u8 = 24;
/// The pauses that are allowed after each time that the MTU grows.
const LATER_PAUSES: u8 = 4;
/// The first pause waits for this packet, which is past any handshake. quinn discards handshake
/// packets without telling the controller, so no acknowledgement would end a pause after one.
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
        })
    }
}

struct Probing {
    inner: Box<dyn Controller>,
    search: Search,
}

#[derive(Clone, Copy)]
struct Search {
    mtu: u16,
    largest: u16,
    pauses_left: u8,
    /// The packet whose acknowledgement makes the next probe due.
    due_at: u64,
    /// The bytes that the ACK which is being read has acknowledged so far.
    acked_bytes: u64,
    step: Step,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Wait,
    /// The sender is to pause after its next batch.
    Due,
    /// The sender has sent this packet, and may send only probes until it is acknowledged.
    Paused(u64),
}

impl Search {
    fn end_pause(&mut self) {
        if let Step::Paused(packet) = self.step {
            self.step = Step::Wait;
            self.pauses_left = self.pauses_left.saturating_sub(1);
            self.due_at = packet + PACKETS_TO_RESOLVE;
        }
    }
}

impl Controller for Probing {
    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        // A lone packet may hold only an ACK, which the peer would not answer. A batch is sure to be
        // acknowledged or declared lost, and either ends the pause.
        if self.search.step == Step::Due && bytes > self.search.mtu.into() {
            self.search.step = Step::Paused(last_packet);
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
        let search = &mut self.search;
        let used = in_flight + std::mem::take(&mut search.acked_bytes);
        // The batch before the pause may still be waiting for the socket. Only its own ACK shows
        // that it has left, and so that quinn has had the chance to send a probe after it.
        if matches!(search.step, Step::Paused(packet) if acked < Some(packet)) {
            return;
        }
        search.end_pause();
        // A sender that runs out of data or of window pauses by itself. In slow start, this ACK
        // may have doubled a window that was full.
        let is_due = search.pauses_left > 0
            && acked >= Some(search.due_at)
            && !app_limited
            && used < self.inner.window() / 3;
        search.step = if is_due { Step::Due } else { Step::Wait };
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        self.search.end_pause();
        self.inner.on_congestion_event(now, sent, persistent, lost);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.search.end_pause();
        let search = &mut self.search;
        // Next to nothing is left to find at the size of an ordinary link, in either family.
        let goes_on = mtu > search.mtu && mtu < search.largest && !(1452..=1472).contains(&mtu);
        search.pauses_left = if goes_on { LATER_PAUSES } else { 0 };
        search.mtu = mtu;
        self.inner.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        if let Step::Paused(_) = self.search.step {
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
        Box::new(Self { inner: self.inner.clone_box(), search })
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

        /// Acknowledges all packets so far, and sends some more.
        fn round(&mut self, in_flight: u64, app_limited: bool, packets: u64) {
            self.controller.on_end_acks(Instant::now(), in_flight, app_limited, Some(self.sent));
            self.controller.on_sent(Instant::now(), packets * 1200, self.sent + packets);
            self.sent += 40;
        }

        fn pauses(&mut self, in_flight: u64, app_limited: bool, packets: u64) -> u8 {
            let pauses = |_: &u8| {
                self.round(in_flight, app_limited, packets);
                self.controller.window() < WINDOW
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

    /// `Connection::stats` reads the window too, and may do so before the sender does.
    #[test]
    fn reading_the_window_does_not_end_a_pause() {
        let mut rig = Rig::new();
        rig.round(0, false, 10);
        let read_for_statistics = rig.controller.window();
        assert!(read_for_statistics < WINDOW);
        assert_eq!(rig.controller.window(), read_for_statistics);
    }

    #[test]
    fn a_pause_lasts_until_the_batch_before_it_is_acknowledged() {
        let mut rig = Rig::new();
        let last_packet = rig.sent + 10;
        rig.round(0, false, 10);
        for (acked, is_paused) in [(last_packet - 1, true), (last_packet, false)] {
            rig.controller.on_end_acks(Instant::now(), 0, false, Some(acked));
            assert_eq!(rig.controller.window() < WINDOW, is_paused);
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
