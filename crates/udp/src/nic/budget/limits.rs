//! The memory that this process may lock, and that its host has to spare.

use std::{fs, path::Path};

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    /// `RLIMIT_MEMLOCK`, unless it is unlimited or `CAP_IPC_LOCK` lifts it.
    pub(crate) locked: Option<usize>,
    /// What can be had before the host or a cgroup kills a process for memory.
    pub(crate) available: Option<usize>,
    /// The frames of the NICs that are bound already.
    pub(crate) in_use: usize,
    /// The NICs that are yet to be bound after this one, each of which gets as much.
    pub(crate) others: usize,
}

impl Limits {
    pub(crate) fn current() -> Self {
        let exempt =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        let locked = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
        let locked = locked.map(|limit| limit as usize);
        Self { locked, available: available(Path::new("/")), ..Self::default() }
    }

    pub(super) fn nics(&self) -> usize {
        self.others + 1
    }
}

fn available(root: &Path) -> Option<usize> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let number = |text: &str, label: &str| {
        text.lines().find_map(|line| {
            line.strip_prefix(label)?.split_whitespace().next()?.parse::<usize>().ok()
        })
    };
    let host = number(&read("proc/meminfo".as_ref()), "MemAvailable:").map(|kib| kib * 1024);
    let mut all: Vec<_> = host.into_iter().collect();
    for line in read("proc/self/cgroup".as_ref()).lines() {
        // The page cache counts as used, but gives way.
        let (mount, limit, used, cache, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => {
                ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file ", path)
            }
            [_, "memory", path] => (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_inactive_file ",
                path,
            ),
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let value =
                |file, label| number(&read(&Path::new(mount).join(group).join(file)), label);
            let held = value(used, "")
                .unwrap_or(0)
                .saturating_sub(value("memory.stat", cache).unwrap_or(0));
            all.extend(value(limit, "").map(|limit| limit.saturating_sub(held)));
        }
    }
    all.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_host_and_every_enclosing_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            available(root.path())
        };
        assert_eq!(write("proc/self/cgroup", "4:memory:/old\n0::/pod/app\n"), None);
        assert_eq!(write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n"), Some(102_400));
        assert_eq!(write("sys/fs/cgroup/pod/app/memory.max", "max\n"), Some(102_400));
        assert_eq!(write("sys/fs/cgroup/pod/memory.max", "9000\n"), Some(9000));
        assert_eq!(write("sys/fs/cgroup/pod/memory.current", "3000\n"), Some(6000));
        assert_eq!(
            write("sys/fs/cgroup/pod/memory.stat", "anon 5\ninactive_file 1000\n"),
            Some(7000)
        );
        assert_eq!(write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "500\n"), Some(500));
    }
}
