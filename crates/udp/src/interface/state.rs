//! What an interface's handles and sockets share.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    time::Instant,
};

use qxdp_engine::{QueueStats, RateCap, ShardConfig, SocketId, Stats};
use socket2::Socket;

use super::closing;
use crate::{
    capture::Capture,
    error::Error,
    modes::{Datapath, XdpMode},
    nic::{Attached, Prepared, Running},
    options::Builder,
    rules::Filter,
    shards::{Shards, Traffic},
    sys::{self, Ethtool},
    task::{TaskContext, TaskRegistry},
};

pub(crate) struct InterfaceState {
    pub(crate) name: String,
    pub(crate) mtu: Option<u32>,
    pub(crate) filter: Filter,
    /// Keeps the XDP program's copy of the rules in step with `filter`.
    pub(super) setting_rules: Mutex<()>,
    /// Where workers share one kernel socket, this is held from a read until its datagrams are in
    /// their inboxes, which keeps each flow in order.
    pub(crate) reading_shared_socket: Mutex<()>,
    /// The [identities](sys::identity_of) of the kernel sockets that we have bound in groups, each
    /// with the size that we gave its receive buffer.
    pub(crate) group_members: Mutex<HashMap<u64, usize>>,
    pub(crate) capture: Option<Capture>,
    /// Every transmit must pass an egress, since there are rings or a rate cap.
    pub(crate) is_scheduled: bool,
    pub(crate) shards: Arc<Shards>,
    pub(crate) tasks: Arc<TaskRegistry>,
    /// Its queues may be released and taken.
    stands_by: bool,
    backend: Backend,
}

enum Backend {
    Xdp(Running),
    /// The companions carry everything, for good.
    Kernel {
        reason: String,
        /// The named devices that exist, for the gauge `link_up`.
        devices: Vec<Ethtool>,
    },
}

impl InterfaceState {
    pub(super) fn open(builder: &Builder) -> Result<Self, Error> {
        let options = &builder.options;
        sys::check_options(options)?;
        if options.mode == XdpMode::Off {
            return Ok(Self::on_kernel(builder, "the XDP mode is `off`".into(), Vec::new()));
        }
        let reason = match Self::attach(builder) {
            Ok(state) => match state.why_never_bound(builder) {
                None => return Ok(state),
                Some(reason) => reason,
            },
            Err(error) if !options.fallback || matches!(error, Error::Invalid(_)) => {
                return Err(error);
            }
            Err(Error::KernelOnly { .. }) => "this build has no AF_XDP".into(),
            Err(error) => error.to_string(),
        };
        tracing::warn!("using a kernel socket, because {reason}");
        let devices = options.names.iter().filter_map(|name| Ethtool::new(name).ok()).collect();
        Ok(Self::on_kernel(builder, reason, devices))
    }

    #[inline]
    pub(crate) fn attached(&self) -> Option<&Attached> {
        self.running().map(|running| &**running.attached())
    }

    /// Refuses a socket that the interface cannot serve.
    pub(crate) fn check_socket(&self, socket: &Socket, worker: Option<usize>) -> Result<(), Error> {
        let workers = self.shards.count();
        if let Some(worker) = worker.filter(|&worker| worker >= workers) {
            return Err(Error::Invalid(format!(
                "there is no worker {worker}: open the interface with more than {workers}"
            )));
        }
        if self.attached().is_some_and(|attached| !attached.shares_namespace(socket)) {
            return Err(Error::Invalid(
                "the socket is in another network namespace: make it where the interface was opened"
                    .into(),
            ));
        }
        Ok(())
    }

    pub(crate) fn datapath(&self) -> Datapath {
        let Some(attached) = self.attached() else {
            return Datapath::Kernel;
        };
        if let Some((_, holds_for_all)) = attached.kernel_reason(self.shards.traffic())
            && holds_for_all
        {
            return Datapath::Kernel;
        }
        attached.devices().iter().map(|device| device.datapath).max().unwrap_or(Datapath::Kernel)
    }

    pub(super) fn kernel_reason(&self) -> Option<String> {
        match &self.backend {
            Backend::Xdp(running) => {
                let (reason, _) = running.attached().kernel_reason(self.shards.traffic())?;
                Some(reason)
            }
            Backend::Kernel { reason, .. } => Some(reason.clone()),
        }
    }

    /// Why a UDP port's traffic stays off the rings, or that of `only` one of its sockets.
    pub(crate) fn port_reason(&self, port: u16, only: Option<SocketId>) -> Option<String> {
        match &self.backend {
            Backend::Xdp(running) => running.attached().port_reason(port, only),
            Backend::Kernel { reason, .. } => Some(reason.clone()),
        }
    }

