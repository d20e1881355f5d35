//! One worker: its runtime, its endpoints and its pinned thread.

use std::{
    fmt, fs,
    future::poll_fn,
    io, mem,
    path::Path,
    sync::Arc,
    task::Poll,
    thread::{self, JoinHandle},
};

use qxdp_udp::Interface;
use tokio::runtime::{self, Handle, Runtime};

use super::affinity::{allowed_cores, run_on};

/// A worker from [`Workers::build`](crate::Workers::build), whose thread has yet to start.
///
/// `E` is the library's endpoint. The endpoints do nothing until [`spawn`](Self::spawn), and end if
/// the worker is dropped instead.
#[must_use]
pub struct Worker<E> {
    index: usize,
    core: Option<usize>,
    pub(super) endpoints: Vec<E>,
    /// Present until the thread takes it.
    runtime: Option<Runtime>,
}

impl<E: Send + 'static> Worker<E> {
    /// The worker's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The worker's endpoint for the first address.
    pub fn endpoint(&self) -> &E {
        &self.endpoints[0]
    }

    /// The worker's endpoint for each of the [addresses](crate::Workers::local_addrs).
    pub fn endpoints(&self) -> &[E] {
        &self.endpoints
    }

    /// Starts the thread, which calls `work` and runs its future on the worker's runtime.
    ///
    /// The future need not be `Send`. When it ends, so do the runtime and the endpoints.
    ///
    /// # Errors
    ///
    /// Fails if the thread cannot be started.
    pub fn spawn<W>(
        mut self,
        work: impl FnOnce() -> W + Send + 'static,
    ) -> io::Result<JoinHandle<W::Output>>
    where
        W: Future<Output: Send + 'static>,
    {
        thread::Builder::new().name(format!("qxdp-worker-{}", self.index)).spawn(move || {
            if let Some(core) = self.core
                && let Err(error) = run_on(&[core])
            {
                tracing::warn!(core, %error, "cannot pin a worker");
            }
            let runtime = self.runtime.take().expect("a worker is spawned once");
            let _endpoints = mem::take(&mut self.endpoints);
            runtime.block_on(async { work().await })
        })
    }

    /// A worker that has no endpoints yet.
    pub(super) fn new(nic: &Interface, index: usize, core: Option<usize>) -> io::Result<Self> {
        if let Some(core) = core {
            warn_if_distant(nic, index, core);
        }
        let allowed = allowed_cores()?;
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            // Threads for blocking work would otherwise inherit their worker's core.
            .on_thread_start(move || _ = run_on(&allowed))
            .build()?;
        Ok(Self { index, core, endpoints: Vec::new(), runtime: Some(runtime) })
    }

    pub(super) fn runtime(&self) -> Handle {
        self.runtime.as_ref().expect("the thread has not started").handle().clone()
    }

    /// Starts the thread, which runs `work` on all of the worker's endpoints together.
    pub(super) fn spawn_on_each<F, W>(
        mut self,
        work: Arc<F>,
    ) -> io::Result<JoinHandle<Vec<W::Output>>>
    where
        F: Fn(usize, E) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let index = self.index;
        let endpoints = mem::take(&mut self.endpoints);
        self.spawn(move || {
            join_all(endpoints.into_iter().map(move |endpoint| work(index, endpoint)))
        })
    }
}

impl<E> Drop for Worker<E> {
    fn drop(&mut self) {
        // Dropping a runtime in the usual way panics if the caller is in another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl<E> fmt::Debug for Worker<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({})", self.index)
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
