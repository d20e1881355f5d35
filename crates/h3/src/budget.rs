//! Shares out the memory and the descriptors of responses, so that no client can take them all.
//!
//! Each connection has an [`Account`], and holds its part as [`Charge`]s. A connection that asks
//! for little may draw on the last of the budget, and one that asks for much may not. When either
//! resource runs short, the connections whose readers have stalled longest are evicted.

mod charge;
mod place;

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Mutex as AsyncMutex, Notify, Semaphore};

use crate::lock;
pub(crate) use charge::Charge;
pub(crate) use place::Place;

/// A reader that has made no progress for this long may be evicted.
const STALL: Duration = Duration::from_secs(2);
/// A connection makes progress by taking this much for each response that it has open.
const PROGRESS: usize = 1 << 10;
/// The least time between two searches of all accounts.
const SEARCH_PERIOD: Duration = Duration::from_millis(100);
/// Threads that wait for the disk, and those of them that read a folder.
const DISK_THREADS: usize = 32;
const LISTING_THREADS: usize = 2;
/// The most of them that connections with many responses get, so that others find one free.
const GREEDY_THREADS: usize = 24;
/// The bounds of a connection's unacknowledged data.
pub(crate) const MIN_WINDOW: u64 = 64 << 10;
const MAX_WINDOW: u64 = 16 << 20;

/// How full, in eighths, the memory and the descriptors may get.
#[derive(Clone, Copy)]
struct Ceiling {
    memory: usize,
    descriptors: usize,
}

impl Ceiling {
    /// Above this, a connection with many responses gets no more, and its asking starts eviction.
    const PRESSURE: Self = Self { memory: 4, descriptors: 6 };
    /// Eviction ends below this.
    const RELIEF: Self = Self { memory: 3, descriptors: 5 };
    /// For a connection's first few responses, and for more data for one that holds much.
    const MODEST: Self = Self { memory: 6, descriptors: 7 };
    /// For a connection's only response. The rest of the memory is for chunks, which come back.
    const FIRST: Self = Self { memory: 7, descriptors: 8 };
    const FULL: Self = Self { memory: 8, descriptors: 8 };
}

pub(crate) struct Pool {
    pub(crate) limit: usize,
    used: AtomicUsize,
}

impl Pool {
    fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    fn level(&self, eighths: usize) -> usize {
        self.limit / 8 * eighths
    }

    fn try_take(&self, amount: usize, eighths: usize) -> bool {
        let take = |used: usize| Some(used + amount).filter(|&used| used <= self.level(eighths));
        amount == 0 || self.used.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    fn give_back(&self, amount: usize) {
        if amount > 0 {
            self.used.fetch_sub(amount, Relaxed);
        }
    }
}

pub(crate) struct Budget {
    pub(crate) memory: Pool,
    pub(crate) descriptors: Pool,
    pub(crate) evictions: AtomicU64,
    /// Accounts with a response under way.
    busy: AtomicUsize,
    /// By address.
    accounts: Mutex<HashMap<usize, Weak<Account>>>,
    stalled: Mutex<Stalled>,
    disk: Arc<Semaphore>,
    greedy: Semaphore,
    listings: Arc<Semaphore>,
    epoch: Instant,
}

/// The result of the latest search.
#[derive(Default)]
struct Stalled {
    found_at: Option<Instant>,
    /// The longest stalled comes last.
    accounts: Vec<Weak<Account>>,
}

impl Budget {
    pub(crate) fn new(memory: usize) -> Self {
        let limit = getrlimit(Resource::Nofile).current.map_or(1 << 20, |limit| limit as usize);
        // The rest of the process needs some, and finding a file takes up to three for a moment.
        let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        let spare = open + 3 * DISK_THREADS + limit / 16;
        Self::with_limits(memory, limit.saturating_sub(spare).max(limit / 4).max(8))
    }

