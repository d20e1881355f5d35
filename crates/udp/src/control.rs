//! The control thread: follows the kernel's devices, routes, neighbours and netfilter over netlink.
//!
//! The packet path never waits for it. It asks through a bounded channel, sends through the
//! kernel meanwhile, and finds the answer in its path cache later.

pub(crate) mod audit;
mod channel;
mod health;
mod ipsec;
pub(crate) mod neighbours;
pub(crate) mod netfilter;
pub(crate) mod netlink;
pub(crate) mod routes;
pub(crate) mod steering;
pub(crate) mod topology;

use std::{
    collections::HashSet,
    io,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::{
    event::{PollFd, PollFlags, poll},
    thread::{CapabilitySet, CapabilitySets, set_capabilities},
};

use crate::{
    MILLISECOND, Nanos, SECOND,
    interface::Attached,
    lock,
    program::{Leases, Sockets, layout::FlowId},
    sys::Ethtool,
    tx::paths::Route,
};
pub(crate) use channel::{Channel, KernelSend, RouteRequest};
use health::Health;
use ipsec::{Policies, Watcher};
use netfilter::{Firewall, Translations, Treatment};
use netlink::Netlink;
use routes::Resolver;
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
/// Requests answered before events get a turn.
const TURN: usize = 64;
/// Deafness takes up to three audits to find, which must be well within a second.
const AUDIT_PERIOD: Nanos = 200 * MILLISECOND;

/// What only the control thread needs of an attachment.
pub(crate) struct Setup {
    pub(crate) requests: mpsc::Receiver<RouteRequest>,
    pub(crate) sockets: Sockets,
    pub(crate) leases: Leases,
    pub(crate) ipv4_checksum: bool,
    /// With a larger receive ring than this, the driver would stop receiving.
    pub(crate) largest_safe_ring: Option<u32>,
    /// The driver would accept a larger MTU, and then drop every program's large packets.
    pub(crate) largest_safe_mtu: u32,
}

/// Reads the kernel's state, and starts the thread that follows it.
pub(crate) fn spawn(attached: Arc<Attached>, setup: Setup) -> io::Result<JoinHandle<()>> {
    // Subscribing comes before reading, so that no change falls between them.
    let events = Netlink::open(NETLINK_ROUTE, &GROUPS)?;
    let rule_events = Firewall::subscribe();
    let mut firewall = Firewall::read();
    let translations = Translations::open(firewall.may_translate(), &mut firewall.targets);
    firewall.misses_translations = !translations.is_complete();
    lock(&attached.steering).firewall = firewall;
    let mut netlink = Netlink::open(NETLINK_ROUTE, &[])?;
    let mut control = Control {
        topology: Topology::read(&mut netlink, attached.ifindex)?,
        resolver: Resolver::new(netlink, attached.frame_capacity, setup.ipv4_checksum),
        ipsec: Watcher::open()?,
        policies: Policies::default(),
        outdated: false,
        health: Health::new(setup.sockets, attached.queue_count()),
        leases: setup.leases,
        largest_safe_ring: setup.largest_safe_ring,
        largest_safe_mtu: setup.largest_safe_mtu,
        requests: setup.requests,
        warned_of_refusal: false,
        attached,
        events,
        rule_events,
        translations,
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
    requests: mpsc::Receiver<RouteRequest>,
    events: Netlink,
    resolver: Resolver,
    topology: Topology,
    /// The topology has changed and has yet to be read.
    outdated: bool,
    ipsec: Option<Watcher>,
    policies: Policies,
    rule_events: Option<Netlink>,
    translations: Translations,
    leases: Leases,
    warned_of_refusal: bool,
    health: Health,
    largest_safe_ring: Option<u32>,
    largest_safe_mtu: u32,
}

impl Control {
    fn run(&mut self) {
        let (mut next_audit, mut next_upkeep) = (0, 0);
        while !self.attached.control.stopping.load(Ordering::Acquire) {
            let [_, kernel, ipsec, rules, conntrack] = self.sleep_until(next_audit);
            if ipsec && self.ipsec.as_mut().is_some_and(Watcher::update) {
                self.publish();
            }
            if kernel || self.outdated {
                self.read_events();
            }
            if rules && let Some(events) = &mut self.rule_events {
                lock(&self.attached.steering).firewall.follow(events);
                self.reassess();
            }
            if conntrack {
                self.read_translations();
            }
            self.answer();

            let now = self.attached.common.now();
            if now >= next_audit {
                next_audit = now + AUDIT_PERIOD;
                self.leases.set_clock(now);
                self.health.audit(&self.attached);
                self.health.explain(&self.attached);
            }
            if now >= next_upkeep {
                next_upkeep = now + SECOND;
                self.check_what_has_no_events();
                self.resolver.expire();
                self.attached.service_rings();
            }
        }
    }

    /// Says which sources are ready: requests, routes, IPsec, netfilter's rules and conntrack.
    fn sleep_until(&self, deadline: Nanos) -> [bool; 5] {
        let eventfd = self.attached.control.eventfd.as_fd();
        let fds = [
            Some(eventfd),
            Some(self.events.as_fd()),
            self.ipsec.as_ref().map(AsFd::as_fd),
            self.rule_events.as_ref().map(AsFd::as_fd),
            self.translations.events(),
        ];
        let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(eventfd), PollFlags::IN));
        let time = Duration::from_nanos(deadline.saturating_sub(self.attached.common.now()));
        _ = poll(&mut fds, Some(&time.try_into().unwrap_or_default()));
        _ = rustix::io::read(eventfd, &mut [0; 8]);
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
            self.attached.control.age_routes();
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
            _ if topology.link.is_none() => {
                let reason = "the interface is gone: open it again once it is back";
                lock(&self.attached.steering).detach(reason.into());
            }
            (true, false) => tracing::warn!(interface, "the link is down"),
            (false, true) => tracing::info!(interface, "the link is up"),
            _ => {}
        }
        let most = self.largest_safe_mtu;
        if let Some(link) = topology.link.as_ref().filter(|link| link.mtu > most) {
            lock(&self.attached.steering).detach(format!(
                "its MTU has grown to {}, and the mode that it was opened in takes only {most}: \
                 open it again",
                link.mtu
            ));
        }
        if topology.link != self.topology.link {
            self.health.retry(&self.attached);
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
        self.attached.control.running.store(self.topology.is_running(), Ordering::Relaxed);
        self.attached.control.void_routes();
        lock(&self.attached.steering).follow(&self.topology, &self.policies);
        self.health.explain(&self.attached);
        self.attached.service_rings();
    }

    fn reassess(&mut self) {
        if lock(&self.attached.steering).reassess() {
            self.attached.control.void_routes();
        }
    }

    /// Says whether every event up to now has been read.
    fn read_translations(&mut self) -> bool {
        let mut steering = lock(&self.attached.steering);
        let mut sources = HashSet::new();
        let current = self
            .translations
            .update(&mut steering.firewall.targets, |port| _ = sources.insert(port));
        let targets = std::mem::take(&mut steering.firewall.targets.changed);
        let [ours, targeted] = [sources, targets]
            .map(|ports| ports.iter().any(|&port| steering.assessment(port).is_some()));
        // The flow may have a route from the time before it was translated.
        if ours {
            self.attached.control.age_routes();
        }
        let misses = !self.translations.is_complete();
        let changed =
            std::mem::replace(&mut steering.firewall.misses_translations, misses) != misses;
        drop(steering);
        if changed || targeted {
            self.reassess();
        }
        current
    }

    fn check_what_has_no_events(&mut self) {
        self.translations.check_setting();
        self.read_translations();
        if lock(&self.attached.steering).firewall.look_for_legacy_tables() {
            self.reassess();
        }
        if let Some((most, link)) = self.largest_safe_ring.zip(self.topology.link.as_ref())
            && let Ok(ring) = Ethtool::new(&link.name).and_then(|ethtool| ethtool.rx_descriptors())
            && ring > most
        {
            self.largest_safe_ring = None;
            lock(&self.attached.steering).detach(format!(
                "its receive ring has grown to {ring} entries, and with frames for only {most} \
                 the driver would stop receiving: open it again"
            ));
            self.attached.control.void_routes();
        }
    }

    fn answer(&mut self) {
        let requests: Vec<_> = self.requests.try_iter().take(TURN).collect();
        if requests.is_empty() {
            return;
        }
        // Conntrack announces a flow before its first datagram is sent or received.
        let current = self.read_translations();
        for request in &requests {
            let generation = self.attached.control.generation();
            let route = current.then(|| self.resolve(request)).flatten();
            let RouteRequest { key, shard, .. } = request;
            let (peer, xdp) = (key.destination.to_canonical(), route.is_some());
            tracing::trace!(%peer, port = key.port, xdp, "looked up a route");
            let now = self.attached.common.now();
            lock(&self.attached.senders[*shard]).paths.answer(key, route, generation, now);
        }
        if requests.len() == TURN {
            self.attached.control.wake();
        }
    }

    /// `None` leaves the flow to the kernel.
    fn resolve(&mut self, request: &RouteRequest) -> Option<Route> {
        let RouteRequest { key, options, kernel, .. } = *request;
        let netfilter = lock(&self.attached.steering).assessment(options.port)?.clone();
        let (mut route, local, peer) = self.resolver.resolve(&key, &options, &self.topology)?;
        let mark = Some(options.mark).filter(|_| !netfilter.sets_marks);
        let needs_kernel = self.translations.contains(local, peer)
            || self.policies.cover_outbound(local, peer, mark);
        route.kernel = kernel;

        let flow = FlowId::new(local, peer);
        match (netfilter.treatment, kernel, needs_kernel) {
            (Treatment::Direct, KernelSend::Sent(_) | KernelSend::Unknown, false) => {
                return Some(route);
            }
            (Treatment::Tracked, KernelSend::Sent(at), false) => {
                // Conntrack forgets a flow that it does not see. The lease outlasts the route, so
                // that a flow which keeps sending is renewed first. It ends long before the
                // timeout, so that a late reply to the last request under it is still allowed.
                let timeout = self.resolver.conntrack_timeout();
                route.expires = at + timeout / 6;
                self.leases.grant(flow, at + timeout / 3);
                return Some(route);
            }
            (Treatment::Tracked, ..) => self.leases.revoke(flow),
            _ => {}
        }
        if kernel == KernelSend::Refused {
            if !std::mem::replace(&mut self.warned_of_refusal, true) {
                tracing::warn!(
                    interface = self.attached.common.name,
                    port = options.port,
                    "the kernel refused a datagram to {peer}, so an output rule of the firewall \
                     or a cgroup drops it: allow UDP from this port"
                );
            }
            if netfilter.treatment == Treatment::Direct && !netfilter.explains_refusals {
                lock(&self.attached.steering).firewall.refused = true;
                self.reassess();
            }
        }
        None
    }
}
