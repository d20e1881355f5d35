//! What an interface's handles and sockets share.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Instant,
};

use qxdp_device::{Attached, Ethtool, Filter, Follower, Outcome, Rings, Running};
use qxdp_engine::{Limiter, Nanos, Setup};

use crate::{
    builder::Builder,
    closing::Closing,
    error::Error,
    roster::Roster,
    shards::Shards,
    tap::Tap,
    task::{Site, Waiting},
};

pub(crate) struct InterfaceState {
    pub(crate) name: String,
    pub(crate) mtu: Option<u32>,
    pub(crate) filter: Filter,
    /// Keeps the program's copy of the rules in step with `filter`.
    pub(crate) setting_rules: Mutex<()>,
    pub(crate) tap: Option<Tap>,
    /// All transmits pass a sender, for its ring or its rate cap.
    pub(crate) is_scheduled: bool,
    /// `None` only while this is dropped.
    parts: Option<Parts>,
}

pub(crate) struct Parts {
    pub(crate) backend: Backend,
    pub(crate) roster: Arc<Roster>,
    pub(crate) shards: Arc<Shards>,
    pub(crate) waiting: Arc<Waiting>,
}

pub(crate) enum Backend {
    Xdp(Running),
    /// `device` is `None` if no interface was asked for.
    Kernel {
        reason: String,
        device: Option<Ethtool>,
    },
}

impl InterfaceState {
    pub(crate) fn open(options: &Builder) -> Result<Self, Error> {
        let epoch = Instant::now();
        let fall_back = |reason: String| {
            tracing::warn!("using a kernel socket, because {reason}");
            (reason, Ethtool::new(&options.name).ok())
        };
        let (reason, device) = match attach(options, epoch) {
            Ok(Some(Ok((running, shards)))) => {
                return Ok(Self::new(options, Backend::Xdp(running), shards));
            }
            Ok(None) => ("the XDP mode is `off`".into(), None),
            Ok(Some(Err(reason))) => fall_back(reason),
            Err(error) if options.fallback && !matches!(error, Error::Invalid(_)) => {
                fall_back(error.to_string())
            }
            Err(error) => return Err(error),
        };
        let rings = (0..options.workers).map(|_| Rings::default()).collect();
        Ok(Self::new(options, Backend::Kernel { reason, device }, shards(options, rings, 0, epoch)))
    }

    #[inline]
    pub(crate) fn parts(&self) -> &Parts {
        self.parts.as_ref().expect("the interface is open")
    }

    #[inline]
    pub(crate) fn attached(&self) -> Option<&Attached> {
        match &self.parts().backend {
            Backend::Xdp(running) => Some(running.attached()),
            Backend::Kernel { .. } => None,
        }
    }

    fn new(options: &Builder, backend: Backend, shards: Arc<Shards>) -> Self {
        let attached = match &backend {
            Backend::Xdp(running) => Some(running.attached().clone()),
            Backend::Kernel { .. } => None,
        };
        let waiting = Arc::new(Waiting {
            interface: options.name.clone(),
            wait: options.wait.to_engine(),
            spin_time: options.spin_time.as_nanos() as Nanos,
            cannot_busy_poll: AtomicBool::new(false),
        });
        let is_scheduled = attached.is_some() || options.max_rate.is_some();
        let roster =
            Roster::new(Site { shards: shards.clone(), attached, waiting: waiting.clone() });
        Self {
            name: options.name.clone(),
            mtu: mtu(&options.name),
            filter: Filter::default(),
            setting_rules: Mutex::new(()),
            tap: options.tap.clone(),
            is_scheduled,
            parts: Some(Parts { backend, roster, shards, waiting }),
        }
    }
}

impl Drop for InterfaceState {
    fn drop(&mut self) {
        if let Some(Parts { backend: Backend::Xdp(running), roster, shards, .. }) =
            self.parts.take()
        {
            drop(roster);
            Closing { running, shards }.start(&self.name);
        }
    }
}

fn mtu(name: &str) -> Option<u32> {
    // The kernel would try to load a module for the missing device.
    if name.is_empty() {
        return None;
    }
    Ethtool::new(name).and_then(|device| device.mtu()).ok()
}

/// The device and its shards, or why every mode would harm the host.
type Attempt = Result<(Running, Arc<Shards>), String>;

/// `None` if the mode is `off`.
fn attach(options: &Builder, epoch: Instant) -> Result<Option<Attempt>, Error> {
    let Some(device) = options.for_device() else {
        return Ok(None);
    };
    Closing::finish(&options.name);
    let start = || {
        let attachment = match qxdp_device::attach(&device)? {
            Outcome::Attached(attachment) => *attachment,
            Outcome::Declined(reason) => return Ok(Err(reason)),
        };
        let (rings, follower) = Follower::new(attachment, &device, epoch)?;
        let shards = shards(options, rings, follower.attached().ifindex, epoch);
        Ok(Ok((follower.start(shards.clone())?, shards)))
    };
    start().map(Some).map_err(Error::from_device)
}

fn shards(options: &Builder, rings: Vec<Rings>, ifindex: u32, epoch: Instant) -> Arc<Shards> {
    let limiter = options.max_rate.map(|rate| Arc::new(Limiter::new(rate)));
    let seed = RandomState::new().hash_one(());
    Arc::new(Shards::new(rings, epoch, || Setup {
        interface: options.name.clone(),
        ifindex,
        batch_size: options.batch_size,
        limiter: limiter.clone(),
        tap: options.tap.as_ref().map(Tap::for_engine),
        seed,
        ..Setup::default()
    }))
}
