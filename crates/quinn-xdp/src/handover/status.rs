//! What a process is doing, as its threads and its caller see it.

use std::sync::{Arc, atomic::AtomicU64};

use tokio::sync::watch;

use super::switchboard::Switchboard;

/// What a [`Generation`](crate::Generation) should be doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// It is the newest process, and takes new clients.
    Serving,
    /// A newer process does. This one stops accepting over TCP, finishes its connections and exits.
    /// If every newer process dies before that, it is `Serving` again.
    Retired,
    /// It, or the newest process, has been told to [stop](crate::Generation::stop). This is final.
    Stopping,
}

pub(super) struct Status {
    pub(super) switchboard: Arc<Switchboard>,
    pub(super) phase: watch::Sender<Phase>,
    pub(super) failures: AtomicU64,
}

impl Status {
    /// Returns the phase before.
    pub(super) fn enter(&self, next: Phase) -> Phase {
        let mut before = next;
        self.phase.send_if_modified(|phase| {
            before = *phase;
            if before != Phase::Stopping {
                *phase = next;
            }
            *phase != before
        });
        before
    }
}
