//! The cores that a thread may run on. Only Linux lets it choose.

use std::io;

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores that this thread may be pinned to. Off Linux there are none.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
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
pub(crate) fn run_on(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn run_on(_: &[usize]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
