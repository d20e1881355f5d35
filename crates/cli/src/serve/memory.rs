//! Fitting the server into the memory that it may use, and giving back what it has freed.

use std::{ffi::c_long, fs, path::Path, time::Duration};

use qxdp_h3::Limits;
use tokio::time::sleep;

use super::Options;
use crate::background;

const MIB: usize = 1 << 20;
/// With less memory than this, the heap gets no huge pages. They are faster, but each thread then
/// takes megabytes, and a page that is mostly free cannot be given back.
const MIN_BYTES_FOR_HUGE_PAGES: usize = 4096 * MIB;
/// What a worker takes for its stack, its spare buffers and its part of the heap.
const WORKER_BYTES: usize = 2 * MIB;
const WORKER_BYTES_WITH_HUGE_PAGES: usize = 8 * MIB;
/// What the library allows for frames by default.
const DEFAULT_FRAME_BYTES: usize = 64 * MIB;
/// The largest window of the one decoder that checks compressed siblings.
const DECODER_BYTES: usize = 16 * MIB;
/// How often each thread gives the memory that it has freed back to the system.
const RELEASE_PERIOD: Duration = Duration::from_secs(2);
/// The least that is given back at a time. mimalloc would wait for a whole huge page to be free, and
/// a few lasting allocations then keep a third of a crowd's memory.
const MIN_RELEASE_KIB: c_long = 64;

/// The most memory that this process can have.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    limit: usize,
}

impl Memory {
    /// Reads the limit, and holds the heap, the logs and the frames to their shares of it.
    pub(super) fn apportion(options: &mut Options) -> Self {
        let limit = read_limit(Path::new("/")).unwrap_or(usize::MAX);
        if limit < MIN_BYTES_FOR_HUGE_PAGES {
            _ = rustix::thread::disable_transparent_huge_pages(true);
        }
        mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_min_size, MIN_RELEASE_KIB);
        background::limit_queues(limit / 128);
        if limit / 4 < DEFAULT_FRAME_BYTES {
            options.datapath.set_default_memory_budget(limit / 4);
        }
        Self { limit }
    }

    /// The server's limits: the flags, and defaults that fit what is left.
    ///
    /// Call this once the frames, the lists and the certificates are in memory.
    pub(super) fn limits(self, options: &Options) -> Limits {
        let resident = read_number(Path::new("/proc/self/status"), "VmRSS:").unwrap_or(0) << 10;
        let has_huge_pages = self.limit >= MIN_BYTES_FOR_HUGE_PAGES;
        let worker = if has_huge_pages { WORKER_BYTES_WITH_HUGE_PAGES } else { WORKER_BYTES };
        let decoder = if options.site.precompressed { DECODER_BYTES } else { 0 };
        // The quarter is for the logs' queues, the kernel's buffers and the gaps in the heap.
        let set_aside = self.limit / 4 + resident + options.workers * worker + decoder;
        let mut room = self.limit.saturating_sub(set_aside);
        // The next process may share the cgroup, and frames are made only at the takeover.
        if options.handover.is_some() {
            room /= 2;
        }

        let limits = options.limits.over(Limits::within(room));
        let unlimited = options.limits.over(Limits::default());
        let limit_mib = self.limit / MIB;
        let response_mib = limits.response_memory / MIB;
        if limits.response_memory > room {
            tracing::warn!(
                "{response_mib} MiB for responses do not fit into the {} MiB that are left of \
                 {limit_mib} MiB: lower --response-memory or --workers, or allow more memory",
                room / MIB
            );
        } else if limits.response_memory < unlimited.response_memory
            || limits.connections < unlimited.connections
        {
            tracing::info!(
                "memory is limited to {limit_mib} MiB, so the limits are --response-memory \
                 {response_mib} --max-connections {}",
                limits.connections
            );
        }
        limits
    }
}

/// Keeps the calling thread's heap small. mimalloc gives memory back only while it is being used,
/// and so would keep all of a crowd's after the crowd has left.
pub(super) async fn release_forever() {
    loop {
        sleep(RELEASE_PERIOD).await;
        mimalloc::collect(false);
    }
}

/// The least of the host's memory, and the limits of our cgroup and of every cgroup around it.
fn read_limit(root: &Path) -> Option<usize> {
    let mut limits = Vec::new();
    limits.extend(read_number(&root.join("proc/meminfo"), "MemTotal:").map(|kib| kib << 10));
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for line in memberships.lines() {
        // Version 1 also reports the limits of ancestors that a container cannot see. Above
        // `memory.high`, version 2 all but stops a process.
        let (mount, sources, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", [("memory.max", ""), ("memory.high", "")], group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => (
                "sys/fs/cgroup/memory",
                [("memory.limit_in_bytes", ""), ("memory.stat", "hierarchical_memory_limit ")],
                group,
            ),
            _ => continue,
        };
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            for (file, label) in sources {
                limits.extend(read_number(&root.join(mount).join(ancestor).join(file), label));
            }
        }
    }
    limits.into_iter().min()
}

/// The number on the first line that starts with `label`.
fn read_number(file: &Path, label: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_of_either_version_and_any_ancestor_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text, expected) in [
            ("proc/self/cgroup", "5:cpu:/a\n4:cpuset,memory:/docker/1\n0::/pod/app\n", None),
            ("proc/meminfo", "MemTotal:  9 kB\n", Some(9216)),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n", Some(9216)),
            ("sys/fs/cgroup/other/memory.max", "1\n", Some(9216)),
            ("sys/fs/cgroup/pod/memory.max", "8000\n", Some(8000)),
            ("sys/fs/cgroup/pod/app/memory.high", "7000\n", Some(7000)),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n", Some(6000)),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\nhierarchical_memory_limit 50\n", Some(50)),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            assert_eq!(read_limit(root.path()), expected, "{file}");
        }
    }
}
