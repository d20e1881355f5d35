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

use qxdp_engine::{Counters, Nanos, widen};

use crate::{
    lock::lock,
    program::layout::{MAX_SOURCES, charge, rate_group},
    rule_set::RuleSet,
};

/// Applies a [`RuleSet`] to one source after another.
#[derive(Default)]
pub struct Filter {
    active: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rules: RuleSet,
    /// Each source has one slot, and takes it over from whoever had it.
    sources: Vec<([u8; 16], Nanos)>,
    hasher: RandomState,
}

impl Filter {
    /// Replaces the rules.
    pub fn set(&self, rules: RuleSet) {
        let mut state = lock(&self.state);
        self.active.store(!rules.is_empty(), Ordering::Relaxed);
        let slots = if rules.rate().packet_cost == 0 { 0 } else { MAX_SOURCES };
        state.sources.resize(slots as usize, Default::default());
        let old = std::mem::replace(&mut state.rules, rules);
        // Freeing a long list takes time, which packets must not wait for.
        drop(state);
        drop(old);
    }

    /// Whether there are any rules.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.active.load(Ordering::Relaxed)
    }

    /// Whether to let one packet in. A refusal is counted.
    pub fn admits(&self, source: IpAddr, now: Nanos, counters: &Counters) -> bool {
        if !self.is_active() {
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
        let group = rate_group(widen(source).octets(), source.is_ipv4());
        let slot = state.hasher.hash_one(group) as usize % state.sources.len();
        let (owner, paid_until) = &mut state.sources[slot];
        let spent = if *owner == group { *paid_until } else { 0 };
        let Some(time) = charge(&state.rules.rate(), spent, now) else {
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
    use super::*;
    use qxdp_engine::{MILLISECOND, SECOND};

    #[test]
    fn a_source_gets_its_burst_and_then_its_rate() {
        let (filter, counters) = (Filter::default(), Counters::default());
        let mut rules = RuleSet::default();
        rules.source_rate = Some(200);
        filter.set(rules);
        let admits = |source: &str, now| filter.admits(source.parse().unwrap(), now, &counters);

        assert_eq!((0..100).filter(|_| admits("2001:db8::1", SECOND)).count(), 20);
        assert!(!admits("2001:db8::2", SECOND), "the /64 shares one limit");
        let later = (1..=1000).filter(|ms| admits("2001:db8::1", SECOND + ms * MILLISECOND));
        assert_eq!(later.count(), 200);
        assert!(admits("2001:db8:0:1::1", 2 * SECOND));
    }
}
