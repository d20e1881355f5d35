//! Decides which NICs an interface needs, and binds and gives up their queues.
//!
//! A look compares the devices with the bindings. Giving a NIC up needs no capability, so that is
//! always done. Binding is done on opening, on taking over, and where devices are followed.

mod binding;
pub(crate) mod thread;

use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use qxdp_base::{Error, Options, XdpMode, lock};
use qxdp_engine::NicId;

use crate::{
    attach::{Attempt, Hold, Outcome, Prior, once_vacant},
    attached::{Attached, KernelReason},
    budget::Limits,
    control::{
        link::Link,
        netlink::Netlink,
        stack::{Carrier, carriers},
    },
    device::Device,
    names,
    program::{NextProgram, SharedMaps},
    shards::Shards,
    sys,
};
use binding::Binding;

/// A try can reset the link, so a NIC that fails is tried ever more seldom.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(300);

pub(crate) const STANDING_BY: &str = "it stands by, and has not taken its queues";

/// What a [`Binder`] is made from.
pub(crate) struct Setup {
    pub(crate) options: Options,
    pub(crate) attached: Arc<Attached>,
    pub(crate) maps: SharedMaps,
    pub(crate) next: Option<NextProgram>,
    pub(crate) netlink: Netlink,
}

pub(crate) struct Binder {
    setup: Setup,
    shards: Arc<dyn Shards>,
    bindings: Vec<Binding>,
    /// Named devices that are attached to themselves, because a NIC beneath was taken.
    fallen_back: HashSet<u32>,
    /// When a NIC that failed is tried again, and how long that is after its last try.
    retries: HashMap<u32, (Instant, Duration)>,
    /// The queues have been taken, and not released since.
    is_active: bool,
    next_id: NicId,
}

/// What this process has of each device's hook, by index.
type Priors = HashMap<u32, Prior>;

impl Binder {
    pub(crate) fn new(setup: Setup, shards: Arc<dyn Shards>) -> Self {
        Self {
            setup,
            shards,
            bindings: Vec::new(),
            fallen_back: HashSet::new(),
            retries: HashMap::new(),
            is_active: false,
            next_id: 0,
        }
    }

    /// Binds every NIC, under a predecessor's `hooks` where it has one. On an error, none is bound.
    pub(crate) fn take(&mut self, hooks: Vec<OwnedFd>) -> Result<(), Error> {
        if self.is_active {
            return Ok(());
        }
        self.is_active = true;
        let taken = self.read_links(true).and_then(|links| {
            // The others keep a next program in place until ours calls it.
            let (mut priors, mut _others) = (Priors::new(), Vec::new());
            for hook in hooks {
                let described = sys::describe_link(hook.as_fd()).ok();
                let holds = |link: &&Link| link.xdp_program.zip(Some(link.index)) == described;
                match links.iter().find(holds).filter(|_| described.is_some()) {
                    Some(link) => _ = priors.insert(link.index, Prior::Inherited(hook)),
                    None => _others.push(hook),
                }
            }
            self.fallen_back.extend(priors.keys());
            self.bind_missing(&links, priors, true)
        });
        taken.inspect_err(|_| self.release(STANDING_BY))
    }

    /// Gives up every NIC.
    pub(crate) fn release(&mut self, why: &'static str) {
        self.is_active = false;
        self.fallen_back.clear();
        self.retries.clear();
        lock(&self.setup.attached.inventory).unbound = KernelReason::Intended(why);
        let all = std::mem::take(&mut self.bindings);
        self.withdraw(&all);
    }

    /// What a successor needs in order to keep the hooks filled.
    pub(crate) fn hooks(&self) -> io::Result<Vec<OwnedFd>> {
        let holds = self.bindings.iter().filter_map(|it| it.hold.as_ref()?.descriptors());
        let has_next = self.setup.next.is_some();
        let all = holds.flat_map(|(link, slots)| [Some(link), has_next.then_some(slots)]);
        all.flatten().map(|descriptor| descriptor.try_clone_to_owned()).collect()
    }

    /// Whether a look is called for by something that netlink does not announce.
    fn is_due(&self) -> bool {
        let follows = self.setup.options.follow_devices;
        self.bindings.iter().any(|it| it.danger().is_some() || follows && it.has_other_queues())
            || follows && self.retries.values().any(|&(at, _)| at <= Instant::now())
    }

