//! The handle on an attached device.

mod attached;

use std::{
    fmt,
    net::{self, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Instant,
};

use crate::{
    Builder, Error, Nanos, Rules, Stats, UdpSocket, Wait, XdpMode,
    attach::{self, Attachment, Outcome},
    control,
    filter::Filter,
    lock,
    socket::{Role, companion},
    stats::Counters,
    sys::Ethtool,
    tap::Tap,
    tx::limiter::Limiter,
};
pub(crate) use attached::{Attached, KernelReason};

/// A network interface with our XDP program attached, and an AF_XDP socket on each queue.
///
/// Clones share one attachment, which ends when they and all their sockets are dropped. An
/// interface can have only one XDP program, so open it once and bind all sockets on that.
///
/// Opening needs `CAP_NET_RAW`, `CAP_NET_ADMIN` and `CAP_BPF`. Nothing after that needs any.
#[derive(Clone)]
pub struct Interface(Arc<Inner>);

struct Inner {
    common: Arc<Common>,
    backend: Backend,
}

enum Backend {
    Xdp {
        attached: Arc<Attached>,
        control_thread: Option<JoinHandle<()>>,
    },
    /// `device` is `None` if no interface was asked for.
    Kernel {
        reason: String,
        device: Option<Ethtool>,
    },
}

impl Interface {
    /// Attaches to the named interface with the default options.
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
        self.adopt(companion::bind(address)?)
    }

    /// Moves a kernel socket's traffic to AF_XDP, and keeps the socket as the companion.
    ///
    /// Its mark, device, traffic class and hop limit are read now and honoured. A connected
    /// socket stays on the kernel.
    pub fn adopt(&self, socket: net::UdpSocket) -> Result<UdpSocket, Error> {
        UdpSocket::new(self, socket, Role::Plain)
    }

    /// The name that the interface was opened by.
    pub fn name(&self) -> &str {
        &self.common().name
    }

    /// The path that ordinary traffic takes. [`Stats::xdp_share`] shows what really did.
    ///
    /// It is [`Datapath::Kernel`] whenever there is a [`kernel_reason`](Self::kernel_reason).
    pub fn datapath(&self) -> Datapath {
        let attached = self.attached().filter(|_| self.kernel_reason().is_none());
        attached.map_or(Datapath::Kernel, |attached| attached.datapath)
    }

    /// Why nothing takes AF_XDP, if nothing does. It completes a sentence that ends in "because".
    ///
    /// The interface may have fallen back, been deleted, or be a port of a bond or a bridge. Or
    /// all traffic so far may have needed the kernel. The answer can change, and the wording too.
    pub fn kernel_reason(&self) -> Option<String> {
        let attached = match &self.0.backend {
            Backend::Xdp { attached, .. } => attached,
            Backend::Kernel { reason, .. } => return Some(reason.clone()),
        };
        let reason = lock(&attached.kernel_reason).clone()?;
        let mut stats = Stats::default();
        self.common().add_to(&mut stats);
        let refuted =
            matches!(reason, KernelReason::UntilFirstPacket(_)) && stats.xdp_share() > 0.0;
        (!refuted).then(|| reason.text().into())
    }

    /// The wait mode in effect. Busy polling becomes spinning once the driver proves unable.
    pub fn wait(&self) -> Wait {
        self.attached().map_or(Wait::Block, |attached| attached.wait())
    }

    /// The counters of this interface and all its sockets. It may be called from anywhere.
    ///
    /// While a ring is in use, its part of the `frames` gauges is that of an earlier look.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        self.common().add_to(&mut stats);
        match &self.0.backend {
            Backend::Xdp { attached, .. } => attached.add_to(&mut stats),
            Backend::Kernel { device, .. } => {
                let running = |device: &Ethtool| device.is_running().unwrap_or(false);
                stats.link_up = device.as_ref().is_none_or(running).into();
            }
        }
        stats
    }

    /// Replaces the filter's rules in one step. On an error, the old rules stay.
    ///
    /// This blocks for a few microseconds a prefix. An interface that may fall back to the kernel
    /// must be given [`Builder::rules`] first, even if they are empty.
    pub fn set_rules(&self, rules: Rules) -> Result<(), Error> {
        let common = self.common();
        if common.bypassed.load(Ordering::Relaxed) {
            return Err(Error::Invalid(
                "quinn's own socket is in use and cannot filter: open the interface with `Builder::rules`".into(),
            ));
        }
        // The lock keeps both copies of the rules in step.
        let mut kernel = self.attached().map(|attached| lock(&attached.filter));
        if let Some(kernel) = &mut kernel {
            kernel.replace(&rules).map_err(Error::system("load the filter's rules"))?;
        }
        common.filtered.store(true, Ordering::Relaxed);
        common.filter.set(rules);
        Ok(())
    }

    pub(crate) fn new(options: Builder) -> Result<Self, Error> {
        let outcome = match options.mode {
            XdpMode::Off => None,
            _ => Some(attach::attach(&options)),
        };
        Self::from_outcome(outcome, options)
    }

    /// `outcome` is that of attaching, if that was tried.
    pub(crate) fn from_outcome(
        outcome: Option<Result<Outcome, Error>>,
        mut options: Builder,
    ) -> Result<Self, Error> {
        let common = Arc::new(Common::new(&options));
        let fall_back = |reason: String| {
            tracing::warn!("using a kernel socket, because {reason}");
            Backend::Kernel { reason, device: Ethtool::new(&options.name).ok() }
        };
        let started = outcome.map(|outcome| match outcome? {
            Outcome::Attached(attachment) => start(*attachment, &options, &common),
            Outcome::Declined(reason) => Ok(fall_back(reason)),
        });
        let backend = match started {
            None => Backend::Kernel { reason: "the XDP mode is `off`".into(), device: None },
            Some(Ok(backend)) => backend,
            Some(Err(error)) if options.fallback && !matches!(error, Error::Invalid(_)) => {
                fall_back(error.to_string())
            }
            Some(Err(error)) => return Err(error),
        };
        let interface = Self(Arc::new(Inner { common, backend }));
        if let Some(rules) = options.rules.take() {
            interface.set_rules(rules)?;
        }
        Ok(interface)
    }

    #[inline]
    pub(crate) fn common(&self) -> &Common {
        &self.0.common
    }

    #[inline]
    pub(crate) fn attached(&self) -> Option<&Attached> {
        match &self.0.backend {
            Backend::Xdp { attached, .. } => Some(attached),
            Backend::Kernel { .. } => None,
        }
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interface({:?}, {})", self.name(), self.datapath())
    }
}

