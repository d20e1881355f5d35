//! What an interface's handles and sockets share.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Instant,
};

use qxdp_base::{Filter, Hit, RuleSet, lock};
use qxdp_device::{Attached, Ethtool, Prepared, Running, Traffic, namespace_of};
use qxdp_engine::{Counters, Limiter, Nanos, Setup};

use crate::{
    builder::Builder,
    error::Error,
    modes::Wait,
    tap::{Direction, Tap},
    xdp::{
        closing,
        ring_changes::RingChanges,
        roster::Roster,
        shards::Shards,
        task::{Site, Waiting},
    },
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
    /// Its queues may be released and taken.
    pub(crate) stands_by: bool,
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
    /// `devices` is empty if no interface was asked for.
    Kernel {
        reason: String,
        devices: Vec<Ethtool>,
    },
}

impl InterfaceState {
    pub(crate) fn open(options: &Builder) -> Result<Self, Error> {
        let fall_back = |reason: String| {
            tracing::warn!("using a kernel socket, because {reason}");
            (reason, options.names.iter().filter_map(|name| Ethtool::new(name).ok()).collect())
        };
        let (reason, devices) = match options.for_device().map(|it| Self::attach(options, it)) {
            Some(Ok(Ok(state))) => return Ok(state),
            None => ("the XDP mode is `off`".into(), Vec::new()),
            Some(Ok(Err(reason))) => fall_back(reason),
            Some(Err(error)) if options.fallback && !matches!(error, Error::Invalid(_)) => {
                fall_back(error.to_string())
            }
            Some(Err(error)) => return Err(error),
        };
        let site = site(options, &options.names, None, Instant::now());
        let (backend, roster) = (Backend::Kernel { reason, devices }, Roster::new(site.clone()));
        Ok(Self::new(options, &options.names, backend, site, roster))
    }

    #[inline]
    pub(crate) fn parts(&self) -> &Parts {
        self.parts.as_ref().expect("the interface is open")
    }

    #[inline]
    pub(crate) fn running(&self) -> Option<&Running> {
        match &self.parts().backend {
            Backend::Xdp(running) => Some(running),
            Backend::Kernel { .. } => None,
        }
    }

    #[inline]
    pub(crate) fn attached(&self) -> Option<&Attached> {
        self.running().map(|running| &**running.attached())
    }

    pub(crate) fn is_in_another_namespace(&self, socket: impl AsFd) -> bool {
        self.attached().is_some_and(|it| it.namespace != namespace_of(socket))
    }

    /// Filters a packet that came through the kernel.
    #[inline]
    pub(crate) fn admits(&self, source: IpAddr, counters: &Counters, now: Nanos) -> bool {
        self.filter.admits(source, now, |hit| match hit {
            Hit::Allowed => counters.rx_allowed.add(1),
            Hit::Denied => counters.rx_dropped_denied.add(1),
            Hit::OverRate => counters.rx_dropped_source_rate.add(1),
        })
    }

    /// Filters something that belongs to no socket, and so to no shard.
    pub(crate) fn admits_now(&self, source: IpAddr) -> bool {
        let shards = &self.parts().shards;
        self.admits(source, &shards.all[0].counters, shards.now())
    }

    pub(crate) fn set_rules(&self, rules: RuleSet) -> Result<(), Error> {
        let _in_step = lock(&self.setting_rules);
        if let Some(attached) = self.attached() {
            attached.set_rules(&rules).map_err(Error::from_device)?;
        }
        self.filter.set(rules);
        Ok(())
    }

    pub(crate) fn hooks(&self) -> Result<Vec<OwnedFd>, Error> {
        self.running().map_or(Ok(Vec::new()), Running::hooks).map_err(Error::from_device)
    }

    pub(crate) fn release_queues(&self) -> Result<(), Error> {
        self.standing_by()?.map_or(Ok(()), Running::release_queues).map_err(Error::from_device)
    }

