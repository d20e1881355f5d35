//! An interface's shards, each half behind its own lock.
//!
//! # Lock order
//!
//! 1. A task's lease, or a companion's reader.
//! 2. One shard's receiver. It is let go before another's is taken.
//! 3. One shard's sender, since a socket may send from inside `recv_in_place`.
//!
//! The roster's lock and the device's are never held together with these. All others are leaves.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use qxdp_device::{Rings, Traffic, lock, try_lock};
use qxdp_engine::{Counters, FrameCount, GatedRx, Message, Nanos, Receiver, Sender, Setup};

use crate::refusals::Refusals;

/// One shard for each worker.
pub(crate) struct Shards {
    pub(crate) all: Box<[Shard]>,
    /// The first so many have a transmit ring, which the others share.
    sending: usize,
    epoch: Instant,
}

#[repr(align(128))]
pub(crate) struct Shard {
    receiver: Mutex<Receiver>,
    sender: Mutex<Sender>,
    pub(crate) has_queues: bool,
    pub(crate) counters: Arc<Counters>,
    pub(crate) refusals: Refusals,
    /// As of the last time that the receiver, and the sender, was free to be counted.
    frame_counts: Mutex<[FrameCount; 2]>,
}

impl Shards {
    /// `setup` gives what all shards have in common.
    pub(crate) fn new(rings: Vec<Rings>, epoch: Instant, setup: impl Fn() -> Setup) -> Self {
        let sending = rings.iter().filter(|rings| rings.tx.is_some()).count();
        let receiving_shards = rings.iter().filter(|rings| !rings.queues.is_empty()).count();
        let shard = |(shard, Rings { queues, tx })| {
            let setup = Setup { shard, receiving_shards, queues, tx, ..setup() };
            let counters = setup.counters.clone();
            let qxdp_engine::Shard { receiver, sender } = qxdp_engine::Shard::new(setup);
            Shard {
                frame_counts: Mutex::new([receiver.count_frames(), sender.count_frames()]),
                receiver: Mutex::new(receiver),
                sender: Mutex::new(sender),
                has_queues: shard < receiving_shards,
                refusals: Refusals::new(counters.clone()),
                counters,
            }
        };
        Self { all: rings.into_iter().enumerate().map(shard).collect(), sending, epoch }
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    /// Runs `work` on a receiver, and then delivers what it has for the sockets of other shards.
    #[inline]
    pub(crate) fn with_receiver<T>(
        &self,
        shard: usize,
        work: impl FnOnce(&mut Receiver) -> T,
    ) -> T {
        let mut receiver = lock(&self.all[shard].receiver);
        let outcome = work(&mut receiver);
        while let Some(mut outbox) = receiver.take_outbox() {
            drop(receiver);
            outbox.collect(usize::MAX, |to, datagram| {
                lock(&self.all[to.home].receiver).post(to, datagram);
            });
            receiver = lock(&self.all[shard].receiver);
            receiver.return_outbox(outbox);
        }
        outcome
    }

    /// Whether a ring holds a frame. False while someone is draining them.
    #[inline]
    pub(crate) fn has_frames(&self, shard: usize) -> bool {
        try_lock(&self.all[shard].receiver).is_some_and(|mut receiver| receiver.has_frames())
    }

    /// The shard whose sender the sockets of `home` use.
    pub(crate) fn sender_of(&self, home: usize) -> usize {
        home.checked_rem(self.sending).unwrap_or(home)
    }

    #[inline]
    pub(crate) fn sender(&self, shard: usize) -> MutexGuard<'_, Sender> {
        lock(&self.all[shard].sender)
    }

    /// Whether frames or senders wait for a ring.
    pub(crate) fn has_work(&self) -> bool {
        (0..self.sending).any(|shard| self.sender(shard).has_work())
    }

    /// Waits for no lock of the packet path, so that a tap may call it.
    pub(crate) fn count_frames(&self) -> impl Iterator<Item = FrameCount> {
        self.all.iter().flat_map(|shard| {
            let receiver = try_lock(&shard.receiver).map(|receiver| receiver.count_frames());
            let sender = try_lock(&shard.sender).map(|sender| sender.count_frames());
            let known = &mut *lock(&shard.frame_counts);
            *known = [receiver.unwrap_or(known[0]), sender.unwrap_or(known[1])];
            *known
        })
    }
}

impl qxdp_device::Shards for Shards {
    fn tell(&self, shard: Option<usize>, message: &Message) {
        for shard in shard.map_or(0..self.sending, |shard| shard..shard + 1) {
            self.sender(shard).tell(message, self.now());
        }
    }

    fn try_with_queue(
        &self,
        shard: usize,
        index: usize,
        work: &mut dyn FnMut(&mut GatedRx),
    ) -> bool {
        let receiver = try_lock(&self.all[shard].receiver);
        receiver.map(|mut receiver| work(&mut receiver.queues()[index])).is_some()
    }

    fn service_senders(&self) {
        for shard in 0..self.sending {
            self.sender(shard).service(self.now());
        }
        self.count_frames().for_each(drop);
    }

    fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for Shard { counters, .. } in &self.all {
            traffic.xdp += counters.rx_xdp_packets.get() + counters.tx_xdp_packets.get();
            traffic.kernel += counters.rx_kernel_packets.get() + counters.tx_kernel_packets.get();
        }
        traffic
    }
}
