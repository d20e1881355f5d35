//! When the NICs that could not be bound are tried again.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::host::Link;

/// A try can reset the link, so a NIC that fails is tried ever more seldom.
const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(300);

/// The NICs whose last try failed, by index.
#[derive(Default)]
pub(super) struct Retries(HashMap<u32, Retry>);

struct Retry {
    due: Instant,
    /// How long after the last try that is.
    delay: Duration,
    /// Why the last try failed.
    reason: String,
    /// The other program that had the hook. No try can succeed while that program stays.
    occupant: Option<u32>,
}

impl Retries {
    /// Schedules the next try, and returns whether the NIC has failed for a new reason.
    pub(super) fn note_failure(&mut self, index: u32, reason: &str, occupant: Option<u32>) -> bool {
        let earlier = self.0.remove(&index);
        let delay = earlier.as_ref().map_or(FIRST_DELAY, Retry::next_delay);
        let due = Instant::now() + delay;
        self.0.insert(index, Retry { due, delay, reason: reason.into(), occupant });
        earlier.is_none_or(|earlier| earlier.reason != reason)
    }

    /// Whether a NIC is new or due a retry. A retry is put off while the same program has the hook.
    pub(super) fn is_worth_trying(&mut self, link: &Link) -> bool {
        let Some(retry) = self.0.get_mut(&link.index) else {
            return true;
        };
        if retry.due > Instant::now() {
            return false;
        }
        let is_still_taken = retry.occupant.is_some() && retry.occupant == link.xdp_program;
        if is_still_taken {
            retry.delay = retry.next_delay();
            retry.due = Instant::now() + retry.delay;
        }
        !is_still_taken
    }

    pub(super) fn is_any_due(&self) -> bool {
        self.0.values().any(|retry| retry.due <= Instant::now())
    }

    /// Forgets each NIC whose index `keep` refuses.
    pub(super) fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        self.0.retain(|&index, _| keep(index));
    }
}

impl Retry {
    fn next_delay(&self) -> Duration {
        LONGEST_DELAY.min(2 * self.delay)
    }
}
