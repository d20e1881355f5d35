//! The control thread's loop: it turns the kernel's events and the shards' questions into messages.

use std::{
    collections::HashSet,
    io,
    net::SocketAddr,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering, mpsc},
    time::Duration,
};

use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_engine::{KernelSend, MILLISECOND, Message, Nanos, Route, SECOND, Subject};
use qxdp_wire::Protocol;
use rustix::event::{PollFd, PollFlags, poll};

use super::{
    channel::RouteRequest,
    conntrack::Translations,
    exceptions::Exceptions,
    health::Health,
    ipsec::{Policies, Watcher},
    neighbours::Neighbours,
    netlink::Netlink,
    routes::Resolver,
    routing::Routing,
    suspension::SuspensionWatch,
    topology::Topology,
};
use crate::{
    host::policy::Treatment, lock::lock, modes::Datapath, nic::attached::Attached,
    options::Options, shards::Shards,
};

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
/// A flow that NAT could translate is looked up again after a pause this long. It has lost its
/// lease by then, so that costs it no order.
const NAT_IDLE: Nanos = 2 * SECOND;

pub(crate) struct Control {
    attached: Arc<Attached>,
    shards: Arc<Shards>,
    requests: mpsc::Receiver<RouteRequest>,
    /// Questions whose answers a change overtook.
    overtaken: Vec<RouteRequest>,
    /// Counts the times that answers were voided or aged.
    changes: u64,
    events: Netlink,
    resolver: Resolver,
    routing: Routing,
    neighbours: Neighbours,
    /// `None` if ICMP cannot be watched, and so no answer may be shared.
    exceptions: Option<Exceptions>,
    topology: Topology,
    /// The topology has changed and has yet to be read.
    outdated: bool,
    ipsec: Option<Watcher>,
    policies: Policies,
    translations: Translations,
    translations_read: Nanos,
    health: Health,
    /// `None` unless the wait mode is `irq-suspend`.
    suspension: Option<SuspensionWatch>,
    /// Has the binder look at the devices.
    devices_changed: Box<dyn Fn() + Send>,
}

impl Control {
    pub(crate) fn new(
        attached: Arc<Attached>,
        shards: Arc<Shards>,
        requests: mpsc::Receiver<RouteRequest>,
        options: &Options,
        devices_changed: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        // Subscribing comes before reading, so that no change falls between them.
        let events = Netlink::open(NETLINK_ROUTE, &GROUPS)?;
        let translations = {
            let steering = &mut *lock(&attached.steering);
            Translations::open(steering.firewall.may_translate(), &mut steering.targets)
        };
        let mut netlink = Netlink::open(NETLINK_ROUTE, &[])?;
        let exceptions = Exceptions::open(attached.now()).inspect_err(|error| {
            tracing::warn!(%error, "cannot watch ICMP, so each peer's route is looked up singly");
        });
        let mut control = Self {
            topology: attached.read_topology(&mut netlink)?,
            resolver: Resolver::new(netlink, options.ipv4_checksum),
            routing: Routing::open()?,
            neighbours: Neighbours::default(),
            exceptions: exceptions.ok(),
            ipsec: Watcher::open(&attached.reader)?,
            policies: Policies::default(),
            outdated: false,
            health: Health::default(),
            suspension: (options.wait == qxdp_engine::Wait::IrqSuspend).then(SuspensionWatch::open),
            devices_changed: Box::new(devices_changed),
            requests,
            overtaken: Vec::new(),
            changes: 0,
            attached,
            shards,
            events,
            translations,
            translations_read: 0,
        };
        control.read_exceptions();
        control.read_translations();
        control.publish();
        Ok(control)
    }

