//! An interface's shards, with each half behind its own lock.
//!
//! # Lock order
//!
//! A thread may take a lock only if it comes later in this list than all that it holds:
//!
//! 1. The [task registry](crate::task::TaskRegistry)'s, or a task's state.
//! 2. A socket's buffer for its companion, and then `reading_shared_socket`.
//! 3. One shard's ingress. It is let go before another shard's is taken.
//! 4. One shard's egress, since a socket may send from inside `recv_in_place`.
//! 5. Leaves, under which nothing is taken: the lists of wakers, the filter, the blocked tasks, a
//!    socket's claim, options and merge state, the frame counts, and the NICs' inventory.
//!
//! A train's lock comes between the last two: senders only try it while they hold an egress.
//!
//! The other locks of `nic` and `host` are never held together with the first four.

mod blocked;

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

pub(crate) use blocked::{BlockedTasks, current_task};
use qxdp_engine::{
    Counters, Egress, FrameCount, GatedRx, Ingress, MILLISECOND, Message, Nanos, NicId, RxQueue,
    ShardConfig, Stats,
};
use qxdp_umem::Tx;

use crate::lock::{lock, try_lock};

/// How long a NIC that is given up may take to send its queued frames.
const LINGER_TIME: Nanos = 200 * MILLISECOND;

/// One shard for each worker.
pub(crate) struct Shards {
    all: Box<[LockedShard]>,
    epoch: Instant,
}

/// The alignment keeps two workers' locks off one cache line.
#[repr(align(128))]
pub(crate) struct LockedShard {
    ingress: Mutex<Ingress>,
    egress: Mutex<Egress>,
    has_queues: AtomicBool,
    /// The shard whose egress this one's sockets use. Where a NIC has fewer queues than there are
    /// workers, the workers share its rings.
    sends_by: AtomicUsize,
    pub(crate) counters: Arc<Counters>,
    pub(crate) blocked_tasks: BlockedTasks,
    /// The ingress's and the egress's, as of the last time that each was free to be counted.
    frame_counts: Mutex<[FrameCount; 2]>,
}

/// One shard's part of a NIC, whose queues are dealt to the shards in turn.
#[derive(Default)]
pub(crate) struct Rings {
    /// Empty if the NIC has fewer queues than there are workers.
    pub(crate) queues: Vec<RxQueue>,
    /// `None` if the NIC has fewer transmit queues than there are workers.
    pub(crate) tx: Option<Tx>,
}

/// The datagrams so far, in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub(crate) inbound: PathCounts,
    pub(crate) outbound: PathCounts,
}

/// Datagrams on each path. Those that took trains by choice count as `xdp`, which was open to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PathCounts {
    pub(crate) xdp: u64,
    pub(crate) kernel: u64,
}

impl Traffic {
    pub(crate) fn total(self) -> PathCounts {
        let Self { inbound, outbound } = self;
        PathCounts { xdp: inbound.xdp + outbound.xdp, kernel: inbound.kernel + outbound.kernel }
    }
}

impl LockedShard {
    #[inline]
    pub(crate) fn has_queues(&self) -> bool {
        self.has_queues.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn sends_by(&self) -> usize {
        self.sends_by.load(Ordering::Relaxed)
    }

    /// Whether a ring holds a frame. False while a socket is draining the rings.
    #[inline]
    pub(crate) fn has_frames(&self) -> bool {
        try_lock(&self.ingress).is_some_and(|mut ingress| ingress.has_frames())
    }

    /// Waits for no lock of the packet path, so that a tap may ask for the stats.
    fn count_frames(&self) -> FrameCount {
        let ingress = try_lock(&self.ingress).map(|ingress| ingress.count_frames());
        let egress = try_lock(&self.egress).map(|egress| egress.count_frames());
        let known = &mut *lock(&self.frame_counts);
        *known = [ingress.unwrap_or(known[0]), egress.unwrap_or(known[1])];
        known.iter().copied().sum()
    }
}

/// What sockets and tasks use.
impl Shards {
    /// Shards without rings, which have `config` in common. All times count from `epoch`.
    pub(crate) fn new(count: usize, config: &ShardConfig, epoch: Instant) -> Self {
        let new_shard = |index| {
            let counters = Arc::<Counters>::default();
            let config = ShardConfig { index, counters: counters.clone(), ..config.clone() };
            let shard = qxdp_engine::Shard::new(&config);
            LockedShard {
                ingress: Mutex::new(shard.ingress),
                egress: Mutex::new(shard.egress),
                has_queues: AtomicBool::new(false),
                sends_by: AtomicUsize::new(index),
                blocked_tasks: BlockedTasks::new(counters.clone()),
                counters,
                frame_counts: Mutex::default(),
            }
        };
        Self { all: (0..count).map(new_shard).collect(), epoch }
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub(crate) fn get(&self, shard: usize) -> &LockedShard {
        &self.all[shard]
    }

    #[inline]
    pub(crate) fn ingress(&self, shard: usize) -> IngressGuard<'_> {
        let mutex = &self.all[shard].ingress;
        IngressGuard { guard: Some(lock(mutex)), mutex, shards: self }
    }

