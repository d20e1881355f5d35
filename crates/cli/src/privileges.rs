//! Giving up capabilities, which belong to each thread and pass to the threads that it starts.

use std::io;

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};

pub(crate) fn drop_all() -> io::Result<()> {
    keep_only(CapabilitySet::empty())
}

/// Keeps the right to read any file only if this thread has it, and `reads` fails without it.
pub(crate) fn drop_all_unless_needed_by(reads: impl FnOnce() -> bool) -> io::Result<()> {
    let held = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..held })?;
    keep_only(if reads() {
        CapabilitySet::empty()
    } else {
        held.permitted & CapabilitySet::DAC_READ_SEARCH
    })
}

fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    set_no_new_privs(true)?;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(set_capabilities(None, sets)?)
}