    fn with_limits(memory: usize, descriptors: usize) -> Self {
        Self {
            memory: Pool::new(memory),
            descriptors: Pool::new(descriptors),
            evictions: AtomicU64::new(0),
            busy: AtomicUsize::new(0),
            accounts: Mutex::default(),
            stalled: Mutex::default(),
            disk: Arc::new(Semaphore::new(DISK_THREADS)),
            greedy: Semaphore::new(GREEDY_THREADS),
            listings: Arc::new(Semaphore::new(LISTING_THREADS)),
            epoch: Instant::now(),
        }
    }

    /// As TCP does, buffer twice what the network holds. Once memory is short, only a fair share.
    pub(crate) fn send_window(&self, in_use: u64) -> u64 {
        let share = match self.memory.used() > self.memory.level(5) {
            true => (self.memory.level(4) / self.busy.load(Relaxed).max(1)) as u64,
            false => MAX_WINDOW,
        };
        in_use.saturating_mul(2).min(share).clamp(MIN_WINDOW, MAX_WINDOW)
    }

    fn is_short_of_memory(&self) -> bool {
        self.memory.used() > self.memory.level(Ceiling::RELIEF.memory)
    }

    /// Evicts the connection whose responses have stalled longest, and says whether there was one.
    pub(crate) fn evict_one(&self) -> bool {
        let mut stalled = lock(&self.stalled);
        self.search(&mut stalled);
        let mut accounts =
            std::iter::from_fn(|| stalled.accounts.pop()).filter_map(|account| account.upgrade());
        let found = accounts.find(|account| account.responses() > 0 && self.may_evict(account));
        found.inspect(|account| account.evict()).is_some()
    }

    fn try_take(&self, memory: usize, descriptors: usize, ceiling: Ceiling) -> bool {
        let mut taken = self.memory.try_take(memory, ceiling.memory);
        if taken && !self.descriptors.try_take(descriptors, ceiling.descriptors) {
            self.memory.give_back(memory);
            taken = false;
        }
        let over = |pool: &Pool, eighths| pool.used() > pool.level(eighths);
        // Under loss an honest reader can stall too, so memory that nobody lacks evicts nobody.
        if !taken
            || over(&self.memory, Ceiling::MODEST.memory)
            || over(&self.descriptors, Ceiling::PRESSURE.descriptors)
        {
            self.relieve();
        }
        taken
    }

    /// Evicts stalled connections until both resources are well below their limits.
    #[cold]
    fn relieve(&self) {
        let Ok(mut stalled) = self.stalled.try_lock() else {
            return;
        };
        let Some((mut memory, mut descriptors)) = self.search(&mut stalled) else {
            return;
        };
        for account in stalled.accounts.iter().rev().filter_map(Weak::upgrade) {
            let held = account.holdings();
            if memory > self.memory.level(Ceiling::RELIEF.memory) && held.0 > 0
                || descriptors > self.descriptors.level(Ceiling::RELIEF.descriptors) && held.1 > 0
            {
                account.evict();
                memory = memory.saturating_sub(held.0);
                descriptors = descriptors.saturating_sub(held.1);
            }
        }
    }

    /// Lists the stalled accounts again, unless that was just done. Returns the memory and the
    /// descriptors that will still be held once those already evicted have gone.
    fn search(&self, stalled: &mut Stalled) -> Option<(usize, usize)> {
        if stalled.found_at.is_some_and(|at| at.elapsed() < SEARCH_PERIOD) {
            return None;
        }
        stalled.found_at = Some(Instant::now());
        // The last reference to an account must not go while the map is locked.
        let mut accounts: Vec<_> =
            lock(&self.accounts).values().filter_map(Weak::upgrade).collect();
        accounts.retain(|account| !account.is_evicted());
        let held = accounts.iter().map(|account| account.holdings());
        let held = held.fold((0, 0), |sum, held| (sum.0 + held.0, sum.1 + held.1));
        accounts.retain(|account| self.may_evict(account));
        accounts.sort_by_cached_key(|account| std::cmp::Reverse(account.progressed_at()));
        stalled.accounts = accounts.iter().map(Arc::downgrade).collect();
        Some(held)
    }

