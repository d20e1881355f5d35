//! Carries the reason for a refusal from `try_send` to the sender that the same task polls next.
//!
//! quinn tries a transmit on the socket, and then waits on a poller that is not told what failed.
//! Yet only that connection must be held back, and until its own turn.

use std::{
    hash::BuildHasher,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use foldhash::{HashMap, fast::FixedState};
use qxdp_base::lock;
use qxdp_engine::{Counters, Demand, Fence, Nanos, SECOND, SocketId};

/// A refusal that nobody has claimed for so long was of a transmit that its sender gave up.
const PATIENCE: Nanos = SECOND;
/// With so many unclaimed, all are given up at once.
const MAX_PENDING: usize = 4096;

/// What a sender is waiting for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum BlockedReason {
    /// Its turn at the ring, or under the rate cap.
    Turn(Demand),
    /// The frames that must leave before it renews its flow's lease.
    Fence(Fence),
    /// Room in the companion, after this many of its signals.
    Companion(u64),
}

pub(crate) struct Refusals {
    pending: Mutex<HashMap<(SocketId, u64), Refusal>>,
    /// Spares everyone the lock while `pending` is empty. Each task sees its own writes.
    any: AtomicBool,
    counters: Arc<Counters>,
}

struct Refusal {
    reason: BlockedReason,
    datagrams: usize,
    at: Nanos,
}

impl Refusals {
    pub(crate) fn new(counters: Arc<Counters>) -> Self {
        Self { pending: Mutex::default(), any: AtomicBool::new(false), counters }
    }

    #[cold]
    pub(crate) fn record(
        &self,
        socket: SocketId,
        reason: BlockedReason,
        datagrams: usize,
        at: Nanos,
    ) {
        if lock(&self.pending).len() >= MAX_PENDING {
            self.expire(Nanos::MAX);
        }
        let mut pending = lock(&self.pending);
        pending.insert((socket, current_task()), Refusal { reason, datagrams, at });
        self.any.store(true, Ordering::Relaxed);
    }

    /// Takes this task's refusal, which it is going to wait out.
    #[inline]
    pub(crate) fn claim(&self, socket: SocketId) -> Option<BlockedReason> {
        self.take(socket).map(|refusal| refusal.reason)
    }

    /// Counts this task's refusal as dropped, since the task has gone on without waiting.
    #[inline]
    pub(crate) fn abandon(&self, socket: SocketId) {
        if let Some(refusal) = self.take(socket) {
            self.counters.tx_dropped_blocked.add(refusal.datagrams);
        }
    }

    /// Counts the refusals that have waited too long as dropped.
    pub(crate) fn expire(&self, now: Nanos) {
        let mut pending = lock(&self.pending);
        let expired = pending.extract_if(|_, refusal| now >= refusal.at + PATIENCE);
        self.counters.tx_dropped_blocked.add(expired.map(|(_, refusal)| refusal.datagrams).sum());
        self.any.store(!pending.is_empty(), Ordering::Relaxed);
    }

    #[inline]
    fn take(&self, socket: SocketId) -> Option<Refusal> {
        if !self.any.load(Ordering::Relaxed) {
            return None;
        }
        let mut pending = lock(&self.pending);
        let refusal = pending.remove(&(socket, current_task()));
        self.any.store(!pending.is_empty(), Ordering::Relaxed);
        refusal
    }
}

/// Names the tokio task that is running, or outside any task the thread.
pub(crate) fn current_task() -> u64 {
    let task = tokio::task::try_id().ok_or_else(|| thread::current().id());
    FixedState::default().hash_one(task)
}
