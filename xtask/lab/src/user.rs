//! Ordinary users for tests to run programs as.

use std::sync::atomic::{AtomicU32, Ordering};

/// Above the IDs of accounts, and of the ranges that are lent to containers by default.
const FIRST_ID: u32 = 1 << 30;
const USERS_PER_PROCESS: u32 = 64;

/// A user ID that no other running test has.
///
/// The kernel counts locked memory by user, across all namespaces. So two tests that shared an ID
/// would use up each other's `RLIMIT_MEMLOCK`.
pub fn new_user() -> u32 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let index = TAKEN.fetch_add(1, Ordering::Relaxed);
    assert!(index < USERS_PER_PROCESS, "one process may have {USERS_PER_PROCESS} users");
    // A process ID has at most 22 bits.
    FIRST_ID + std::process::id() * USERS_PER_PROCESS + index
}
