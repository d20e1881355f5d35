//! Decides which NICs an interface needs, and binds and gives up their queues.
//!
//! A look compares the devices with the bindings. Giving a NIC up needs no capability, so that is
//! always done. Binding is done on opening, on taking over, and where devices are followed.

mod binding;
mod inheritance;
mod port_resets;
mod retries;
pub(crate) mod thread;

use std::{collections::HashMap, io, os::fd::OwnedFd, sync::Arc};

use binding::Binding;
use inheritance::Inheritance;
use port_resets::{PortResets, is_active_port};
use qxdp_engine::NicId;
use retries::Retries;

use crate::{
    error::Error,
    host::{
        link::Link,
        netlink::Netlink,
        stack::{Carrier, carriers},
    },
    lock::lock,
    modes::XdpMode,
    nic::{
        attach::{Attempt, Failure, Prior, wait_until_vacant},
        attached::{Attached, KernelReason},
        budget::Limits,
        device::Device,
        names,
        program::{NextProgram, SharedMaps},
    },
    options::Options,
    task::TaskRegistry,
};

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
    tasks: Arc<TaskRegistry>,
    bindings: Vec<Binding>,
    retries: Retries,
    resets: PortResets,
    /// The queues have been taken, and not released since.
    is_active: bool,
    next_id: NicId,
}

/// What this process has of each device's hook, by index.
type Priors = HashMap<u32, Prior>;