    pub(super) fn queue_stats(&self) -> Vec<QueueStats> {
        self.attached().map(Attached::queue_stats).unwrap_or_default()
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = self.shards.stats();
        match &self.backend {
            Backend::Xdp(running) => stats += running.attached().stats(),
            Backend::Kernel { devices, .. } => {
                let is_running = |device: &Ethtool| device.is_running().unwrap_or(false);
                stats.link_up = (devices.is_empty() || devices.iter().any(is_running)).into();
            }
        }
        stats
    }

    #[inline]
    pub(super) fn running(&self) -> Option<&Running> {
        match &self.backend {
            Backend::Xdp(running) => Some(running),
            Backend::Kernel { .. } => None,
        }
    }

    /// `None` if there are no queues to pass, as after a fallback.
    pub(super) fn standing_by(&self) -> Result<Option<&Running>, Error> {
        match self.running() {
            Some(_) if !self.stands_by => Err(Error::Invalid(
                "this interface keeps its queues: open it with `standby(true)`".into(),
            )),
            running => Ok(running),
        }
    }

    fn attach(builder: &Builder) -> Result<Self, Error> {
        closing::finish();
        let epoch = Instant::now();
        let prepared = Prepared::new(builder.options.clone(), epoch)?;
        let names = prepared.names();
        let tasks = new_registry(builder, &names, Some(prepared.attached().clone()), epoch);
        let running = prepared.start(tasks.clone())?;
        Ok(Self::new(builder, &names, tasks, Backend::Xdp(running)))
    }

    /// Why no NIC is bound, if none ever will be. `auto` declines a NIC without native XDP.
    fn why_never_bound(&self, builder: &Builder) -> Option<String> {
        let attached = self.attached()?;
        let may_bind_later = builder.options.keeps_rights() || attached.awaits_predecessor();
        if may_bind_later || !attached.devices().is_empty() {
            return None;
        }
        let (reason, _) = attached.kernel_reason(Traffic::default()).unwrap_or_default();
        Some(reason)
    }

    fn on_kernel(builder: &Builder, reason: String, devices: Vec<Ethtool>) -> Self {
        let names = &builder.options.names;
        let tasks = new_registry(builder, names, None, Instant::now());
        Self::new(builder, names, tasks, Backend::Kernel { reason, devices })
    }

    fn new(
        builder: &Builder,
        names: &[String],
        tasks: Arc<TaskRegistry>,
        backend: Backend,
    ) -> Self {
        Self {
            name: names.join(","),
            mtu: names.iter().filter_map(|name| mtu_of(name)).max(),
            filter: Filter::default(),
            setting_rules: Mutex::new(()),
            reading_shared_socket: Mutex::new(()),
            group_members: Mutex::default(),
            capture: builder.capture.clone(),
            is_scheduled: matches!(backend, Backend::Xdp(_)) || builder.options.max_rate.is_some(),
            shards: tasks.shards().clone(),
            tasks,
            stands_by: builder.options.standby,
            backend,
        }
    }
}

impl Drop for InterfaceState {
    fn drop(&mut self) {
        let closed = Backend::Kernel { reason: String::new(), devices: Vec::new() };
        if let Backend::Xdp(running) = std::mem::replace(&mut self.backend, closed) {
            closing::start(running);
        }
    }
}

/// Makes the shards, which have no rings yet, and the registry for their tasks.
fn new_registry(
    builder: &Builder,
    names: &[String],
    attached: Option<Arc<Attached>>,
    epoch: Instant,
) -> Arc<TaskRegistry> {
    let options = &builder.options;
    let config = ShardConfig {
        batch_size: options.batch_size,
        rate_cap: options.max_rate.map(|rate| Arc::new(RateCap::new(rate))),
        tap: builder.capture.as_ref().map(|capture| capture.tap.clone()),
        seed: RandomState::new().hash_one(()),
        lease_clock: attached.as_ref().map(|attached| attached.leases.clock()).unwrap_or_default(),
        picks: attached
            .as_ref()
            .map(|attached| attached.leases.picks().clone())
            .unwrap_or_default(),
        ..ShardConfig::default()
    };
    let shards = Arc::new(Shards::new(options.workers, &config, epoch));
    TaskRegistry::new(TaskContext::new(names.join(","), options, shards, attached))
}

fn mtu_of(name: &str) -> Option<u32> {
    // The kernel would try to load a module for the missing device.
    if name.is_empty() {
        return None;
    }
    Ethtool::new(name).and_then(|device| device.mtu()).ok()
}
