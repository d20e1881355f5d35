//! The program's copy of the filter's rules.

use std::io;

use aya::maps::{
    Array, MapData, MapError,
    lpm_trie::{Key, LpmTrie},
};
use qxdp_engine::widen;

use super::{
    layout::{self, FilterState, RuleKey},
    object::os_error,
};
use crate::rules::Rules;

/// The filter's maps.
pub(crate) struct KernelFilter {
    state: Array<MapData, FilterState>,
    pub(super) rules: LpmTrie<MapData, RuleKey, u32>,
    /// The set of rules that is in force: 1 or 2, or 0 before the first.
    set: u8,
    installed: Vec<Key<RuleKey>>,
}

impl KernelFilter {
    pub(super) fn new(
        state: Array<MapData, FilterState>,
        rules: LpmTrie<MapData, RuleKey, u32>,
    ) -> Self {
        Self { state, rules, set: 0, installed: Vec::new() }
    }

    /// Writes `rules` beside the old ones and then switches, so no packet sees a mixture.
    pub(crate) fn replace(&mut self, rules: &Rules) -> io::Result<()> {
        let set = self.set % 2 + 1;
        let mut keys = Vec::with_capacity(rules.prefixes().len());
        let written = self.install(rules, set, &mut keys);
        if written.is_ok() {
            self.set = set;
            std::mem::swap(&mut self.installed, &mut keys);
        }
        // `keys` are the old rules after a success, and the part of the new ones after a failure.
        for key in &keys {
            _ = self.rules.remove(key);
        }
        written.map_err(os_error)
    }

    fn install(
        &mut self,
        rules: &Rules,
        set: u8,
        keys: &mut Vec<Key<RuleKey>>,
    ) -> Result<(), MapError> {
        for (net, allow) in rules.prefixes() {
            let data = RuleKey {
                set,
                ipv4: net.addr().is_ipv4().into(),
                zero: [0; 2],
                address: widen(net.addr()).octets(),
            };
            let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
            let key = Key::new(layout::RULE_KEY_HEAD_BITS + 128 - host_bits, data);
            self.rules.insert(&key, if allow { layout::ALLOWED } else { layout::DENIED }, 0)?;
            keys.push(key);
        }
        let (packet_cost, burst) = rules.rate();
        let rule_set = if keys.is_empty() { 0 } else { set.into() };
        self.state.set(0, FilterState { packet_cost, burst, rule_set }, 0)
    }
}
