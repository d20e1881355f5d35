//! What the stacks of one port share: who has which connection, and a mailbox for each.
//!
//! A connection stays with the worker that got its SYN. Its later segments can reach another, when
//! the NIC's hash changes, a bond fails over, a worker joins, or they come through the kernel.

use std::{
    hash::BuildHasher,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Waker,
};

use foldhash::{HashMap, fast::RandomState};
use qxdp_udp::internal::{DatagramQueue, lock};

use crate::addresses::{FourTuple, Path};

/// The connections are spread over this many maps, so that workers seldom want the same lock.
const OWNER_MAPS: usize = 256;
const MAX_MAILBOX_BYTES: usize = 4 << 20;

pub(crate) struct Directory {
    /// The worker of each connection. There are no maps if there is only one worker.
    owners: Box<[Mutex<HashMap<FourTuple, usize>>]>,
    hasher: RandomState,
    workers: Box<[Worker]>,
    /// The workers that have a stack, in the order that they started.
    running: Mutex<Vec<usize>>,
    /// Until this time, an ACK at any worker may redeem a cookie that another has issued.
    cookies_until: AtomicU64,
}

/// A segment from a worker's mailbox.
pub(crate) struct QueuedSegment {
    pub(crate) path: Path,
    pub(crate) bytes: Box<[u8]>,
    /// No worker has passed the segment on yet. One hop at most keeps it from going round in circles.
    pub(crate) may_hand_over: bool,
}

impl Directory {
    pub(crate) fn new(workers: usize) -> Self {
        let maps = if workers > 1 { OWNER_MAPS } else { 0 };
        Self {
            owners: (0..maps).map(|_| Mutex::default()).collect(),
            hasher: RandomState::default(),
            workers: (0..workers).map(|_| Worker::default()).collect(),
            running: Mutex::default(),
            cookies_until: AtomicU64::new(0),
        }
    }

    /// Records that a worker has a stack. False if it has one already, or there is no such worker.
    pub(crate) fn join(&self, worker: usize) -> bool {
        let mut running = lock(&self.running);
        let may_join = worker < self.workers.len() && !running.contains(&worker);
        if may_join {
            running.push(worker);
            self.workers[running[0]].reads_companion.store(true, Ordering::Relaxed);
        }
        may_join
    }

    /// Records that a worker's stack has ended, and has the oldest other worker read the companion.
    pub(crate) fn leave(&self, worker: usize) {
        let mut running = lock(&self.running);
        running.retain(|&other| other != worker);
        self.workers[worker].reads_companion.store(false, Ordering::Relaxed);
        *lock(&self.workers[worker].mailbox) = Mailbox::default();
        if let Some(first) = running.first().map(|&first| &self.workers[first]) {
            first.reads_companion.store(true, Ordering::Relaxed);
            if let Some(waker) = &lock(&first.mailbox).waker {
                waker.wake_by_ref();
            }
        }
    }

    /// Whether this worker reads the raw sockets. Only one does, so that segments keep their order.
    pub(crate) fn reads_companion(&self, worker: usize) -> bool {
        self.workers[worker].reads_companion.load(Ordering::Relaxed)
    }

    pub(crate) fn set_listening(&self, worker: usize, is_listening: bool) {
        self.workers[worker].is_listening.store(is_listening, Ordering::Relaxed);
    }

    pub(crate) fn record(&self, tuple: FourTuple, worker: usize) {
        if let Some(owners) = self.owners_of(&tuple) {
            lock(owners).insert(tuple, worker);
        }
    }

    /// Forgets a connection, unless another worker has since got one with the same addresses.
    pub(crate) fn erase(&self, tuple: &FourTuple, worker: usize) {
        if let Some(mut owners) = self.owners_of(tuple).map(lock)
            && owners.get(tuple) == Some(&worker)
        {
            owners.remove(tuple);
        }
    }

    /// The worker that should have a segment for which `worker` has no connection.
    ///
    /// That is the connection's owner or, for a new connection, a worker that listens. `None` means
    /// that `worker` should deal with the segment itself.
    pub(crate) fn other_worker(&self, tuple: &FourTuple, worker: usize) -> Option<usize> {
        if let Some(&owner) = lock(self.owners_of(tuple)?).get(tuple) {
            return (owner != worker).then_some(owner);
        }
        let listens = |index: usize| self.workers[index].is_listening.load(Ordering::Relaxed);
        if listens(worker) {
            return None;
        }
        (0..self.workers.len()).find(|&other| other != worker && listens(other))
    }

    /// Copies a segment to a worker's mailbox. False if the mailbox is full.
    pub(crate) fn enqueue(
        &self,
        worker: usize,
        path: Path,
        bytes: &[u8],
        may_hand_over: bool,
    ) -> bool {
        let mailbox = &mut *lock(&self.workers[worker].mailbox);
        if !mailbox.segments.push((path, may_hand_over), bytes) {
            return false;
        }
        // A driver sleeps only on an empty mailbox, so only the first segment needs to wake it.
        if mailbox.segments.len() == 1
            && let Some(waker) = &mailbox.waker
        {
            waker.wake_by_ref();
        }
        true
    }

    /// Takes the oldest segment from a mailbox. If there is none, `waker` is woken for the next.
    pub(crate) fn dequeue(&self, worker: usize, waker: &Waker) -> Option<QueuedSegment> {
        let mailbox = &mut *lock(&self.workers[worker].mailbox);
        mailbox.waker.get_or_insert_with(|| waker.clone()).clone_from(waker);
        let ((path, may_hand_over), bytes) = mailbox.segments.pop()?;
        // The stack may pass the segment to another mailbox, so this lock cannot be held for it.
        Some(QueuedSegment { path, bytes: bytes.into(), may_hand_over })
    }

    pub(crate) fn expect_cookies_until(&self, time: u64) {
        self.cookies_until.fetch_max(time, Ordering::Relaxed);
    }

    pub(crate) fn expects_cookies(&self, now: u64) -> bool {
        now < self.cookies_until.load(Ordering::Relaxed)
    }

    fn owners_of(&self, tuple: &FourTuple) -> Option<&Mutex<HashMap<FourTuple, usize>>> {
        if self.owners.is_empty() {
            return None;
        }
        Some(&self.owners[self.hasher.hash_one(tuple) as usize % OWNER_MAPS])
    }
}

/// The alignment keeps two workers from sharing a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Worker {
    mailbox: Mutex<Mailbox>,
    is_listening: AtomicBool,
    reads_companion: AtomicBool,
}

#[derive(Default)]
struct Mailbox {
    /// Each with its path, and whether it may be handed over.
    segments: DatagramQueue<(Path, bool), MAX_MAILBOX_BYTES>,
    /// Wakes the worker's driver.
    waker: Option<Waker>,
}