    fn look(&mut self) -> Result<(), Error> {
        let follows = self.setup.options.follow_devices;
        let links = self.read_links(follows)?;
        if !self.is_active {
            return Ok(());
        }
        let wanted = self.wanted(&links, &Priors::new(), follows);
        let (mut lost, mut resized) = (Vec::new(), Vec::new());
        for mut binding in std::mem::take(&mut self.bindings) {
            let is_it = |it: &&Carrier| {
                (it.link.index, it.receiver) == (binding.nic.index, binding.receiver)
            };
            let trouble = match wanted.iter().find(is_it).filter(|_| !binding.nic.is_gone()) {
                Some(carrier) => {
                    binding.link.clone_from(&carrier.link);
                    binding.danger()
                }
                None if binding.receiver == binding.nic.index => {
                    Some("the interface is gone".into())
                }
                None => Some(format!("{} no longer carries its packets", binding.nic.name)),
            };
            match trouble {
                Some(why) => {
                    // A reader may keep the rings for a while, and the host cannot wait.
                    binding.hold.take().into_iter().for_each(Hold::detach);
                    let advice = if follows { "it is followed" } else { "open it again" };
                    self.explain(&binding.nic.name, format!("{why}: {advice}"));
                    lost.push(binding);
                }
                None if follows && binding.has_other_queues() => resized.push(binding),
                None => self.bindings.push(binding),
            }
        }
        if lost.is_empty() && !resized.is_empty() {
            let why = KernelReason::Intended("its queues are being bound again");
            lock(&self.setup.attached.inventory).unbound = why;
        }
        self.withdraw(&lost);
        drop(lost);
        self.withdraw(&resized);
        let priors = resized.into_iter().filter_map(|it| Some((it.nic.index, it.vacate()?)));
        if follows { self.bind_missing(&links, priors.collect(), false) } else { Ok(()) }
    }

    /// Reads the devices, and brings the named ones up to date. A name gets a new device only if
    /// we `may_bind`.
    fn read_links(&mut self, may_bind: bool) -> Result<Vec<Link>, Error> {
        let Setup { netlink, attached, .. } = &mut self.setup;
        let links = Link::all(netlink).map_err(Error::system("list the interfaces"))?;
        let exists = |index: &u32| links.iter().any(|link| link.index == *index);
        let before = lock(&attached.inventory).named.clone();
        let mut named = before.clone();
        for it in &mut named {
            let anew = || may_bind.then(|| names::index_of(netlink, &it.name).ok()).flatten();
            it.index = it.index.filter(exists).or_else(anew).filter(exists);
        }
        self.fallen_back.retain(exists);
        if named != before {
            lock(&attached.inventory).named = named;
            attached.control.refresh();
        }
        Ok(links)
    }

    /// The NICs that should be bound.
    fn wanted(&mut self, links: &[Link], priors: &Priors, may_bind: bool) -> Vec<Carrier> {
        let named = lock(&self.setup.attached.inventory).named.clone();
        let mut wanted = Vec::<Carrier>::new();
        for link in
            named.iter().filter_map(|it| links.iter().find(|link| Some(link.index) == it.index))
        {
            let Options { mode, follow_devices: follows, .. } = self.setup.options;
            let beneath = carriers(links, link);
            let is_ours = |it: &Carrier| self.is_bound(it) || priors.contains_key(&it.link.index);
            if may_bind && !beneath.iter().any(is_ours) && !self.is_bound(&Carrier::itself(link)) {
                self.consider_falling_back(link, &beneath);
            }
            let serves_itself = mode == XdpMode::Generic
                || self.fallen_back.contains(&link.index)
                || !follows && (beneath.is_empty() || self.is_bound(&Carrier::itself(link)));
            for carrier in if serves_itself { vec![Carrier::itself(link)] } else { beneath } {
                match wanted.iter_mut().find(|other| other.link.index == carrier.link.index) {
                    // A port that is named beside its bond serves the bond.
                    Some(other) if other.receiver == other.link.index => *other = carrier,
                    Some(_) => {}
                    None => wanted.push(carrier),
                }
            }
        }
        wanted
    }

    /// A bond or a VLAN has a hook of its own, in generic mode, if one beneath it is taken.
    fn consider_falling_back(&mut self, link: &Link, beneath: &[Carrier]) {
        let Setup { options, netlink, .. } = &mut self.setup;
        let wants_empty_hook = options.queues.is_none() && options.pin_program.is_none();
        let is_lower = beneath.iter().all(|it| it.link.index != link.index);
        if options.mode != XdpMode::Auto
            || !wants_empty_hook
            || !is_lower
            || self.fallen_back.contains(&link.index)
        {
            return;
        }
        // The kernel gives no port a program while its controller has one.
        let controller = Some(link).filter(|link| link.vlan.is_none());
        let taken = controller.into_iter().chain(beneath.iter().map(|it| &it.link)).find(|it| {
            it.xdp_program.is_some()
                && once_vacant(netlink, &it.name).is_ok_and(|it| it.xdp_program.is_some())
        });
        if let Some(taken) = taken {
            let (interface, name) = (&link.name, &taken.name);
            tracing::warn!(
                interface,
                "not attaching beneath it, because {name} has an XDP program"
            );
            self.fallen_back.insert(link.index);
        }
    }

