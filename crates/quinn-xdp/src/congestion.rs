//! A model-based congestion controller, after BBRv3 (draft-ietf-ccwg-bbr).
//!
//! The controller measures each [round trip](round), keeps a [model] of the path's bandwidth and
//! delay, and sets the window a little above their product. A [judge](loss) tells congestion from
//! random loss, and congestion puts a [ceiling] on the window.
//!
//! It departs from the draft for two reasons.
//!
//! quinn paces at 1.25 windows for each round trip, whatever a controller asks, so the window must do
//! the work of the draft's pacing rate too. Each phase is therefore a gain on the window. A smaller
//! window drains the queue by itself, so there is no phase for that. The model's delay is a mean
//! over packets and not a minimum, since a window of less than that would not fill the path.
//!
//! The draft ignores loss under 2%, and so starves Cubic wherever the queue is short. And it gives
//! way for ten seconds to a flow that fills a long queue. Here, congestion is answered as Cubic
//! answers it, and a queue that is not ours is soon measured and matched.

mod bbr;
mod ceiling;
mod loss;
mod model;
mod phase;
mod round;

use std::{sync::Arc, time::Instant};

use quinn::congestion::{Controller, ControllerFactory};

/// The packets that the preset lets a peer receive before it must acknowledge them.
pub(crate) const PACKETS_PER_ACK: u32 = 32;

/// A congestion controller after BBRv3, for any quinn endpoint on any socket.
///
/// It fills a path that loses packets at random, keeps about half of a round trip in the
/// path's queue, obeys ECN, and shares a bottleneck with Cubic.
/// [`transport_preset`](crate::transport_preset) has it already.
///
/// ```
/// let mut transport = quinn::TransportConfig::default();
/// transport.congestion_controller_factory(std::sync::Arc::new(quinn_xdp::BbrConfig::default()));
/// // Without this, quinn sends a packet again once three others have overtaken it.
/// transport.packet_threshold(u32::MAX);
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BbrConfig {}

impl ControllerFactory for BbrConfig {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(bbr::Bbr::new(now, mtu))
    }
}
