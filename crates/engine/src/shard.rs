//! One worker's share of an interface.

use std::sync::Arc;

use qxdp_umem::Tx;

use crate::{
    counters::Counters,
    rx::{GatedRx, Receiver},
    tap::Tap,
    tx::{Limiter, Sender},
};

/// What a [`Shard`] is made from.
#[derive(Default)]
pub struct Setup {
    /// The interface's name, for the log.
    pub interface: String,
    /// The interface's index.
    pub ifindex: u32,
    /// This shard's number.
    pub shard: usize,
    /// The shards that have queues, which are the first so many.
    pub receiving_shards: usize,
    /// The queues that it receives from.
    pub queues: Vec<GatedRx>,
    /// The ring that it sends on. Without one, it only schedules the kernel path.
    pub tx: Option<Tx>,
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
}

/// Both directions of some rings, with the sockets' inboxes and paths.
pub struct Shard {
    /// The receiving half.
    pub receiver: Receiver,
    /// The sending half.
    pub sender: Sender,
}

impl Shard {
    /// A shard without sockets, whose link is down until it is told otherwise.
    pub fn new(setup: Setup) -> Self {
        let Setup { interface, queues, tx, limiter, tap, counters, seed, .. } = setup;
        let place = (setup.shard, setup.receiving_shards);
        let mut sender = Sender::new(limiter, counters.clone(), seed);
        if let Some(tx) = tx {
            sender.attach(tx, interface, setup.batch_size, tap.clone());
        }
        Self { receiver: Receiver::new(queues, place, setup.ifindex, seed, counters, tap), sender }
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
