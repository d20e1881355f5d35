//! Shares one connection among its responses, by the priorities of RFC 9218.
//!
//! quinn cannot do this alone. It orders only the data that it has taken, and when there is room
//! for more, the writer that it happens to wake first takes all of it. So quinn's own send window
//! is lifted, and a response hands over its body in pieces, each in a turn.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | Decides whose turn it is |
//! | `window` | Decides how much quinn may hold |
//! | `ticket` | Writes one response in its turns |
//!
//! quinn wakes writers and drops pieces while it holds the connection's lock, and both take the
//! scheduler's. So nothing may call quinn, or drop a piece, while it holds the scheduler's lock.

mod queue;
mod ticket;
mod window;

use std::{
    collections::BTreeMap,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{lock, protocol::Priority};
use queue::Queue;
pub(super) use ticket::Ticket;

/// A body up to this size needs no turn while the connection has no larger one under way.
pub(super) const SMALL_BODY_BYTES: u64 = 4 << 10;

pub(super) struct Scheduler {
    state: Mutex<State>,
    /// The responses with more than a small body, until quinn has dropped their last piece.
    large_responses: AtomicUsize,
    max_early_updates: usize,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// The latest `PRIORITY_UPDATE` of each stream whose response is not in the queue.
    early_updates: BTreeMap<u64, Priority>,
}

impl Scheduler {
    /// Makes a scheduler for a client that can have `max_streams` requests open.
    pub(super) fn new(max_streams: usize) -> Self {
        Self {
            state: Mutex::default(),
            large_responses: AtomicUsize::new(0),
            max_early_updates: max_streams,
        }
    }

    pub(super) fn has_large_responses(&self) -> bool {
        self.large_responses.load(Relaxed) > 0
    }

    /// Applies a `PRIORITY_UPDATE`, or keeps it for a response that has yet to begin.
    pub(super) fn update(&self, stream: u64, priority: Priority) {
        let mut state = lock(&self.state);
        if state.queue.set_priority(stream, priority) {
            return;
        }
        state.early_updates.insert(stream, priority);
        // An update may also come after its response has ended. Those have the lowest IDs.
        if state.early_updates.len() > self.max_early_updates {
            state.early_updates.pop_first();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_updates_for_the_latest_streams_are_kept() {
        let scheduler = Scheduler::new(3);
        for stream in [8, 0, 16, 16, 4, 12] {
            scheduler.update(stream, Priority { urgency: 0, is_incremental: false });
        }
        assert!(lock(&scheduler.state).early_updates.keys().eq(&[8, 12, 16]));
    }
}