    pub(crate) fn take_queues(&self, hooks: Vec<OwnedFd>) -> Result<(), Error> {
        let running = self.standing_by()?;
        closing::finish();
        running.map_or(Ok(()), |running| running.take_queues(hooks)).map_err(Error::from_device)
    }

    fn standing_by(&self) -> Result<Option<&Running>, Error> {
        match self.running() {
            Some(_) if !self.stands_by => Err(Error::Invalid(
                "this interface keeps its queues: open it with `standby(true)`".into(),
            )),
            running => Ok(running),
        }
    }

    /// The inner error says why no NIC is bound, if none ever will be.
    fn attach(
        options: &Builder,
        device: qxdp_base::Options,
    ) -> Result<Result<Self, String>, Error> {
        closing::finish();
        let (epoch, may_bind_later) = (Instant::now(), device.keeps_rights());
        let prepared = Prepared::new(device, epoch).map_err(Error::from_device)?;
        let (names, attached) = (prepared.names(), prepared.attached().clone());
        let site = site(options, &names, Some(attached.clone()), epoch);
        let roster = Roster::new(site.clone());
        let changes = RingChanges { shards: site.shards.clone(), roster: roster.clone() };
        let running = prepared.start(Arc::new(changes)).map_err(Error::from_device)?;
        if attached.summaries().is_empty() && !may_bind_later {
            let (reason, _) = attached.kernel_reason(Traffic::default()).unwrap_or_default();
            return Ok(Err(reason));
        }
        Ok(Ok(Self::new(options, &names, Backend::Xdp(running), site, roster)))
    }

    fn new(
        options: &Builder,
        names: &[String],
        backend: Backend,
        Site { shards, attached, waiting }: Site,
        roster: Arc<Roster>,
    ) -> Self {
        Self {
            name: waiting.interface.clone(),
            mtu: names.iter().filter_map(|name| mtu(name)).max(),
            filter: Filter::default(),
            setting_rules: Mutex::new(()),
            tap: options.tap.clone(),
            is_scheduled: attached.is_some() || options.max_rate.is_some(),
            stands_by: options.standby,
            parts: Some(Parts { backend, roster, shards, waiting }),
        }
    }
}

impl Drop for InterfaceState {
    fn drop(&mut self) {
        if let Some(Parts { backend: Backend::Xdp(running), .. }) = self.parts.take() {
            closing::start(running);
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

fn site(
    options: &Builder,
    names: &[String],
    attached: Option<Arc<Attached>>,
    epoch: Instant,
) -> Site {
    let limiter = options.max_rate.map(|rate| Arc::new(Limiter::new(rate)));
    let seed = RandomState::new().hash_one(());
    let shards = Shards::new(options.workers, epoch, || Setup {
        batch_size: options.batch_size,
        limiter: limiter.clone(),
        tap: options.tap.clone().map(engine_tap),
        seed,
        lease_clock: attached.as_ref().map(|own| own.leases.clock()).unwrap_or_default(),
        ..Setup::default()
    });
    let waiting = Waiting {
        interface: names.join(","),
        wait: match options.wait {
            Wait::Adaptive => qxdp_engine::Wait::Adaptive,
            Wait::Block => qxdp_engine::Wait::Block,
            Wait::Spin => qxdp_engine::Wait::Spin,
            Wait::BusyPoll => qxdp_engine::Wait::BusyPoll,
            Wait::IrqSuspend => qxdp_engine::Wait::IrqSuspend,
        },
        spin_time: options.spin_time.as_nanos() as Nanos,
        cannot_poll: AtomicBool::new(false),
    };
    Site { shards: Arc::new(shards), attached, waiting: Arc::new(waiting) }
}

fn engine_tap(tap: Tap) -> qxdp_engine::Tap {
    Arc::new(move |direction, frame| match direction {
        qxdp_engine::Direction::Received => (tap.observer)(Direction::Received, frame),
        qxdp_engine::Direction::Sent => (tap.observer)(Direction::Sent, frame),
    })
}
