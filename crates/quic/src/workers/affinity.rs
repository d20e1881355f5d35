//! The cores that a thread may run on. Only Linux lets it choose.

use std::io;

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::invalid_input;

/// Checks that a worker could be pinned to each of `cores`.
///
/// # Errors
///
/// Fails with `InvalidInput` if one is outside this thread's CPU affinity.
pub fn check_cores(cores: &[usize]) -> io::Result<()> {
    let allowed = allowed_cores()?;
    let Some(core) = cores.iter().find(|core| !allowed.contains(core)) else {
        return Ok(());
    };
    if allowed.is_empty() {
        return Err(invalid_input("threads can be pinned only on Linux: choose no cores"));
    }
    Err(invalid_input(format!(
        "this process may not run on core {core}: choose from its CPU affinity"
    )))
}

/// The cores that this thread may be pinned to. Off Linux there are none.
pub(super) fn allowed_cores() -> io::Result<Vec<usize>> {
    #[cfg(target_os = "linux")]
    {
        let allowed = sched_getaffinity(None)?;
        Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
    }
    #[cfg(not(target_os = "linux"))]
    Ok(Vec::new())
}

/// Confines this thread to some of the [`allowed_cores`].
#[cfg(target_os = "linux")]
pub(super) fn run_on(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    for &core in cores {
        set.set(core);
    }
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn run_on(_: &[usize]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
