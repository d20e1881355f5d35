//! Closes an interface without blocking a runtime's thread.

use std::{
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use qxdp_device::{Running, Shards as _, lock};
use qxdp_engine::{MILLISECOND, Nanos};

use crate::shards::Shards;

/// How long closing waits for queued frames to leave.
const LINGER: Nanos = 200 * MILLISECOND;

/// The interfaces that are closing in the background, by name.
static PENDING: Mutex<Vec<(String, Weak<Slot>)>> = Mutex::new(Vec::new());

type Slot = Mutex<Option<Closing>>;

/// Dropping this lingers and then detaches, which can take seconds on a driver that resets.
///
/// Redirecting stops first, then the sockets close, and their memory goes last.
pub(crate) struct Closing {
    pub(crate) running: Running,
    pub(crate) shards: Arc<Shards>,
}

impl Closing {
    /// Closes on a blocking thread of the current runtime, or here if there is none.
    pub(crate) fn start(self, name: &str) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        let slot = Arc::new(Mutex::new(Some(self)));
        let mut pending = lock(&PENDING);
        pending.retain(|(_, slot)| slot.strong_count() > 0);
        pending.push((name.into(), Arc::downgrade(&slot)));
        drop(pending);
        runtime.spawn_blocking(move || *lock(&slot) = None);
    }

    /// Finishes closing the named interface, so that it can be opened again.
    pub(crate) fn finish(name: &str) {
        let pending = lock(&PENDING).clone();
        for slot in pending.iter().filter(|(other, _)| other == name).flat_map(|it| it.1.upgrade())
        {
            *lock(&slot) = None;
        }
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        let deadline = self.shards.now() + LINGER;
        while self.running.attached().is_running() && self.shards.now() < deadline {
            self.shards.service_senders();
            if !self.shards.has_work() {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}
