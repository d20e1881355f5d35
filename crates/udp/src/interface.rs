//! The handle on an attached device.

use std::{
    fmt,
    net::{self, SocketAddr},
    sync::Arc,
};

use qxdp_device::{Ethtool, Shards as _, lock};

use crate::{
    builder::Builder,
    error::Error,
    modes::{Datapath, Wait},
    rules::Rules,
    socket::{SocketBuilder, UdpSocket},
    state::{Backend, InterfaceState},
    stats::Stats,
};

/// A network interface with our XDP program attached, and an AF_XDP socket on each queue.
///
/// Clones share one attachment, which ends when they and all their sockets are dropped. An
/// interface can have only one XDP program, so open it once and bind all sockets on that.
///
/// Opening needs `CAP_NET_RAW`, `CAP_NET_ADMIN` and `CAP_BPF`. Nothing after that needs any.
///
/// Opening blocks the thread, for seconds on a driver that resets the link. So does closing outside
/// a tokio runtime. Inside one, closing goes on in the background, and opening the same interface
/// again or dropping the runtime waits for it.
#[derive(Clone)]
pub struct Interface {
    state: Arc<InterfaceState>,
}

impl Interface {
    /// Attaches to the named interface with the default options. This blocks.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::builder(name).open()
    }

    /// Starts choosing options for the named interface.
    pub fn builder(name: &str) -> Builder {
        Builder::new(name)
    }

    /// Binds a socket, which lives on the current tokio runtime.
    ///
    /// Port 0 picks a free port. As with a kernel socket, `[::]` takes IPv4 too unless
    /// `net.ipv6.bindv6only` is set.
    pub fn bind(&self, address: SocketAddr) -> Result<UdpSocket, Error> {
        self.socket().bind(address)
    }

    /// Moves a kernel socket's traffic to AF_XDP, and keeps the socket as the companion.
    ///
    /// Its mark, device, traffic class, hop limit and peer are read now and honoured. Sockets that
    /// share a port by `SO_REUSEPORT` divide its flows among them, so adopt all of them or none.
    pub fn adopt(&self, socket: net::UdpSocket) -> Result<UdpSocket, Error> {
        self.socket().adopt(socket)
    }

    /// The number of [workers](Builder::workers) that it was opened for.
    pub fn workers(&self) -> usize {
        self.state.parts().shards.all.len()
    }

    /// Starts choosing options for a socket.
    pub fn socket(&self) -> SocketBuilder {
        SocketBuilder::new(self.state.clone())
    }

    /// The name that the interface was opened by.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// The MTU that the interface had when it was opened, whichever datapath it took.
    ///
    /// `None` if no device has its name, which a fallback or the mode `Off` allows.
    pub fn mtu(&self) -> Option<u32> {
        self.state.mtu
    }

    /// The path that ordinary traffic takes. [`Stats::xdp_share`] shows what really did.
    ///
    /// It is [`Datapath::Kernel`] whenever there is a [`kernel_reason`](Self::kernel_reason).
    pub fn datapath(&self) -> Datapath {
        let attached = self.state.attached().filter(|_| self.kernel_reason().is_none());
        attached.map_or(Datapath::Kernel, |attached| Datapath::from_device(attached.datapath))
    }

    /// Why nothing takes AF_XDP, if nothing does. It completes a sentence that ends in "because".
    ///
    /// The interface may have fallen back, been deleted, or be a port of a bond or a bridge. Or
    /// all traffic so far may have needed the kernel. The answer can change, and the wording too.
    pub fn kernel_reason(&self) -> Option<String> {
        let parts = self.state.parts();
        match &parts.backend {
            Backend::Xdp(device) => device.attached().kernel_reason(parts.shards.traffic().xdp > 0),
            Backend::Kernel { reason, .. } => Some(reason.clone()),
        }
    }

    /// The wait mode in effect. Busy polling becomes spinning once the driver proves unable.
    pub fn wait(&self) -> Wait {
        let wait = Wait::from_engine(self.state.parts().waiting.in_effect());
        self.state.attached().map_or(Wait::Block, |_| wait)
    }

    /// The counters of this interface and all its sockets. It may be called from anywhere.
    ///
    /// While a ring is in use, its part of the `frames` gauges is that of an earlier look.
    pub fn stats(&self) -> Stats {
        let (parts, mut stats) = (self.state.parts(), Stats::default());
        for shard in &parts.shards.all {
            shard.refusals.expire(parts.shards.now());
            stats.add_counters(&shard.counters);
        }
        parts.shards.count_frames().for_each(|count| stats.add_frames(count));
        match &parts.backend {
            Backend::Xdp(device) => stats.add_device(&device.attached().stats()),
            Backend::Kernel { device, .. } => {
                let running = |device: &Ethtool| device.is_running().unwrap_or(false);
                stats.link_up = device.as_ref().is_none_or(running).into();
            }
        }
        stats
    }

    /// Replaces the filter's rules in one step. On an error, the old rules stay.
    ///
    /// This blocks for a few microseconds a prefix, so a task uses [`load_rules`](Self::load_rules).
    pub fn set_rules(&self, rules: Rules) -> Result<(), Error> {
        let (_in_step, rules) = (lock(&self.state.setting_rules), rules.into_set());
        if let Some(attached) = self.state.attached() {
            attached.set_rules(&rules).map_err(Error::from_device)?;
        }
        self.state.filter.set(rules);
        Ok(())
    }

    /// Like [`set_rules`](Self::set_rules), on a blocking thread of the current tokio runtime.
    pub async fn load_rules(&self, rules: Rules) -> Result<(), Error> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let interface = self.clone();
        let loaded = runtime.spawn_blocking(move || interface.set_rules(rules)).await;
        loaded.unwrap_or(Err(Error::NoRuntime))
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interface({:?}, {})", self.name(), self.datapath())
    }
}

impl Builder {
    /// Attaches to the interface. This blocks, and many drivers reset the link for a moment.
    pub fn open(mut self) -> Result<Interface, Error> {
        self.check()?;
        let interface = Interface { state: Arc::new(InterfaceState::open(&self)?) };
        if let Some(rules) = self.rules.take() {
            interface.set_rules(rules)?;
        }
        Ok(interface)
    }
}
