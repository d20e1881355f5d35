//! What `/sys` and `/proc` say about a device's place in the machine.

use std::{
    fs,
    path::{Path, PathBuf},
};

use qxdp_udp::internal::probe::Device;

#[derive(Default)]
pub(super) struct Host {
    pub(super) kernel: String,
    pub(super) numa_node: Option<u32>,
    /// The cores of the device's node, as a list such as `0-7,16-23`.
    pub(super) local_cores: Option<String>,
    /// Each interrupt, with the cores that may take it.
    pub(super) interrupts: Vec<(u32, String)>,
    pub(super) defer_hard_irqs: Option<u64>,
    pub(super) gro_flush_timeout: Option<u64>,
    pub(super) free_huge_pages: u64,
}

impl Host {
    pub(super) fn read(device: &Device) -> Self {
        let mut host = Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            free_huge_pages: number("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
                .unwrap_or(0),
            ..Self::default()
        };
        // `/sys` shows the namespace that it was mounted in, where the name may be another
        // device's.
        let folder = PathBuf::from(format!("/sys/class/net/{}", device.name));
        let mac = device.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        if text(folder.join("address")) != mac {
            return host;
        }
        host.defer_hard_irqs = number(folder.join("napi_defer_hard_irqs"));
        host.gro_flush_timeout = number(folder.join("gro_flush_timeout"));
        // A virtio device hangs one level below its PCI function.
        let candidates = [folder.join("device"), folder.join("device/..")];
        if let Some(function) = candidates.iter().find(|path| path.join("numa_node").exists()) {
            host.numa_node = number(function.join("numa_node"));
            host.local_cores = text(function.join("local_cpulist"));
            host.interrupts = interrupts(function);
        }
        host
    }

    /// An interrupt that only cores of another NUMA node may take.
    pub(super) fn distant_interrupt(&self) -> Option<u32> {
        let local = self.local_cores.as_deref()?;
        let overlaps = |list| {
            ranges(list)
                .any(|(from, to)| ranges(local).any(|(first, last)| from <= last && first <= to))
        };
        self.interrupts.iter().find(|(_, cores)| !overlaps(cores)).map(|&(irq, _)| irq)
    }
}

/// The interrupts of a PCI function in order, each with the cores that may take it.
fn interrupts(function: &Path) -> Vec<(u32, String)> {
    let Ok(entries) = fs::read_dir(function.join("msi_irqs")) else {
        return Vec::new();
    };
    let mut interrupts = Vec::new();
    for entry in entries.flatten() {
        if let Ok(irq) = entry.file_name().to_string_lossy().parse()
            && let Some(cores) = text(format!("/proc/irq/{irq}/smp_affinity_list"))
        {
            interrupts.push((irq, cores));
        }
    }
    interrupts.sort();
    interrupts
}

/// The first and the last core of each range in a list such as `0-7,16`.
fn ranges(list: &str) -> impl Iterator<Item = (u32, u32)> {
    list.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().ok().zip(last.parse().ok())
    })
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

fn number<T: std::str::FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupt_on_another_node_is_found() {
        let host = |cores: &str| Host {
            local_cores: Some("0-3,8".into()),
            interrupts: vec![(40, "0-15".into()), (41, cores.into())],
            ..Host::default()
        };
        assert_eq!(
            ["8", "3-4", "4-7,9"].map(|cores| host(cores).distant_interrupt()),
            [None, None, Some(41)]
        );
    }
}
