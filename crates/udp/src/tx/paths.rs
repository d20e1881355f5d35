//! A bounded cache of prebuilt headers, one for each flow.
//!
//! A flood of new peers cannot displace the flows that are in use, and cannot use up their share
//! of netlink requests.

use std::{hash::BuildHasher, net::Ipv6Addr, sync::Arc};

use foldhash::fast::RandomState;
use qxdp_wire::Template;

use crate::{
    MILLISECOND, Nanos, SECOND,
    control::{KernelSend, neighbours::Neighbour},
    stats::Counters,
};

/// The most flows that one worker has on the fast path.
pub(crate) const FLOWS: usize = 16_384;
const WAYS: usize = 8;
/// Transmits after which a flow counts as established.
const ESTABLISHED: u8 = 8;
/// An established flow keeps its place until it has been idle this long.
const IDLE: Nanos = 10 * SECOND;
/// Path MTUs, redirects and settings change without an event, so answers are renewed.
const RENEW: Nanos = SECOND;
/// After a route change, only a flow that sent this recently goes on with its old header.
const BUSY: Nanos = 100 * MILLISECOND;
/// While routes churn, a flow asks no more often than this.
const SETTLE: Nanos = 10 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FlowKey {
    pub(crate) destination: Ipv6Addr,
    /// Unspecified lets the kernel pick.
    pub(crate) source: Ipv6Addr,
    pub(crate) socket: u64,
    pub(crate) scope: u32,
    pub(crate) port: u16,
}

/// The state of the kernel that an answer was given in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Generation {
    /// Devices, addresses, IPsec and netfilter. A change voids every answer at once.
    pub(crate) devices: u32,
    /// Routes and rules. A busy flow keeps its answer until the next, so churn costs little.
    pub(crate) routes: u32,
}

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) template: Template,
    pub(crate) max_payload: usize,
    pub(crate) neighbour: Arc<Neighbour>,
    /// As in the request that this answers.
    pub(crate) kernel: KernelSend,
    /// When the flow must pass the kernel again, so that conntrack remembers it.
    pub(crate) expires: Nanos,
}

pub(crate) struct PathCache {
    /// Kept apart from the entries, so that a search reads one cache line.
    hashes: Box<[u64]>,
    entries: Box<[Option<Entry>]>,
    hasher: RandomState,
    newcomers: Allowance,
    established: Allowance,
    renewals: Allowance,
}

struct Entry {
    key: FlowKey,
    uses: u8,
    used_at: Nanos,
    asked_at: Option<Nanos>,
    answered: Option<(Generation, Nanos)>,
    route: Option<Route>,
}

impl PathCache {
    pub(crate) fn new() -> Self {
        Self {
            hashes: vec![0; FLOWS].into(),
            entries: (0..FLOWS).map(|_| None).collect(),
            hasher: RandomState::default(),
            newcomers: Allowance::per_second(1_000),
            established: Allowance::per_second(20_000),
            renewals: Allowance::per_second(1_000),
        }
    }

    /// Returns the flow's number and route, or `None` to use the kernel.
    ///
    /// Calls `ask` if the flow needs a new answer. Should none come, it asks again in a second.
    #[inline]
    pub(crate) fn route(
        &mut self,
        key: &FlowKey,
        generation: Generation,
        now: Nanos,
        counters: &Counters,
        ask: impl FnOnce(),
    ) -> Option<(u32, &Route)> {
        let hash = self.hasher.hash_one(key);
        let Some(slot) = self.find(key, hash).or_else(|| self.admit(key, hash, now)) else {
            counters.path_lookups_deferred.add(1);
            return None;
        };
        let entry = self.entries[slot].as_mut()?;
        let busy = now < entry.used_at + BUSY;
        (entry.uses, entry.used_at) = (entry.uses.saturating_add(1), now);

        let expired = entry.route.as_ref().is_some_and(|route| now >= route.expires);
        entry.answered.take_if(|(answered, _)| {
            let outdated = answered.routes != generation.routes && !busy;
            expired || outdated || answered.devices != generation.devices
        });
        let answered = entry.answered;
        let allowance = match answered {
            Some((_, at)) if now < at + SETTLE => None,
            Some((answered, at)) if answered == generation => {
                (now >= at + RENEW).then_some(&mut self.renewals)
            }
            _ if entry.uses >= ESTABLISHED => Some(&mut self.established),
            _ => Some(&mut self.newcomers),
        };
        if let Some(allowance) = allowance
            && entry.asked_at.is_none_or(|at| now >= at + RENEW)
        {
            if allowance.spend(now) {
                entry.asked_at = Some(now);
                ask();
            } else {
                counters.path_lookups_deferred.add(1);
            }
        }
        Some((slot as u32, answered.and(entry.route.as_ref())?))
    }

