//! What the stacks of one port share: who has which connection, and a mailbox for each.
//!
//! A connection stays with the worker that got its SYN. Its later segments can reach another, when
//! the NIC's hash changes, a bond fails over, a worker joins, or they come through the kernel.

use std::{
    collections::VecDeque,
    hash::BuildHasher,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Waker,
};

use foldhash::{HashMap, fast::RandomState};
use qxdp_udp::internal::lock;

use crate::ends::{Ends, Path};

/// So many maps, that workers seldom want the same one.
const SHARDS: usize = 256;
/// The most bytes and segments in one mailbox.
const MAX_BYTES: usize = 4 << 20;
const MAX_LETTERS: usize = 4096;

pub(crate) struct Directory {
    /// Empty if there is only one worker.
    owners: Box<[Mutex<HashMap<Ends, usize>>]>,
    hasher: RandomState,
    workers: Box<[Worker]>,
    /// Those that are running, in the order that they started.
    running: Mutex<Vec<usize>>,
    cookies_until: AtomicU64,
}

#[derive(Default)]
#[repr(align(128))]
struct Worker {
    mailbox: Mutex<Mailbox>,
    is_listening: AtomicBool,
    reads_companion: AtomicBool,
}

#[derive(Default)]
struct Mailbox {
    letters: VecDeque<Letter>,
    bytes: usize,
    waker: Option<Waker>,
}

/// A copy of a segment.
pub(crate) struct Letter {
    pub(crate) path: Path,
    pub(crate) bytes: Box<[u8]>,
    /// No worker has passed it on yet.
    pub(crate) may_hand_over: bool,
}

impl Directory {
    pub(crate) fn new(workers: usize) -> Self {
        Self {
            owners: (0..if workers > 1 { SHARDS } else { 0 }).map(|_| Mutex::default()).collect(),
            hasher: RandomState::default(),
            workers: (0..workers).map(|_| Worker::default()).collect(),
            running: Mutex::default(),
            cookies_until: AtomicU64::new(0),
        }
    }

    /// False if the worker is running already, or there is no such worker.
    pub(crate) fn join(&self, worker: usize) -> bool {
        let mut running = lock(&self.running);
        let may_join = worker < self.workers.len() && !running.contains(&worker);
        if may_join {
            running.push(worker);
            self.workers[running[0]].reads_companion.store(true, Ordering::Relaxed);
        }
        may_join
    }

    pub(crate) fn leave(&self, worker: usize) {
        let mut running = lock(&self.running);
        running.retain(|&other| other != worker);
        self.workers[worker].reads_companion.store(false, Ordering::Relaxed);
        *lock(&self.workers[worker].mailbox) = Mailbox::default();
        if let Some(first) = running.first().map(|&first| &self.workers[first]) {
            first.reads_companion.store(true, Ordering::Relaxed);
            lock(&first.mailbox).waker.iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Only one worker does, so that segments keep their order.
    pub(crate) fn reads_companion(&self, worker: usize) -> bool {
        self.workers[worker].reads_companion.load(Ordering::Relaxed)
    }

    pub(crate) fn set_listening(&self, worker: usize, is_listening: bool) {
        self.workers[worker].is_listening.store(is_listening, Ordering::Relaxed);
    }

    pub(crate) fn record(&self, ends: Ends, worker: usize) {
        if let Some(owners) = self.owners_of(&ends) {
            lock(owners).insert(ends, worker);
        }
    }

    pub(crate) fn erase(&self, ends: &Ends, worker: usize) {
        if let Some(mut owners) = self.owners_of(ends).map(lock)
            && owners.get(ends) == Some(&worker)
        {
            owners.remove(ends);
        }
    }

    /// Who should have a segment that `worker` has no connection for, if that is another.
    pub(crate) fn other_worker(&self, ends: &Ends, worker: usize) -> Option<usize> {
        let owner = lock(self.owners_of(ends)?).get(ends).copied();
        let listens = |&index: &usize| self.workers[index].is_listening.load(Ordering::Relaxed);
        let listener = || [worker].into_iter().chain(0..self.workers.len()).find(listens);
        owner.or_else(listener).filter(|&other| other != worker)
    }

    /// False if the mailbox is full.
    pub(crate) fn post(
        &self,
        worker: usize,
        path: Path,
        bytes: &[u8],
        may_hand_over: bool,
    ) -> bool {
        let mailbox = &mut *lock(&self.workers[worker].mailbox);
        if mailbox.letters.len() >= MAX_LETTERS || mailbox.bytes + bytes.len() > MAX_BYTES {
            return false;
        }
        mailbox.bytes += bytes.len();
        mailbox.letters.push_back(Letter { path, bytes: bytes.into(), may_hand_over });
        if let (1, Some(waker)) = (mailbox.letters.len(), &mailbox.waker) {
            waker.wake_by_ref();
        }
        true
    }

    /// The oldest letter. If there is none, `waker` is woken for the next.
    pub(crate) fn collect(&self, worker: usize, waker: &Waker) -> Option<Letter> {
        let mailbox = &mut *lock(&self.workers[worker].mailbox);
        mailbox.waker.get_or_insert_with(|| waker.clone()).clone_from(waker);
        mailbox.letters.pop_front().inspect(|letter| mailbox.bytes -= letter.bytes.len())
    }

    pub(crate) fn expect_cookies_until(&self, time: u64) {
        self.cookies_until.fetch_max(time, Ordering::Relaxed);
    }

    pub(crate) fn expects_cookies(&self, now: u64) -> bool {
        now < self.cookies_until.load(Ordering::Relaxed)
    }

    fn owners_of(&self, ends: &Ends) -> Option<&Mutex<HashMap<Ends, usize>>> {
        let index = || self.hasher.hash_one(ends) as usize % SHARDS;
        (!self.owners.is_empty()).then(|| &self.owners[index()])
    }
}
