//! Opening an interface, and the handle that keeps its threads running.

#[cfg(test)]
mod tests;

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Instant,
};

use qxdp_engine::Stats;
use rustix::thread::CapabilitySet;

use super::{
    attach::Pins,
    attached::{Attached, Status},
    binder::{Binder, Remote, STANDING_BY, Setup},
    channel::{Channel, Mailbox, RouteRequest},
    control::Control,
    inventory::Inventory,
    names,
    program::{NextProgram, SharedMaps},
    reason::KernelReason,
    rights,
    steering::Steering,
    watcher::Watcher,
};
use crate::{
    error::Error,
    host::{Netlink, PolicySources},
    options::Options,
    sys,
    task::TaskRegistry,
};

/// An interface whose names and rights have been checked. Nothing is attached yet.
pub(crate) struct Prepared {
    setup: Setup,
    requests: mpsc::Receiver<RouteRequest>,
}

impl Prepared {
    /// All times count from `epoch`.
    pub(crate) fn new(options: Options, epoch: Instant) -> Result<Self, Error> {
        let mut netlink = Netlink::route().map_err(Error::system("open a netlink socket"))?;
        let named = names::resolve(&mut netlink, &options)?;
        rights::check()?;
        let next = options.next_program.as_deref().map(NextProgram::open).transpose()?;
        if let Some(folder) = &options.pin_program {
            Pins::prepare(folder)?;
        }

        let failed = Error::system("load the XDP program");
        let maps = SharedMaps::new().map_err(&failed)?;
        let leases = Arc::new(maps.leases(epoch).map_err(&failed)?);
        let connected = maps.connected_flows().map_err(&failed)?;
        let policy = PolicySources::open(options.bypass_host_policy)
            .map_err(Error::system("start the process that reads the host's policy"))?;
        let (control, requests) = Channel::new().map_err(Error::system("make an eventfd"))?;
        let attached = Arc::new(Attached {
            steering: Mutex::new(Steering::new(leases.clone(), connected)),
            leases,
            policy,
            reading_devices: Mutex::new(()),
            filter: Mutex::new(maps.filter().map_err(&failed)?),
            verdicts: maps.verdicts().map_err(&failed)?,
            control,
            watcher: Mailbox::new().map_err(Error::system("make an eventfd"))?,
            name: names::join(&named),
            epoch,
            namespace: sys::namespace_of(&netlink),
            status: Status::default(),
            inventory: Mutex::new(Inventory {
                named,
                nics: Vec::new(),
                unbound: KernelReason::Intended(STANDING_BY),
                retired: Stats::default(),
            }),
        });
        Ok(Self { setup: Setup { options, attached, maps, next, netlink }, requests })
    }

    /// What the interface's sockets will use.
    pub(crate) fn attached(&self) -> &Arc<Attached> {
        &self.setup.attached
    }

    /// The names, with `auto` spelt out.
    pub(crate) fn names(&self) -> Vec<String> {
        self.attached().named().into_iter().map(|named| named.name).collect()
    }

    /// Starts following the kernel and, unless it is to stand by, binds the NICs. This blocks.
    pub(crate) fn start(self, tasks: Arc<TaskRegistry>) -> Result<Running, Error> {
        let attached = self.attached().clone();
        let standby = self.setup.options.standby;
        let (remote, orders) = Remote::new();
        // If a later step fails, dropping this joins the threads that have started.
        let mut running =
            Running { attached: attached.clone(), binder: remote.clone(), threads: Vec::new() };
        // The watcher reads the firewall first, which tells the control thread whether NAT matters.
        let mut watcher = Watcher::new(attached.clone());
        let shards = tasks.shards().clone();
        let mut control =
            Control::new(attached, shards, self.requests, &self.setup.options, remote)
                .map_err(Error::system("follow the kernel's routes"))?;

        // Dropping the binder stops the other threads, so it comes before them.
        let mut binder = Binder::new(self.setup, tasks);
        let none = CapabilitySet::empty();
        let control = rights::spawn("qxdp-control", none, move || control.run());
        running.threads.push(control.map_err(Error::system("start a thread"))?);
        let watcher = rights::spawn("qxdp-watcher", none, move || watcher.run());
        running.threads.push(watcher.map_err(Error::system("start a thread"))?);
        if !standby {
            binder.take(Vec::new())?;
        }
        running.threads.push(binder.spawn(orders).map_err(Error::system("start a thread"))?);
        Ok(running)
    }
}

/// An open interface. Dropping this sends what is queued, detaches, and stops the threads.
pub(crate) struct Running {
    attached: Arc<Attached>,
    binder: Remote,
    threads: Vec<JoinHandle<()>>,
}

impl Running {
    /// What the interface's sockets use.
    #[inline]
    pub(crate) fn attached(&self) -> &Arc<Attached> {
        &self.attached
    }

    /// Copies of the descriptors that keep the hooks filled.
    pub(crate) fn hooks(&self) -> Result<Vec<OwnedFd>, Error> {
        let hooks = self.binder.run(|binder| binder.hooks()).flatten();
        hooks.map_err(Error::system("copy the XDP links"))
    }

    /// Gives up every NIC.
    pub(crate) fn release_queues(&self) -> Result<(), Error> {
        let released = self.binder.run(|binder| binder.release("it has released its queues"));
        released.map_err(Error::system("release the queues"))
    }

    /// Binds every NIC, under one of a predecessor's `hooks` where there is one.
    pub(crate) fn take_queues(&self, hooks: Vec<OwnedFd>) -> Result<(), Error> {
        self.binder.run(|binder| binder.take(hooks)).map_err(Error::system("take the queues"))?
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The binder stops the other threads, once it has no more need of them.
        self.binder.stop();
        // A tap runs on these threads too, and may hold the interface's last handle.
        let current = thread::current().id();
        if self.threads.iter().any(|handle| handle.thread().id() == current) {
            return;
        }
        for handle in self.threads.drain(..) {
            _ = handle.join();
        }
    }
}
