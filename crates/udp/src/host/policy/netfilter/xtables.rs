//! The matches and targets of iptables, which both of its kinds use.
//!
//! The layouts are those of the headers in `linux/netfilter`.

use super::{
    packet::Field,
    rule::{CONTENTS, Effect, LIMITS, Range, Rule, Step, Test, UNKNOWN, Verdict},
};
use crate::host::netlink::{u16_at, u32_at};

const SOURCE_PORT: Field = Field::Transport { offset: 0, len: 2 };
const DESTINATION_PORT: Field = Field::Transport { offset: 2, len: 2 };

/// Where `xt_ct_target_info` has its masks of events.
const CT_EVENT_MASKS: std::ops::Range<usize> = 4..8;

pub(super) fn add_match(rule: &mut Rule, name: &str, revision: u32, info: &[u8]) {
    let steps = match (name, revision) {
        ("comment", _) => Some(Vec::new()),
        ("udp", 0) => udp(info),
        ("tcp", 0) => tcp(info),
        ("multiport", 1) => multiport(info),
        ("addrtype", 1) => addrtype(info),
        ("set", 1..=4) => set(revision, info),
        ("conntrack" | "state" | "connmark" | "connlabel" | "connlimit" | "helper", _) => {
            Some(vec![Step::Effect(Effect::Stateful), Step::FlowTest])
        }
        (
            "addrtype" | "cgroup" | "devgroup" | "iprange" | "ipvs" | "mark" | "multiport"
            | "owner" | "physdev" | "pkttype" | "policy" | "realm" | "rpfilter" | "socket" | "time",
            _,
        ) => Some(vec![Step::FlowTest]),
        // Each of these needs its extension header to be there.
        ("rt" | "frag" | "hbh" | "dst" | "srh" | "ah", _) => Some(vec![Step::Unmatchable]),
        ("limit" | "hashlimit" | "quota" | "connbytes" | "nfacct" | "rateest", _) => {
            Some(vec![Step::PacketTest(LIMITS)])
        }
        ("recent", _) => Some(vec![Step::Effect(Effect::Remember), Step::PacketTest(LIMITS)]),
        (
            "bpf" | "dscp" | "ecn" | "hl" | "length" | "mac" | "statistic" | "string" | "tcpmss"
            | "tos" | "ttl" | "u32",
            _,
        ) => Some(vec![Step::PacketTest(CONTENTS)]),
        _ => None,
    };
    rule.extend(steps.unwrap_or(vec![Step::PacketTest(UNKNOWN)]));
}

pub(super) fn add_target(rule: &mut Rule, name: &str, info: &[u8]) {
    let effects: &[Effect] = match name {
        "REJECT" => return rule.push(Step::Verdict(Verdict::Drop)),
        "CT" if info.get(CT_EVENT_MASKS) != Some(&[0; 4]) => &[Effect::Silence],
        "LOG" | "NFLOG" | "TRACE" | "AUDIT" | "CT" | "NOTRACK" | "CHECKSUM" => &[],
        "DNAT" | "REDIRECT" | "TPROXY" => &[Effect::DestinationNat],
        "SNAT" | "MASQUERADE" => &[Effect::SourceNat],
        "NETMAP" => &[Effect::DestinationNat, Effect::SourceNat],
        "SNPT" | "DNPT" => &[Effect::Rewrite],
        "MARK" | "HMARK" | "CLASSIFY" => &[Effect::Mark],
        "CONNMARK" => &[Effect::Stateful, Effect::Mark],
        "SET" => &[Effect::Remember],
        "DSCP" | "TOS" | "TTL" | "HL" | "ECN" | "TCPMSS" | "TCPOPTSTRIP" => &[Effect::Mangle],
        "NFQUEUE" | "TEE" | "SYNPROXY" => &[Effect::Divert],
        _ => &[Effect::Unknown],
    };
    rule.extend(effects.iter().copied().map(Step::Effect));
}

