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

use crate::{
    filter_limits::{MAX_SOURCES, charge, rate_group},
    lock::lock,
    rule_set::RuleSet,
};

/// What the rules made of a packet, for counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hit {
    /// An allow rule matched. The packet may yet be over its source's rate.
    Allowed,
    /// A deny rule matched.
    Denied,
    /// Its source is over the rate.
    OverRate,
}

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
    sources: Vec<([u8; 16], u64)>,
    hasher: RandomState,
}

impl Filter {
    /// Replaces the rules.
    pub fn set(&self, rules: RuleSet) {
        let mut state = lock(&self.state);
        self.active.store(!rules.is_empty(), Ordering::Relaxed);
        let slots = if rules.source_rate.is_none() { 0 } else { MAX_SOURCES };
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

    /// Whether the prefixes deny `source`. This charges nothing to its rate.
    pub fn denies(&self, source: IpAddr) -> bool {
        self.is_active() && lock(&self.state).rules.verdict(source.to_canonical()) == Some(false)
    }

    /// Whether to let one packet in, at a time in nanoseconds.
    #[inline]
    pub fn admits(&self, source: IpAddr, now: u64, mut count: impl FnMut(Hit)) -> bool {
        if !self.is_active() {
            return true;
        }
        let source = source.to_canonical();
        let state = &mut *lock(&self.state);
        match state.rules.verdict(source) {
            Some(false) => {
                count(Hit::Denied);
                return false;
            }
            Some(true) => count(Hit::Allowed),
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
            count(Hit::OverRate);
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
    use crate::rule_set::SECOND;

    const MILLISECOND: u64 = SECOND / 1000;

    #[test]
    fn a_source_gets_its_burst_and_then_its_rate() {
        let filter = Filter::default();
        let mut rules = RuleSet::default();
        rules.source_rate = Some(200);
        filter.set(rules);
        let admits = |source: &str, now| filter.admits(source.parse().unwrap(), now, drop);

        assert_eq!((0..100).filter(|_| admits("2001:db8::1", SECOND)).count(), 20);
        assert!(!admits("2001:db8::2", SECOND), "the /64 shares one limit");
        let later = (1..=1000).filter(|ms| admits("2001:db8::1", SECOND + ms * MILLISECOND));
        assert_eq!(later.count(), 200);
        assert!(admits("2001:db8:0:1::1", 2 * SECOND));
    }
}