    pub(crate) fn run(&mut self) {
        let (mut next_audit, mut next_upkeep) = (0, 0);
        while !self.attached.control.is_stopping() {
            let deadline = self.routing.due_at().min(next_audit);
            let [_, kernel, ipsec, conntrack, icmp4, icmp6] = self.sleep_until(deadline);
            if ipsec && self.ipsec.as_mut().is_some_and(Watcher::update) {
                self.publish();
            }
            if kernel || self.outdated || self.routing.is_behind() {
                self.read_events();
            }
            let refresh = lock(&self.attached.control.refresh).take();
            if refresh.is_some() && !self.read_topology() {
                self.publish();
            }
            if let (Some(_), Some(suspension)) = (&refresh, &mut self.suspension) {
                suspension.check(&self.attached);
            }
            drop(refresh);
            let policy_change = lock(&self.attached.control.policy_change).take();
            if policy_change == Some(true) {
                self.invalidate(&Message::Void);
            }
            if conntrack || policy_change.is_some() {
                self.read_translations();
            }
            if icmp4 || icmp6 {
                self.read_exceptions();
            }
            self.publish_classes();
            self.answer();

            let now = self.attached.now();
            if now >= next_audit {
                next_audit = now + AUDIT_PERIOD;
                // The watcher may be reading a long list of rules.
                self.attached.tick_leases();
                self.read_translations();
                self.health.audit(&self.attached, &self.shards);
                self.health.explain(&self.attached, self.shards.traffic());
            }
            if now >= next_upkeep {
                next_upkeep = now + SECOND;
                self.check_what_has_no_events();
                self.read_exceptions();
                self.resolver.forget_settings();
                self.service_rings();
            }
        }
    }

