//! The control thread: follows the kernel's devices, routes and neighbours over netlink.
//!
//! The packet path never waits for it. It asks through a bounded channel, sends through the
//! kernel meanwhile, and finds the answer in its path cache later.

mod ipsec;
pub(crate) mod neighbours;
pub(crate) mod netlink;
pub(crate) mod routes;
pub(crate) mod steering;
pub(crate) mod topology;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    thread::{CapabilitySet, CapabilitySets, set_capabilities},
};

use crate::{
    SECOND,
    interface::Attached,
    lock,
    tx::paths::{FlowKey, Generation},
};
use ipsec::{Policies, Watcher};
use netlink::Netlink;
use routes::{Resolver, SocketOptions};
use topology::Topology;

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_NEXTHOP,
];
const MAX_QUESTIONS: usize = 4096;
/// Questions answered before events get a turn.
const TURN: usize = 64;

/// A request for the route of one flow.
pub(crate) struct Question {
    pub(crate) shard: usize,
    pub(crate) key: FlowKey,
    pub(crate) options: SocketOptions,
}

/// What the packet path and the control thread share.
pub(crate) struct Channel {
    questions: mpsc::SyncSender<Question>,
    bell: OwnedFd,
    devices: AtomicU32,
    routes: AtomicU32,
    running: AtomicBool,
    gone: AtomicBool,
    stopping: AtomicBool,
}

impl Channel {
    pub(crate) fn new() -> io::Result<(Self, mpsc::Receiver<Question>)> {
        let (questions, receiver) = mpsc::sync_channel(MAX_QUESTIONS);
        let channel = Self {
            questions,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            devices: AtomicU32::new(0),
            routes: AtomicU32::new(0),
            running: AtomicBool::new(false),
            gone: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        };
        Ok((channel, receiver))
    }

    /// Returns false if too many questions are waiting.
    pub(crate) fn ask(&self, question: Question) -> bool {
        let sent = self.questions.try_send(question).is_ok();
        if sent {
            self.ring();
        }
        sent
    }

    #[inline]
    pub(crate) fn generation(&self) -> Generation {
        Generation {
            devices: self.devices.load(Ordering::Acquire),
            routes: self.routes.load(Ordering::Acquire),
        }
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.running.load(Ordering::Relaxed)
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.ring();
    }

