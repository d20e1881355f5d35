//! Carries what a transmit waits for from `try_send` to the sender that the same task polls next.
//!
//! quinn tries a transmit on the socket, and then waits on a poller that is not told what failed.
//! Yet only that connection must be held back, and only until its own turn. The one thing that both
//! calls have in common is the tokio task, so the reason is kept under the task's ID.

use std::{
    hash::BuildHasher,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use foldhash::{HashMap, fast::FixedState};
use qxdp_engine::{Blocked, Counters, Nanos, SECOND, SocketId};

use crate::lock::lock;

/// A task that has not come back for its entry in this time has given its transmit up.
const EXPIRY_TIME: Nanos = SECOND;
/// Once there are this many entries, all are given up, which bounds the table.
const MAX_ENTRIES: usize = 4096;

pub(crate) struct BlockedTasks {
    entries: Mutex<HashMap<(SocketId, u64), Entry>>,
    /// Spares every transmit the lock while there are no entries. A task looks only for an entry
    /// that it made itself, so relaxed ordering is enough.
    has_entries: AtomicBool,
    counters: Arc<Counters>,
}

struct Entry {
    blocked: Blocked,
    datagrams: usize,
    made_at: Nanos,
}

impl BlockedTasks {
    pub(super) fn new(counters: Arc<Counters>) -> Self {
        Self { entries: Mutex::default(), has_entries: AtomicBool::new(false), counters }
    }

    /// Notes that the current task's transmit was not taken.
    #[cold]
    pub(crate) fn record(&self, socket: SocketId, blocked: Blocked, datagrams: usize, now: Nanos) {
        if lock(&self.entries).len() >= MAX_ENTRIES {
            self.expire(Nanos::MAX);
        }
        let mut entries = lock(&self.entries);
        entries.insert((socket, current_task()), Entry { blocked, datagrams, made_at: now });
        self.has_entries.store(true, Ordering::Relaxed);
    }

    /// Takes what the current task must wait for, now that it is going to.
    #[inline]
    pub(crate) fn claim(&self, socket: SocketId) -> Option<Blocked> {
        self.take(socket).map(|entry| entry.blocked)
    }

    /// Counts the current task's transmit as dropped, since the task has gone on without waiting.
    #[inline]
    pub(crate) fn abandon(&self, socket: SocketId) {
        if let Some(entry) = self.take(socket) {
            self.counters.tx_dropped_blocked.add(entry.datagrams);
        }
    }

    /// Counts the transmits that nobody has come back for as dropped.
    pub(super) fn expire(&self, now: Nanos) {
        let mut entries = lock(&self.entries);
        let expired = entries.extract_if(|_, entry| now >= entry.made_at + EXPIRY_TIME);
        self.counters.tx_dropped_blocked.add(expired.map(|(_, entry)| entry.datagrams).sum());
        self.has_entries.store(!entries.is_empty(), Ordering::Relaxed);
    }

    #[inline]
    fn take(&self, socket: SocketId) -> Option<Entry> {
        if !self.has_entries.load(Ordering::Relaxed) {
            return None;
        }
        let mut entries = lock(&self.entries);
        let entry = entries.remove(&(socket, current_task()));
        self.has_entries.store(!entries.is_empty(), Ordering::Relaxed);
        entry
    }
}

/// Names the tokio task that is running, or outside any task the thread.
pub(crate) fn current_task() -> u64 {
    let task = tokio::task::try_id().ok_or_else(|| thread::current().id());
    FixedState::default().hash_one(task)
}
