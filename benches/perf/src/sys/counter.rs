//! Hardware counters.

use std::{
    ffi::{c_int, c_long},
    fs::File,
    io::Read,
    os::fd::FromRawFd,
};

/// What to count, as the `type` and the `config` of a `perf_event_attr`.
pub(crate) struct Event {
    kind: u32,
    config: u64,
}

impl Event {
    pub(crate) const CYCLES: Self = Self { kind: 0, config: 0 };
    pub(crate) const INSTRUCTIONS: Self = Self { kind: 0, config: 1 };
}

/// A `perf` counter over everything that one core runs.
pub(crate) struct CoreCounter(File);

impl CoreCounter {
    /// Returns `None` where the machine has no such counter.
    pub(crate) fn open(event: &Event, core: u16) -> Option<Self> {
        /// The first version of `perf_event_attr`.
        #[repr(C)]
        struct Attributes {
            kind: u32,
            size: u32,
            config: u64,
            unused: [u64; 6],
        }

        const ANY_PROCESS: c_long = -1;
        const NO_GROUP: c_long = -1;
        const CLOSE_ON_EXEC: c_long = 8;

        let size = size_of::<Attributes>() as u32;
        let attributes =
            Attributes { kind: event.kind, size, config: event.config, unused: [0; 6] };
        // SAFETY: the attributes have the kernel's layout, and state their own size.
        let fd = unsafe {
            libc::syscall(
                libc::SYS_perf_event_open,
                &raw const attributes,
                ANY_PROCESS,
                c_long::from(core),
                NO_GROUP,
                CLOSE_ON_EXEC,
            )
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        (fd >= 0).then(|| Self(unsafe { File::from_raw_fd(fd as c_int) }))
    }

    pub(crate) fn read(&self) -> Option<u64> {
        let mut count = [0; 8];
        (&self.0).read_exact(&mut count).ok()?;
        Some(u64::from_ne_bytes(count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_core_counter_counts() {
        const CPU_CLOCK: Event = Event { kind: 1, config: 0 };
        let counter = CoreCounter::open(&CPU_CLOCK, 0).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(counter.read().unwrap() > 10_000_000);
    }
}
