//! The filter in user space, for what arrives through the kernel.
//!
//! It mirrors the XDP program's, so that fragments and other interfaces do not get round it.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use qxdp_engine::{Counters, Nanos};

use super::{
    Rules,
    limits::{MAX_SOURCES, charge, rate_group},
};
use crate::lock::lock;

/// Applies a [`Rules`] to one source after another.
#[derive(Default)]
pub(crate) struct Filter {
    /// There are rules. Without any, a packet takes no lock.
    active: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rules: Rules,
    /// A source, and the time that its packets have paid for. Each source hashes to one slot, and
    /// takes it over from whoever had it.
    sources: Vec<([u8; 16], Nanos)>,
    hasher: RandomState,
}

impl Filter {
    /// Replaces the rules.
    pub(crate) fn set(&self, rules: Rules) {
        let mut state = lock(&self.state);
        self.active
            .store(!rules.prefixes.is_empty() || rules.source_rate.is_some(), Ordering::Relaxed);
        let slots = if rules.source_rate.is_none() { 0 } else { MAX_SOURCES };
        state.sources.resize(slots as usize, Default::default());
        let old = std::mem::replace(&mut state.rules, rules);
        // Freeing a long list takes time, which packets must not wait for.
        drop(state);
        drop(old);
    }

    /// Whether the prefixes deny `source`. This charges nothing to its rate.
    pub(crate) fn denies(&self, source: IpAddr) -> bool {
        self.active.load(Ordering::Relaxed) && !lock(&self.state).rules.admits(source)
    }

    /// Whether to let one packet in. This counts the verdict, and charges the source's rate.
    #[inline]
    pub(crate) fn admits(&self, source: IpAddr, counters: &Counters, now: Nanos) -> bool {
        if !self.active.load(Ordering::Relaxed) {
            return true;
        }
        let source = source.to_canonical();
        let state = &mut *lock(&self.state);
        match state.rules.verdict(source) {
            Some(false) => {
                counters.rx_dropped_denied.add(1);
                return false;
            }
            Some(true) => counters.rx_allowed.add(1),
            None => {}
        }
        if state.sources.is_empty() {
            return true;
        }
        let group = match source {
            IpAddr::V4(ip) => rate_group(ip.to_ipv6_mapped().octets(), true),
            IpAddr::V6(ip) => rate_group(ip.octets(), false),
        };
        let slot = state.hasher.hash_one(group) as usize % state.sources.len();
        let (owner, paid_until) = &mut state.sources[slot];
        let spent = if *owner == group { *paid_until } else { 0 };
        let (packet_cost, burst) = state.rules.rate();
        let Some(time) = charge(packet_cost, burst, spent, now) else {
            counters.rx_dropped_source_rate.add(1);
            return false;
        };
        *owner = group;
        *paid_until = time;
        true
    }
}

#[cfg(test)]
mod tests {
    use qxdp_engine::{MILLISECOND, SECOND};

    use super::*;

    #[test]
    fn a_source_gets_its_burst_and_then_its_rate() {
        let filter = Filter::default();
        let mut rules = Rules::default();
        rules.source_rate(200).unwrap();
        filter.set(rules);
        let counters = Counters::default();
        let admits = |source: &str, now| filter.admits(source.parse().unwrap(), &counters, now);

        assert_eq!((0..100).filter(|_| admits("2001:db8::1", SECOND)).count(), 20);
        assert!(!admits("2001:db8::2", SECOND), "the /64 shares one limit");
        let later = (1..=1000).filter(|ms| admits("2001:db8::1", SECOND + ms * MILLISECOND));
        assert_eq!(later.count(), 200);
        assert!(admits("2001:db8:0:1::1", 2 * SECOND));
    }
}