impl Drop for Inner {
    /// Redirecting stops first, then the sockets close, and their memory goes last.
    fn drop(&mut self) {
        if let Backend::Xdp { attached, control_thread } = &mut self.backend {
            attached.linger();
            attached.control.stop();
            _ = control_thread.take().map(JoinHandle::join);
            lock(&attached.steering).detach("it is closed".into());
        }
    }
}

fn start(
    attachment: Attachment,
    options: &Builder,
    common: &Arc<Common>,
) -> Result<Backend, Error> {
    let follow = || {
        let (attached, setup) = Attached::new(attachment, options, common.clone())?;
        let attached = Arc::new(attached);
        let control_thread = Some(control::spawn(attached.clone(), setup)?);
        Ok(Backend::Xdp { attached, control_thread })
    };
    follow().map_err(Error::system("follow the kernel's routes"))
}

/// The way that packets take between the device and a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Datapath {
    /// AF_XDP, with the device reading and writing our frames.
    ZeroCopy,
    /// AF_XDP, with the program in the driver and one copy in the kernel.
    Native,
    /// AF_XDP, with the program after the driver and one copy in the kernel.
    Generic,
    /// An ordinary kernel socket.
    Kernel,
}

impl fmt::Display for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Native => "native",
            Self::Generic => "generic",
            Self::Kernel => "kernel",
        })
    }
}

/// What an interface has with or without AF_XDP.
pub(crate) struct Common {
    pub(crate) name: String,
    epoch: Instant,
    /// One set for each worker.
    pub(crate) counters: Box<[Counters]>,
    pub(crate) filter: Filter,
    pub(crate) limiter: Option<Limiter>,
    pub(crate) tap: Option<Tap>,
    /// Rules have been set, so more may follow.
    pub(crate) filtered: AtomicBool,
    /// quinn's own socket stands in for one of ours.
    pub(crate) bypassed: AtomicBool,
}

impl Common {
    fn new(options: &Builder) -> Self {
        Self {
            name: options.name.clone(),
            epoch: Instant::now(),
            counters: (0..options.workers).map(|_| Counters::default()).collect(),
            filter: Filter::default(),
            limiter: options.max_rate.map(Limiter::new),
            tap: options.tap.clone(),
            filtered: AtomicBool::new(false),
            bypassed: AtomicBool::new(false),
        }
    }

    pub(crate) fn add_to(&self, stats: &mut Stats) {
        self.counters.iter().for_each(|counters| counters.add_to(stats));
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }
}
