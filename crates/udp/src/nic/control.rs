//! The control thread, which turns the kernel's events and the shards' questions into messages.
//!
//! A shard that has no route for a flow asks through the [channel](super::channel), sends through
//! the kernel meanwhile, and is told the answer later. Each job has a module of its own, and
//! [`Control`] only decides in which order they run.
//!
//! | Module | Job |
//! |---|---|
//! | [`routes`] | Tells the shards of classes, neighbours and ICMP exceptions |
//! | [`devices`] | Follows the topology, and tells the shards which NICs can send |
//! | [`nat`] | Follows the flows that conntrack translates |
//! | [`answers`] | Decides which route a flow or a class gets |
//! | [`audit`] | Finds queues that lose their packets |
//! | [`diagnosis`] | Says why traffic stays in the kernel |
//! | [`suspension`] | Follows the settings that `irq-suspend` needs |
//!
//! Two messages take answers back. After `Age`, a shard goes on using a route while it asks again.
//! After `Void`, it must not use the route at all.

mod answers;
mod audit;
mod devices;
mod diagnosis;
mod nat;
mod routes;
mod suspension;

use std::{
    io,
    sync::{Arc, mpsc},
};

use answers::{Answers, Facts};
use audit::Auditor;
use devices::DeviceWatcher;
use diagnosis::Diagnosis;
use nat::NatWatcher;
use qxdp_engine::{MILLISECOND, Message, Nanos, Route, SECOND, Subject, Wait};
use routes::RouteWatcher;
use suspension::SuspensionWatcher;

use super::{attached::Attached, binder::Remote, channel::RouteRequest};
use crate::{host::IpsecWatcher, modes::Datapath, options::Options, shards::Shards};

/// Deafness takes up to three audits to find, which must be well within a second.
const AUDIT_PERIOD: Nanos = 200 * MILLISECOND;
/// How often the settings that change without an event are read.
const UPKEEP_PERIOD: Nanos = SECOND;

pub(super) struct Control {
    attached: Arc<Attached>,
    binder: Remote,
    announcer: Announcer,
    routes: RouteWatcher,
    devices: DeviceWatcher,
    ipsec: IpsecWatcher,
    nat: NatWatcher,
    answers: Answers,
    auditor: Auditor,
    diagnosis: Diagnosis,
    /// `None` unless the wait mode is `irq-suspend`.
    suspension: Option<SuspensionWatcher>,
}

impl Control {
    /// Subscribes to the kernel's events, which needs capabilities, and reads its tables once.
    pub(super) fn new(
        attached: Arc<Attached>,
        shards: Arc<Shards>,
        requests: mpsc::Receiver<RouteRequest>,
        options: &Options,
        binder: Remote,
    ) -> io::Result<Self> {
        // `routes` subscribes to the devices' events too, so it must come before `devices`.
        let routes = RouteWatcher::open(attached.now())?;
        let mut control = Self {
            routes,
            devices: DeviceWatcher::open(&attached, options.mode)?,
            ipsec: IpsecWatcher::open(attached.policy.reader())?,
            nat: NatWatcher::open(&attached),
            answers: Answers::new(requests, options)?,
            auditor: Auditor::default(),
            diagnosis: Diagnosis::default(),
            suspension: (options.wait == Wait::IrqSuspend).then(SuspensionWatcher::open),
            announcer: Announcer { shards, invalidations: 0 },
            binder,
            attached,
        };
        control.routes.classifier.set_protected(control.ipsec.policies());
        control.routes.read_exceptions(control.attached.now(), &mut control.announcer);
        control.read_translations();
        control.publish();
        Ok(control)
    }

    pub(super) fn run(&mut self) {
        let attached = self.attached.clone();
        let mut next_audit = 0;
        let mut next_upkeep = 0;
        loop {
            let [rtnetlink, icmp4, icmp6] = self.routes.sources();
            let sources = [rtnetlink, icmp4, icmp6, self.ipsec.source(), self.nat.source()];
            let timeout =
                self.routes.classifier.due_at().min(next_audit).saturating_sub(attached.now());
            let Some(turn) = attached.control.mailbox.next_turn(sources, timeout) else {
                return;
            };
            let [rtnetlink, icmp4, icmp6, ipsec, conntrack] = turn.ready;
            let notices = attached.control.take_notices();

            if turn.is_awaited() {
                self.routes.classifier.hurry();
            }
            if ipsec {
                self.read_ipsec();
            }
            if rtnetlink || self.devices.is_outdated() || self.routes.classifier.is_behind() {
                self.read_events();
            }
            if notices.nics_changed {
                self.read_topology();
                self.publish();
                self.check_suspension();
            }
            if notices.routes_are_void {
                self.announcer.tell(Message::Void);
            }
            if conntrack || notices.policy_changed {
                self.read_translations();
            }
            if icmp4 || icmp6 {
                self.routes.read_exceptions(attached.now(), &mut self.announcer);
            }
            self.routes.publish_classes(&attached, &mut self.announcer);
            drop(turn);
            self.answer();

            let now = attached.now();
            if now >= next_audit {
                next_audit = now + AUDIT_PERIOD;
                self.audit();
            }
            if now >= next_upkeep {
                next_upkeep = now + UPKEEP_PERIOD;
                self.upkeep();
            }
        }
    }

