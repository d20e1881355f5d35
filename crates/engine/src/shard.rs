//! One worker's part of an interface.

use std::sync::{Arc, atomic::AtomicU64};

use crate::{
    lease::Picks,
    rx::Ingress,
    stats::Counters,
    tap::Tap,
    tx::{Egress, RateCap},
};

/// Both directions of some rings, with the sockets' inboxes and paths.
pub struct Shard {
    /// The receiving half.
    pub ingress: Ingress,
    /// The sending half.
    pub egress: Egress,
}

impl Shard {
    /// A shard without sockets or rings. Until it has rings, it only schedules the kernel path.
    pub fn new(config: &ShardConfig) -> Self {
        Self { ingress: Ingress::new(config), egress: Egress::new(config) }
    }
}

/// What a [`Shard`] is made from.
#[derive(Clone, Default)]
pub struct ShardConfig {
    /// The shard's number, which is also its worker's.
    pub index: usize,
    /// How many frames are gathered for one kick under load.
    pub batch_size: usize,
    /// The cap on the sending rate of the whole interface.
    pub rate_cap: Option<Arc<RateCap>>,
    /// Sees each frame on the rings.
    pub tap: Option<Tap>,
    /// Where the shard counts.
    pub counters: Arc<Counters>,
    /// Keys the hashes of flows, so peers must not be able to guess it.
    pub seed: u64,
    /// The latest [`LeaseTimer::clock`](crate::LeaseTimer::clock).
    pub lease_clock: Arc<AtomicU64>,
    /// The sockets that the kernel has picked for leased flows.
    pub picks: Arc<Picks>,
}

/// Lends a shard's halves to its [`Task`](crate::Task), one at a time.
///
/// `qxdp-udp` keeps each half behind a lock, and the simulation owns them outright.
pub trait Halves {
    /// Runs `work` on the sending half.
    fn with_egress<T>(&mut self, work: impl FnOnce(&mut Egress) -> T) -> T;

    /// Runs `work` on the receiving half.
    fn with_ingress<T>(&mut self, work: impl FnOnce(&mut Ingress) -> T) -> T;

    /// Whether a ring holds a frame. The answer may be no while a socket is draining the rings.
    fn has_frames(&mut self) -> bool;

    /// Runs the NIC driver's poll for each queue, where there is a driver.
    fn busy_poll(&mut self) {}

    /// Polls the queues whose interrupts are suspended, and says whether any had a new frame.
    ///
    /// If a ring has `signalled`, the queues that hold frames are polled too, which suspends their
    /// interrupts. Interrupts resume on each queue whose poll finds nothing.
    fn poll_suspended(&mut self, _signalled: bool) -> bool {
        false
    }
}

impl Halves for Shard {
    fn with_egress<T>(&mut self, work: impl FnOnce(&mut Egress) -> T) -> T {
        work(&mut self.egress)
    }

    fn with_ingress<T>(&mut self, work: impl FnOnce(&mut Ingress) -> T) -> T {
        work(&mut self.ingress)
    }

    fn has_frames(&mut self) -> bool {
        self.ingress.has_frames()
    }
}
