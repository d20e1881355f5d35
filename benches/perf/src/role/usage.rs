//! What one end used while it was measured.

use std::{fs, time::Instant};

use quinn_xdp::{Interface, Stats};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{
    counters::{Counters, Shares},
    sys::{self, CoreCounter, Event},
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Usage {
    pub(crate) seconds: f64,
    /// The process's own time.
    pub(crate) process_cpu_seconds: f64,
    /// The time that its cores were not idle, so softirq and NAPI threads count too.
    pub(crate) core_seconds: f64,
    /// The packets sent and received. A reflector counts only those that it received, `http1`
    /// counts its requests, and `hub` and `spokes` count messages.
    pub(crate) packets: u64,
    /// The calls to send, receive or wait for packets.
    pub(crate) system_calls: u64,
    pub(crate) wake_ups: u64,
    /// These two are for all that ran on its cores, where the machine has counters.
    pub(crate) cycles: Option<u64>,
    pub(crate) instructions: Option<u64>,
    pub(crate) peak_resident_mib: f64,
    /// The modes that really took effect.
    pub(crate) datapath: String,
    /// The queues with an AF_XDP socket, even if no packet took them.
    pub(crate) queues: u64,
    pub(crate) wait: String,
    pub(crate) checksum_offload: bool,
    pub(crate) xdp_share: f64,
    /// How far each of the interface's counters moved, if at all.
    pub(crate) counters: Counters,
}

impl Usage {
    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.counters.get(name)
    }

    pub(crate) fn shares(&self) -> Option<Shares> {
        self.counters.shares()
    }

    pub(crate) fn core_share(&self) -> f64 {
        self.core_seconds / self.seconds
    }

    pub(crate) fn process_share(&self) -> f64 {
        self.process_cpu_seconds / self.seconds
    }
}

/// The readings at the start of a measurement.
pub(super) struct Meter {
    system_calls: u64,
    sleeps: u64,
    cycles: Option<Vec<CoreCounter>>,
    instructions: Option<Vec<CoreCounter>>,
    nic: Interface,
    cores: Vec<u16>,
    stats: Stats,
    process_seconds: f64,
    idle_seconds: f64,
    started: Instant,
}

impl Meter {
    pub(super) fn start(nic: &Interface, cores: &[u16]) -> Self {
        // The clocks are read last, so that they leave out the cost of the other readings.
        Self {
            system_calls: sys::system_calls(),
            sleeps: sys::sleeps(),
            cycles: open_counters(&Event::CYCLES, cores),
            instructions: open_counters(&Event::INSTRUCTIONS, cores),
            nic: nic.clone(),
            cores: cores.into(),
            stats: nic.stats(),
            process_seconds: process_seconds(),
            idle_seconds: idle_seconds(cores),
            started: Instant::now(),
        }
    }

    /// Only the caller can count its packets, so this leaves them at zero.
    pub(super) fn stop(&self) -> Usage {
        let seconds = self.started.elapsed().as_secs_f64();
        let idle = idle_seconds(&self.cores) - self.idle_seconds;
        let counters = Counters::of(&self.nic.stats()).since(&Counters::of(&self.stats));
        let total = |cores: &Vec<CoreCounter>| cores.iter().map(CoreCounter::read).sum();
        Usage {
            seconds,
            packets: 0,
            system_calls: sys::system_calls() - self.system_calls,
            wake_ups: sys::sleeps() - self.sleeps,
            cycles: self.cycles.as_ref().and_then(total),
            instructions: self.instructions.as_ref().and_then(total),
            peak_resident_mib: sys::peak_resident_mib(),
            process_cpu_seconds: process_seconds() - self.process_seconds,
            core_seconds: (seconds * self.cores.len() as f64 - idle).max(0.0),
            datapath: self.nic.datapath().to_string(),
            queues: self.stats.queues,
            wait: self.nic.wait().to_string(),
            checksum_offload: self.nic.devices().iter().any(|device| device.checksum_offload),
            xdp_share: counters.shares().unwrap_or_default().xdp,
            counters,
        }
    }
}

/// A counter for each core, unless the role is not pinned or a core has no such counter.
fn open_counters(event: &Event, cores: &[u16]) -> Option<Vec<CoreCounter>> {
    if cores.is_empty() {
        return None;
    }
    cores.iter().map(|&core| CoreCounter::open(event, core)).collect()
}

pub(super) fn process_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The time that these cores have been idle, in steps of 10 ms.
///
/// Busy time is worked out from this, since the kernel times idling exactly and only samples the
/// rest.
pub(crate) fn idle_seconds(cores: &[u16]) -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let mut ticks = 0.0;
    for core in cores {
        let prefix = format!("cpu{core} ");
        let line = stat.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap_or_default();
        // The fourth and fifth columns are `idle` and `iowait`.
        let columns = line.split(' ').skip(3).take(2);
        ticks += columns.filter_map(|column| column.parse::<f64>().ok()).sum::<f64>();
    }
    ticks / 100.0
}
