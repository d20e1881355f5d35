//! What a process is doing, as its threads and its caller see it.

use std::sync::{Arc, atomic::AtomicU64};

use tokio::sync::watch;

use super::switchboard::Switchboard;
use crate::handover_status::Phase;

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