    fn ring(&self) {
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// Reads the kernel's state, and starts the thread that follows it.
pub(crate) fn spawn(
    attached: Arc<Attached>,
    questions: mpsc::Receiver<Question>,
    ipv4_checksum: bool,
) -> io::Result<JoinHandle<()>> {
    // Subscribing comes before reading, so that no change falls between them.
    let events = Netlink::open(NETLINK_ROUTE, &GROUPS)?;
    let mut requests = Netlink::open(NETLINK_ROUTE, &[])?;
    let mut control = Control {
        topology: Topology::read(&mut requests, attached.ifindex)?,
        resolver: Resolver::new(requests, attached.frame_capacity, ipv4_checksum),
        ipsec: Watcher::open()?,
        policies: Policies::default(),
        outdated: false,
        attached,
        questions,
        events,
    };
    control.publish();

    // Capabilities belong to threads. This one needs none, and the caller could not drop them.
    let (dropped, has_dropped) = mpsc::channel();
    let thread = thread::Builder::new().name("qxdp-control".into()).spawn(move || {
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        _ = rustix::thread::set_no_new_privs(true);
        _ = dropped.send(set_capabilities(None, sets));
        control.run();
    })?;
    _ = has_dropped.recv();
    Ok(thread)
}

struct Control {
    attached: Arc<Attached>,
    questions: mpsc::Receiver<Question>,
    events: Netlink,
    resolver: Resolver,
    topology: Topology,
    /// The topology has changed and has yet to be read.
    outdated: bool,
    ipsec: Option<Watcher>,
    policies: Policies,
}

impl Control {
    fn run(&mut self) {
        let mut next_tick = 0;
        while !self.attached.control.stopping.load(Ordering::Acquire) {
            let [_, kernel, ipsec] = self.sleep();
            if ipsec && self.ipsec.as_mut().is_some_and(Watcher::update) {
                self.publish();
            }
            if kernel || self.outdated {
                self.read_events();
            }
            self.answer();
            let now = self.attached.common.now();
            if now >= next_tick {
                next_tick = now + SECOND;
                self.resolver.expire();
                self.attached.tend();
            }
        }
    }

    /// Waits up to a second, and says which of the bell, route events and IPsec events are ready.
    fn sleep(&self) -> [bool; 3] {
        let bell = self.attached.control.bell.as_fd();
        let ipsec = self.ipsec.as_ref().map_or(bell, AsFd::as_fd);
        let fds = [bell, self.events.as_fd(), ipsec];
        let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        _ = poll(&mut fds, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        _ = rustix::io::read(bell, &mut [0; 8]);
        fds.map(|fd| !fd.revents().is_empty())
    }

    fn read_events(&mut self) {
        let mut routes = false;
        let lost = self.events.events(|kind, payload| match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                self.resolver.neighbours.apply(kind, payload)
            }
            libc::RTM_GETNEIGH => {}
            libc::RTM_NEWLINK | libc::RTM_DELLINK | libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                self.outdated = true;
            }
            _ => routes = true,
        });
        if lost {
            self.resolver.neighbours.query_all(&mut self.resolver.netlink);
            self.outdated = true;
        }
        // Any device can take routes with it, and IPv4 does not announce those.
        if routes || self.outdated {
            self.attached.control.routes.fetch_add(1, Ordering::Release);
        }
        if self.outdated {
            match Topology::read(&mut self.resolver.netlink, self.attached.ifindex) {
                Ok(topology) => self.set_topology(topology),
                Err(error) => tracing::warn!(%error, "cannot read the network devices; will retry"),
            }
        }
    }

    fn set_topology(&mut self, topology: Topology) {
        self.outdated = false;
        // A new device could get the same index, but it would not get our sockets.
        if topology == self.topology || self.topology.link.is_none() {
            return;
        }
        let interface = &self.attached.common.name;
        match (self.topology.is_running(), topology.is_running()) {
            _ if topology.link.is_none() => tracing::error!(
                interface,
                "the interface is gone, so traffic goes through the kernel: open it again once it is back"
            ),
            (true, false) => tracing::warn!(interface, "the link is down"),
            (false, true) => tracing::info!(interface, "the link is up"),
            _ => {}
        }
        self.topology = topology;
        self.resolver.expire();
        self.publish();
    }

    /// Voids every cached path, and brings the program's maps up to date.
    fn publish(&mut self) {
        if let Some(watcher) = &self.ipsec {
            self.policies.clone_from(&watcher.policies);
        }
        let (channel, gone) = (&self.attached.control, self.topology.link.is_none());
        channel.running.store(self.topology.is_running(), Ordering::Relaxed);
        channel.gone.store(gone, Ordering::Relaxed);
        channel.devices.fetch_add(1, Ordering::Release);
        let mut steering = lock(&self.attached.steering);
        steering.follow(&self.topology, &self.policies);
        if gone {
            steering.detach();
        }
        drop(steering);
        self.attached.tend();
    }

    fn answer(&mut self) {
        for _ in 0..TURN {
            let Ok(Question { shard, key, options }) = self.questions.try_recv() else {
                return;
            };
            let generation = self.attached.control.generation();
            let route = self.resolver.resolve(&key, &options, &self.topology, &self.policies);
            let (peer, xdp) = (key.destination.to_canonical(), route.is_some());
            tracing::trace!(%peer, port = key.port, xdp, "looked up a route");
            let now = self.attached.common.now();
            lock(&self.attached.senders[shard]).paths.answer(&key, route, generation, now);
        }
        self.attached.control.ring();
    }
}
