//! Gives MTU discovery its turn on a connection that always has something to send.
//!
//! quinn sends a probe only when it can send nothing else. A sender that is limited by its CPU
//! gets there only in its first few round trips, which is too few for a search up to a jumbo MTU.
//! So this wraps the congestion controller, and reports a full window once whenever a probe is due.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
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
                last_sent: 0,
                due_at: FIRST_PACKET,
            },
            pause: AtomicU64::new(0),
        })
    }
}

struct Probing {
    inner: Box<dyn Controller>,
    search: Search,
    /// The window to report once, or 0.
    pause: AtomicU64,
}

#[derive(Clone, Copy)]
struct Search {
    mtu: u16,
    largest: u16,
    pauses_left: u8,
    last_sent: u64,
    /// The packet whose acknowledgement makes the next probe due.
    due_at: u64,
}

impl Controller for Probing {
    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.search.last_sent = last_packet;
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
        self.inner.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, acked: Option<u64>) {
        self.inner.on_end_acks(now, in_flight, app_limited, acked);
        let search = &mut self.search;
        // With more than a probe in flight, an ACK or a timeout is sure to end the pause.
        if in_flight <= search.largest.into() {
            *self.pause.get_mut() = 0;
            return;
        }
        // A sender that runs out of data or of window pauses by itself.
        let never_pauses = !app_limited && in_flight < self.inner.window() / 2;
        if search.pauses_left > 0 && never_pauses && acked >= Some(search.due_at) {
            search.pauses_left -= 1;
            search.due_at = search.last_sent + PACKETS_TO_RESOLVE;
            *self.pause.get_mut() = search.mtu.into();
        }
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        // The lost packets may have been all that was in flight.
        *self.pause.get_mut() = 0;
        self.inner.on_congestion_event(now, sent, persistent, lost);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        let search = &mut self.search;
        // Next to nothing is left to find at the size of an ordinary link, in either family.
        let goes_on = mtu > search.mtu && mtu < search.largest && !(1452..=1472).contains(&mtu);
        search.pauses_left = if goes_on { LATER_PAUSES } else { 0 };
        search.mtu = mtu;
        self.inner.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        match self.pause.load(Relaxed) {
            0 => self.inner.window(),
            window => {
                self.pause.store(0, Relaxed);
                window
            }
        }
    }

    fn metrics(&self) -> ControllerMetrics {
        self.inner.metrics()
    }

    /// A copy is for a new path, which has nothing in flight.
    fn clone_box(&self) -> Box<dyn Controller> {
        let pause = AtomicU64::new(0);
        Box::new(Self { inner: self.inner.clone_box(), search: self.search, pause })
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

        /// Sends 40 packets, and hears of all but the last 20.
        fn round(&mut self, in_flight: u64, app_limited: bool) {
            self.sent += 40;
            self.controller.on_sent(Instant::now(), 1212, self.sent);
            self.controller.on_end_acks(
                Instant::now(),
                in_flight,
                app_limited,
                Some(self.sent - 20),
            );
        }

        fn pauses(&mut self, in_flight: u64, app_limited: bool) -> u8 {
            let pauses = |_: &u8| {
                self.round(in_flight, app_limited);
                let first = self.controller.window();
                assert_eq!(self.controller.window(), WINDOW);
                first < in_flight
            };
            (0..100).filter(pauses).count() as u8
        }
    }

    #[test]
    fn only_a_sender_that_never_pauses_is_made_to_and_only_while_the_search_gains() {
        let mut rig = Rig::new();
        assert_eq!([rig.pauses(24_000, true), rig.pauses(WINDOW * 3 / 4, false)], [0, 0]);
        assert_eq!(rig.pauses(24_000, false), FIRST_PAUSES);
        for (mtu, pauses) in [(1331, 4), (1452, 0), (5082, 4), (8952, 0), (1200, 0)] {
            rig.controller.on_mtu_update(mtu);
            assert_eq!(rig.pauses(24_000, false), pauses, "at {mtu}");
        }
    }

    #[test]
    fn a_pause_is_called_off_if_no_ack_might_come_to_end_it() {
        let mut rig = Rig::new();
        rig.round(24_000, false);
        assert_eq!(rig.controller.clone_box().window(), WINDOW);
        rig.round(8952, false);
        assert_eq!(rig.controller.window(), WINDOW);
        rig.round(24_000, false);
        rig.controller.on_congestion_event(Instant::now(), Instant::now(), false, 24_000);
        assert!(rig.controller.window() > WINDOW / 2);
    }
}
