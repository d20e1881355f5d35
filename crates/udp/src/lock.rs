//! Locking without regard to poison.
//!
//! A caller's closure may panic under one of our locks. It never runs between two updates that
//! belong together, so what the lock guards is still whole.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// Locks a mutex, whether or not a panic has poisoned it.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like [`lock`], but gives up if the mutex is held, which may be by this very thread.
#[inline]
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
