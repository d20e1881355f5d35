//! The thread that follows the host's policy, and keeps the time for leases.
//!
//! The watcher is apart from the control thread, which may be busy with a routing table for seconds.

use std::{os::fd::AsFd, sync::Arc};

use qxdp_engine::{LEASE_TICK, MILLISECOND, Nanos};

use super::{attached::Attached, layout};
use crate::{
    host::{Firewall, Netlink, SocketIpsec},
    lock::lock,
};

/// How often the sources that have no events are read.
const POLL_PERIOD: Nanos = 500 * MILLISECOND;
/// After a read of nftables, the next waits this many times as long as that took, up to a limit.
const REST_FACTOR: Nanos = 9;
const LONGEST_REST: Nanos = 500 * MILLISECOND;

pub(super) struct Watcher {
    attached: Arc<Attached>,
    /// `None` if the kernel has no nftables.
    events: Option<Netlink>,
    firewall: Firewall,
    socket_ipsec: SocketIpsec,
    /// An event has come since nftables was last read.
    is_outdated: bool,
    rest_until: Nanos,
    next_poll: Nanos,
    /// The packets that had been dropped at full rings by the last poll.
    ring_drops: u64,
}

impl Watcher {
    /// Reads the policy for the first time. Subscribing to its events needs `CAP_NET_ADMIN`.
    pub(super) fn new(attached: Arc<Attached>) -> Self {
        let mut watcher = Self {
            // Subscribing comes before reading, so that no change falls between them.
            events: Firewall::subscribe(),
            firewall: Firewall::default(),
            socket_ipsec: SocketIpsec::default(),
            is_outdated: true,
            rest_until: 0,
            next_poll: 0,
            ring_drops: 0,
            attached,
        };
        watcher.turn();
        watcher
    }

    pub(super) fn run(&mut self) {
        loop {
            let now = self.attached.now();
            let mut deadline = (now + 1).next_multiple_of(LEASE_TICK);
            let mut source = self.events.as_ref().map(AsFd::as_fd);
            // While a read waits for the end of its rest, further events need not wake the thread.
            if self.is_outdated {
                deadline = deadline.min(self.rest_until);
                source = None;
            }
            let timeout = deadline.saturating_sub(now);
            let Some(turn) = self.attached.watcher.next_turn([source], timeout) else {
                return;
            };
            if turn.is_awaited() {
                self.next_poll = 0;
                self.rest_until = 0;
            }
            self.turn();
        }
    }

    fn turn(&mut self) {
        let now = self.attached.now();
        let earlier_firewall = self.firewall.clone();
        // Even a new element of a set can change a verdict, so any event ends the leases.
        if self.read_events() {
            self.is_outdated = true;
            self.attached.leases.end_all();
        }
        self.attached.leases.tick();

        let mut sockets_or_devices_changed = false;
        if now >= self.next_poll {
            self.next_poll = now + POLL_PERIOD;
            self.is_outdated |= self.firewall.is_outdated();
            self.firewall.read_legacy(self.attached.policy.reader());
            sockets_or_devices_changed = lock(&self.attached.steering).read_socket_options();
            sockets_or_devices_changed |= self.poll_host();
            self.allow_spills_once_calm();
        }
        let reads_nftables = self.is_outdated && now >= self.rest_until;
        if reads_nftables {
            self.firewall.read_nftables(self.attached.policy.reader());
            self.is_outdated = false;
            let finished = self.attached.now();
            self.rest_until = finished + LONGEST_REST.min(REST_FACTOR * (finished - now));
        }
        if !sockets_or_devices_changed && self.firewall == earlier_firewall {
            return;
        }

        let mut steering = lock(&self.attached.steering);
        steering.policy.firewall = self.firewall.clone();
        // The new policy may explain a refusal, or have ended its cause.
        steering.policy.refused.clear();
        let rulings_changed = steering.reassess();
        drop(steering);
        // A change to nftables ended the leases when its event came.
        if !reads_nftables {
            self.attached.leases.end_all();
        }
        self.attached.control.policy_changed(rulings_changed || sockets_or_devices_changed);
    }

    /// Returns whether nftables has changed. An event that netlink has lost counts too.
    fn read_events(&mut self) -> bool {
        let Some(events) = &mut self.events else {
            return false;
        };
        let mut has_any = false;
        let read = events.events(|_, _, _| has_any = true);
        has_any || read.lost
    }

    fn allow_spills_once_calm(&mut self) {
        let ring_drops = self.attached.verdicts.total(layout::RING_FULL);
        if std::mem::replace(&mut self.ring_drops, ring_drops) == ring_drops {
            self.attached.leases.allow_spills();
        }
    }

    /// Returns whether anything has changed.
    fn poll_host(&mut self) -> bool {
        let attached = &self.attached;
        if attached.policy.is_bypassed() {
            return false;
        }
        let mut has_changed = attached.policy.read_cgroups();
        let some_socket_has_ipsec = self.socket_ipsec.exist(attached.policy.reader());

        let _reading = lock(&attached.reading_devices);
        let topology = lock(&attached.steering).policy.topology.clone();
        let devices = attached.policy.read_devices(&topology);
        let mut steering = lock(&attached.steering);
        has_changed |= steering.policy.devices != devices;
        has_changed |= steering.policy.some_socket_has_ipsec != some_socket_has_ipsec;
        steering.policy.devices = devices;
        steering.policy.some_socket_has_ipsec = some_socket_has_ipsec;
        has_changed
    }
}