    /// Says which sources are ready: requests, routes, IPsec, conntrack and ICMP twice.
    fn sleep_until(&self, deadline: Nanos) -> [bool; 6] {
        let eventfd = self.attached.control.eventfd.as_fd();
        let [icmp4, icmp6] = self.exceptions.as_ref().map_or([None; 2], Exceptions::sockets);
        let fds = [
            Some(eventfd),
            Some(self.events.as_fd()),
            self.ipsec.as_ref().map(AsFd::as_fd),
            self.translations.events(),
            icmp4,
            icmp6,
        ];
        let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(eventfd), PollFlags::IN));
        let time = Duration::from_nanos(deadline.saturating_sub(self.attached.now()));
        _ = poll(&mut fds, Some(&time.try_into().unwrap_or_default()));
        _ = rustix::io::read(eventfd, &mut [0; 8]);
        fds.map(|fd| !fd.revents().is_empty())
    }

    /// Says whether every event up to now has been read.
    fn read_events(&mut self) -> bool {
        let (mut neighbours, mut ages) = (Vec::new(), false);
        let read = self.events.events_with_flags(|kind, flags, payload| match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                neighbours.extend(self.neighbours.apply(kind, payload, &self.topology));
            }
            libc::RTM_GETNEIGH => {}
            _ => {
                self.outdated |= self.topology.is_affected_by(kind, payload);
                ages |= self.routing.apply(kind, flags, payload);
            }
        });
        if !neighbours.is_empty() {
            self.shards.tell(None, &Message::Neighbours(neighbours));
        }
        // Once it has lost one event, the kernel drops all until we have read those that it kept.
        // They are older than any dump, so the dump comes after them.
        if read.lost {
            self.routing.lose_track();
        }
        if !read.more && self.routing.catch_up() {
            self.read_neighbours();
            self.outdated = true;
            ages = true;
        }
        if ages || read.lost {
            self.publish_classes();
            self.invalidate(&Message::Age);
        }
        if self.outdated {
            (self.devices_changed)();
            self.read_topology();
        }
        !read.more
    }

    fn read_neighbours(&mut self) {
        let changes = self.neighbours.read(&mut self.resolver.netlink, &self.topology);
        self.shards.tell(None, &Message::Neighbours(changes));
    }

    fn read_exceptions(&mut self) {
        let now = self.attached.now();
        let changes = self.exceptions.as_mut().map(|exceptions| exceptions.update(now));
        if let Some(changes) = changes.filter(|changes| !changes.is_empty()) {
            self.shards.tell(None, &Message::Exceptions(changes));
        }
    }

    /// Says whether it has changed, and so has been published.
    fn read_topology(&mut self) -> bool {
        let read = self.attached.read_topology(&mut self.resolver.netlink);
        self.outdated = read.is_err();
        let topology = match read {
            Ok(topology) if topology == self.topology => return false,
            Ok(topology) => topology,
            Err(error) => {
                tracing::warn!(%error, "cannot read the network devices; will retry");
                return false;
            }
        };
        for (before, now) in self.topology.interfaces.iter().zip(&topology.interfaces) {
            let interface = &now.name;
            match (before.is_running(), now.is_running()) {
                (true, false) if now.link.is_some() => {
                    tracing::warn!(interface, "the link is down")
                }
                (false, true) => tracing::info!(interface, "the link is up"),
                (true, true) if !before.active_carriers().eq(now.active_carriers()) => {
                    let active = now.carriers.iter().filter(|it| it.active);
                    let names: Vec<_> = active.map(|it| &it.link.name).collect();
                    tracing::info!(interface, "its packets now pass {names:?}");
                }
                _ => {}
            }
        }
        if !topology.carriers().eq(self.topology.carriers()) {
            self.health.retry(&self.attached);
        }
        self.topology = topology;
        self.resolver.forget_settings();
        self.publish();
        true
    }

    /// Voids every answer, and brings the shards and the program's maps up to date.
    fn publish(&mut self) {
        self.invalidate(&Message::Void);
        if let Some(watcher) = self.ipsec.as_ref().filter(|new| new.policies != self.policies) {
            self.policies.clone_from(&watcher.policies);
            self.routing.set_protected(self.policies.destinations().collect());
        }
        self.publish_classes();
        self.read_neighbours();
        self.attached.control.running.store(self.topology.is_running(), Ordering::Relaxed);
        self.publish_exits();
        {
            let _turn = lock(&self.attached.reading_devices);
            let devices = self.attached.read_devices(&self.topology);
            lock(&self.attached.steering).follow(&self.topology, &self.policies, devices);
        }
        self.health.explain(&self.attached, self.shards.traffic());
        self.service_rings();
    }

    fn publish_exits(&mut self) {
        let (nics, mut exits) = (self.attached.nics(), Vec::new());
        self.resolver.capacities.clear();
        for interface in &self.topology.interfaces {
            let is_active = |index| interface.active_carriers().any(|active| active == index);
            let senders = nics.iter().filter(|nic| nic.senders > 0 && is_active(nic.index));
            let capacity = senders.clone().map(|nic| nic.packet_capacity).min();
            self.resolver.capacities.push(capacity.unwrap_or(0));
            exits.push(senders.map(|nic| nic.id).collect());
        }
        self.shards.tell(None, &Message::Exits(exits));
    }

    fn publish_classes(&mut self) {
        if let Some(classes) = self.routing.update(|| self.attached.now()) {
            self.shards.tell(None, &Message::Classes(classes));
        }
        if self.routing.was_read_again() {
            self.invalidate(&Message::Age);
        }
    }

    fn invalidate(&mut self, message: &Message) {
        self.changes += 1;
        self.shards.tell(None, message);
    }

    fn reassess(&mut self) {
        if lock(&self.attached.steering).reassess() {
            self.invalidate(&Message::Void);
        }
    }

    /// A link reset leaves a zero-copy driver waiting to be woken, and frames on the rings.
    fn service_rings(&self) {
        for nic in self.attached.nics().iter().filter(|nic| nic.datapath == Datapath::ZeroCopy) {
            nic.queues.iter().for_each(|queue| queue.socket.poll_driver());
        }
        self.shards.service_senders();
    }

    /// Says whether every event up to now has been read.
    fn read_translations(&mut self) -> bool {
        let started = self.attached.now();
        let mut steering = lock(&self.attached.steering);
        let mut sources = HashSet::new();
        let added = |source: SocketAddr, first: bool| _ = sources.insert((source, first));
        let current = self.translations.update(&mut steering.targets, added);
        sources.retain(|(source, _)| {
            steering.is_claimed(Protocol::Udp, source.port())
                && (self.topology.is_local(source.ip())
                    || self.topology.is_in_local_prefix(source.ip()))
        });
        let targets = std::mem::take(&mut steering.targets.changed);
        let targeted = targets.iter().any(|&port| steering.is_claimed(Protocol::Udp, port));
        let misses = !self.translations.is_complete();
        let changed = std::mem::replace(&mut steering.misses_translations, misses) != misses;
        let read = if steering.firewall.may_redirect() { started } else { Nanos::MAX };
        drop(steering);

        // A flow may have a route from before it was translated, and the first a shared one.
        if sources.iter().any(|&(_, first)| first) {
            self.invalidate(&Message::Void);
        } else if !sources.is_empty() {
            self.invalidate(&Message::Age);
        }
        if changed || targeted {
            self.reassess();
        }
        if current && std::mem::replace(&mut self.translations_read, read) != read {
            self.shards.tell(None, &Message::TranslationsRead(read));
        }
        current
    }

    fn check_what_has_no_events(&mut self) {
        self.translations.check_setting();
        if let Some(suspension) = &mut self.suspension {
            suspension.check(&self.attached);
        }
    }

    fn answer(&mut self) {
        let mut requests = std::mem::take(&mut self.overtaken);
        requests.extend(self.requests.try_iter().take(TURN.saturating_sub(requests.len())));
        if requests.is_empty() {
            return;
        }
        if requests.len() == TURN {
            self.attached.control.wake();
        }
        // Conntrack announces a flow before its first datagram is sent or received.
        let current = self.read_translations();
        let (changes, mut shared) = (self.changes, Vec::new());
        for request in requests {
            let route = current.then(|| self.resolve(&request)).flatten();
            match request.question.subject {
                Subject::Flow => self.reply(&request, route),
                Subject::Class { .. } => shared.push((request, route)),
            }
        }

        // The kernel has answered for one destination, which may have left its class meanwhile.
        let settled = shared.is_empty() || self.read_events() && self.changes == changes;
        for (request, route) in shared {
            if !settled {
                self.overtaken.push(request);
                self.attached.control.wake();
            } else if self.routing.still_holds(&request.question) {
                self.reply(&request, route);
            }
        }
    }

    fn reply(&self, request: &RouteRequest, route: Option<Route>) {
        let RouteRequest { shard, question, .. } = *request;
        let (peer, port) = (question.flow.destination.to_canonical(), question.flow.port);
        tracing::trace!(%peer, port, ?question.subject, xdp = route.is_some(), "looked up a route");
        self.shards.tell(Some(shard), &Message::Answer(question, route));
    }

    /// `None` leaves a flow to the kernel, and has each flow of a class asked about.
    fn resolve(&mut self, request: &RouteRequest) -> Option<Route> {
        let RouteRequest { question, options, .. } = *request;
        let protocol = options.protocol;
        let (mut route, local, peer) =
            self.resolver.resolve(&question, &options, &self.topology)?;
        let policy =
            lock(&self.attached.steering).assessment(question.flow.socket, route.device)?;
        let treatment = policy.rulings.outbound.treatment;
        if treatment == Treatment::Kernel {
            return None;
        }
        route.needs_lease |= treatment == Treatment::Leased;
        let mark = Some(options.mark).filter(|_| !policy.sets_marks);
        if question.subject != Subject::Flow {
            let tells_flows_apart = policy.may_translate
                || self.exceptions.is_none()
                || self.translations.has_source(local)
                || self.policies.cover_outbound(protocol, local, peer.ip(), None, mark);
            return (!tells_flows_apart).then_some(route);
        }

        if self.policies.cover_outbound(protocol, local, peer.ip(), Some(peer.port()), mark)
            || self.translations.contains(local, peer)
        {
            return None;
        }
        if question.kernel == KernelSend::Refused && treatment == Treatment::Direct {
            self.note_refusal(protocol, options.port, peer);
            return None;
        }
        if policy.may_translate {
            route.longest_idle = NAT_IDLE;
            // Conntrack says whether it translates a flow only once a packet of it has left.
            return (question.kernel == KernelSend::Sent).then_some(route);
        }
        Some(route)
    }

    /// Something judges our packets that we cannot read, such as a security module.
    fn note_refusal(&mut self, protocol: Protocol, port: u16, peer: SocketAddr) {
        if lock(&self.attached.steering).refused.insert(protocol) {
            tracing::warn!(
                interface = self.attached.name,
                port,
                "the kernel refused a packet to {peer}, so an output rule of the firewall or a \
                 cgroup drops it: allow {protocol} from this port"
            );
            self.reassess();
        }
    }
}
