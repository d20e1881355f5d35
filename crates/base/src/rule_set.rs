//! The filter's rules, as both the XDP program and user space apply them.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;

use crate::filter_limits::MAX_RULES;

/// In nanoseconds.
pub(crate) const SECOND: u64 = 1_000_000_000;

/// Prefixes that are allowed or denied, and a limit on each source's rate.
#[derive(Clone, Debug, Default)]
pub struct RuleSet {
    /// True for allow.
    prefixes: HashMap<IpNet, bool>,
    /// The prefix lengths in use, longest first.
    lengths: Vec<u8>,
    /// Packets a second, and not 0.
    pub source_rate: Option<u32>,
}

impl RuleSet {
    /// The most prefixes that the program has room for.
    pub const MAX_PREFIXES: usize = MAX_RULES as usize;

    /// Adds a prefix, or returns false if there are too many. Denial wins over allowance.
    #[must_use]
    pub fn insert(&mut self, net: IpNet, allow: bool) -> bool {
        if self.prefixes.len() >= Self::MAX_PREFIXES && !self.contains(net) {
            return false;
        }
        *self.prefixes.entry(net).or_insert(allow) &= allow;
        if let Err(at) = self.lengths.binary_search_by(|len| net.prefix_len().cmp(len)) {
            self.lengths.insert(at, net.prefix_len());
        }
        true
    }

    /// Whether exactly this prefix has a rule.
    pub fn contains(&self, net: IpNet) -> bool {
        self.prefixes.contains_key(&net)
    }

    /// Whether the longest prefix that covers `source` allows it, if there is one.
    pub fn verdict(&self, source: IpAddr) -> Option<bool> {
        let covering = self.lengths.iter().filter_map(|&len| IpNet::new(source, len).ok());
        covering.filter_map(|net| self.prefixes.get(&net.trunc())).next().copied()
    }

    /// Each prefix, and whether it is allowed.
    pub fn prefixes(&self) -> impl ExactSizeIterator<Item = (IpNet, bool)> {
        self.prefixes.iter().map(|(&net, &allow)| (net, allow))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.prefixes.is_empty() && self.source_rate.is_none()
    }

    /// The rate limit as [`charge`](crate::filter_limits::charge) takes it: the cost of a packet,
    /// which is 0 for no limit, and the burst.
    pub fn rate(&self) -> (u64, u64) {
        let packet_cost = self.source_rate.map_or(0, |rate| SECOND / u64::from(rate));
        (packet_cost, (SECOND / 10).max(10 * packet_cost) - packet_cost)
    }
}