    fn may_evict(&self, account: &Account) -> bool {
        !account.is_evicted()
            && !account.waits_for_us()
            && self.epoch.elapsed() >= account.progressed_at() + STALL
    }
}

/// One connection's part of the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    responses: AtomicUsize,
    memory: AtomicUsize,
    descriptors: AtomicUsize,
    /// Chunks that the transport holds.
    chunks: AtomicUsize,
    /// Responses that wait for memory or for the disk.
    delayed: AtomicUsize,
    /// The memory of the requests that wait for a place.
    waiting: AtomicUsize,
    /// Milliseconds since the budget's epoch.
    progressed_at: AtomicU64,
    /// The bytes taken since then.
    taken: AtomicUsize,
    evicted: AtomicBool,
    eviction: Notify,
    /// Only one of its requests waits for a place at a time, and only one reads a folder.
    admission: AsyncMutex<()>,
    listing: AsyncMutex<()>,
}

impl Account {
    pub(crate) fn open(budget: &Arc<Budget>) -> Arc<Self> {
        let account = Arc::new(Self {
            budget: budget.clone(),
            responses: AtomicUsize::new(0),
            memory: AtomicUsize::new(0),
            descriptors: AtomicUsize::new(0),
            chunks: AtomicUsize::new(0),
            delayed: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
            progressed_at: AtomicU64::new(0),
            taken: AtomicUsize::new(0),
            evicted: AtomicBool::new(false),
            eviction: Notify::new(),
            admission: AsyncMutex::new(()),
            listing: AsyncMutex::new(()),
        });
        account.note_progress();
        lock(&budget.accounts).insert(Arc::as_ptr(&account).addr(), Arc::downgrade(&account));
        account
    }

    /// Records that the reader has made room for so many bytes.
    pub(crate) fn note_taken(&self, bytes: usize) {
        if self.taken.fetch_add(bytes, Relaxed) + bytes >= PROGRESS * self.responses() {
            self.note_progress();
        }
    }

    pub(crate) fn responses(&self) -> usize {
        self.responses.load(Relaxed)
    }

    /// The time since it last made progress, or began or ended its responses.
    fn quiet_for(&self) -> Duration {
        self.budget.epoch.elapsed().saturating_sub(self.progressed_at())
    }

    /// Ends once there has been no response, and no request that waits, for `time`.
    pub(crate) async fn idle(&self, time: Duration) {
        loop {
            let is_busy = self.responses() > 0 || self.waiting.load(Relaxed) > 0;
            let quiet = if is_busy { Duration::ZERO } else { self.quiet_for() };
            match time.checked_sub(quiet) {
                Some(left) => tokio::time::sleep(left.max(Duration::from_millis(10))).await,
                None => return,
            }
        }
    }

    /// Ends when the connection must be closed, to make room for others.
    pub(crate) async fn evicted(&self) {
        if !self.is_evicted() {
            self.eviction.notified().await;
        }
    }

    fn evict(&self) {
        if !self.evicted.swap(true, Relaxed) {
            self.budget.evictions.fetch_add(1, Relaxed);
            self.eviction.notify_one();
        }
    }

    fn is_evicted(&self) -> bool {
        self.evicted.load(Relaxed)
    }

    /// Its memory and its descriptors.
    fn holdings(&self) -> (usize, usize) {
        (self.memory.load(Relaxed), self.descriptors.load(Relaxed))
    }

    fn progressed_at(&self) -> Duration {
        Duration::from_millis(self.progressed_at.load(Relaxed))
    }

    fn set_progressed_at(&self, time: Duration) {
        self.progressed_at.store(time.as_millis() as u64, Relaxed);
        self.taken.store(0, Relaxed);
    }

    /// Whether every response is delayed by us, with nothing left for the reader to take.
    fn waits_for_us(&self) -> bool {
        self.chunks.load(Relaxed) == 0 && self.delayed.load(Relaxed) >= self.responses().max(1)
    }

