//! A bounded cache of the kernel's answers.
//!
//! A flood of new keys cannot displace those that are in use, and cannot use up their share of
//! the questions.

use std::{hash::BuildHasher, ops::Range, sync::Arc};

use foldhash::fast::FixedState;

use super::{
    classes::Class,
    route::{FlowKey, KernelSend, Route},
};
use crate::{
    stats::Counters,
    time::{MILLISECOND, Nanos, SECOND},
};

/// The cache is set-associative: a key can be in any of this many slots.
const WAYS: usize = 8;
/// Transmits after which a flow counts as established.
const ESTABLISHED_USES: u8 = 8;
/// An established flow keeps its place until it has been idle this long.
const IDLE_TIME: Nanos = 10 * SECOND;
/// Path MTUs expire and settings change without an event, so answers are renewed.
const RENEWAL_INTERVAL: Nanos = SECOND;
/// After a route change, only a flow that sent this recently goes on with its old header.
const BUSY_TIME: Nanos = 100 * MILLISECOND;
/// While routes churn, a flow asks no more often than this.
const SETTLE_TIME: Nanos = 10 * MILLISECOND;

/// The state of the kernel that an answer was given in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Generation {
    /// Counts changes to devices, addresses, IPsec and netfilter, which void an answer at once.
    pub(super) voided: u32,
    /// Counts changes to rules and next hops. A busy flow keeps its answer until the next one.
    pub(super) aged: u32,
    /// A route that changes the destination's class ages its answer too.
    pub(super) class: Class,
    /// So does each ICMP message about the destination's path.
    pub(super) icmp: u32,
}

pub(super) struct Cache {
    /// Kept apart from the entries, so that a search reads one cache line.
    hashes: Box<[u64]>,
    /// For each slot, its index in `entries` plus one, or 0 while it is empty.
    indexes: Box<[u32]>,
    /// Room for all is reserved, and becomes resident only as it is used.
    entries: Vec<Entry>,
    hasher: FixedState,
    counters: Arc<Counters>,
    /// Each kind of question has a limit of its own, so that a flood of one cannot use up another's.
    newcomers: RateLimit,
    established: RateLimit,
    renewals: RateLimit,
}

struct Entry {
    key: FlowKey,
    uses: u8,
    used_at: Nanos,
    asked_at: Option<Nanos>,
    answered: Option<(Generation, Nanos)>,
    route: Option<Route>,
}

impl Cache {
    /// `capacity` is a power of two.
    pub(super) fn new(capacity: usize, seed: u64, counters: Arc<Counters>) -> Self {
        Self {
            hashes: vec![0; capacity].into(),
            indexes: vec![0; capacity].into(),
            entries: Vec::with_capacity(capacity),
            hasher: FixedState::with_seed(seed),
            counters,
            newcomers: RateLimit::per_second(1_000),
            established: RateLimit::per_second(20_000),
            renewals: RateLimit::per_second(1_000),
        }
    }

    /// Returns the route, if there is one that still holds.
    ///
    /// Calls `ask` if the flow needs a new answer. Should none come, it asks again in a second.
    #[inline]
    pub(super) fn route(
        &mut self,
        key: &FlowKey,
        generation: Generation,
        now: Nanos,
        ask: impl FnOnce(KernelSend),
    ) -> Option<&Route> {
        let hash = self.hasher.hash_one(key);
        let Some(index) = self.find(key, hash).or_else(|| self.admit(key, hash, now)) else {
            self.counters.path_lookups_deferred.add(1);
            return None;
        };
        let entry = &mut self.entries[index];
        let busy = now < entry.used_at + BUSY_TIME;
        let idle = now.saturating_sub(entry.used_at);
        entry.uses = entry.uses.saturating_add(1);
        entry.used_at = now;

        // An answer that no longer holds is forgotten, and the flow takes the kernel meanwhile.
        let expired = entry.route.take_if(|route| idle > route.longest_idle).is_some();
        entry.answered.take_if(|(answered, _)| {
            let outdated = *answered != generation && !busy;
            expired || outdated || answered.voided != generation.voided
        });
        let answered = entry.answered;
        // This is the limit to charge, or `None` if the flow has nothing to ask.
        let limit = match answered {
            Some((_, at)) if now < at + SETTLE_TIME => None,
            Some((answered, at)) if answered == generation => {
                (now >= at + RENEWAL_INTERVAL).then_some(&mut self.renewals)
            }
            _ if entry.uses >= ESTABLISHED_USES => Some(&mut self.established),
            _ => Some(&mut self.newcomers),
        };
        if let Some(limit) = limit
            && entry.asked_at.is_none_or(|at| now >= at + RENEWAL_INTERVAL)
        {
            if limit.spend(now) {
                entry.asked_at = Some(now);
                ask(entry.route.as_ref().map_or(KernelSend::Unknown, |route| route.kernel));
            } else {
                self.counters.path_lookups_deferred.add(1);
            }
        }
        answered.and(entry.route.as_ref())
    }

    pub(super) fn answer(
        &mut self,
        key: &FlowKey,
        route: Option<Route>,
        generation: Generation,
        now: Nanos,
    ) {
        if let Some(index) = self.find(key, self.hasher.hash_one(key)) {
            let entry = &mut self.entries[index];
            entry.route = route;
            entry.answered = Some((generation, now));
            entry.asked_at = None;
        }
    }

    #[inline]
    fn find(&self, key: &FlowKey, hash: u64) -> Option<usize> {
        let candidates = self.ways(hash).filter(|&slot| self.hashes[slot] == hash);
        candidates
            .filter_map(|slot| self.index(slot))
            .find(|&index| self.entries[index].key == *key)
    }

