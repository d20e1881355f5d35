//! The handle on an attached device.

mod closing;
#[cfg(feature = "metrics")]
mod export_metrics;
#[cfg(feature = "prometheus-client")]
mod export_prometheus;
#[cfg(any(feature = "metrics", feature = "prometheus-client"))]
mod samples;
mod state;

#[cfg(unix)]
use std::os::fd::OwnedFd;
use std::{
    fmt,
    net::{self, IpAddr, SocketAddr},
    sync::Arc,
    thread,
};

use qxdp_engine::{QueueStats, Stats, Wait};
pub(crate) use state::InterfaceState;
use tokio::sync::oneshot;
use tracing::dispatcher;

use crate::{
    error::Error,
    lock::lock,
    modes::{Datapath, Device},
    nic::Attached,
    options::Builder,
    rules::Rules,
    socket::{SocketBuilder, UdpSocket},
};

/// A network interface with our XDP program attached, and an AF_XDP socket on each queue.
///
/// Clones share one attachment, which ends when they and all their sockets are dropped. An
/// interface can have only one XDP program, so open it once and bind all sockets on that.
///
/// For a bond, a VLAN or a device with a virtual function, it attaches to the NICs beneath. The
/// name `auto` stands for the devices of the default routes.
///
/// Opening needs `CAP_NET_RAW`, `CAP_NET_ADMIN` and `CAP_BPF`. Nothing after that needs any.
/// It starts a small child process, `qxdp-policy`, which keeps `CAP_NET_ADMIN` in order to read the
/// host's firewall, and ends with the interface.
///
/// Opening blocks the thread, for seconds on a driver that resets the link, so a task uses
/// [`open_async`](Self::open_async). Closing blocks too outside a tokio runtime. Inside one it goes
/// on in the background, and opening an interface or dropping the runtime waits for it.
#[derive(Clone)]
pub struct Interface {
    pub(crate) state: Arc<InterfaceState>,
}

impl Interface {
    /// Attaches to the named interface with the default options. This blocks.
    ///
    /// # Errors
    ///
    /// As for [`Builder::open`].
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::builder(name).open()
    }

    /// Like [`open`](Self::open), as [`Builder::open_async`] does it.
    ///
    /// # Errors
    ///
    /// As for [`Builder::open`].
    pub fn open_async(name: &str) -> impl Future<Output = Result<Self, Error>> + Send + use<> {
        Self::builder(name).open_async()
    }

    /// Starts choosing options for the named interface.
    pub fn builder(name: &str) -> Builder {
        Builder::new(name)
    }

    /// Binds a socket, which lives on the current tokio runtime.
    ///
    /// Port 0 picks a free port. As with a kernel socket, `[::]` takes IPv4 too unless
    /// `net.ipv6.bindv6only` is set.
    ///
    /// # Errors
    ///
    /// As for [`SocketBuilder::bind`].
    pub fn bind(&self, address: SocketAddr) -> Result<UdpSocket, Error> {
        self.socket().bind(address)
    }

    /// Moves a kernel socket's traffic to AF_XDP, and keeps the socket as the companion.
    ///
    /// Its options hold, whether they were set before or are set later. Each is applied on the
    /// rings, or keeps the traffic concerned in the kernel, and [`UdpSocket::kernel_reason`] then
    /// names it. Where sockets share a port, the kernel picks the one for each flow, so a
    /// reuse-port program works as before.
    ///
    /// # Errors
    ///
    /// As for [`SocketBuilder::adopt`].
    pub fn adopt(&self, socket: net::UdpSocket) -> Result<UdpSocket, Error> {
        self.socket().adopt(socket)
    }

    /// The number of [workers](Builder::workers) that it was opened for.
    pub fn workers(&self) -> usize {
        self.state.shards.count()
    }

    /// Starts choosing options for a socket.
    pub fn socket(&self) -> SocketBuilder {
        SocketBuilder::new(self.state.clone())
    }

    /// The name that the interface was opened by. Several, or those that `auto` took, are joined by
    /// commas.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// The MTU that the interface had when it was opened, whichever datapath it took. Of several,
    /// it is the largest.
    ///
    /// `None` if no device has its name, which a fallback or the mode `Off` allows, and in a build
    /// without AF_XDP.
    pub fn mtu(&self) -> Option<u32> {
        self.state.mtu
    }

    /// The path that ordinary traffic takes. [`Stats::xdp_share`] shows what really did.
    ///
    /// It is [`Datapath::Kernel`] if nothing takes AF_XDP, for a [`kernel_reason`](Self::kernel_reason),
    /// and otherwise the slowest that any of the [`devices`](Self::devices) has.
    pub fn datapath(&self) -> Datapath {
        self.state.datapath()
    }

    /// The NICs whose queues are bound now.
    pub fn devices(&self) -> Vec<Device> {
        self.state.attached().map(Attached::devices).unwrap_or_default()
    }

    /// Why traffic stays off AF_XDP, if any does. It completes a sentence that ends in "because".
    ///
    /// The interface may have fallen back, been deleted, or be a port of a bond or a bridge. The
    /// host's policy may keep a socket in the kernel, in one direction or both. Or all recent traffic
    /// in one direction may have needed the kernel. The answer can change, and the wording too.
    pub fn kernel_reason(&self) -> Option<String> {
        self.state.kernel_reason()
    }

    /// Like [`UdpSocket::kernel_reason`], for the sockets on a UDP port. It suits a caller that
    /// holds only an endpoint.
    pub fn kernel_reason_for(&self, port: u16) -> Option<String> {
        self.state.port_reason(port, None)
    }

    /// The wait mode in effect. Busy polling becomes spinning once the driver proves unable, and
    /// [`Wait::IrqSuspend`] is adaptive while the device lacks its settings.
    pub fn wait(&self) -> Wait {
        let context = self.state.tasks.context();
        self.state.attached().map_or(Wait::Block, |attached| context.wait_in_effect(attached))
    }

    /// The counters of this interface and all its sockets. It may be called from anywhere.
    ///
    /// While a ring is in use, its part of the `frames` gauges is that of an earlier look.
    pub fn stats(&self) -> Stats {
        self.state.stats()
    }

    /// Each worker's part of the [`stats`](Self::stats), in the workers' order.
    ///
    /// The fields outside [`Stats::worker_metrics`] are 0, apart from the `frames` gauges. Workers that
    /// share a queue count its packets at the one that has its ring.
    pub fn worker_stats(&self) -> Vec<Stats> {
        self.state.shards.stats_of_each().collect()
    }

    /// The counters of each receive queue that is bound now.
    pub fn queue_stats(&self) -> Vec<QueueStats> {
        self.state.queue_stats()
    }

    /// Replaces the filter's rules in one step. On an error, the old rules stay.
    ///
    /// This blocks for a few microseconds a prefix, so a task uses [`load_rules`](Self::load_rules).
    ///
    /// # Errors
    ///
    /// If the kernel has no memory for the rules.
    pub fn set_rules(&self, rules: Rules) -> Result<(), Error> {
        let _in_step = lock(&self.state.setting_rules);
        if let Some(attached) = self.state.attached() {
            attached.set_rules(&rules)?;
        }
        self.state.filter.set(rules);
        Ok(())
    }

    /// Like [`set_rules`](Self::set_rules), on a blocking thread of the current tokio runtime.
    ///
    /// # Errors
    ///
    /// As for [`set_rules`](Self::set_rules), and [`Error::NoRuntime`] outside a runtime.
    pub async fn load_rules(&self, rules: Rules) -> Result<(), Error> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let interface = self.clone();
        let loaded = runtime.spawn_blocking(move || interface.set_rules(rules)).await;
        loaded.unwrap_or(Err(Error::NoRuntime))
    }

    /// Applies the filter to something that arrived by another way, such as a TCP connection.
    ///
    /// It counts as one packet from `source`, against its rate and in the [`stats`](Self::stats).
    pub fn admits(&self, source: IpAddr) -> bool {
        // This belongs to no socket, so the first shard counts it.
        let shards = &self.state.shards;
        self.state.filter.admits(source, &shards.get(0).counters, shards.now())
    }

    /// Whether the filter's prefixes deny `source`. This counts nothing.
    pub fn denies(&self, source: IpAddr) -> bool {
        self.state.filter.denies(source)
    }
}

