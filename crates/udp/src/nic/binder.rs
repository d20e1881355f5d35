//! Decides which NICs an interface needs, and binds and gives up their queues.
//!
//! The binder is *active* from [`take`](Binder::take) until [`release`](Binder::release). Whenever
//! the control thread reports a change of devices, it takes a *look*: it compares the NICs beneath
//! the named interfaces with its bindings. Giving a NIC up needs no capability, so a look always
//! does that. Binding is done on opening, on taking over, and in a look where devices are followed
//! or a [predecessor](predecessors) has gone.
//!
//! The order of steps keeps packets from being lost. A new NIC's rings reach the shards before
//! anything is steered to them. An old NIC stops being steered to, and stops being an exit, before
//! the shards give up its rings.

mod binding;
mod inheritance;
mod port_resets;
mod predecessors;
mod retries;
mod thread;

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering},
};

use binding::Binding;
use inheritance::Inheritance;
pub(crate) use inheritance::vacate_hooks;
use port_resets::{PortResets, is_active_port};
use predecessors::Predecessors;
use qxdp_engine::NicId;
use retries::Retries;
pub(super) use thread::Remote;

use super::{
    attach::{Attempt, Failure, Hold, Prior, wait_until_vacant},
    attached::Attached,
    budget::Limits,
    device::Device,
    inventory::Nic,
    names,
    program::{NextProgram, SharedMaps},
    reason::KernelReason,
};
use crate::{
    error::Error,
    host::{Carrier, Link, Netlink, carriers},
    lock::lock,
    modes::XdpMode,
    options::Options,
    task::TaskRegistry,
};

pub(super) const STANDING_BY: &str = "it stands by, and has not taken its queues";

/// What a [`Binder`] is made from.
pub(super) struct Setup {
    pub(super) options: Options,
    pub(super) attached: Arc<Attached>,
    pub(super) maps: SharedMaps,
    pub(super) next: Option<NextProgram>,
    pub(super) netlink: Netlink,
}

pub(super) struct Binder {
    setup: Setup,
    tasks: Arc<TaskRegistry>,
    bindings: Vec<Binding>,
    retries: Retries,
    predecessors: Predecessors,
    resets: PortResets,
    /// The queues have been taken, and not released since.
    is_active: bool,
    next_id: NicId,
}

/// What this process has of each device's hook, by index.
type Priors = HashMap<u32, Prior>;

