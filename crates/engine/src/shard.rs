//! One worker's share of an interface.

use std::sync::{Arc, atomic::AtomicU64};

use crate::{
    counters::Counters,
    rx::Receiver,
    tap::Tap,
    tx::{Limiter, Sender},
};

/// What a [`Shard`] is made from.
#[derive(Default)]
pub struct Setup {
    /// This shard's number.
    pub shard: usize,
    /// Frames that are gathered for one kick under load.
    pub batch_size: usize,
    /// The interface's rate cap.
    pub limiter: Option<Arc<Limiter>>,
    /// Sees each frame.
    pub tap: Option<Tap>,
    /// Where it counts.
    pub counters: Arc<Counters>,
    /// Keys the hashes of flows, so peers must not be able to guess it.
    pub seed: u64,
    /// The latest [`LeaseTimer::clock`](crate::LeaseTimer::clock).
    pub lease_clock: Arc<AtomicU64>,
}

/// Both directions of some rings, with the sockets' inboxes and paths.
pub struct Shard {
    /// The receiving half.
    pub receiver: Receiver,
    /// The sending half.
    pub sender: Sender,
}

impl Shard {
    /// A shard without sockets or rings. Until it has rings, it only schedules the kernel path.
    pub fn new(setup: Setup) -> Self {
        let Setup { shard, batch_size, limiter, tap, counters, seed, lease_clock } = setup;
        Self {
            sender: Sender::new(
                batch_size,
                limiter,
                counters.clone(),
                tap.clone(),
                seed,
                lease_clock,
            ),
            receiver: Receiver::new(shard, seed, counters, tap),
        }
    }
}

/// Lends a shard's halves to its [`Task`](crate::Task), one at a time, however they are shared.
pub trait Halves {
    /// Runs `work` on the sending half.
    fn with_sender<T>(&mut self, work: impl FnOnce(&mut Sender) -> T) -> T;
    /// Runs `work` on the receiving half.
    fn with_receiver<T>(&mut self, work: impl FnOnce(&mut Receiver) -> T) -> T;
    /// Whether a ring holds a frame. It may say no while someone else is draining them.
    fn has_frames(&mut self) -> bool;
    /// Runs the NIC driver's poll for each queue, where there is a driver.
    fn busy_poll(&mut self) {}
    /// Polls the queues whose interrupts are suspended, and those that have frames if a ring has
    /// `signalled`. Interrupts resume on each that has no new frame. Says whether any had one.
    fn poll_suspended(&mut self, _signalled: bool) -> bool {
        false
    }
}

impl Halves for Shard {
    fn with_sender<T>(&mut self, work: impl FnOnce(&mut Sender) -> T) -> T {
        work(&mut self.sender)
    }

    fn with_receiver<T>(&mut self, work: impl FnOnce(&mut Receiver) -> T) -> T {
        work(&mut self.receiver)
    }

    fn has_frames(&mut self) -> bool {
        self.receiver.has_frames()
    }
}
