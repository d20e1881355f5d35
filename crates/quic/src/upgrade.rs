//! A handover as async code sees it: one endpoint, calls that do not block, and when to exit.

use std::{
    future::poll_fn, io, net::SocketAddr, path::Path, pin::pin, task::Poll, thread, time::Duration,
};

use qxdp_udp::Interface;
use tokio::{sync::oneshot, time::sleep};
use tracing::dispatcher;

use crate::{Generation, Handover, Library, Phase, invalid_input};

/// A retired process stays at least this long. A client that got a Retry from it has to come back
/// to it, and a successor that fails tends to do so early.
const MIN_RETIREMENT: Duration = Duration::from_secs(2);

/// For one endpoint on the caller's runtime.
impl<L: Library + 'static> Handover<L> {
    /// Like [`connect`](Self::connect), on a thread of its own, so that it blocks no runtime.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does.
    pub async fn connect_async(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref().to_owned();
        on_thread(|| Self::connect(path)).await
    }

    /// Makes the one endpoint of this process, on the current tokio runtime of either kind.
    ///
    /// It sends and receives nothing until the process [takes over](Self::take_over_async). `nic`
    /// must have been opened in [standby](qxdp_udp::Builder::standby).
    ///
    /// The generator of connection IDs and the reset key in `endpoint_config` are replaced, since
    /// all processes must read each other's IDs. To choose those keys, or to serve several
    /// addresses, use [`workers`](Self::workers) and [`Workers::endpoints`](crate::Workers::endpoints).
    ///
    /// # Errors
    ///
    /// Fails as those two calls do, or with `InvalidInput` if `nic` has several workers.
    pub fn endpoint(
        &mut self,
        nic: &Interface,
        address: SocketAddr,
        endpoint_config: L::EndpointConfig,
        server_config: L::ServerConfig,
    ) -> io::Result<L::Endpoint> {
        if nic.workers() > 1 {
            return Err(invalid_input(
                "one endpoint cannot serve several workers' queues: open the interface with one \
                 worker, or use `Handover::workers`",
            ));
        }
        let workers = self.workers(nic, &[address])?.endpoint_config(endpoint_config);
        Ok(workers.endpoints(server_config)?.remove(0))
    }

    /// Like [`take_over`](Self::take_over), on a thread of its own, so that it blocks no runtime.
    ///
    /// Dropping the future does not stop the takeover, so the process should then exit.
    ///
    /// # Errors
    ///
    /// Fails as `take_over` does.
    pub async fn take_over_async(self) -> io::Result<Generation> {
        on_thread(|| self.take_over()).await
    }
}

impl Generation {
    /// Waits until the process has nothing left to do, or is [`Stopping`](Phase::Stopping). It is
    /// safe to cancel.
    ///
    /// Once the process has been [`Retired`](Phase::Retired) for 2 seconds, this calls `idle`,
    /// which waits for the last connection to end, as an endpoint's `wait_idle` does. If the process
    /// has to serve again before that, the wait starts afresh.
    pub async fn until_finished<F: Future>(&self, mut idle: impl FnMut() -> F) {
        let mut generation = self.clone();
        loop {
            let is_retired = match generation.phase() {
                Phase::Serving => false,
                Phase::Retired => true,
                Phase::Stopping => return,
            };
            let mut changed = pin!(generation.changed());
            let mut drained = pin!(async {
                sleep(MIN_RETIREMENT).await;
                idle().await;
            });
            let is_drained = poll_fn(|cx| match changed.as_mut().poll(cx) {
                Poll::Ready(_) => Poll::Ready(false),
                Poll::Pending if is_retired => drained.as_mut().poll(cx).map(|()| true),
                Poll::Pending => Poll::Pending,
            });
            if is_drained.await {
                return;
            }
        }
    }
}

/// A thread of tokio's blocking pool might lack the caller's network namespace and capabilities.
async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, outcome) = oneshot::channel();
    let log = dispatcher::get_default(Clone::clone);
    let run = move || _ = sender.send(dispatcher::with_default(&log, work));
    thread::Builder::new().name("qxdp-handover".into()).spawn(run)?;
    outcome.await.map_err(io::Error::other)?
}
