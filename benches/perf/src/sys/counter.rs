//! Hardware counters.

use std::{
    ffi::{c_int, c_long},
    fs::File,
    io::Read,
    os::fd::FromRawFd,
};

/// A `perf` counter over everything that one core runs.
pub(crate) struct CoreCounter(File);

impl CoreCounter {
    pub(crate) const CYCLES: [u64; 2] = [0, 0];
    pub(crate) const INSTRUCTIONS: [u64; 2] = [0, 1];

    /// `None` where the machine has no such counter.
    pub(crate) fn open([kind, event]: [u64; 2], core: u16) -> Option<Self> {
        const CLOSE_ON_EXEC: c_long = 8;
        let [low, high] = [(kind as u32).to_ne_bytes(), 64u32.to_ne_bytes()];
        let head = u64::from_ne_bytes(*[low, high].as_flattened().first_chunk()?);
        let attributes = [head, event, 0, 0, 0, 0, 0, 0];
        // SAFETY: the array is the first version of `perf_event_attr`, and states its own size.
        let fd = unsafe {
            libc::syscall(
                libc::SYS_perf_event_open,
                attributes.as_ptr(),
                -1,
                c_int::from(core),
                -1,
                CLOSE_ON_EXEC,
            )
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        (fd >= 0).then(|| Self(unsafe { File::from_raw_fd(fd as c_int) }))
    }

    pub(crate) fn read(&self) -> Option<u64> {
        let mut count = [0; 8];
        (&self.0).read_exact(&mut count).ok().map(|()| u64::from_ne_bytes(count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_core_counter_counts() {
        const CPU_CLOCK: [u64; 2] = [1, 0];
        let counter = CoreCounter::open(CPU_CLOCK, 0).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(counter.read().unwrap() > 10_000_000);
    }
}
