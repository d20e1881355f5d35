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

/// Where one version of cgroups keeps its figures for memory.
struct MemoryFiles {
    mount: &'static str,
    limit: &'static str,
    used: &'static str,
    /// The label in `memory.stat` of the page cache that counts as used, but gives way.
    cache: &'static str,
}

const CGROUP_V2: MemoryFiles = MemoryFiles {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    used: "memory.current",
    cache: "inactive_file ",
};
const CGROUP_V1: MemoryFiles = MemoryFiles {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    used: "memory.usage_in_bytes",
    cache: "total_inactive_file ",
};

/// The least memory that the host, our cgroup or any cgroup around it has to spare.
fn available(root: &Path) -> Option<usize> {
    let mut spare = Vec::new();
    spare.extend(read_number(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024));
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (files, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (CGROUP_V2, path),
            [_, "memory", path] => (CGROUP_V1, path),
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let folder = root.join(files.mount).join(group);
            let Some(limit) = read_number(&folder.join(files.limit), "") else {
                continue;
            };
            let used = read_number(&folder.join(files.used), "").unwrap_or(0);
            let cache = read_number(&folder.join("memory.stat"), files.cache).unwrap_or(0);
            spare.push(limit.saturating_sub(used.saturating_sub(cache)));
        }
    }
    spare.into_iter().min()
}

/// The number that follows `label` at the start of a line.
fn read_number(file: &Path, label: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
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
