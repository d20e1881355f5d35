//! Keeps the shards' classes of destinations, neighbours and ICMP exceptions up to date.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_engine::{Message, Nanos};

use super::{Announcer, devices::DeviceWatcher};
use crate::{
    host::{Classifier, Exceptions, Neighbours, Netlink, Topology},
    nic::attached::Attached,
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

pub(super) struct RouteWatcher {
    /// One socket has all of rtnetlink's events, which keeps them in the kernel's order.
    events: Netlink,
    requests: Netlink,
    pub(super) classifier: Classifier,
    neighbours: Neighbours,
    /// `None` if ICMP cannot be watched.
    exceptions: Option<Exceptions>,
}

impl RouteWatcher {
    pub(super) fn open(now: Nanos) -> io::Result<Self> {
        let events = Netlink::open(NETLINK_ROUTE, &GROUPS)?;
        let exceptions = Exceptions::open(now).inspect_err(|error| {
            tracing::warn!(%error, "cannot watch ICMP, so each peer's route is looked up singly");
        });
        Ok(Self {
            events,
            requests: Netlink::route()?,
            classifier: Classifier::open()?,
            neighbours: Neighbours::default(),
            exceptions: exceptions.ok(),
        })
    }

    /// The sockets for rtnetlink's events, for ICMP and for ICMPv6.
    pub(super) fn sources(&self) -> [Option<BorrowedFd<'_>>; 3] {
        let [icmp4, icmp6] = self.exceptions.as_ref().map_or([None; 2], Exceptions::sockets);
        [Some(self.events.as_fd()), icmp4, icmp6]
    }

    /// Without ICMP, any peer may have an exception, and so no answer may be shared.
    pub(super) fn watches_icmp(&self) -> bool {
        self.exceptions.is_some()
    }

    /// Reads waiting events, shows them to `devices` too, and returns whether none is left.
    pub(super) fn read_events(
        &mut self,
        attached: &Attached,
        devices: &mut DeviceWatcher,
        announcer: &mut Announcer,
    ) -> bool {
        let mut neighbours = Vec::new();
        let mut ages_answers = false;
        let read = self.events.events(|kind, flags, payload| match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                neighbours.extend(self.neighbours.apply(kind, payload, devices.topology()));
            }
            libc::RTM_GETNEIGH => {}
            _ => {
                devices.note_event(kind, payload);
                ages_answers |= self.classifier.apply(kind, flags, payload);
            }
        });
        if !neighbours.is_empty() {
            announcer.tell(Message::Neighbours(neighbours));
        }
        // Once it has lost one event, the kernel drops all until we have read those that it kept.
        // They are older than any dump, so the dumps come after them.
        if read.lost {
            self.classifier.lose_track();
        }
        if !read.more && self.classifier.catch_up() {
            self.read_neighbours(devices.topology(), announcer);
            devices.lose_track();
            ages_answers = true;
        }
        if ages_answers || read.lost {
            self.publish_classes(attached, announcer);
            announcer.tell(Message::Age);
        }
        !read.more
    }

    pub(super) fn read_neighbours(&mut self, topology: &Topology, announcer: &mut Announcer) {
        announcer.tell(Message::Neighbours(self.neighbours.read(&mut self.requests, topology)));
    }

    pub(super) fn read_exceptions(&mut self, now: Nanos, announcer: &mut Announcer) {
        let Some(exceptions) = &mut self.exceptions else {
            return;
        };
        let changes = exceptions.update(now);
        if !changes.is_empty() {
            announcer.tell(Message::Exceptions(changes));
        }
    }

    pub(super) fn publish_classes(&mut self, attached: &Attached, announcer: &mut Announcer) {
        let update = self.classifier.update(|| attached.now());
        if update.has_changed {
            announcer.tell(Message::Classes(self.classifier.classes()));
        }
        // A new dump can bring an old class back, for which a shard may still have an answer.
        if update.has_dumped {
            announcer.tell(Message::Age);
        }
    }
}
