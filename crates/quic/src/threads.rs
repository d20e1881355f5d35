//! A pinned thread and a runtime for each worker.

use std::{
    fs, io,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use qxdp_udp::Interface;
use tokio::runtime::{self, EnterGuard, Runtime};

use crate::affinity::{allowed_cores, run_on};

/// A current-thread runtime for each worker, before its thread has started.
#[derive(Debug)]
pub struct Threads {
    runtimes: Vec<Runtime>,
    cores: Vec<usize>,
}

impl Threads {
    /// Runtimes for `count` workers, which will be dealt to `cores` in turn.
    pub fn new(count: usize, cores: Vec<usize>) -> io::Result<Self> {
        check_cores(&cores)?;
        let allowed = allowed_cores()?;
        let runtime = |_| {
            let allowed = allowed.clone();
            runtime::Builder::new_current_thread()
                .enable_all()
                // Threads for blocking work would otherwise inherit their worker's core.
                .on_thread_start(move || _ = run_on(&allowed))
                .build()
        };
        Ok(Self { runtimes: (0..count).map(runtime).collect::<io::Result<_>>()?, cores })
    }

    /// Enters a worker's runtime, so that its sockets and endpoints can be made.
    pub fn enter(&self, worker: usize) -> EnterGuard<'_> {
        self.runtimes[worker].enter()
    }

    /// Starts the threads. Each runs `work`, with its number and its input, to its end.
    ///
    /// It warns of a core that is on another NUMA node than every NIC of `nic`.
    pub fn spawn<T, F, W>(
        self,
        nic: &Interface,
        inputs: Vec<T>,
        work: F,
    ) -> io::Result<Vec<JoinHandle<W::Output>>>
    where
        T: Send + 'static,
        F: Fn(usize, T) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let (work, devices) = (Arc::new(work), nic.devices());
        let distant_from_all = |core| {
            let nodes = devices.iter().map(|it| distant_node(Path::new("/sys"), &it.name, core));
            nodes.collect::<Option<Vec<_>>>()?.pop()
        };
        let start = |(worker, (runtime, input)): (usize, (Runtime, T))| {
            let (work, core) = (work.clone(), self.cores.iter().cycle().nth(worker).copied());
            if let Some(core) = core
                && let Some(node) = distant_from_all(core)
            {
                tracing::warn!(
                    worker,
                    core,
                    node,
                    "this worker is not on the NIC's NUMA node: choose cores on that node"
                );
            }
            thread::Builder::new().name(format!("qxdp-worker-{worker}")).spawn(move || {
                if let Some(core) = core
                    && let Err(error) = run_on(&[core])
                {
                    tracing::warn!(core, %error, "cannot pin a worker");
                }
                runtime.block_on(async { work(worker, input).await })
            })
        };
        self.runtimes.into_iter().zip(inputs).enumerate().map(start).collect()
    }
}

/// Fails unless a worker could be pinned to each of `cores`.
pub fn check_cores(cores: &[usize]) -> io::Result<()> {
    let allowed = allowed_cores()?;
    let Some(core) = cores.iter().find(|core| !allowed.contains(core)) else {
        return Ok(());
    };
    let problem = if allowed.is_empty() {
        "threads can be pinned only on Linux: choose no cores".into()
    } else {
        format!("this process may not run on core {core}: choose from its CPU affinity")
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
}

/// The NIC's NUMA node, if `core` is on another.
fn distant_node(sysfs: &Path, interface: &str, core: usize) -> Option<u32> {
    let node =
        fs::read_to_string(sysfs.join(format!("class/net/{interface}/device/numa_node"))).ok()?;
    // A machine with one node says -1.
    let node: u32 = node.trim().parse().ok()?;
    (!sysfs.join(format!("devices/system/cpu/cpu{core}/node{node}")).exists()).then_some(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_on_another_node_than_the_nic_is_noticed() {
        let sysfs = tempfile::tempdir().unwrap();
        let device = sysfs.path().join("class/net/eth0/device");
        for folder in [device.clone(), sysfs.path().join("devices/system/cpu/cpu4/node1")] {
            fs::create_dir_all(folder).unwrap();
        }
        for (node, core, expected) in [("1\n", 4, None), ("0\n", 4, Some(0)), ("-1\n", 4, None)] {
            fs::write(device.join("numa_node"), node).unwrap();
            assert_eq!(distant_node(sysfs.path(), "eth0", core), expected);
        }
    }
}