/// `xt_udp`: a range of source ports, one of destination ports, and their negations.
fn udp(info: &[u8]) -> Option<Rule> {
    const NEGATIONS_AT: usize = 8;

    port_ranges(info, *info.get(NEGATIONS_AT)?)
}

/// `xt_tcp` starts like `xt_udp`, and has an option and flags before its negations.
fn tcp(info: &[u8]) -> Option<Rule> {
    const OPTION_AT: usize = 8;
    const NEGATIONS_AT: usize = 11;

    let mut steps = port_ranges(info, *info.get(NEGATIONS_AT)?)?;
    if info.get(OPTION_AT..NEGATIONS_AT)? != [0; 3] {
        steps.push(Step::PacketTest(CONTENTS));
    }
    Some(steps)
}

fn port_ranges(info: &[u8], negations: u8) -> Option<Rule> {
    let mut steps = Vec::new();
    for (index, field) in [SOURCE_PORT, DESTINATION_PORT].into_iter().enumerate() {
        let first = u16_at(info, 4 * index)?;
        let last = u16_at(info, 4 * index + 2)?;
        let negated = negations >> index & 1 != 0;
        if negated || (first, last) != (0, u16::MAX) {
            let ranges = vec![port_range(first, last)];
            steps.push(Step::Test(Test { field, mask: Vec::new(), ranges, negated }));
        }
    }
    Some(steps)
}

/// `xt_multiport_v1`: which end, a count, 15 ports, whether each starts a range, and a negation.
fn multiport(info: &[u8]) -> Option<Rule> {
    const OF_SOURCE: u8 = 0;
    const OF_DESTINATION: u8 = 1;
    const COUNT_AT: usize = 1;
    const PORTS_AT: usize = 2;
    const STARTS_RANGE_AT: usize = 32;
    const NEGATED_AT: usize = 47;

    let field = match *info.first()? {
        OF_SOURCE => SOURCE_PORT,
        OF_DESTINATION => DESTINATION_PORT,
        _ => return Some(vec![Step::FlowTest]),
    };
    let port = |index: usize| u16_at(info, PORTS_AT + 2 * index);
    let mut ranges = Vec::new();
    let mut index = 0;
    while index < usize::from(*info.get(COUNT_AT)?) {
        let last = index + usize::from(*info.get(STARTS_RANGE_AT + index)? != 0);
        ranges.push(port_range(port(index)?, port(last)?));
        index = last + 1;
    }
    let negated = *info.get(NEGATED_AT)? != 0;
    Some(vec![Step::Test(Test { field, mask: Vec::new(), ranges, negated })])
}

/// `xt_addrtype_info_v1`: a bit for each type of source and of destination, and flags.
fn addrtype(info: &[u8]) -> Option<Rule> {
    const NEGATED_DESTINATION: u32 = 2;

    let sources = u16_at(info, 0)?;
    let destinations = u16_at(info, 2)?;
    let flags = u32_at(info, 4)?;
    if sources != 0 || flags & !NEGATED_DESTINATION != 0 {
        return Some(vec![Step::FlowTest]);
    }
    let kinds = (0..u16::BITS).filter(|kind| destinations >> kind & 1 != 0);
    let ranges = kinds.map(|kind| (kind.to_ne_bytes().into(), kind.to_ne_bytes().into())).collect();
    let field = Field::DestinationType;
    Some(vec![Step::Test(Test { field, mask: Vec::new(), ranges, negated: flags != 0 })])
}

/// From revision 3, an ipset's match can compare the counters of its element.
fn set(revision: u32, info: &[u8]) -> Option<Rule> {
    // The match has an operator for packets and one for bytes, where zero compares nothing.
    let operators = match revision {
        3 => [*info.get(8)?, *info.get(24)?],
        4 => [*info.get(16)?, *info.get(32)?],
        _ => [0; 2],
    };
    Some(vec![if operators == [0; 2] { Step::FlowTest } else { Step::PacketTest(LIMITS) }])
}

fn port_range(first: u16, last: u16) -> Range {
    (first.to_be_bytes().into(), last.to_be_bytes().into())
}