impl Binder {
    pub(crate) fn new(setup: Setup, tasks: Arc<TaskRegistry>) -> Self {
        Self {
            setup,
            tasks,
            bindings: Vec::new(),
            retries: Retries::default(),
            resets: PortResets::default(),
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
            let mode = self.setup.options.mode;
            let Inheritance { priors, others: _others } =
                Inheritance::accept(hooks, &links, &self.wanted(&links), mode)?;
            self.bind_missing(&links, priors, true)
        });
        taken.inspect_err(|_| self.release(STANDING_BY))
    }

    /// Gives up every NIC.
    pub(crate) fn release(&mut self, why: &'static str) {
        self.is_active = false;
        self.retries = Retries::default();
        lock(&self.setup.attached.inventory).unbound = KernelReason::Intended(why);
        let all = std::mem::take(&mut self.bindings);
        self.withdraw(&all);
        self.in_turn(all, drop);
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
            || follows && self.retries.is_any_due()
    }

    fn look(&mut self) -> Result<(), Error> {
        let follows = self.setup.options.follow_devices;
        let links = self.read_links(follows)?;
        if !self.is_active {
            return Ok(());
        }
        let wanted = self.wanted(&links);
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
        // The programs go first: a reader may keep the rings for a while, and the host cannot wait.
        let mut detached = Vec::new();
        self.in_turn(lost, |mut binding| {
            if let Some(hold) = binding.hold.take() {
                hold.detach();
            }
            detached.push(binding);
        });
        self.withdraw(&detached);
        drop(detached);
        self.withdraw(&resized);
        let mut priors = Priors::new();
        self.in_turn(resized, |binding| {
            let index = binding.nic.index;
            priors.extend(binding.vacate().map(|prior| (index, prior)));
        });
        if follows { self.bind_missing(&links, priors, false) } else { Ok(()) }
    }

    /// Gives each binding to `work`, which may reset its NIC. The ports of a bond take turns.
    fn in_turn(&mut self, mut bindings: Vec<Binding>, mut work: impl FnMut(Binding)) {
        let netlink = &mut self.setup.netlink;
        if bindings.len() > 1 {
            let links = Link::all(netlink).unwrap_or_default();
            bindings.sort_by_key(|binding| is_active_port(&links, binding.nic.index));
        }
        for binding in bindings {
            self.resets.wait_for_turn(netlink, binding.nic.index);
            work(binding);
        }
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
        if named != before {
            lock(&attached.inventory).named = named;
            attached.control.refresh();
        }
        Ok(links)
    }

    /// The NICs that should be bound.
    fn wanted(&self, links: &[Link]) -> Vec<Carrier> {
        let named = lock(&self.setup.attached.inventory).named.clone();
        let mut wanted = Vec::<Carrier>::new();
        for link in
            named.iter().filter_map(|it| links.iter().find(|link| Some(link.index) == it.index))
        {
            let Options { mode, follow_devices: follows, .. } = self.setup.options;
            let beneath = carriers(links, link);
            let serves_itself = mode == XdpMode::Generic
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

    /// If a caller `waits`, a failure is an error, unless it has asked for a fallback.
    fn bind_missing(
        &mut self,
        links: &[Link],
        mut priors: Priors,
        waits: bool,
    ) -> Result<(), Error> {
        let mut missing = self.wanted(links);
        // A new device is renamed and configured before it is set up.
        missing.retain(|it| {
            !self.is_bound(it) && (waits || it.link.up || priors.contains_key(&it.link.index))
        });
        self.retries.retain(|index| missing.iter().any(|carrier| carrier.link.index == index));
        missing.retain(|carrier| self.retries.is_worth_trying(&carrier.link));
        missing.sort_by_key(|carrier| is_active_port(links, carrier.link.index));
        if waits && missing.is_empty() {
            let why = KernelReason::Certain("no NIC carries its packets yet".into());
            lock(&self.setup.attached.inventory).unbound = why;
        }
        for (at, carrier) in missing.iter().enumerate() {
            let index = carrier.link.index;
            let others = missing.len() - at - 1;
            let Err(failure) = self.bind(links, carrier, priors.remove(&index), others) else {
                self.retries.retain(|other| other != index);
                if let Some(Binding { nic, .. }) = self.bindings.last().filter(|_| !waits) {
                    let count = nic.queues.len();
                    let interface = &nic.name;
                    tracing::info!(interface, "bound {count} queues in {} mode", nic.datapath);
                }
                continue;
            };
            let is_occupied = matches!(failure, Failure::Error(Error::Occupied { .. }));
            let mut why = match failure {
                Failure::Declined(why) if waits && self.must_attach() => {
                    return Err(Error::Invalid(format!(
                        "{why}. The next program runs only behind ours, so make native mode work, \
                         or name the mode `generic`"
                    )));
                }
                Failure::Declined(why) => why,
                Failure::Error(error) if waits && self.is_fatal(&error, links) => {
                    return Err(error);
                }
                Failure::Error(error) => error.to_string(),
            };
            if self.setup.next.is_some() {
                why += ". The next program does not run there either";
            }

            let occupant = carrier.link.xdp_program.filter(|_| is_occupied);
            let is_news = self.retries.note_failure(index, &why, occupant);
            // A caller that is left with no NIC at all says so itself.
            if !is_news || waits && missing.len() == 1 && !self.setup.options.keeps_rights() {
                lock(&self.setup.attached.inventory).unbound = KernelReason::Declined(why);
            } else {
                self.explain(&carrier.link.name, why);
            }
        }
        Ok(())
    }

    /// The next program may be a firewall, which kernel sockets would leave out.
    fn must_attach(&self) -> bool {
        self.setup.next.is_some() && !self.setup.options.fallback
    }

    /// Whether an error fails the caller, or only leaves one NIC to the kernel.
    ///
    /// `auto` serves on without enough locked memory, and without the hook of a NIC that lies beneath
    /// a named device.
    fn is_fatal(&self, error: &Error, links: &[Link]) -> bool {
        let Options { mode, fallback, .. } = self.setup.options;
        let named = lock(&self.setup.attached.inventory).named.clone();
        let is_beneath = |name: &str| {
            let device = links.iter().find(|link| link.name == name);
            device.is_some_and(|link| named.iter().all(|named| named.index != Some(link.index)))
        };
        match error {
            Error::Invalid(_) => true,
            _ if self.must_attach() => true,
            Error::LockedMemory { .. } if mode == XdpMode::Auto => false,
            Error::Occupied { name, .. } if mode == XdpMode::Auto && is_beneath(name) => false,
            _ => !fallback,
        }
    }

    fn bind(
        &mut self,
        links: &[Link],
        carrier: &Carrier,
        prior: Option<Prior>,
        others: usize,
    ) -> Result<(), Failure> {
        let Setup { options, attached, maps, next, netlink } = &mut self.setup;
        // The kernel gives a port no program while its controller has one.
        if let Some(controller) = links.iter().find(|link| link.index == carrier.receiver)
            && controller.index != carrier.link.index
            && options.pin_program.is_none()
        {
            wait_until_vacant(netlink, &controller.name)?;
        }
        self.resets.wait_for_turn(netlink, carrier.link.index);
        let in_use = self.bindings.iter().map(|it| it.nic.frame_bytes).sum();
        let limits = Limits { in_use, others, ..Limits::current() };
        let device = Device::read_carrier(netlink, carrier)?;
        let attempt = Attempt { options, maps, next: next.as_ref(), netlink, device, limits };
        let attachment = attempt.run(prior)?;
        let id = self.next_id;
        self.next_id += 1;
        let (binding, rings, steered) = Binding::new(id, carrier, attachment, options.workers)
            .map_err(Error::system("give the XDP program its sockets"))?;
        let nic = binding.nic.clone();

        // Nothing is steered before there is somebody to read it.
        self.tasks.shards().add_nic(id, &nic.name, rings);
        lock(&attached.inventory).nics.push(nic);
        self.bindings.push(binding);
        self.rearrange();
        lock(&self.setup.attached.steering).add_nic(id, steered);
        self.setup.attached.control.refresh();
        Ok(())
    }

    /// Stops using NICs that are no longer among the bindings. Their sockets close with them.
    fn withdraw(&self, bindings: &[Binding]) {
        if bindings.is_empty() {
            return;
        }
        bindings.iter().for_each(|it| self.setup.attached.retire(it.nic.id));
        self.setup.attached.control.refresh();
        bindings.iter().for_each(|it| self.tasks.shards().remove_nic(it.nic.id));
        self.rearrange();
    }

    fn rearrange(&self) {
        let nics = || self.bindings.iter().map(|it| &it.nic);
        let receiving = nics().map(|nic| nic.queues.len().min(self.setup.options.workers)).max();
        let sending = nics().map(|nic| nic.senders).filter(|&senders| senders > 0).min();
        self.tasks.shards().rearrange(receiving.unwrap_or(0), sending.unwrap_or(0));
        self.tasks.rearrange();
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
