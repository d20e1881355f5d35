//! A pinned thread and a runtime for each worker.

use std::{
    fs,
    future::poll_fn,
    io,
    path::Path,
    sync::Arc,
    task::Poll,
    thread::{self, JoinHandle},
};

use qxdp_udp::Interface;
use tokio::runtime::{self, EnterGuard, Runtime};

use super::affinity::{allowed_cores, check_cores, run_on};

/// A current-thread runtime for each worker, before its thread has started.
pub(super) struct Threads {
    runtimes: Vec<Runtime>,
    cores: Vec<usize>,
}

impl Threads {
    /// Runtimes for `count` workers, which will be dealt to `cores` in turn.
    pub(super) fn new(count: usize, cores: Vec<usize>) -> io::Result<Self> {
        check_cores(&cores)?;
        let mut runtimes = Vec::new();
        for _ in 0..count {
            let allowed = allowed_cores()?;
            let runtime = runtime::Builder::new_current_thread()
                .enable_all()
                // Threads for blocking work would otherwise inherit their worker's core.
                .on_thread_start(move || _ = run_on(&allowed))
                .build()?;
            runtimes.push(runtime);
        }
        Ok(Self { runtimes, cores })
    }

    /// Enters a worker's runtime, so that its sockets and endpoints can be made.
    pub(super) fn enter(&self, worker: usize) -> EnterGuard<'_> {
        self.runtimes[worker].enter()
    }

    /// Starts the threads. Each runs `work` on all of its own `endpoints` together.
    pub(super) fn spawn<E, F, W>(
        self,
        nic: &Interface,
        endpoints: Vec<Vec<E>>,
        work: F,
    ) -> io::Result<Vec<JoinHandle<Vec<W::Output>>>>
    where
        E: Send + 'static,
        F: Fn(usize, E) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let work = Arc::new(work);
        let mut cores = self.cores.iter().copied().cycle();
        let mut threads = Vec::new();
        for (worker, (runtime, endpoints)) in self.runtimes.into_iter().zip(endpoints).enumerate() {
            let core = cores.next();
            if let Some(core) = core {
                warn_if_distant(nic, worker, core);
            }
            let work = work.clone();
            let run = move || {
                if let Some(core) = core
                    && let Err(error) = run_on(&[core])
                {
                    tracing::warn!(core, %error, "cannot pin a worker");
                }
                // The iterator is lazy, so `work` is called inside the runtime.
                let futures = endpoints.into_iter().map(|endpoint| work(worker, endpoint));
                runtime.block_on(join_all(futures))
            };
            threads.push(thread::Builder::new().name(format!("qxdp-worker-{worker}")).spawn(run)?);
        }
        Ok(threads)
    }
}

/// Runs `futures` in one task, so that they need not be `Send`, and returns their outputs in order.
async fn join_all<W: Future>(futures: impl Iterator<Item = W>) -> Vec<W::Output> {
    let mut slots: Vec<_> = futures.map(|future| (Box::pin(future), None)).collect();
    poll_fn(|cx| {
        for (future, output) in &mut slots {
            if output.is_none()
                && let Poll::Ready(value) = future.as_mut().poll(cx)
            {
                *output = Some(value);
            }
        }
        let all_ended = slots.iter().all(|(_, output)| output.is_some());
        if all_ended { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    slots.into_iter().filter_map(|(_, output)| output).collect()
}

/// Warns if `core` is on another NUMA node than every NIC of `nic`.
fn warn_if_distant(nic: &Interface, worker: usize, core: usize) {
    let mut node = None;
    for device in nic.devices() {
        node = distant_node(Path::new("/sys"), &device.name, core);
        if node.is_none() {
            return;
        }
    }
    if let Some(node) = node {
        tracing::warn!(
            worker,
            core,
            node,
            "this worker is not on the NIC's NUMA node: choose cores on that node"
        );
    }
}

/// The NIC's NUMA node, if `core` is on another.
fn distant_node(sysfs: &Path, interface: &str, core: usize) -> Option<u32> {
    let path = sysfs.join(format!("class/net/{interface}/device/numa_node"));
    // A machine with one node says -1, which does not parse.
    let node: u32 = fs::read_to_string(path).ok()?.trim().parse().ok()?;
    let is_local = sysfs.join(format!("devices/system/cpu/cpu{core}/node{node}")).exists();
    (!is_local).then_some(node)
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
