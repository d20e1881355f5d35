//! The thread that follows the host's policy, and keeps the time for leases.
//!
//! It is apart from the control thread, which may be busy with a routing table for seconds.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use netlink_sys::protocols::NETLINK_NETFILTER;
use qxdp_engine::{LEASE_TICK, MILLISECOND, Nanos};
use rustix::event::{PollFd, PollFlags, poll};

use super::netfilter::{
    Firewall, {self},
};
use crate::{
    host::{ipsec::SocketPolicies, netlink::Netlink},
    lock::lock,
    nic::attached::Attached,
};

/// How often what has no events is read.
const POLL_PERIOD: Nanos = 500 * MILLISECOND;
/// After a read of nftables, the next waits nine times as long as that took, but at most this.
const LONGEST_REST: Nanos = 500 * MILLISECOND;

pub(crate) struct Watcher {
    attached: Arc<Attached>,
    /// `None` if the kernel has no nftables.
    events: Option<Netlink>,
    firewall: Firewall,
    socket_ipsec: SocketPolicies,
    /// An event has come since nftables was last read.
    is_outdated: bool,
    rest_until: Nanos,
    next_poll: Nanos,
}

impl Watcher {
    /// Reads the policy for the first time. Subscribing to its events needs `CAP_NET_ADMIN`.
    pub(crate) fn new(attached: Arc<Attached>) -> Self {
        let mut watcher = Self {
            // Subscribing comes before reading, so that no change falls between them.
            events: Netlink::open(NETLINK_NETFILTER, &[netfilter::EVENTS]).ok(),
            firewall: Firewall::default(),
            socket_ipsec: SocketPolicies::default(),
            is_outdated: true,
            rest_until: 0,
            next_poll: 0,
            attached,
        };
        watcher.turn();
        watcher
    }

    pub(crate) fn run(&mut self) {
        while !self.attached.control.is_stopping() {
            self.sleep();
            self.turn();
        }
    }

    /// Waits for the next tick, or for an event unless one is already waiting for its turn.
    fn sleep(&self) {
        let now = self.attached.now();
        let mut deadline = (now + 1).next_multiple_of(LEASE_TICK);
        let mut sources = vec![self.attached.control.stopped.as_fd()];
        if self.is_outdated {
            deadline = deadline.min(self.rest_until);
        } else {
            sources.extend(self.events.as_ref().map(AsFd::as_fd));
        }
        let readable = |source| PollFd::from_borrowed_fd(source, PollFlags::IN);
        let mut sources: Vec<_> = sources.into_iter().map(readable).collect();
        let time = Duration::from_nanos(deadline.saturating_sub(now));
        _ = poll(&mut sources, Some(&time.try_into().unwrap_or_default()));
    }

    fn turn(&mut self) {
        let now = self.attached.now();
        let before = self.firewall.clone();
        // Even a new element of a set can change a verdict, so any event counts.
        let mut has_events = false;
        if let Some(events) = &mut self.events {
            has_events |= events.events(|_, _| has_events = true);
        }
        self.is_outdated |= has_events;
        if has_events {
            self.attached.end_leases();
        }
        self.attached.tick_leases();

        let mut sockets_or_devices_changed = false;
        if now >= self.next_poll {
            self.next_poll = now + POLL_PERIOD;
            self.is_outdated |= self.firewall.is_outdated();
            self.firewall.read_legacy(&self.attached.reader);
            sockets_or_devices_changed = self.poll_sockets_and_devices();
        }
        let mut was_read = false;
        if self.is_outdated && now >= self.rest_until {
            self.firewall.read_nftables(&self.attached.reader);
            (self.is_outdated, was_read) = (false, true);
            let finished = self.attached.now();
            self.rest_until = finished + LONGEST_REST.min(9 * (finished - now));
        }

        if sockets_or_devices_changed || self.firewall != before {
            let mut steering = lock(&self.attached.steering);
            steering.firewall = self.firewall.clone();
            // The new policy may explain a refusal, or have ended its cause.
            steering.refused.clear();
            let routes_are_void = steering.reassess() | sockets_or_devices_changed;
            drop(steering);
            if !was_read {
                self.attached.end_leases();
            }
            self.attached.control.policy_changed(routes_are_void);
        }
    }

    fn poll_sockets_and_devices(&mut self) -> bool {
        let attached = &self.attached;
        if attached.bypasses_policy {
            return false;
        }
        let cgroups_changed = attached.cgroups.read_again();
        let some_have_ipsec = self.socket_ipsec.exist(&attached.reader);

        let _turn = lock(&attached.reading_devices);
        let topology = lock(&attached.steering).topology().clone();
        let devices = attached.read_devices(&topology);
        cgroups_changed | lock(&attached.steering).follow_polled(devices, some_have_ipsec)
    }
}
