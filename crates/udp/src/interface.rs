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
    Builder, Error, Nanos, Rules, Stats, UdpSocket, Wait, XdpMode, attach, control,
    filter::Filter,
    lock,
    socket::{Role, companion},
    stats::Counters,
    tap::Tap,
    tx::limiter::Limiter,
};
pub(crate) use attached::Attached;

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
    attached: Option<(Arc<Attached>, JoinHandle<()>)>,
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
    /// It becomes [`Datapath::Kernel`] if the interface is deleted.
    pub fn datapath(&self) -> Datapath {
        let attached = self.attached().filter(|attached| !attached.control.is_gone());
        attached.map_or(Datapath::Kernel, |attached| attached.datapath)
    }

    /// The wait mode in effect. Busy polling becomes spinning once the driver proves unable.
    pub fn wait(&self) -> Wait {
        self.attached().map_or(Wait::Block, |attached| attached.wait())
    }

    /// The counters of this interface and all its sockets.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        for counters in &self.common().counters {
            counters.add_to(&mut stats);
        }
        if let Some(attached) = self.attached() {
            attached.add_to(&mut stats);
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

    pub(crate) fn new(mut options: Builder) -> Result<Self, Error> {
        let common = Arc::new(Common::new(&options));
        let attached = match options.mode {
            XdpMode::Off => None,
            _ => match start(&options, &common) {
                Ok(attached) => Some(attached),
                Err(error) if options.fallback && !matches!(error, Error::Invalid(_)) => {
                    tracing::warn!("using a kernel socket, because {error}");
                    None
                }
                Err(error) => return Err(error),
            },
        };
        let interface = Self(Arc::new(Inner { common, attached }));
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
        self.0.attached.as_ref().map(|(attached, _)| &**attached)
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
        if let Some((attached, thread)) = self.attached.take() {
            attached.linger();
            attached.control.stop();
            _ = thread.join();
            lock(&attached.steering).detach();
        }
    }
}

fn start(
    options: &Builder,
    common: &Arc<Common>,
) -> Result<(Arc<Attached>, JoinHandle<()>), Error> {
    let attachment = attach::attach(options)?;
    let follow = || {
        let (channel, questions) = control::Channel::new()?;
        let attached = Arc::new(Attached::new(attachment, options, channel, common.clone())?);
        let thread = control::spawn(attached.clone(), questions, options.ipv4_checksum)?;
        Ok((attached, thread))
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

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }
}
