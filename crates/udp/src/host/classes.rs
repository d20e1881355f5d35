//! Keeps the classes of destinations up to date, for a bounded share of the thread's time.
//!
//! A server may have a million peers behind one gateway, and cannot ask the kernel about each. A
//! *class* is a set of destinations that the routing tables cannot tell apart, so one lookup answers
//! for all of them. The [`Fib`] mirrors the tables and *paints* the address space with classes.
//!
//! Both a dump and a painting take long on a full table, so each is followed by a rest in
//! proportion. A shard's classes can therefore lag behind the events, and an answer is given only
//! if its question [still holds](Classifier::still_holds).

use std::{io, sync::Arc};

use ipnet::IpNet;
use qxdp_engine::{Classes, Nanos, Question, SECOND, Subject};
use rustix::time::{ClockId, clock_gettime};

use super::{
    fib::{Fib, Rules},
    ipsec::IpsecPolicies,
    link::IFI_FLAGS_AT,
    netlink::{Netlink, u32_at},
};

const RTM_DELNEXTHOP: u16 = 105;
/// After work that took some CPU time, the next like it waits this many times as long. Time that
/// the thread spent waiting for a core does not count, or a busy host would be followed late.
const REST_FACTOR: Nanos = 9;
/// The factor after which the table is dumped again only to be rid of routes that may have gone.
const LONG_REST_FACTOR: Nanos = 99;

pub(crate) struct Classifier {
    netlink: Netlink,
    fib: Fib,
    protected: Vec<IpNet>,
    published: Option<Arc<Classes>>,
    /// Events were lost, so there are no classes until the table has been read again.
    lost: bool,
    /// Events from before the loss are still waiting to be read.
    behind: bool,
    rules_changed: bool,
    routes_changed: bool,
    /// When the last dump ended, and the CPU time that it took.
    dumped_at: Nanos,
    dump_time: Nanos,
    /// The end of the rest that follows the last painting.
    paint_at: Nanos,
}

/// What [`Classifier::update`] has done.
pub(crate) struct Update {
    /// [`Classifier::classes`] gives something else than before.
    pub(crate) has_changed: bool,
    pub(crate) has_dumped: bool,
}

impl Classifier {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self {
            // Without strict checking, a dump has every cached exception too.
            netlink: Netlink::strict_route()?,
            fib: Fib::default(),
            protected: Vec::new(),
            published: None,
            lost: true,
            behind: false,
            rules_changed: true,
            routes_changed: true,
            dumped_at: 0,
            dump_time: 0,
            paint_at: 0,
        })
    }

    /// Takes any event but a neighbour's. Says whether answers may have changed with it.
    pub(crate) fn apply(&mut self, kind: u16, flags: u16, payload: &[u8]) -> bool {
        // Losing the carrier is enough to remove a nexthop object, with its routes.
        let up = (libc::IFF_UP | libc::IFF_RUNNING | libc::IFF_LOWER_UP) as u32;
        let is_up = u32_at(payload, IFI_FLAGS_AT).is_some_and(|flags| flags & up == up);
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

    pub(crate) fn lose_track(&mut self) {
        self.lost = true;
        self.behind = true;
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.behind
    }

    /// Records that no event is waiting, and says whether some were lost before that.
    pub(crate) fn catch_up(&mut self) -> bool {
        std::mem::take(&mut self.behind)
    }

    /// Ends the rests after the last painting and the last dump.
    pub(crate) fn hurry(&mut self) {
        self.dump_time = 0;
        self.paint_at = 0;
    }

    /// `None` while no destination may share an answer.
    pub(crate) fn classes(&self) -> Option<Arc<Classes>> {
        self.published.clone()
    }

    /// Sets the destinations of IPsec policies, which the next update takes in without delay.
    pub(crate) fn set_protected(&mut self, ipsec: &IpsecPolicies) {
        self.protected = ipsec.destinations().collect();
        self.rules_changed = true;
        self.paint_at = 0;
    }

    /// When [`update`](Self::update) next has something to do.
    pub(crate) fn due_at(&self) -> Nanos {
        let changed = !self.lost && (self.rules_changed || self.routes_changed);
        self.next_dump().min(if changed { self.paint_at } else { Nanos::MAX })
    }

    /// Dumps the table and paints the classes, as far as either is due.
    pub(crate) fn update(&mut self, now: impl Fn() -> Nanos) -> Update {
        let has_dumped = now() >= self.next_dump();
        if has_dumped {
            self.dump(&now);
        }
        let classes = if self.lost {
            None
        } else if now() >= self.paint_at && (self.rules_changed || self.routes_changed) {
            self.paint(&now)
        } else {
            return Update { has_changed: false, has_dumped };
        };
        let has_changed = classes != self.published;
        if has_changed {
            self.published = classes;
        }
        Update { has_changed, has_dumped }
    }

    /// Whether the flow is still in the question's class, as of the latest event.
    pub(crate) fn still_holds(&self, question: &Question) -> bool {
        let Question { flow, class, subject, .. } = *question;
        let ports = self.published.as_ref().map(|classes| classes.port_range(flow.port));
        ports.is_some_and(|ports| subject == Subject::Class { ports })
            && self.fib.class_of(flow.destination.to_canonical()) == class
    }

    fn dump(&mut self, now: impl Fn() -> Nanos) {
        let started = cpu_time();
        let earlier = (!self.lost).then_some(&self.fib);
        let read = Fib::read(&mut self.netlink).map(|fib| fib.reconcile(earlier));
        self.lost = read.is_err();
        self.fib = read.unwrap_or_default();
        self.rules_changed = true;
        self.paint_at = 0;
        self.dumped_at = now();
        self.dump_time = cpu_time() - started;
    }

    fn paint(&mut self, now: impl Fn() -> Nanos) -> Option<Arc<Classes>> {
        let started = cpu_time();
        if self.rules_changed {
            let rules = Rules::read(&mut self.netlink).unwrap_or_else(|_| Rules::unreadable());
            self.fib.set_rules(rules, &self.protected);
        }
        self.rules_changed = false;
        self.routes_changed = false;
        let classes = self.fib.classes().map(Arc::new);
        self.paint_at = now() + REST_FACTOR * (cpu_time() - started);
        classes
    }

    fn next_dump(&self) -> Nanos {
        if self.behind {
            Nanos::MAX
        } else if self.lost {
            self.dumped_at + REST_FACTOR * self.dump_time
        } else if self.fib.has_leftovers() {
            self.dumped_at + LONG_REST_FACTOR * self.dump_time
        } else {
            Nanos::MAX
        }
    }
}

fn cpu_time() -> Nanos {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}
