//! The memory of requests whose headers have yet to arrive in full.
//!
//! A client may interleave the headers of all its requests, so the server must read every stream as
//! its bytes come. Leaving any unread could fill the connection's window before one is complete.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Account, Amount, Ceiling, Charge};

/// What a connection's unfinished heads may take without a charge, however short memory is.
const ALLOWANCE_BYTES: usize = 256 << 10;
/// The memory of a waiting request apart from its buffer: its task and its timer.
const OVERHEAD_BYTES: usize = 2560;

/// A connection's unfinished heads.
#[derive(Default)]
pub(crate) struct Heads {
    allowance_used: AtomicUsize,
    /// All the bytes that they have ever buffered. The count wraps.
    received_bytes: AtomicUsize,
}

impl Heads {
    pub(crate) fn received_bytes(&self) -> usize {
        self.received_bytes.load(Relaxed)
    }
}

/// What one unfinished head holds, until this is dropped.
pub(crate) struct HeadSpace<'a> {
    heads: &'a Heads,
    buffered_bytes: usize,
    allowance_used: usize,
    charge: Charge,
}

impl<'a> HeadSpace<'a> {
    pub(crate) fn new(account: &Arc<Account>, heads: &'a Heads) -> Self {
        Self { heads, buffered_bytes: 0, allowance_used: 0, charge: account.empty_charge() }
    }

    /// Makes room for a head of which `buffered_bytes` have come, and says whether there was any.
    ///
    /// This never waits, since heads that waited for each other's memory would never finish.
    pub(crate) fn grow_to(&mut self, buffered_bytes: usize) -> bool {
        let received = buffered_bytes.saturating_sub(self.buffered_bytes);
        self.buffered_bytes += received;
        self.heads.received_bytes.fetch_add(received, Relaxed);

        // A buffer that doubles as it grows takes up to twice what it holds.
        let needed = OVERHEAD_BYTES + 2 * self.buffered_bytes;
        let missing = needed - self.allowance_used - self.charge.memory();
        let take = |used: usize| Some(used + missing).filter(|&used| used <= ALLOWANCE_BYTES);
        if self.heads.allowance_used.fetch_update(Relaxed, Relaxed, take).is_ok() {
            self.allowance_used += missing;
            return true;
        }
        let Some(more) =
            self.charge.account().try_take(Amount::of_memory(missing), Ceiling::GREEDY)
        else {
            return false;
        };
        self.charge.absorb(more);
        true
    }
}

impl Drop for HeadSpace<'_> {
    fn drop(&mut self) {
        self.heads.allowance_used.fetch_sub(self.allowance_used, Relaxed);
    }
}
