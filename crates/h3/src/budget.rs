//! Shares out the memory, descriptors and disk threads of responses, so that no client can take
//! them all.
//!
//! The server has one [`Budget`], and each connection has an [`Account`] with it. What a connection
//! takes is a [`Charge`], which goes back when it is dropped. A connection that asks for little may
//! draw on the last of the budget, and one that asks for much is held to a lower [`Ceiling`].
//!
//! | Module | Job |
//! |---|---|
//! | `pool` | Counts one resource, and wakes the tasks that wait for it |
//! | `account` | Chooses a connection's ceiling, and counts what the connection holds |
//! | `activity` | Tells whether a connection is idle, and whether its reader has stalled |
//! | `eviction` | Closes the connections that have stalled longest when a resource runs short |
//! | `heads` | Counts the memory of requests whose headers are still arriving |
//! | `disk` | Runs blocking work on a bounded number of threads |
//! | `reservation` | Keeps a response's charge until the transport has dropped its last chunk |

mod account;
mod activity;
pub(crate) mod disk;
mod eviction;
mod heads;
mod pool;
mod reservation;
#[cfg(test)]
mod tests;
mod wait_queue;

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rustix::process::{Resource, getrlimit};

pub(crate) use account::{Account, Charge};
use eviction::Evictor;
pub(crate) use heads::{HeadSpace, Heads};
use pool::Pool;
pub(crate) use reservation::Reservation;

/// The least unacknowledged data that a connection may have, and so the window that it starts with.
pub(crate) const MIN_WINDOW_BYTES: u64 = 64 << 10;
const MAX_WINDOW_BYTES: u64 = 16 << 20;

/// The resources that all of a server's connections share.
pub(crate) struct Budget {
    pub(crate) memory: Pool,
    pub(crate) descriptors: Pool,
    pub(crate) evictor: Evictor,
    disk_threads: disk::Threads,
    /// The number of accounts that have a response under way.
    busy_accounts: AtomicUsize,
}

impl Budget {
    /// Makes a budget of `memory` bytes, and of the descriptors that the process can spare.
    pub(crate) fn new(memory: usize) -> Self {
        let limit = getrlimit(Resource::Nofile).current.map_or(1 << 20, |limit| limit as usize);
        let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        // Each disk thread holds up to three descriptors while it finds a file, and the rest of
        // the process needs some too.
        let set_aside = open + 3 * disk::MAX_THREADS + limit / 16;
        let descriptors = limit.saturating_sub(set_aside).max(limit / 4).max(8);
        Self::with_limits(memory, descriptors)
    }

    fn with_limits(memory: usize, descriptors: usize) -> Self {
        Self {
            memory: Pool::new(memory),
            descriptors: Pool::new(descriptors),
            evictor: Evictor::default(),
            disk_threads: disk::Threads::default(),
            busy_accounts: AtomicUsize::new(0),
        }
    }

    /// The send window for a connection that would like one of `window` bytes.
    ///
    /// Once five eighths of the memory are in use, the busy connections get no more than equal
    /// shares of one half.
    pub(crate) fn send_window(&self, mut window: u64) -> u64 {
        if self.memory.is_above(5) {
            let fair_share = self.memory.level(4) / self.busy_accounts.load(Relaxed).max(1);
            window = window.min(fair_share as u64);
        }
        window.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES)
    }

    fn is_short_of_memory(&self) -> bool {
        self.memory.is_above(Ceiling::RELIEF.memory)
    }

    /// Takes all of `amount` or none of it, and evicts stalled connections if room is short.
    fn try_take(&self, amount: Amount, ceiling: Ceiling) -> bool {
        let mut is_taken = self.memory.try_take(amount.memory, ceiling.memory);
        if is_taken && !self.descriptors.try_take(amount.descriptors, ceiling.descriptors) {
            self.memory.give_back(amount.memory);
            is_taken = false;
        }
        // A forged address must evict nobody.
        if ceiling == Ceiling::UNPROVEN {
            return is_taken;
        }
        // Packet loss can stall an honest reader too, so nobody is evicted while there is plenty.
        if !is_taken
            || self.memory.is_above(Ceiling::MODEST.memory)
            || self.descriptors.is_above(Ceiling::GREEDY.descriptors)
        {
            self.evictor.evict_down_to(Amount {
                memory: self.memory.level(Ceiling::RELIEF.memory),
                descriptors: self.descriptors.level(Ceiling::RELIEF.descriptors),
            });
        }
        is_taken
    }

    fn give_back(&self, amount: Amount) {
        self.memory.give_back(amount.memory);
        self.descriptors.give_back(amount.descriptors);
    }

    /// Waits until each pool has had room for `amount`. Another task may still take the room first.
    async fn room_for(&self, amount: Amount, ceiling: Ceiling) {
        self.memory.room_for(amount.memory, ceiling.memory).await;
        self.descriptors.room_for(amount.descriptors, ceiling.descriptors).await;
    }
}

/// Bytes of memory, and file descriptors.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    pub(crate) memory: usize,
    pub(crate) descriptors: usize,
}

impl Amount {
    pub(crate) const ONE_DESCRIPTOR: Self = Self { memory: 0, descriptors: 1 };

    pub(crate) fn of_memory(memory: usize) -> Self {
        Self { memory, descriptors: 0 }
    }

    fn saturating_sub(self, other: Self) -> Self {
        Self {
            memory: self.memory.saturating_sub(other.memory),
            descriptors: self.descriptors.saturating_sub(other.descriptors),
        }
    }
}

/// How full, in eighths, a request for resources may leave each pool.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ceiling {
    memory: usize,
    descriptors: usize,
}

impl Ceiling {
    /// For a connection whose handshake is not complete.
    const UNPROVEN: Self = Self { memory: 2, descriptors: 2 };
    /// Eviction stops at this level. No request is held to it.
    const RELIEF: Self = Self { memory: 3, descriptors: 5 };
    /// For a connection that has many responses already, and for memory that a response can do
    /// without.
    const GREEDY: Self = Self { memory: 4, descriptors: 6 };
    /// For a connection's first few responses, and for the chunks of a connection that holds much.
    const MODEST: Self = Self { memory: 6, descriptors: 7 };
    /// For a connection's only response. The last eighth of the memory is kept for chunks, without
    /// which no response could finish and give its memory back.
    const FIRST: Self = Self { memory: 7, descriptors: 8 };
    /// For the chunks of a connection that holds little.
    const FULL: Self = Self { memory: 8, descriptors: 8 };
}