    pub(crate) fn answer(
        &mut self,
        key: &FlowKey,
        route: Option<Route>,
        generation: Generation,
        now: Nanos,
    ) {
        let slot = self.find(key, self.hasher.hash_one(key));
        if let Some(entry) = slot.and_then(|slot| self.entries[slot].as_mut()) {
            (entry.route, entry.answered, entry.asked_at) = (route, Some((generation, now)), None);
        }
    }

    #[inline]
    fn find(&self, key: &FlowKey, hash: u64) -> Option<usize> {
        ways(hash).find(|&slot| {
            self.hashes[slot] == hash
                && self.entries[slot].as_ref().is_some_and(|entry| entry.key == *key)
        })
    }

    /// Replaces the least used entry, unless all are established and active.
    #[cold]
    fn admit(&mut self, key: &FlowKey, hash: u64, now: Nanos) -> Option<usize> {
        let worth = |slot: usize| match &self.entries[slot] {
            Some(entry) if now < entry.used_at + IDLE => (entry.uses, entry.used_at),
            Some(entry) => (0, entry.used_at),
            None => (0, 0),
        };
        let slot = ways(hash)
            .min_by_key(|&slot| worth(slot))
            .filter(|&slot| worth(slot).0 < ESTABLISHED)?;
        self.hashes[slot] = hash;
        self.entries[slot] = Some(Entry {
            key: *key,
            uses: 0,
            used_at: now,
            asked_at: None,
            answered: None,
            route: None,
        });
        Some(slot)
    }
}

#[inline]
fn ways(hash: u64) -> std::ops::Range<usize> {
    let first = hash as usize % (FLOWS / WAYS) * WAYS;
    first..first + WAYS
}

/// A rate of questions, with a second's worth of burst.
struct Allowance {
    cost: Nanos,
    paid_until: Nanos,
}

impl Allowance {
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
    use qxdp_wire::Flow;

    use super::*;
    use crate::MICROSECOND;

    const FIRST: Generation = Generation { devices: 0, routes: 0 };

    fn key(peer: u128) -> FlowKey {
        FlowKey {
            destination: peer.into(),
            source: Ipv6Addr::UNSPECIFIED,
            socket: 0,
            scope: 0,
            port: 1,
        }
    }

    fn answer(cache: &mut PathCache, peer: u128, generation: Generation, now: Nanos) {
        let address = "192.0.2.1:1".parse().unwrap();
        let route = Route {
            template: Template::new(&Flow::new(address, address)).unwrap(),
            max_payload: 1472,
            neighbour: Arc::default(),
            kernel: KernelSend::Unknown,
            expires: 60 * SECOND,
        };
        cache.answer(&key(peer), Some(route), generation, now);
    }

    /// Whether the flow had a route, and whether it asked for one.
    fn look(cache: &mut PathCache, peer: u128, generation: Generation, now: Nanos) -> (bool, bool) {
        let mut asked = false;
        let ask = || asked = true;
        let found = cache.route(&key(peer), generation, now, &Counters::default(), ask).is_some();
        (found, asked)
    }

    #[test]
    fn a_miss_asks_once_and_an_answer_is_renewed_in_use() {
        let mut cache = PathCache::new();
        assert_eq!(look(&mut cache, 1, FIRST, 0), (false, true));
        assert_eq!(look(&mut cache, 1, FIRST, 1), (false, false));
        answer(&mut cache, 1, FIRST, 2);
        assert_eq!(look(&mut cache, 1, FIRST, SECOND), (true, false));
        assert_eq!(look(&mut cache, 1, FIRST, 2 * SECOND), (true, true));
        assert_eq!(look(&mut cache, 1, FIRST, 60 * SECOND), (false, true), "it has expired");
    }

    #[test]
    fn a_change_voids_an_answer_unless_it_is_of_routes_and_the_flow_is_busy() {
        for (devices, routes, now, usable) in
            [(1, 0, SETTLE, false), (0, 1, SETTLE, true), (0, 1, BUSY, false)]
        {
            let mut cache = PathCache::new();
            look(&mut cache, 1, FIRST, 0);
            answer(&mut cache, 1, FIRST, 0);
            assert_eq!(look(&mut cache, 1, Generation { devices, routes }, now), (usable, true));
        }
    }

    #[test]
    fn a_million_peers_neither_evict_a_flow_nor_keep_a_new_one_out() {
        let mut cache = PathCache::new();
        for _ in 0..ESTABLISHED {
            look(&mut cache, 0, FIRST, 0);
        }
        answer(&mut cache, 0, FIRST, 0);

        let (mut questions, mut newcomer_asked) = (0, false);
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