    #[inline]
    fn index(&self, slot: usize) -> Option<usize> {
        (self.indexes[slot] as usize).checked_sub(1)
    }

    /// Replaces the least used entry, unless all are established and active.
    #[cold]
    fn admit(&mut self, key: &FlowKey, hash: u64, now: Nanos) -> Option<usize> {
        let worth = |slot: usize| match self.index(slot).map(|index| &self.entries[index]) {
            Some(entry) if now < entry.used_at + IDLE_TIME => (entry.uses, entry.used_at),
            Some(entry) => (0, entry.used_at),
            None => (0, 0),
        };
        let slot = self
            .ways(hash)
            .min_by_key(|&slot| worth(slot))
            .filter(|&slot| worth(slot).0 < ESTABLISHED_USES)?;
        self.hashes[slot] = hash;
        let entry =
            Entry { key: *key, uses: 0, used_at: now, asked_at: None, answered: None, route: None };
        match self.index(slot) {
            Some(index) => self.entries[index] = entry,
            None => {
                self.entries.push(entry);
                self.indexes[slot] = self.entries.len() as u32;
            }
        }
        self.index(slot)
    }

    #[inline]
    fn ways(&self, hash: u64) -> Range<usize> {
        let first = (hash as usize).wrapping_mul(WAYS) & (self.hashes.len() - 1);
        first..first + WAYS
    }
}

/// A rate of questions, with a second's worth of burst.
struct RateLimit {
    cost: Nanos,
    paid_until: Nanos,
}

impl RateLimit {
    fn per_second(count: u64) -> Self {
        Self { cost: SECOND / count, paid_until: 0 }
    }

    fn spend(&mut self, now: Nanos) -> bool {
        let allowed = self.paid_until < now + SECOND;
        if allowed {
            self.paid_until = self.paid_until.max(now) + self.cost;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use qxdp_wire::{Flow, Template};

    use super::*;
    use crate::time::MICROSECOND;

    const FIRST: Generation = Generation { voided: 0, aged: 0, class: Class::UNKNOWN, icmp: 0 };

    fn cache() -> Cache {
        Cache::new(16_384, 1, Arc::default())
    }

    fn key(peer: u128) -> FlowKey {
        FlowKey {
            destination: peer.into(),
            source: Ipv6Addr::UNSPECIFIED,
            socket: 0,
            revision: 0,
            scope: 0,
            port: 1,
        }
    }

    fn answer(cache: &mut Cache, peer: u128, generation: Generation, now: Nanos) {
        let address = "192.0.2.1:1".parse().unwrap();
        let route = Route {
            template: Template::new(&Flow::new(address, address)).unwrap(),
            max_payload: 1472,
            device: 1,
            exit: 0,
            gateway: None,
            kernel: KernelSend::Unknown,
            needs_lease: false,
            longest_idle: 30 * SECOND,
        };
        cache.answer(&key(peer), Some(route), generation, now);
    }

    /// Whether the flow had a route, and whether it asked for one.
    fn look(cache: &mut Cache, peer: u128, generation: Generation, now: Nanos) -> (bool, bool) {
        let mut asked = false;
        let ask = |_| asked = true;
        let found = cache.route(&key(peer), generation, now, ask).is_some();
        (found, asked)
    }

    #[test]
    fn a_miss_asks_once_and_an_answer_is_renewed_in_use() {
        let mut cache = cache();
        assert_eq!(look(&mut cache, 1, FIRST, 0), (false, true));
        assert_eq!(look(&mut cache, 1, FIRST, 1), (false, false));
        answer(&mut cache, 1, FIRST, 2);
        assert_eq!(look(&mut cache, 1, FIRST, SECOND), (true, false));
        assert_eq!(look(&mut cache, 1, FIRST, 2 * SECOND), (true, true));
        assert_eq!(
            look(&mut cache, 1, FIRST, 60 * SECOND),
            (false, true),
            "it was idle for too long"
        );
    }

    #[test]
    fn a_change_voids_an_answer_unless_it_is_of_routes_and_the_flow_is_busy() {
        for (voided, aged, now, usable) in
            [(1, 0, SETTLE_TIME, false), (0, 1, SETTLE_TIME, true), (0, 1, BUSY_TIME, false)]
        {
            let mut cache = cache();
            look(&mut cache, 1, FIRST, 0);
            answer(&mut cache, 1, FIRST, 0);
            assert_eq!(
                look(&mut cache, 1, Generation { voided, aged, ..FIRST }, now),
                (usable, true)
            );
        }
    }

    #[test]
    fn a_million_peers_neither_evict_a_flow_nor_keep_a_new_one_out() {
        let mut cache = cache();
        for _ in 0..ESTABLISHED_USES {
            look(&mut cache, 0, FIRST, 0);
        }
        answer(&mut cache, 0, FIRST, 0);

        let mut questions = 0;
        let mut newcomer_asked = false;
        for peer in 2..1_000_002 {
            let now = peer as Nanos * MICROSECOND;
            questions += usize::from(look(&mut cache, peer, FIRST, now).1);
            if peer > 500_000 && peer % 1000 == 0 {
                newcomer_asked |= look(&mut cache, 1, FIRST, now).1;
            }
        }
        assert!(questions <= 2_001, "{questions} questions in one second");
        assert!(look(&mut cache, 0, FIRST, SECOND).0 && newcomer_asked);
    }
}
