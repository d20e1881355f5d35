//! Giving up capabilities, which belong to each thread and pass to the threads that it starts.

use std::{io, panic, thread};

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};

pub(crate) fn drop_all() -> io::Result<()> {
    keep_only(CapabilitySet::empty())
}

/// Runs `work` on a thread that has no capabilities, and leaves the caller's as they are.
pub(crate) fn without_any<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || drop_all().map(|()| work()))?;
        thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// Keeps the right to read any file only if this thread has it, and `reads` fails without it.
pub(crate) fn drop_all_unless_needed_by(reads: impl FnOnce() -> bool) -> io::Result<()> {
    let held = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..held })?;
    // The capabilities are still permitted while `reads` runs, so one can be taken up again.
    if reads() { drop_all() } else { keep_only(held.permitted & CapabilitySet::DAC_READ_SEARCH) }
}

fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    set_no_new_privs(true)?;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(set_capabilities(None, sets)?)
}
