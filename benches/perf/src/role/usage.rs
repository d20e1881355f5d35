//! What one end used while it was measured.

use std::{collections::BTreeMap, fs, time::Instant};

use quinn_xdp::Interface;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::sys::{self, CoreCounter};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Usage {
    pub(crate) seconds: f64,
    /// The process's own time.
    pub(crate) process_cpu_seconds: f64,
    /// The time that its cores were not idle, so softirq and NAPI threads count too.
    pub(crate) core_seconds: f64,
    /// Sent and received. A reflector counts only what it received, and `http1` its requests.
    pub(crate) packets: u64,
    /// To send, receive or wait for packets.
    pub(crate) system_calls: u64,
    pub(crate) wake_ups: u64,
    /// On its cores, where the machine has counters.
    pub(crate) cycles: Option<u64>,
    pub(crate) instructions: Option<u64>,
    pub(crate) peak_resident_mib: f64,
    /// The modes that really took effect.
    pub(crate) datapath: String,
    /// The queues with an AF_XDP socket, even if no packet took them. An older build omits it.
    #[serde(default)]
    pub(crate) queues: u64,
    pub(crate) wait: String,
    /// An older build omits it.
    #[serde(default)]
    pub(crate) checksum_offload: bool,
    pub(crate) xdp_share: f64,
    /// How far each of the interface's counters moved, if at all.
    pub(crate) counters: BTreeMap<String, u64>,
}

impl Usage {
    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    pub(crate) fn core_share(&self) -> f64 {
        self.core_seconds / self.seconds
    }
}

pub(super) struct Meter {
    system_calls: u64,
    sleeps: u64,
    hardware: [Option<Vec<CoreCounter>>; 2],
    nic: Interface,
    cores: Vec<u16>,
    stats: quinn_xdp::Stats,
    process: f64,
    idle: f64,
    started: Instant,
}

impl Meter {
    pub(super) fn start(nic: &Interface, cores: &[u16]) -> Self {
        let open = |event| {
            cores
                .iter()
                .map(|&core| CoreCounter::open(event, core))
                .collect::<Option<_>>()
                .filter(|_| !cores.is_empty())
        };
        Self {
            system_calls: sys::system_calls(),
            sleeps: sys::sleeps_and_peak_memory().0,
            hardware: [CoreCounter::CYCLES, CoreCounter::INSTRUCTIONS].map(open),
            nic: nic.clone(),
            cores: cores.into(),
            stats: nic.stats(),
            process: process_seconds(),
            idle: idle_seconds(cores),
            started: Instant::now(),
        }
    }

    pub(super) fn stop(&self) -> Usage {
        let seconds = self.started.elapsed().as_secs_f64();
        let pairs = self
            .nic
            .stats()
            .metrics()
            .zip(self.stats.metrics())
            .filter(|(now, then)| !now.is_gauge && now.value > then.value);
        let counters: BTreeMap<_, _> =
            pairs.map(|(now, then)| (now.name.to_owned(), now.value - then.value)).collect();
        let packets = |path| {
            ["rx", "tx"]
                .iter()
                .filter_map(|way| counters.get(&format!("{way}_{path}_packets")))
                .sum::<u64>() as f64
        };
        let (sleeps, peak_kib) = sys::sleeps_and_peak_memory();
        let [cycles, instructions] = self
            .hardware
            .each_ref()
            .map(|cores| cores.as_ref()?.iter().map(CoreCounter::read).sum());
        Usage {
            seconds,
            packets: 0,
            system_calls: sys::system_calls() - self.system_calls,
            wake_ups: sleeps - self.sleeps,
            cycles,
            instructions,
            peak_resident_mib: peak_kib as f64 / 1024.0,
            process_cpu_seconds: process_seconds() - self.process,
            core_seconds: (seconds * self.cores.len() as f64
                - (idle_seconds(&self.cores) - self.idle))
                .max(0.0),
            datapath: self.nic.datapath().to_string(),
            queues: self.stats.queues,
            wait: self.nic.wait().to_string(),
            checksum_offload: self.nic.devices().iter().any(|device| device.checksum_offload),
            xdp_share: packets("xdp") / (packets("xdp") + packets("kernel")).max(1.0),
            counters,
        }
    }
}

pub(super) fn process_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The kernel times idling exactly, though it only samples the rest. Its unit is 10 ms.
pub(crate) fn idle_seconds(cores: &[u16]) -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let lines = cores
        .iter()
        .filter_map(|core| stat.lines().find_map(|line| line.strip_prefix(&format!("cpu{core} "))));
    lines
        .flat_map(|line| line.split(' ').skip(3).take(2))
        .filter_map(|ticks| ticks.parse::<f64>().ok())
        .sum::<f64>()
        / 100.0
}