    /// If a caller `waits`, a failure is an error, unless it has asked for a fallback.
    fn bind_missing(
        &mut self,
        links: &[Link],
        mut priors: Priors,
        waits: bool,
    ) -> Result<(), Error> {
        let mut missing = self.wanted(links, &priors, true);
        // A new device is renamed and configured before it is set up.
        missing.retain(|it| {
            !self.is_bound(it) && (waits || it.link.up || priors.contains_key(&it.link.index))
        });
        self.retries.retain(|index, _| missing.iter().any(|it| it.link.index == *index));
        missing
            .retain(|it| self.retries.get(&it.link.index).is_none_or(|it| it.0 <= Instant::now()));
        if waits && missing.is_empty() {
            let why = KernelReason::Certain("no NIC carries its packets yet".into());
            lock(&self.setup.attached.inventory).unbound = why;
        }
        for (at, carrier) in missing.iter().enumerate() {
            let (index, others) = (carrier.link.index, missing.len() - at - 1);
            let why = match self.bind(carrier, priors.remove(&index), others) {
                Ok(Ok(())) => {
                    self.retries.remove(&index);
                    if let Some(Binding { nic, .. }) = self.bindings.last().filter(|_| !waits) {
                        let (interface, count) = (&nic.name, nic.queues.len());
                        tracing::info!(interface, "bound {count} queues in {} mode", nic.datapath);
                    }
                    continue;
                }
                Ok(Err(declined)) => declined,
                Err(error @ Error::Invalid(_)) if waits => return Err(error),
                Err(error) if waits && !self.setup.options.fallback => return Err(error),
                Err(error) => error.to_string(),
            };
            let delay = self.retries.get(&index).map_or(FIRST_RETRY, |it| LAST_RETRY.min(2 * it.1));
            self.retries.insert(index, (Instant::now() + delay, delay));
            // A caller that is left with no NIC at all says so itself.
            if waits && missing.len() == 1 && !self.setup.options.keeps_rights() {
                lock(&self.setup.attached.inventory).unbound = KernelReason::Declined(why);
            } else {
                self.explain(&carrier.link.name, why);
            }
        }
        Ok(())
    }

    /// The inner error says why every mode would harm the host.
    fn bind(
        &mut self,
        carrier: &Carrier,
        prior: Option<Prior>,
        others: usize,
    ) -> Result<Result<(), String>, Error> {
        let Setup { options, attached, maps, next, netlink } = &mut self.setup;
        let in_use = self.bindings.iter().map(|it| it.nic.frame_bytes).sum();
        let limits = Limits { in_use, others, ..Limits::current() };
        let device = Device::read_carrier(netlink, carrier)?;
        let attempt = Attempt { options, maps, next: next.as_ref(), netlink, device, limits };
        let attachment = match attempt.run(prior)? {
            Outcome::Attached(attachment) => *attachment,
            Outcome::Declined(why) => return Ok(Err(why)),
        };
        let id = self.next_id;
        self.next_id += 1;
        let (binding, rings, steered) = Binding::new(id, carrier, attachment, options.workers)
            .map_err(Error::system("give the XDP program its sockets"))?;
        let nic = binding.nic.clone();

        // Nothing is steered before there is somebody to read it.
        self.shards.add(id, &nic.name, rings);
        lock(&attached.inventory).nics.push(nic);
        self.bindings.push(binding);
        self.rearrange();
        lock(&self.setup.attached.steering).add_nic(id, steered);
        self.setup.attached.control.refresh();
        Ok(Ok(()))
    }

    /// Stops using NICs that are no longer among the bindings. Their sockets close with them.
    fn withdraw(&self, bindings: &[Binding]) {
        if bindings.is_empty() {
            return;
        }
        bindings.iter().for_each(|it| self.setup.attached.retire(it.nic.id));
        self.setup.attached.control.refresh();
        bindings.iter().for_each(|it| self.shards.remove(it.nic.id));
        self.rearrange();
    }

    fn rearrange(&self) {
        let nics = || self.bindings.iter().map(|it| &it.nic);
        let receiving = nics().map(|nic| nic.queues.len().min(self.setup.options.workers)).max();
        let sending = nics().map(|nic| nic.senders).filter(|&senders| senders > 0).min();
        self.shards.rearrange(receiving.unwrap_or(0), sending.unwrap_or(0));
    }

    fn is_bound(&self, carrier: &Carrier) -> bool {
        self.bindings.iter().any(|it| it.nic.index == carrier.link.index)
    }

    /// Says why a NIC is not bound.
    fn explain(&self, interface: &str, why: String) {
        tracing::warn!(interface, "its packets go through the kernel, because {why}");
        lock(&self.setup.attached.inventory).unbound = KernelReason::Declined(why);
    }
}

impl Drop for Binder {
    fn drop(&mut self) {
        self.release("it is closed");
        self.setup.attached.control.stop();
    }
}