    fn note_progress(&self) {
        self.set_progressed_at(self.budget.epoch.elapsed());
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        lock(&self.budget.accounts).remove(&std::ptr::from_ref(self).addr());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: usize = 1000;

    /// Room for 80 responses, and a clock that can be moved on.
    fn budget(memory: usize, descriptors: usize) -> Arc<Budget> {
        let epoch = Instant::now() - 100 * STALL;
        Arc::new(Budget { epoch, ..Budget::with_limits(memory * UNIT, descriptors) })
    }

    fn fill(account: &Arc<Account>) -> Vec<Charge> {
        std::iter::from_fn(|| account.try_admit(UNIT)).collect()
    }

    #[test]
    fn a_greedy_connection_leaves_room_for_modest_ones_and_all_comes_back() {
        for (memory, descriptors, greedy_gets, all_get) in [(80, 8000, 40, 70), (8000, 80, 60, 80)]
        {
            let budget = budget(memory, descriptors);
            let mut charges = fill(&Account::open(&budget));
            assert_eq!(charges.len(), greedy_gets);
            for _ in 0..100 {
                charges.extend(fill(&Account::open(&budget)));
            }
            assert_eq!((charges.len(), budget.evictions.load(Relaxed)), (all_get, 0));
            drop(charges);
            assert_eq!(
                (budget.memory.used(), budget.descriptors.used(), budget.busy.load(Relaxed)),
                (0, 0, 0)
            );
            assert!(lock(&budget.accounts).is_empty());
        }
    }

    #[tokio::test]
    async fn waiting_for_the_disk_is_no_stall() {
        let budget = budget(80, 8000);
        let account = Account::open(&budget);
        let _response = account.try_admit(UNIT).unwrap();
        account.set_progressed_at(Duration::ZERO);
        let searcher = budget.clone();
        assert!(!account.on_disk(move || Ok(searcher.evict_one())).await.unwrap());
        assert!(account.quiet_for() < STALL);
    }

    #[tokio::test]
    async fn a_modest_connection_does_not_queue_for_the_disk_behind_a_greedy_one() {
        let budget = budget(8000, 8000);
        let (greedy, modest) = (Account::open(&budget), Account::open(&budget));
        let (_responses, closed) = (fill(&greedy), Arc::new(Semaphore::new(0)));
        for _ in 0..100 {
            let (greedy, closed) = (greedy.clone(), closed.clone());
            let stuck =
                move || Ok(tokio::runtime::Handle::current().block_on(closed.acquire()).is_ok());
            tokio::spawn(async move { greedy.on_disk(stuck).await });
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
        let served = tokio::time::timeout(STALL, modest.on_disk(|| Ok(()))).await;
        closed.close();
        assert!(served.is_ok());
    }

    #[tokio::test]
    async fn only_so_much_may_wait_for_admission() {
        let budget = budget(80, 8000);
        let account = Account::open(&budget);
        let held = fill(&account);
        let (first, second, ()) = tokio::join!(biased; account.admit(100 << 10), account.admit(100 << 10), async { drop(held) });
        assert_eq!((first.is_some(), second.is_some()), (true, false));
    }

    #[test]
    fn the_longest_stalled_go_first_and_only_as_many_as_needed() {
        let budget = budget(80, 8000);
        let accounts = [3, 30, 0, 20, 10].map(|seconds| {
            let account = Account::open(&budget);
            let charges: Vec<_> = (0..8).map(|_| account.try_admit(UNIT).unwrap()).collect();
            account.set_progressed_at(budget.epoch.elapsed() - Duration::from_secs(seconds));
            (account, charges)
        });
        let evicted = || accounts.each_ref().map(|(account, _)| account.is_evicted());
        let _newcomer = Account::open(&budget).try_admit(UNIT).unwrap();
        assert_eq!(evicted(), [false; 5], "nobody has been refused yet");
        assert!(accounts[2].0.try_admit(UNIT).is_none());
        assert_eq!(evicted(), [false, true, false, true, false]);

        assert_eq!([(); 3].map(|()| budget.evict_one()), [true, true, false]);
        assert_eq!(evicted(), [true, true, false, true, true], "one that makes progress stays");
    }
}
