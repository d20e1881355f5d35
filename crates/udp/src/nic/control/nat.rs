//! Acts on the flows that conntrack translates, which must stay in the kernel.

use std::{mem, net::SocketAddr, os::fd::BorrowedFd};

use qxdp_engine::{Message, Nanos};
use qxdp_wire::Protocol;

use super::Announcer;
use crate::{
    host::{NatChanges, NatTargets, Topology, Translations},
    lock::lock,
    nic::attached::Attached,
};

/// After a dump that took some time, the next waits this many times as long.
const REST_FACTOR: Nanos = 9;
/// The factor after a dump that failed, most likely because the table is still too large.
const FAILURE_REST_FACTOR: Nanos = 99;

pub(super) struct NatWatcher {
    translations: Translations,
    /// The time that the shards were last told in [`Message::TranslationsRead`].
    announced_read: Nanos,
    next_dump: Nanos,
}

impl NatWatcher {
    pub(super) fn open(attached: &Attached) -> Self {
        let may_translate = lock(&attached.steering).policy.firewall.may_translate();
        let (translations, targets) = Translations::open(attached.policy.reader(), may_translate);
        lock(&attached.steering).policy.nat_targets = targets;
        Self { translations, announced_read: 0, next_dump: 0 }
    }

    pub(super) fn translations(&self) -> &Translations {
        &self.translations
    }

    pub(super) fn source(&self) -> Option<BorrowedFd<'_>> {
        self.translations.source()
    }

    /// Reads waiting events, and returns whether none is left.
    pub(super) fn read(
        &mut self,
        attached: &Attached,
        topology: &Topology,
        announcer: &mut Announcer,
    ) -> bool {
        let started = attached.now();
        // The events are read before the steering is locked, since `bind` waits for that lock.
        let mut changes = NatChanges::default();
        let is_current = self.translations.update(&mut changes);
        let is_local = |ip| topology.is_local(ip) || topology.is_in_local_prefix(ip);
        changes.sources.retain(|source, _| is_local(source.ip()));

        let mut steering = lock(&attached.steering);
        let mut must_reassess = false;
        for (target, is_added) in changes.targets {
            must_reassess |= steering.policy.nat_targets.count(target, is_added)
                && steering.is_claimed(Protocol::Udp, target.port());
        }
        let misses = !self.translations.is_complete();
        must_reassess |= mem::replace(&mut steering.policy.misses_translations, misses) != misses;
        let rulings_changed = must_reassess && steering.reassess();
        let is_ours = |source: &SocketAddr| steering.is_claimed(Protocol::Udp, source.port());
        changes.sources.retain(|source, _| is_ours(source));
        // Without a rule that redirects, no arrival can be a translated flow that we have missed.
        let read_at = if steering.policy.firewall.may_redirect() { started } else { Nanos::MAX };
        drop(steering);

        // A flow may have a route from before it was translated. The first such flow from an
        // address may even be using a shared route, which must end at once.
        if rulings_changed || changes.sources.values().any(|&is_first| is_first) {
            announcer.tell(Message::Void);
        } else if !changes.sources.is_empty() {
            announcer.tell(Message::Age);
        }
        if is_current && self.announced_read != read_at {
            self.announced_read = read_at;
            announcer.tell(Message::TranslationsRead(read_at));
        }
        is_current
    }

    /// Notices that conntrack's events are off, and dumps its table again if any were missed.
    pub(super) fn repair(&mut self, attached: &Attached, announcer: &mut Announcer) {
        let started = attached.now();
        if !self.translations.needs_dump() || started < self.next_dump {
            return;
        }
        let dumped = self.translations.dump();
        let finished = attached.now();
        let factor = if dumped.is_ok() { REST_FACTOR } else { FAILURE_REST_FACTOR };
        self.next_dump = finished + factor * (finished - started);
        match dumped {
            Ok(targets) => replace_targets(attached, targets, announcer),
            Err(error) => tracing::debug!(%error, "cannot read conntrack's table; will retry"),
        }
    }
}

fn replace_targets(attached: &Attached, targets: NatTargets, announcer: &mut Announcer) {
    // Any flow may have been translated unannounced. Its route must end before a port that has
    // been kept in the kernel returns to the rings.
    announcer.tell(Message::Void);
    let mut steering = lock(&attached.steering);
    let earlier = mem::replace(&mut steering.policy.nat_targets, targets);
    steering.policy.misses_translations = false;
    steering.reassess();
    // Freeing a large table takes a while, so the lock goes first.
    drop(steering);
    drop(earlier);
}
