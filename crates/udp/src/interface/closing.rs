//! Closes an interface without blocking a runtime's thread.

use std::sync::{Arc, Mutex, Weak};

use crate::{lock::lock, nic::Running};

/// The interfaces that are closing in the background.
static PENDING: Mutex<Vec<Weak<Mutex<Option<Running>>>>> = Mutex::new(Vec::new());

/// Closes on a blocking thread of the current runtime, or here if there is none. That can take
/// seconds on a driver that resets.
pub(crate) fn start(running: Running) {
    let Ok(runtime) = tokio::runtime::Handle::try_current() else {
        // Returning drops `running`, which closes it.
        return;
    };
    let slot = Arc::new(Mutex::new(Some(running)));
    let mut pending = lock(&PENDING);
    pending.retain(|slot| slot.strong_count() > 0);
    pending.push(Arc::downgrade(&slot));
    drop(pending);
    runtime.spawn_blocking(move || *lock(&slot) = None);
}

/// Finishes closing them all, so that their NICs can be opened again under any name.
pub(crate) fn finish() {
    let pending = lock(&PENDING).clone();
    // Taking a slot's lock waits for a close that is under way.
    for slot in pending.iter().filter_map(Weak::upgrade) {
        *lock(&slot) = None;
    }
}
