//! The preset's congestion controller: quinn's Cubic, with three changes.
//!
//! - quinn asks for the ACK frequency once, at the start. A window of fewer packets than that draws
//!   no ACK until the peer's timer fires, which on a local network takes many round trips. There
//!   the window therefore starts large enough to draw one.
//! - quinn's slow start doubles the window until a loss is found, by when it is twice too large.
//!   Here it grows at a quarter of that pace while a queue is building, as with HyStart++.
//! - A path that loses a packet while its queue is empty is probably not congested, so two of every
//!   three such losses are ignored. The third counts, since a very short queue looks the same.
//!
//! quinn's BBR is no substitute. Its estimate of the bandwidth never falls and it ignores ECN.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn::congestion::{Controller, ControllerFactory, ControllerMetrics, Cubic, CubicConfig};
use quinn_proto::RttEstimator;

/// The packets that the peer may receive before it must acknowledge them.
pub(crate) const PACKETS_PER_ACK: u32 = 32;
/// The most that RFC 9002 allows: ten packets of the largest size that Ethernet carries.
const INITIAL_WINDOW_BYTES: u64 = 10 * 1472;
/// quinn keeps less than the window in flight, so this has one packet to spare.
const LOCAL_WINDOW_BYTES: u64 = (PACKETS_PER_ACK as u64 + 1) * 1472;
/// A path is local if its round trip is shorter than a delayed ACK: 1 ms, and a tick of the timer.
const LOCAL_ROUND_TRIP: Duration = Duration::from_millis(2);
/// A queue counts from a sixteenth of the round trip, or from this, which is below CoDel's 5 ms.
const SHORT_QUEUE: Duration = Duration::from_millis(4);
/// A smaller window is never slowed: it can do little harm, and its own bursts look like a queue.
const LARGE_WINDOW_BYTES: u64 = 128 << 10;
/// The packets that may be lost without a queue, between two losses that are reported to Cubic.
const MAX_IGNORED_PACKETS: u64 = 2;

pub(crate) struct TolerantCubicFactory;

impl ControllerFactory for TolerantCubicFactory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(TolerantCubic {
            cubic: cubic(INITIAL_WINDOW_BYTES, now, mtu),
            mtu,
            may_widen: true,
            sees_queue: true,
            ignored_bytes: 0,
        })
    }
}

#[derive(Clone)]
struct TolerantCubic {
    cubic: Cubic,
    mtu: u16,
    /// True until the path has proved local, or has shown any sign of congestion.
    may_widen: bool,
    /// Whether the latest ACK was slow enough to show a queue.
    sees_queue: bool,
    /// The bytes that were lost since the last loss that was reported to Cubic.
    ignored_bytes: u64,
}

impl TolerantCubic {
    /// Whether slow start has filled the path and begun to fill its queue.
    fn is_overshooting(&self, rtt: &RttEstimator) -> bool {
        let ControllerMetrics { congestion_window, ssthresh, .. } = self.cubic.metrics();
        let is_large_in_slow_start =
            (LARGE_WINDOW_BYTES..ssthresh.unwrap_or(0)).contains(&congestion_window);
        let queue_threshold = (rtt.min() / 8).clamp(SHORT_QUEUE, 4 * SHORT_QUEUE);
        is_large_in_slow_start && rtt.get() > rtt.min() + queue_threshold
    }
}

impl Controller for TolerantCubic {
    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        app_limited: bool,
        rtt: &RttEstimator,
    ) {
        let round_trip = now.saturating_duration_since(sent);
        if self.may_widen && round_trip < LOCAL_ROUND_TRIP {
            self.may_widen = false;
            self.cubic = cubic(self.window().max(LOCAL_WINDOW_BYTES), now, self.mtu);
        }
        // A loss is found through the packets behind it, which met the same queue.
        self.sees_queue = round_trip > rtt.min() + (rtt.min() / 16).min(SHORT_QUEUE);
        let growth = if self.is_overshooting(rtt) { bytes / 4 } else { bytes };
        self.cubic.on_ack(now, sent, growth, app_limited, rtt);
    }

    fn on_congestion_event(
        &mut self,
        now: Instant,
        sent: Instant,
        is_persistent: bool,
        lost_bytes: u64,
    ) {
        self.may_widen = false;
        self.ignored_bytes += lost_bytes;
        // An event with no lost bytes is an ECN mark, which always means congestion.
        let is_congested = self.sees_queue || is_persistent || lost_bytes == 0;
        if is_congested || self.ignored_bytes > MAX_IGNORED_PACKETS * u64::from(self.mtu) {
            self.ignored_bytes = 0;
            self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu;
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window()
    }

    fn metrics(&self) -> ControllerMetrics {
        self.cubic.metrics()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

fn cubic(initial_window: u64, now: Instant, mtu: u16) -> Cubic {
    let mut config = CubicConfig::default();
    config.initial_window(initial_window);
    Cubic::new(Arc::new(config), now, mtu)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The windows after each of these events, on a path that shows no queue.
    fn windows<const N: usize>(events: [(bool, u64); N]) -> [u64; N] {
        let now = Instant::now();
        let mut controller = TolerantCubic {
            cubic: cubic(100_000, now, 1200),
            mtu: 1200,
            may_widen: false,
            sees_queue: false,
            ignored_bytes: 0,
        };
        events.map(|(is_persistent, lost_bytes)| {
            controller.on_congestion_event(now, now, is_persistent, lost_bytes);
            controller.window()
        })
    }

    #[test]
    fn the_third_lost_packet_cuts_the_window() {
        assert_eq!(windows([(false, 1200); 3]), [100_000, 100_000, 70_000]);
        assert_eq!(windows([(false, 3 * 1200)]), [70_000]);
    }

    #[test]
    fn an_ecn_mark_or_persistent_congestion_is_never_excused() {
        assert_eq!(windows([(false, 0)]), [70_000]);
        assert_eq!(windows([(true, 1200)]), [2400]);
    }
}
