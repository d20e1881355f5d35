//! Opening an interface, and the handle that keeps its threads running.

#[cfg(test)]
mod tests;

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, mpsc},
    thread::{
        JoinHandle, {self},
    },
    time::Instant,
};

use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_engine::Stats;
use rustix::thread::CapabilitySet;

use crate::{
    error::Error,
    host::{
        channel::{Channel, RouteRequest},
        netlink::Netlink,
        policy::{cgroups::Cgroups, reader::Reader, watcher::Watcher},
        steering::Steering,
        thread::Control,
    },
    lock::lock,
    nic::{
        attach::Pins,
        attached::{Attached, Inventory, KernelReason},
        binder::{Binder, STANDING_BY, Setup, thread::Remote},
        names,
        program::{NextProgram, SharedMaps},
        rights,
    },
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
        let netlink = Netlink::open(NETLINK_ROUTE, &[]);
        let mut netlink = netlink.map_err(Error::system("open a netlink socket"))?;
        let named = names::resolve(&mut netlink, &options)?;
        rights::check()?;
        let next = options.next_program.as_deref().map(NextProgram::open).transpose()?;
        options.pin_program.as_deref().map(Pins::prepare).transpose()?;

        let failed = Error::system("load the XDP program");
        let maps = SharedMaps::new().map_err(&failed)?;
        let leases = Arc::new(maps.leases().map_err(&failed)?);
        let connected = maps.connected_flows().map_err(&failed)?;
        let reader = Reader::start_helper();
        let reader = Arc::new(
            reader.map_err(Error::system("start the process that reads the host's policy"))?,
        );
        let (control, requests) = Channel::new().map_err(Error::system("make an eventfd"))?;
        let attached = Arc::new(Attached {
            steering: Mutex::new(Steering::new(leases.clone(), connected)),
            leases,
            lease_timer: Mutex::default(),
            bypasses_policy: options.bypass_host_policy,
            cgroups: Cgroups::new(reader.clone()),
            reader,
            reading_devices: Mutex::new(()),
            filter: Mutex::new(maps.filter().map_err(&failed)?),
            verdicts: maps.verdicts().map_err(&failed)?,
            control,
            name: named.iter().map(|it| it.name.as_str()).collect::<Vec<_>>().join(","),
            epoch,
            namespace: sys::namespace_of(&netlink),
            kernel_reason: Mutex::new(None),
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
        lock(&self.attached().inventory).named.iter().map(|it| it.name.clone()).collect()
    }

    /// Starts following the kernel and, unless it is to stand by, binds the NICs. This blocks.
    pub(crate) fn start(self, tasks: Arc<TaskRegistry>) -> Result<Running, Error> {
        let (options, standby) = (&self.setup.options, self.setup.options.standby);
        let (attached, (binder, orders)) = (self.attached().clone(), Remote::new());
        let mut running = Running { attached: attached.clone(), binder, threads: Vec::new() };
        let remote = running.binder.clone();
        let changed = move || remote.devices_changed();
        let mut watcher = Watcher::new(attached.clone());
        let control =
            Control::new(attached, tasks.shards().clone(), self.requests, options, changed);
        let mut control = control.map_err(Error::system("follow the kernel's routes"))?;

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
        // The binder stops the control thread, once it has no more need of it.
        self.binder.stop();
        // A tap runs on these threads too, and may hold the interface's last handle.
        if self.threads.iter().all(|it| it.thread().id() != thread::current().id()) {
            self.threads.drain(..).for_each(|thread| _ = thread.join());
        }
    }
}
