//! Keeps the classes of destinations up to date, for a bounded share of the thread's time.

use std::{io, sync::Arc};

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_engine::{Classes, Nanos, Question, Subject};

use super::{
    fib::{Fib, Rules},
    netlink::{Netlink, u32_at},
};

const RTM_DELNEXTHOP: u16 = 105;
/// After work that took some time, the next like it waits this many times as long.
const REST: Nanos = 9;
/// The same for reading the table again only to be rid of routes that may have gone.
const LONG_REST: Nanos = 99;

pub(super) struct Routing {
    netlink: Netlink,
    fib: Fib,
    protected: Vec<IpNet>,
    published: Option<Arc<Classes>>,
    /// Events were lost, so there are no classes until the table has been read again.
    lost: bool,
    /// Events from before the loss are still waiting to be read.
    behind: bool,
    read_again: bool,
    rules_changed: bool,
    routes_changed: bool,
    /// When the table was last read, and how long that took.
    read: (Nanos, Nanos),
    paint_at: Nanos,
}

impl Routing {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self {
            // Without strict checking, a dump has every cached exception too.
            netlink: Netlink::open(NETLINK_ROUTE, &[])?.strict()?,
            fib: Fib::default(),
            protected: Vec::new(),
            published: None,
            lost: true,
            behind: false,
            read_again: false,
            rules_changed: true,
            routes_changed: true,
            read: (0, 0),
            paint_at: 0,
        })
    }

    /// Takes any event but a neighbour's. Says whether answers may have changed with it.
    pub(super) fn apply(&mut self, kind: u16, flags: u16, payload: &[u8]) -> bool {
        // Losing the carrier is enough to remove a nexthop object, with its routes.
        let up = (libc::IFF_UP | libc::IFF_RUNNING | libc::IFF_LOWER_UP) as u32;
        let is_up = u32_at(payload, 8).is_some_and(|flags| flags & up == up);
        match kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                self.fib.apply(kind, flags, payload);
                self.routes_changed = true;
                // With classes, only the destinations that the route covers are affected.
                return self.published.is_none();
            }
            // Answers that follow must be for the new classes, so there is no rest before them.
            libc::RTM_NEWRULE | libc::RTM_DELRULE => {
                self.rules_changed = true;
                self.paint_at = 0;
            }
            libc::RTM_NEWLINK if is_up => {}
            libc::RTM_NEWLINK | libc::RTM_DELLINK | libc::RTM_DELADDR | RTM_DELNEXTHOP => {
                self.fib.suspect_silent_removals();
            }
            _ => {}
        }
        true
    }

    pub(super) fn lose_track(&mut self) {
        self.lost = true;
        self.behind = true;
    }

    pub(super) fn is_behind(&self) -> bool {
        self.behind
    }

    /// Records that no event is waiting, and says whether some were lost before that.
    pub(super) fn catch_up(&mut self) -> bool {
        std::mem::take(&mut self.behind)
    }

    /// Whether the table has been read since the last call, which can bring old classes back.
    pub(super) fn was_read_again(&mut self) -> bool {
        std::mem::take(&mut self.read_again)
    }

    /// Sets the destinations of IPsec policies, which the next update takes in without delay.
    pub(super) fn set_protected(&mut self, destinations: Vec<IpNet>) {
        self.protected = destinations;
        self.rules_changed = true;
        self.paint_at = 0;
    }

    /// When [`update`](Self::update) next has something to do.
    pub(super) fn due_at(&self) -> Nanos {
        let changed = !self.lost && (self.rules_changed || self.routes_changed);
        self.read_at().min(if changed { self.paint_at } else { Nanos::MAX })
    }

    /// Returns the classes if they have changed. `Some(None)` withdraws them.
    pub(super) fn update(&mut self, now: impl Fn() -> Nanos) -> Option<Option<Arc<Classes>>> {
        let started = now();
        if started >= self.read_at() {
            let earlier = Some(&self.fib).filter(|_| !self.lost);
            let read = Fib::read(&mut self.netlink).map(|fib| fib.reconcile(earlier));
            self.read_again = true;
            self.lost = read.is_err();
            self.fib = read.unwrap_or_default();
            self.rules_changed = true;
            self.paint_at = 0;
            self.read = (now(), now() - started);
        }
        let started = now();
        let mut classes = None;
        if !self.lost {
            if started < self.paint_at || !self.rules_changed && !self.routes_changed {
                return None;
            }
            self.routes_changed = false;
            if std::mem::take(&mut self.rules_changed) {
                let rules = Rules::read(&mut self.netlink).unwrap_or_else(|_| Rules::unreadable());
                self.fib.set_rules(rules, &self.protected);
            }
            classes = self.fib.classes().map(Arc::new);
            self.paint_at = now() + REST * (now() - started);
        }
        (classes != self.published).then(|| {
            self.published.clone_from(&classes);
            classes
        })
    }

    /// Whether the flow is still in the question's class, as of the latest event.
    pub(super) fn still_holds(&self, question: &Question) -> bool {
        let Question { flow, class, subject, .. } = *question;
        let ports = self.published.as_ref().map(|classes| classes.port_range(flow.port));
        ports.is_some_and(|ports| subject == Subject::Class { ports })
            && self.fib.class_of(flow.destination.to_canonical()) == class
    }

    fn read_at(&self) -> Nanos {
        let (at, took) = self.read;
        match (self.lost, self.fib.has_leftovers()) {
            _ if self.behind => Nanos::MAX,
            (true, _) => at + REST * took,
            (false, true) => at + LONG_REST * took,
            (false, false) => Nanos::MAX,
        }
    }
}