    /// Reads rtnetlink's events, and returns whether none is left.
    fn read_events(&mut self) -> bool {
        let is_current =
            self.routes.read_events(&self.attached, &mut self.devices, &mut self.announcer);
        if self.devices.is_outdated() {
            self.binder.devices_changed();
            if self.read_topology() {
                self.publish();
            }
        }
        is_current
    }

    /// Returns whether the topology has changed, in which case the caller must publish it.
    fn read_topology(&mut self) -> bool {
        let Some(earlier) = self.devices.read(&self.attached) else {
            return false;
        };
        if !earlier.carriers().eq(self.devices.topology().carriers()) {
            self.auditor.retry_deaf_queues(&self.attached);
        }
        self.answers.resolver.forget_settings();
        true
    }

    fn read_ipsec(&mut self) {
        if self.ipsec.update() {
            self.routes.classifier.set_protected(self.ipsec.policies());
            self.publish();
        }
    }

    /// Reads conntrack's events, and returns whether none is left.
    fn read_translations(&mut self) -> bool {
        self.nat.read(&self.attached, self.devices.topology(), &mut self.announcer)
    }

    /// Voids every answer, and brings the shards and the program's maps up to date.
    fn publish(&mut self) {
        self.announcer.tell(Message::Void);
        self.routes.publish_classes(&self.attached, &mut self.announcer);
        self.routes.read_neighbours(self.devices.topology(), &mut self.announcer);
        self.devices.publish(&self.attached, self.ipsec.policies(), &mut self.announcer);
        self.diagnosis.update(&self.attached, self.announcer.shards.traffic());
        self.service_rings();
    }

    fn answer(&mut self) {
        let requests = self.answers.take_requests(&self.attached);
        if requests.is_empty() {
            return;
        }
        // Conntrack announces a flow before its first datagram is sent or received. So once its
        // events have all been read, the mirror knows whether these flows are translated.
        let knows_translations = self.read_translations();
        let invalidations = self.announcer.invalidations;
        let facts = Facts {
            attached: &self.attached,
            devices: &self.devices,
            ipsec: self.ipsec.policies(),
            translations: self.nat.translations(),
            watches_icmp: self.routes.watches_icmp(),
        };
        let mut for_classes = Vec::new();
        for request in requests {
            let mut route = None;
            if knows_translations {
                route = self.answers.resolve(&request, &facts, &mut self.announcer);
            }
            match request.question.subject {
                Subject::Flow => self.announcer.reply(&request, route),
                Subject::Class { .. } => for_classes.push((request, route)),
            }
        }
        if for_classes.is_empty() {
            return;
        }

        // The kernel has answered for one destination, which may have left its class meanwhile.
        // The answer holds for the class only if no event since then says otherwise.
        let is_settled = self.read_events() && self.announcer.invalidations == invalidations;
        for (request, route) in for_classes {
            if !is_settled {
                self.answers.ask_again(request, &self.attached);
            } else if self.routes.classifier.still_holds(&request.question) {
                self.announcer.reply(&request, route);
            }
        }
    }

    fn audit(&mut self) {
        // The watcher keeps the time for leases, but it may be reading a long list of rules.
        self.attached.leases.tick();
        self.read_translations();
        self.auditor.run(&self.attached, &self.announcer.shards);
        self.diagnosis.update(&self.attached, self.announcer.shards.traffic());
    }

    /// Looks at what changes without an event, and repairs the mirrors that have lost track.
    fn upkeep(&mut self) {
        self.nat.repair(&self.attached, &mut self.announcer);
        if self.ipsec.has_lost_track() {
            self.read_ipsec();
        }
        self.check_suspension();
        self.routes.read_exceptions(self.attached.now(), &mut self.announcer);
        self.answers.resolver.forget_settings();
        self.service_rings();
    }

    fn check_suspension(&mut self) {
        if let Some(suspension) = &mut self.suspension {
            suspension.check(&self.attached);
        }
    }

    /// A link reset leaves a zero-copy driver waiting to be woken, and frames on the rings.
    fn service_rings(&self) {
        for nic in self.attached.nics().iter().filter(|nic| nic.datapath == Datapath::ZeroCopy) {
            for queue in &nic.queues {
                queue.socket.poll_driver();
            }
        }
        self.announcer.shards.service_senders();
    }
}

/// The control thread's way to the shards.
struct Announcer {
    shards: Arc<Shards>,
    /// Counts the messages that took answers back, to show whether one overtook a lookup.
    invalidations: u64,
}

impl Announcer {
    fn tell(&mut self, message: Message) {
        if matches!(message, Message::Void | Message::Age) {
            self.invalidations += 1;
        }
        self.shards.tell(None, &message);
    }

    fn reply(&self, request: &RouteRequest, route: Option<Route>) {
        let RouteRequest { shard, question, .. } = *request;
        let peer = question.flow.destination.to_canonical();
        let port = question.flow.port;
        tracing::trace!(%peer, port, ?question.subject, xdp = route.is_some(), "looked up a route");
        self.shards.tell(Some(shard), &Message::Answer(question, route));
    }
}