    /// The egress that the sockets of `home` use.
    #[inline]
    pub(crate) fn egress_for(&self, home: usize) -> MutexGuard<'_, Egress> {
        loop {
            let shard = self.all[home].sends_by();
            let egress = lock(&self.all[shard].egress);
            // `rearrange` wakes the waiters of each egress once. A sender that began to wait on its
            // old egress after that would never be woken, so the choice is checked under the lock.
            if self.all[home].sends_by() == shard {
                return egress;
            }
        }
    }

    /// What the shards have counted.
    pub(crate) fn stats(&self) -> Stats {
        let mut total = Stats::default();
        for stats in self.stats_of_each() {
            total += stats;
        }
        total
    }

    pub(crate) fn stats_of_each(&self) -> impl Iterator<Item = Stats> {
        self.all.iter().map(|shard| {
            shard.blocked_tasks.expire(self.now());
            let mut stats = shard.counters.snapshot();
            let frames = shard.count_frames();
            stats.frames = frames.total as u64;
            stats.frames_sending = frames.sending as u64;
            stats.frames_lost = frames.lost as u64;
            stats
        })
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for LockedShard { counters, .. } in &self.all {
            traffic.inbound.xdp += counters.rx_xdp_packets.get();
            traffic.inbound.kernel += counters.rx_kernel_packets.get();
            let chosen = counters.tx_chosen_kernel_packets.get();
            traffic.outbound.xdp += counters.tx_xdp_packets.get() + chosen;
            traffic.outbound.kernel += counters.tx_kernel_packets.get().saturating_sub(chosen);
        }
        traffic
    }
}

/// What the binder and the control thread use.
impl Shards {
    /// Gives each shard its part of a NIC.
    pub(crate) fn add_nic(&self, nic: NicId, name: &str, rings: Vec<Rings>) {
        for (shard, Rings { queues, tx }) in rings.into_iter().enumerate() {
            for queue in queues {
                self.ingress(shard).add_queue(queue);
            }
            if let Some(tx) = tx {
                lock(&self.all[shard].egress).add_ring(nic, name.into(), tx);
            }
        }
    }

    /// Closes a NIC's rings, once they have had a moment to send what they hold.
    pub(crate) fn remove_nic(&self, nic: NicId) {
        // The receive rings come first, since what is on them waits for nothing.
        for shard in 0..self.count() {
            self.ingress(shard).remove_queues(nic);
        }
        let deadline = self.now() + LINGER_TIME;
        loop {
            let mut is_drained = true;
            for shard in &self.all {
                is_drained &= lock(&shard.egress).drain_ring(nic, self.now());
            }
            if is_drained || self.now() >= deadline {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        for shard in &self.all {
            lock(&shard.egress).remove_ring(nic);
        }
    }

    /// Follows a change of the NICs. Shards `0..receiving` have receive queues, and shards
    /// `0..sending` have a transmit ring on every NIC.
    pub(crate) fn rearrange(&self, receiving: usize, sending: usize) {
        for (index, shard) in self.all.iter().enumerate() {
            shard.has_queues.store(index < receiving, Ordering::Relaxed);
            shard.sends_by.store(index.checked_rem(sending).unwrap_or(index), Ordering::Relaxed);
        }
        for (index, shard) in self.all.iter().enumerate() {
            self.ingress(index).set_receiving_shards(receiving);
            lock(&shard.egress).forget_tasks();
        }
        self.service_senders();
    }

    /// Gives a message to one shard, or to all. Even one without a transmit ring may get one later.
    pub(crate) fn tell(&self, shard: Option<usize>, message: &Message) {
        let recipients = shard.map_or(&self.all[..], |shard| &self.all[shard..=shard]);
        for shard in recipients {
            lock(&shard.egress).tell(message, self.now());
        }
    }

    /// Runs `work` on the ring of a NIC's queue. False if a socket is draining the shard.
    pub(crate) fn try_with_ring(
        &self,
        shard: usize,
        nic: NicId,
        number: u32,
        work: impl FnOnce(&mut GatedRx),
    ) -> bool {
        let Some(mut ingress) = try_lock(&self.all[shard].ingress) else {
            return false;
        };
        if let Some(ring) = ingress.ring(nic, number) {
            work(ring);
        }
        true
    }

    /// Services each egress when no socket does: after a link reset, or once its sockets have closed.
    pub(crate) fn service_senders(&self) {
        for shard in &self.all {
            lock(&shard.egress).service(self.now());
            shard.count_frames();
        }
    }
}

/// A locked ingress. Letting go of it delivers what it has for the sockets of other shards.
pub(crate) struct IngressGuard<'a> {
    /// `None` only while this is dropped.
    guard: Option<MutexGuard<'a, Ingress>>,
    mutex: &'a Mutex<Ingress>,
    shards: &'a Shards,
}

impl Deref for IngressGuard<'_> {
    type Target = Ingress;

    #[inline]
    fn deref(&self) -> &Ingress {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for IngressGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Ingress {
        self.guard.as_mut().expect("the lock is held")
    }
}

impl Drop for IngressGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        while let Some(mut outbox) = self.take_outbox() {
            // Two shards may each have datagrams for the other, so neither may wait for the other's
            // lock while it holds its own.
            self.guard = None;
            outbox.forward(|to, datagram, after_renewal| {
                lock(&self.shards.all[to.home].ingress).enqueue(to, datagram, after_renewal);
            });
            self.guard.insert(lock(self.mutex)).return_outbox(outbox);
        }
    }
}