/// Passing the queues from one process to the next. Windows has no descriptors to pass.
#[cfg(unix)]
impl Interface {
    /// Copies of the descriptors that keep our program on the XDP hooks, at most two for each NIC.
    ///
    /// A hook stays filled while any process has them. They are for [`take_queues`](Self::take_queues).
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn hooks(&self) -> Result<Vec<OwnedFd>, Error> {
        self.state.running().map_or(Ok(Vec::new()), |running| running.hooks())
    }

    /// Sends what is on the rings, closes the AF_XDP sockets, and lets go of the hooks. This blocks.
    ///
    /// The interface's sockets go on through the kernel. It needs [`Builder::standby`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the interface was not opened on standby.
    pub fn release_queues(&self) -> Result<(), Error> {
        self.state.standing_by()?.map_or(Ok(()), |running| running.release_queues())
    }

    /// Binds the queues, unless they are bound. This blocks.
    ///
    /// Our program replaces the one in each of a predecessor's [`hooks`](Self::hooks) in one step,
    /// and is attached afresh where there is none. A hook that it cannot use is emptied. This
    /// needs [`Builder::standby`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the interface was not opened on standby, and otherwise as for
    /// [`Builder::open`].
    pub fn take_queues(&self, hooks: Vec<OwnedFd>) -> Result<(), Error> {
        let running = self.state.standing_by()?;
        closing::finish();
        let Some(running) = running else {
            crate::nic::vacate_hooks(&hooks);
            return Ok(());
        };
        running.take_queues(hooks)
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interface({:?}, {})", self.name(), self.datapath())
    }
}

impl Builder {
    /// Attaches to the interface. This blocks, and many drivers reset the link for a moment.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an option that is out of range. Unless [`fallback`](Self::fallback) is
    /// on, also whatever keeps AF_XDP from working, such as a missing interface or capability, or
    /// another XDP program. Each message names the fix.
    pub fn open(mut self) -> Result<Interface, Error> {
        self.options.check()?;
        let interface = Interface { state: Arc::new(InterfaceState::open(&self)?) };
        if let Some(rules) = self.rules.take() {
            interface.set_rules(rules)?;
        }
        Ok(interface)
    }

    /// Like [`open`](Self::open), on a thread of its own, so that it blocks no runtime.
    ///
    /// The thread starts at this call, and has the caller's network namespace and capabilities.
    /// If the future is dropped, the interface is closed as soon as it has opened.
    ///
    /// # Errors
    ///
    /// As for [`Builder::open`].
    pub fn open_async(self) -> impl Future<Output = Result<Interface, Error>> + Send + use<> {
        let (sender, opened) = oneshot::channel();
        let log = dispatcher::get_default(Clone::clone);
        let open = move || _ = sender.send(dispatcher::with_default(&log, || self.open()));
        let started = thread::Builder::new().name("qxdp-open".into()).spawn(open);
        async move {
            let failed = Error::system("open the interface on a thread");
            started.map_err(&failed)?;
            opened.await.map_err(|ended| failed(std::io::Error::other(ended)))?
        }
    }
}
