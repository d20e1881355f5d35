//! Closing the connections whose readers have stalled longest, to make room for others.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{Account, Amount};
use crate::lock;

/// The least time between two searches, since each visits every account.
const SEARCH_PERIOD: Duration = Duration::from_millis(100);

/// Knows every account, and picks the ones to evict.
#[derive(Default)]
pub(crate) struct Evictor {
    /// The key is the account's address.
    accounts: Mutex<HashMap<usize, Weak<Account>>>,
    candidates: Mutex<Candidates>,
    evictions: AtomicU64,
}

/// The stalled accounts that the latest search found.
#[derive(Default)]
struct Candidates {
    found_at: Option<Instant>,
    /// The account that has stalled longest comes last.
    accounts: Vec<Weak<Account>>,
}

impl Evictor {
    /// The number of connections that have been evicted.
    pub(crate) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// Evicts the connection whose responses have stalled longest, and says whether there was one.
    pub(crate) fn evict_one(&self) -> bool {
        let mut candidates = lock(&self.candidates);
        self.search(&mut candidates);
        while let Some(candidate) = candidates.accounts.pop() {
            // The search may be a little old, and the reader may have made progress since.
            if let Some(account) = candidate.upgrade()
                && (account.activity.responses() > 0 || account.activity.is_lingering())
                && may_evict(&account)
            {
                self.evict(&account);
                return true;
            }
        }
        false
    }

    /// Evicts stalled connections until the others hold no more than `target`.
    #[cold]
    pub(super) fn evict_down_to(&self, target: Amount) {
        // If the lock is taken, another worker is evicting already.
        let Ok(mut candidates) = self.candidates.try_lock() else {
            return;
        };
        let Some(total) = self.search(&mut candidates) else {
            return;
        };
        let mut excess = total.saturating_sub(target);
        for account in candidates.accounts.iter().rev().filter_map(Weak::upgrade) {
            let held = account.holdings();
            let frees_memory = excess.memory > 0 && held.memory > 0;
            let frees_descriptors = excess.descriptors > 0 && held.descriptors > 0;
            if frees_memory || frees_descriptors {
                self.evict(&account);
                excess = excess.saturating_sub(held);
            }
        }
    }

    pub(super) fn register(&self, account: &Arc<Account>) {
        lock(&self.accounts).insert(Arc::as_ptr(account).addr(), Arc::downgrade(account));
    }

    pub(super) fn unregister(&self, account: &Account) {
        lock(&self.accounts).remove(&std::ptr::from_ref(account).addr());
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        lock(&self.accounts).is_empty()
    }

    /// Lists the stalled accounts again, or returns `None` if that was done a moment ago.
    ///
    /// Returns what the accounts hold in all. Evicted accounts are left out, since they are about
    /// to give everything back.
    fn search(&self, candidates: &mut Candidates) -> Option<Amount> {
        if candidates.found_at.is_some_and(|at| at.elapsed() < SEARCH_PERIOD) {
            return None;
        }
        candidates.found_at = Some(Instant::now());
        // Dropping the last reference to an account locks the map, so none is dropped until the
        // map has been unlocked.
        let mut accounts: Vec<_> =
            lock(&self.accounts).values().filter_map(Weak::upgrade).collect();

        let mut total = Amount::default();
        for account in accounts.iter().filter(|account| !account.eviction.is_raised()) {
            let held = account.holdings();
            total.memory += held.memory;
            total.descriptors += held.descriptors;
        }
        accounts.retain(|account| may_evict(account));
        // Other threads change the times during the sort, so each is read only once.
        accounts.sort_by_cached_key(|account| Reverse(account.activity.progressed_at()));
        candidates.accounts = accounts.iter().map(Arc::downgrade).collect();
        Some(total)
    }

    fn evict(&self, account: &Account) {
        if account.eviction.raise() {
            self.evictions.fetch_add(1, Relaxed);
        }
    }
}

fn may_evict(account: &Account) -> bool {
    !account.eviction.is_raised() && account.activity.is_stalled()
}

/// Tells a connection's task that it must close the connection.
#[derive(Default)]
pub(crate) struct EvictionSignal {
    is_raised: AtomicBool,
    notify: Notify,
}

impl EvictionSignal {
    /// Ends once the connection has been evicted. Only one task may wait for that.
    pub(crate) async fn raised(&self) {
        if !self.is_raised() {
            self.notify.notified().await;
        }
    }

    pub(super) fn is_raised(&self) -> bool {
        self.is_raised.load(Relaxed)
    }

    /// Returns `false` if the signal had been raised already.
    fn raise(&self) -> bool {
        let is_first = !self.is_raised.swap(true, Relaxed);
        if is_first {
            self.notify.notify_one();
        }
        is_first
    }
}