impl Binder {
    pub(super) fn new(setup: Setup, tasks: Arc<TaskRegistry>) -> Self {
        Self {
            predecessors: Predecessors::new(setup.options.queues.as_deref()),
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
    pub(super) fn take(&mut self, hooks: Vec<OwnedFd>) -> Result<(), Error> {
        if self.is_active {
            return Ok(());
        }
        self.is_active = true;
        let taken = self.read_links(true).and_then(|links| {
            let mode = self.setup.options.mode;
            // The other descriptors stay open until our programs are in place.
            let Inheritance { priors, others: _others } =
                Inheritance::accept(hooks, &links, &self.wanted(&links), mode)?;
            self.bind_missing(&links, priors, true)
        });
        taken.inspect_err(|_| self.release(STANDING_BY))
    }

    /// Gives up every NIC.
    pub(super) fn release(&mut self, why: &'static str) {
        self.is_active = false;
        self.retries = Retries::default();
        self.predecessors.retain(|_| false);
        self.set_unbound(KernelReason::Intended(why));
        let all = std::mem::take(&mut self.bindings);
        self.withdraw(&all);
        self.in_turn(all, drop);
    }

    /// What a successor needs in order to keep the hooks filled.
    pub(super) fn hooks(&self) -> io::Result<Vec<OwnedFd>> {
        let mut hooks = Vec::new();
        for binding in &self.bindings {
            let Some((link, slots)) = binding.hold.as_ref().and_then(Hold::descriptors) else {
                continue;
            };
            hooks.push(link.try_clone_to_owned()?);
            // The kernel empties the map that holds the next program once no process has it open.
            if self.setup.next.is_some() {
                hooks.push(slots.try_clone_to_owned()?);
            }
        }
        Ok(hooks)
    }

    /// Whether a look is called for by something that netlink does not announce.
    fn is_due(&self) -> bool {
        let follows = self.setup.options.follow_devices;
        let has_changed =
            |binding: &Binding| binding.danger().is_some() || follows && binding.has_other_queues();
        self.bindings.iter().any(has_changed)
            || follows && self.retries.is_any_due()
            || self.predecessors.awaits_any()
    }

    /// Whether queues may be bound from now on.
    fn needs_rights(&self) -> bool {
        self.setup.options.keeps_rights() || self.predecessors.awaits_any()
    }

    fn look(&mut self) -> Result<(), Error> {
        let follows = self.setup.options.follow_devices;
        let links = self.read_links(follows)?;
        if !self.is_active {
            return Ok(());
        }
        let wanted = self.wanted(&links);
        let mut lost = Vec::new();
        let mut resized = Vec::new();
        for mut binding in std::mem::take(&mut self.bindings) {
            match binding.follow(&wanted) {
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
            self.set_unbound(KernelReason::Intended("its queues are being bound again"));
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
        // A NIC with another number of queues keeps its program, and gets new sockets under it.
        self.withdraw(&resized);
        let mut priors = Priors::new();
        self.in_turn(resized, |binding| {
            let index = binding.nic.index;
            priors.extend(binding.vacate().map(|prior| (index, prior)));
        });
        self.bind_missing(&links, priors, false)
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
        let before = attached.named();
        let mut after = before.clone();
        for named in &mut after {
            // A device that has been renamed stays the one, for as long as it exists.
            named.index = named.index.filter(exists);
            if named.index.is_none() && may_bind {
                named.index = names::index_of(netlink, &named.name).ok().filter(exists);
            }
        }
        if after != before {
            lock(&attached.inventory).named = after;
            attached.control.refresh();
        }
        Ok(links)
    }

    /// The NICs that should be bound.
    fn wanted(&self, links: &[Link]) -> Vec<Carrier> {
        let Options { mode, follow_devices: follows, .. } = self.setup.options;
        let mut wanted = Vec::<Carrier>::new();
        for named in self.setup.attached.named() {
            let Some(link) = links.iter().find(|link| Some(link.index) == named.index) else {
                continue;
            };
            let beneath = carriers(links, link);
            // Generic mode works on any device. And if devices are not followed, ports that come
            // later could never be bound, so a device without any serves itself, and stays bound.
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
        missing.retain(|carrier| {
            let is_ready = waits || carrier.link.up || priors.contains_key(&carrier.link.index);
            is_ready && !self.is_bound(carrier)
        });
        // A NIC that a predecessor holds is not tried, so it has no pause to sit out once it is free.
        missing.retain(|carrier| {
            let index = carrier.link.index;
            match self.predecessors.awaits(index) {
                _ if waits => true,
                true => !self.predecessors.note_if_held(index),
                false => self.setup.options.follow_devices,
            }
        });
        self.retries.retain(|index| missing.iter().any(|carrier| carrier.link.index == index));
        missing.retain(|carrier| self.retries.is_worth_trying(&carrier.link));
        missing.sort_by_key(|carrier| is_active_port(links, carrier.link.index));
        if waits && missing.is_empty() {
            self.set_unbound(KernelReason::Certain("no NIC carries its packets yet".into()));
        }
        for (at, carrier) in missing.iter().enumerate() {
            let index = carrier.link.index;
            let others = missing.len() - at - 1;
            let mut failure = match self.bind(links, carrier, priors.remove(&index), others) {
                Ok(nic) => {
                    self.retries.retain(|other| other != index);
                    if !waits {
                        let count = nic.queues.len();
                        let interface = &nic.name;
                        tracing::info!(interface, "bound {count} queues in {} mode", nic.datapath);
                    }
                    continue;
                }
                Err(failure) => failure,
            };
            let is_occupied = matches!(failure, Failure::Error(Error::Occupied { .. }));
            let is_taken =
                is_occupied || matches!(failure, Failure::Error(Error::QueueBusy { .. }));
            let has_predecessor = is_taken && self.predecessors.note_if_held(index);
            if has_predecessor
                && let Failure::Error(Error::Occupied { advice, .. }) = &mut failure
                && !self.setup.options.fallback
            {
                *advice += "; or, for a rolling restart, turn on the fallback (--fallback)";
            }
            let mut why = self.tolerate(failure, links, waits)?;
            if has_predecessor {
                why += ". That is a process of ours, and the queues are taken once it has gone";
            }
            let occupant = carrier.link.xdp_program.filter(|_| is_occupied);
            let is_news = self.retries.note_failure(index, &why, occupant);
            // A caller that is left with no NIC at all says so itself.
            let caller_explains = waits && missing.len() == 1 && !self.needs_rights();
            if is_news && !caller_explains {
                self.explain(&carrier.link.name, why);
            } else {
                self.set_unbound(KernelReason::Declined(why));
            }
        }
        self.predecessors.retain(|index| {
            let is_bound = self.bindings.iter().any(|binding| binding.nic.index == index);
            !is_bound && links.iter().any(|link| link.index == index)
        });
        let status = &self.setup.attached.status;
        status.awaits_predecessor.store(self.predecessors.awaits_any(), Ordering::Relaxed);
        Ok(())
    }

    /// Returns why a NIC is left to the kernel, or the error for a caller that `waits`.
    fn tolerate(&self, failure: Failure, links: &[Link], waits: bool) -> Result<String, Error> {
        let mut why = match failure {
            Failure::Declined(why) if waits && self.must_attach() => {
                return Err(Error::Invalid(format!(
                    "{why}. The next program runs only behind ours, so make native mode work, or \
                     name the mode `generic`"
                )));
            }
            Failure::Declined(why) => why,
            Failure::Error(error) if waits && self.is_fatal(&error, links) => return Err(error),
            Failure::Error(error) => error.to_string(),
        };
        if self.setup.next.is_some() {
            why += ". The next program does not run there either";
        }
        Ok(why)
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
        let named = self.setup.attached.named();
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

    /// Binds one NIC, and leaves memory for as many `others`.
    fn bind(
        &mut self,
        links: &[Link],
        carrier: &Carrier,
        prior: Option<Prior>,
        others: usize,
    ) -> Result<Arc<Nic>, Failure> {
        let Setup { options, attached, maps, next, netlink } = &mut self.setup;
        // The kernel gives a port no program while its controller has one.
        if let Some(controller) = links.iter().find(|link| link.index == carrier.receiver)
            && controller.index != carrier.link.index
            && options.pin_program.is_none()
        {
            wait_until_vacant(netlink, &controller.name)?;
        }
        self.resets.wait_for_turn(netlink, carrier.link.index);
        let in_use = self.bindings.iter().map(|binding| binding.nic.frame_bytes).sum();
        let limits = Limits { in_use, others, ..Limits::current() };
        let device = Device::read_carrier(netlink, carrier)?;
        let attempt = Attempt { options, maps, next: next.as_ref(), netlink, device, limits };
        let attachment = attempt.run(prior)?;
        let id = self.next_id;
        self.next_id += 1;
        let announcement = self.predecessors.announce(carrier.link.index);
        let (binding, rings, steered) =
            Binding::new(id, carrier, attachment, options.workers, announcement)
                .map_err(Error::system("give the XDP program its sockets"))?;
        let nic = binding.nic.clone();

        // Nothing is steered before there is somebody to read it.
        self.tasks.shards().add_nic(id, &nic.name, rings);
        lock(&attached.inventory).nics.push(nic.clone());
        self.bindings.push(binding);
        self.rearrange();
        lock(&self.setup.attached.steering).add_nic(id, steered);
        self.setup.attached.control.refresh();
        Ok(nic)
    }

    /// Stops using NICs that are no longer among the bindings. Their sockets close with them.
    fn withdraw(&self, bindings: &[Binding]) {
        if bindings.is_empty() {
            return;
        }
        let attached = &self.setup.attached;
        for binding in bindings {
            lock(&attached.steering).remove_nic(binding.nic.id);
            lock(&attached.inventory).retire(binding.nic.id);
        }
        attached.control.refresh();
        for binding in bindings {
            self.tasks.shards().remove_nic(binding.nic.id);
        }
        self.rearrange();
    }

    /// A shard receives if any NIC has a queue for it, but sends only if every sending NIC has a ring
    /// for it, since a route may name any of them.
    fn rearrange(&self) {
        let nics = || self.bindings.iter().map(|binding| &binding.nic);
        let receiving = nics().map(|nic| nic.queues.len().min(self.setup.options.workers)).max();
        let sending = nics().map(|nic| nic.senders).filter(|&senders| senders > 0).min();
        self.tasks.shards().rearrange(receiving.unwrap_or(0), sending.unwrap_or(0));
        self.tasks.rearrange();
    }

    fn is_bound(&self, carrier: &Carrier) -> bool {
        self.bindings.iter().any(|binding| binding.nic.index == carrier.link.index)
    }

    /// Says why a NIC is not bound.
    fn explain(&self, interface: &str, why: String) {
        tracing::warn!(interface, "its packets go through the kernel, because {why}");
        self.set_unbound(KernelReason::Declined(why));
    }

    /// Sets the reason that is given while no NIC at all is bound.
    fn set_unbound(&self, reason: KernelReason) {
        lock(&self.setup.attached.inventory).unbound = reason;
    }
}

impl Drop for Binder {
    fn drop(&mut self) {
        self.release("it is closed");
        self.setup.attached.control.mailbox.stop();
        self.setup.attached.watcher.stop();
    }
}
