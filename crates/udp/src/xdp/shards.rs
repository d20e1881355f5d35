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
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    task::Waker,
    time::Instant,
};

use qxdp_base::{lock, try_lock};
use qxdp_device::Traffic;
use qxdp_engine::{
    Counters, FrameCount, GatedRx, Member, Nanos, NicId, Receiver, Sender, Setup, SocketId,
};

use crate::xdp::refusals::Refusals;

/// One shard for each worker.
pub(crate) struct Shards {
    pub(crate) all: Box<[Shard]>,
    epoch: Instant,
}

#[repr(align(128))]
pub(crate) struct Shard {
    receiver: Mutex<Receiver>,
    sender: Mutex<Sender>,
    has_queues: AtomicBool,
    /// The shard whose sender this one's sockets use. Where a NIC has fewer queues than there are
    /// workers, they share its rings.
    sends_by: AtomicUsize,
    pub(crate) counters: Arc<Counters>,
    pub(crate) refusals: Refusals,
    /// As of the last time that the receiver, and the sender, was free to be counted.
    frame_counts: Mutex<[FrameCount; 2]>,
}

impl Shard {
    #[inline]
    pub(crate) fn has_queues(&self) -> bool {
        self.has_queues.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn sends_by(&self) -> usize {
        self.sends_by.load(Ordering::Relaxed)
    }
}

impl Shards {
    /// Shards without rings. `setup` gives what they have in common.
    pub(crate) fn new(count: usize, epoch: Instant, setup: impl Fn() -> Setup) -> Self {
        let shard = |shard| {
            let setup = Setup { shard, ..setup() };
            let counters = setup.counters.clone();
            let qxdp_engine::Shard { receiver, sender } = qxdp_engine::Shard::new(setup);
            Shard {
                frame_counts: Mutex::default(),
                receiver: Mutex::new(receiver),
                sender: Mutex::new(sender),
                has_queues: AtomicBool::new(false),
                sends_by: AtomicUsize::new(shard),
                refusals: Refusals::new(counters.clone()),
                counters,
            }
        };
        Self { all: (0..count).map(shard).collect(), epoch }
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    pub(crate) fn new_socket_id() -> SocketId {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        NEXT_ID.fetch_add(1, Ordering::Relaxed)
    }

    /// Tells every receiver of a socket, or of a change to its claim.
    pub(crate) fn join(&self, member: &Member, waker: &Waker) {
        // Its home comes first, so that the inbox is there for what the others send.
        let home = member.addressee.home;
        for shard in [home].into_iter().chain((0..self.all.len()).filter(|&shard| shard != home)) {
            self.with_receiver(shard, |receiver| receiver.join(member, waker));
        }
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
            outbox.forward(|to, datagram, follows| {
                lock(&self.all[to.home].receiver).post(to, datagram, follows);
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

    /// Runs `work` on a queue's ring. False if someone is draining the shard.
    pub(crate) fn try_with_ring(
        &self,
        shard: usize,
        (nic, number): (NicId, u32),
        work: impl FnOnce(&mut GatedRx),
    ) -> bool {
        let receiver = try_lock(&self.all[shard].receiver);
        receiver.map(|mut receiver| receiver.ring(nic, number).map(work)).is_some()
    }

    /// The sender that the sockets of `home` use.
    #[inline]
    pub(crate) fn sender_for(&self, home: usize) -> MutexGuard<'_, Sender> {
        loop {
            let shard = self.all[home].sends_by();
            let sender = self.sender(shard);
            // Nobody may start to wait on a sender that `rearrange` has finished with.
            if self.all[home].sends_by() == shard {
                return sender;
            }
        }
    }

    #[inline]
    pub(crate) fn sender(&self, shard: usize) -> MutexGuard<'_, Sender> {
        lock(&self.all[shard].sender)
    }

    /// The first so many shards have queues, and the first so many have transmit rings.
    pub(crate) fn rearrange(&self, receiving: usize, sending: usize) {
        for (at, shard) in self.all.iter().enumerate() {
            shard.has_queues.store(at < receiving, Ordering::Relaxed);
            shard.sends_by.store(at.checked_rem(sending).unwrap_or(at), Ordering::Relaxed);
        }
        for at in 0..self.all.len() {
            self.with_receiver(at, |receiver| receiver.set_receiving_shards(receiving));
            self.sender(at).dismiss_all();
        }
        self.service_senders();
    }

    pub(crate) fn service_senders(&self) {
        for shard in 0..self.all.len() {
            self.sender(shard).service(self.now());
        }
        self.count_frames().for_each(drop);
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

    pub(crate) fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for Shard { counters, .. } in &self.all {
            traffic.inbound.xdp += counters.rx_xdp_packets.get();
            traffic.inbound.kernel += counters.rx_kernel_packets.get();
            traffic.outbound.xdp += counters.tx_xdp_packets.get();
            traffic.outbound.kernel += counters.tx_kernel_packets.get();
        }
        traffic
    }
}
