//! Prefix rules and the rate limit per source.

use aya_ebpf::{
    helpers::bpf_ktime_get_ns,
    macros::map,
    maps::{Array, LpmTrie, LruHashMap, lpm_trie::Key},
};

use crate::{
    count,
    filter_limits::{MAX_RULES, MAX_SOURCES, charge, rate_group},
    layout::{ALLOWED, Address, DENIED, FilterState, RATE_LIMITED, RULE_KEY_HEAD_BITS, RuleKey},
};

#[map]
static FILTER: Array<FilterState> = Array::with_max_entries(1, 0);

#[map]
static RULES: LpmTrie<RuleKey, u32> = LpmTrie::with_max_entries(2 * MAX_RULES, 0);

/// For each source, the time up to which it has spent its credit.
#[map]
static SOURCES: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(MAX_SOURCES, 0);

/// Whether the rules and the rate limit let a packet of this source pass.
///
/// User space filters again what is not `steered`, and counts it then if it is allowed.
#[inline(always)]
pub(crate) fn admits(source: Address, ipv4: bool, steered: bool) -> bool {
    let Some(state) = FILTER.get(0) else {
        return true;
    };
    if state.rule_set == 0 && state.packet_cost == 0 {
        return true;
    }
    // SAFETY: the sizes match, and every bit pattern is valid for both types.
    let source = unsafe { core::mem::transmute::<Address, [u8; 16]>(source) };
    if state.rule_set != 0 {
        let key =
            RuleKey { set: state.rule_set as u8, ipv4: ipv4.into(), zero: [0; 2], address: source };
        match RULES.get(Key::new(RULE_KEY_HEAD_BITS + 128, key)) {
            Some(&DENIED) => {
                count(DENIED);
                return false;
            }
            Some(_) if steered => count(ALLOWED),
            _ => {}
        }
    }
    if state.packet_cost != 0 && !within_rate(state, rate_group(source, ipv4)) {
        count(RATE_LIMITED);
        return false;
    }
    true
}

#[inline(always)]
fn within_rate(state: &FilterState, group: [u8; 16]) -> bool {
    // SAFETY: the helper takes no argument and only reads the clock.
    let now = unsafe { bpf_ktime_get_ns() };
    // Without `CAP_PERFMON`, Linux 6.1 takes a narrow write at the start of a stack slot for a spill,
    // and refuses further narrow writes there. So the key is made of whole slots.
    // SAFETY: the sizes match, and every bit pattern is valid for both types.
    let group = unsafe { core::mem::transmute::<[u8; 16], [u64; 2]>(group) };
    let Some(entry) = SOURCES.get_ptr_mut(group) else {
        _ = SOURCES.insert(group, now + state.packet_cost, 0);
        return true;
    };
    // SAFETY: the map's values are aligned and stay mapped. When two cores race, one packet goes
    // uncharged, which is cheaper than a lock.
    unsafe {
        let paid_until = charge(state.packet_cost, state.burst, entry.read_volatile(), now);
        paid_until.map(|time| entry.write_volatile(time)).is_some()
    }
}
