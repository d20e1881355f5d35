//! Locking without regard to poison: a caller's closure may panic, but never between two updates.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// Locks a mutex, whether or not a panic has poisoned it.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like [`lock`], but gives up if the mutex is held, which may be by this very thread.
#[inline]
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
