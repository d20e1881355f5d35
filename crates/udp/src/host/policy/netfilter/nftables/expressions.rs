//! Translates the expressions of one nftables rule into steps.
//!
//! A rule loads fields into registers and tests those. We follow only the register that was loaded
//! last, which is enough for a plain match. A test of any other is taken to go either way.

use std::{collections::HashMap, io};

use super::{
    EXPR_DATA, EXPR_NAME, Name,
    sets::{Set, Sets, has_limit},
    value,
};
use crate::host::{
    netlink::Attributes,
    policy::netfilter::{
        packet::Field,
        rule::{CONTENTS, Effect, LIMITS, Range, Rule, Step, Test, Verdict},
        xtables,
    },
};

const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

/// What the rules of one table can refer to.
pub(super) struct Table<'a> {
    pub(super) family: u8,
    pub(super) name: &'a str,
    pub(super) chains: &'a HashMap<Name, usize>,
    pub(super) sets: &'a mut Sets,
}

/// A rule, as far as it has been read.
#[derive(Clone, Default)]
struct Draft {
    steps: Rule,
    /// The register that was loaded last, its field, and the mask that it has been given.
    register: Option<(u32, Field, Vec<u8>)>,
}

impl Table<'_> {
    /// A verdict map makes a rule for each of its elements. Any other rule makes one.
    pub(super) fn parse_rule(&mut self, expressions: Attributes<'_>) -> io::Result<Vec<Rule>> {
        const LOOKUP_SET: u16 = 1;
        const LOOKUP_SREG: u16 = 2;
        const LOOKUP_DREG: u16 = 3;
        const LOOKUP_FLAGS: u16 = 5;
        const DYNSET_SET_NAME: u16 = 1;
        const DYNSET_EXPR: u16 = 7;
        const DYNSET_EXPRESSIONS: u16 = 10;

        let mut draft = Draft::default();
        for (_, expression) in expressions.iter() {
            let expression = Attributes::after(0, expression);
            let data = expression.nested(EXPR_DATA);
            match &*expression.text(EXPR_NAME).unwrap_or_default() {
                "lookup" => {
                    let set = self.sets.get(self.qualify(data.text(LOOKUP_SET)))?;
                    if set.has_limits {
                        draft.steps.push(Step::PacketTest(LIMITS));
                    }
                    let source = data.be32(LOOKUP_SREG);
                    if data.be32(LOOKUP_DREG) == Some(libc::NFT_REG_VERDICT as u32) {
                        return Ok(self.expand_verdict_map(&draft, source, &set));
                    }
                    // A named set can change without an event, as when an element expires.
                    let ranges = set.elements.iter().map(|element| element.range.clone());
                    let ranges =
                        (set.is_anonymous && set.is_complete).then(|| ranges.collect()).flatten();
                    draft.test(source, ranges, data.be32(LOOKUP_FLAGS).unwrap_or(0) != 0);
                    draft.register = None;
                }
                "dynset" => {
                    let set = self.sets.get(self.qualify(data.text(DYNSET_SET_NAME)))?;
                    let has_limits =
                        set.has_limits || has_limit(data, DYNSET_EXPR, DYNSET_EXPRESSIONS);
                    let test = if has_limits { Step::PacketTest(LIMITS) } else { Step::FlowTest };
                    draft.steps.extend([Step::Effect(Effect::Remember), test]);
                }
                "immediate" => {
                    const IMMEDIATE_DATA: u16 = 2;
                    draft.steps.extend(self.verdict(data.nested(IMMEDIATE_DATA)));
                    draft.register = None;
                }
                name => {
                    if draft.add(name, data).is_none() {
                        draft.steps.push(Step::Effect(Effect::Unknown));
                    }
                }
            }
        }
        Ok(vec![draft.steps])
    }

    fn expand_verdict_map(&self, draft: &Draft, source: Option<u32>, map: &Set) -> Vec<Rule> {
        if !map.is_complete {
            return vec![[&draft.steps[..], &[Step::Effect(Effect::Unknown)]].concat()];
        }
        // The first rule is for a packet that matches no element, and has no verdict.
        let mut rules = vec![draft.steps.clone()];
        for element in &map.elements {
            let mut rule = draft.clone();
            rule.test(source, element.range.clone().map(|range| vec![range]), false);
            // An element of a named map can expire without an event.
            if !map.is_anonymous {
                rule.steps.push(Step::FlowTest);
            }
            rule.steps.extend(self.verdict(Attributes::after(0, &element.data)));
            rules.push(rule.steps);
        }
        rules
    }

    /// The step for `data`, unless it is a plain value or lets the packet go on.
    fn verdict(&self, data: Attributes<'_>) -> Option<Step> {
        let verdict = data.nested(DATA_VERDICT);
        let chain = || self.chains.get(&self.qualify(verdict.text(VERDICT_CHAIN))).copied();
        let verdict = match verdict.be32(VERDICT_CODE)? as i32 {
            libc::NFT_CONTINUE | libc::NFT_BREAK => return None,
            libc::NF_ACCEPT => Some(Verdict::Accept),
            libc::NF_DROP => Some(Verdict::Drop),
            libc::NFT_RETURN => Some(Verdict::Return),
            libc::NFT_JUMP => chain().map(Verdict::Jump),
            libc::NFT_GOTO => chain().map(Verdict::Goto),
            _ => None,
        };
        Some(verdict.map_or(Step::Effect(Effect::Unknown), Step::Verdict))
    }

    fn qualify(&self, name: Option<String>) -> Name {
        Name { family: self.family, table: self.name.into(), object: name.unwrap_or_default() }
    }
}

impl Draft {
    /// Takes in one expression, or returns `None` if we do not understand it.
    fn add(&mut self, name: &str, data: Attributes<'_>) -> Option<()> {
        const NAT_TYPE: u16 = 1;
        const XT_NAME: u16 = 1;
        const XT_REV: u16 = 2;
        const XT_INFO: u16 = 3;

        match name {
            "payload" => self.add_payload(data)?,
            "meta" => self.add_meta(data)?,
            "ct" => self.add_conntrack(data)?,
            "fib" => self.add_fib(data)?,
            "exthdr" => self.add_extension_header(data),
            "bitwise" => self.add_mask(data),
            "cmp" => self.add_comparison(data)?,
            "range" => self.add_range(data)?,
            "objref" => self.add_object(data),
            "match" => {
                let name = data.text(XT_NAME)?;
                let revision = data.be32(XT_REV)?;
                xtables::add_match(&mut self.steps, &name, revision, data.bytes(XT_INFO)?);
            }
            "target" => {
                xtables::add_target(&mut self.steps, &data.text(XT_NAME)?, data.bytes(XT_INFO)?);
            }
            "counter" | "log" | "last" | "notrack" => {}
            // These expressions compute from what has been loaded, or look up what is the same for a flow.
            "byteorder" | "hash" | "rt" | "socket" | "xfrm" | "tunnel" => self.load_unknown(None),
            "numgen" | "osf" | "inner" => self.load_unknown(Some(CONTENTS)),
            "limit" | "quota" => self.steps.push(Step::PacketTest(LIMITS)),
            "connlimit" => self.steps.extend([Step::Effect(Effect::Stateful), Step::FlowTest]),
            "reject" => self.steps.push(Step::Verdict(Verdict::Drop)),
            "nat" if data.be32(NAT_TYPE)? == libc::NFT_NAT_SNAT as u32 => {
                self.act(Effect::SourceNat)
            }
            "masq" => self.act(Effect::SourceNat),
            "nat" | "redir" | "tproxy" => self.act(Effect::DestinationNat),
            "queue" | "fwd" | "dup" | "synproxy" => self.act(Effect::Divert),
            _ => return None,
        }
        Some(())
    }

    fn add_payload(&mut self, data: Attributes<'_>) -> Option<()> {
        const PAYLOAD_DREG: u16 = 1;
        const PAYLOAD_BASE: u16 = 2;
        const PAYLOAD_OFFSET: u16 = 3;
        const PAYLOAD_LEN: u16 = 4;
        /// The ports are the first four bytes of both transport headers.
        const PORTS: usize = 4;
        /// IPv6's addresses start at byte 8, where IPv4 has its TTL, its protocol and its checksum.
        const ADDRESSES_FROM: usize = 10;
        const ETHERTYPE: (usize, usize) = (12, 2);

        let base = data.be32(PAYLOAD_BASE)? as i32;
        let offset = data.be32(PAYLOAD_OFFSET)? as usize;
        let len = data.be32(PAYLOAD_LEN)? as usize;
        let end = offset.saturating_add(len);
        match (data.be32(PAYLOAD_DREG), base) {
            (Some(register), libc::NFT_PAYLOAD_NETWORK_HEADER) => {
                self.steps.push(Step::ReadIpHeader { offset, len });
                self.load(register, Field::Network { offset, len });
            }
            (Some(register), libc::NFT_PAYLOAD_TRANSPORT_HEADER) if end <= PORTS => {
                self.load(register, Field::Transport { offset, len });
            }
            (Some(_), libc::NFT_PAYLOAD_LL_HEADER) if (offset, len) == ETHERTYPE => {
                self.load_unknown(None);
            }
            (Some(_), _) => self.load_unknown(Some(CONTENTS)),
            // Without a register to load, the expression writes to the packet.
            (None, libc::NFT_PAYLOAD_NETWORK_HEADER) if end > ADDRESSES_FROM => {
                self.act(Effect::Rewrite);
            }
            (None, libc::NFT_PAYLOAD_TRANSPORT_HEADER) if offset < PORTS => {
                self.act(Effect::Rewrite)
            }
            (None, _) => self.act(Effect::Mangle),
        }
        Some(())
    }

    fn add_meta(&mut self, data: Attributes<'_>) -> Option<()> {
        const META_DREG: u16 = 1;
        const META_KEY: u16 = 2;
        /// The keys up to the name of a VRF's port are all known to us.
        const LAST_KNOWN_KEY: i32 = 34;

        match (data.be32(META_DREG), data.be32(META_KEY)? as i32) {
            (Some(_), libc::NFT_META_LEN | libc::NFT_META_PRANDOM | libc::NFT_META_CPU) => {
                self.load_unknown(Some(CONTENTS));
            }
            (Some(register), key @ ..=LAST_KNOWN_KEY) => self.load(register, Field::Meta(key)),
            (None, libc::NFT_META_MARK | libc::NFT_META_PRIORITY) => self.act(Effect::Mark),
            (None, libc::NFT_META_NFTRACE) => {}
            _ => return None,
        }
        Some(())
    }

    fn add_conntrack(&mut self, data: Attributes<'_>) -> Option<()> {
        const CT_DREG: u16 = 1;
        const CT_KEY: u16 = 2;

        let key = data.be32(CT_KEY)? as i32;
        self.act(if key == libc::NFT_CT_EVENTMASK { Effect::Silence } else { Effect::Stateful });
        match (data.be32(CT_DREG), key) {
            (Some(register), libc::NFT_CT_STATE) => self.load(register, Field::ConntrackState),
            (
                Some(_),
                libc::NFT_CT_PKTS
                | libc::NFT_CT_BYTES
                | libc::NFT_CT_AVGPKT
                | libc::NFT_CT_EXPIRATION,
            ) => self.load_unknown(Some(LIMITS)),
            (Some(_), _) => self.load_unknown(None),
            (None, _) => {}
        }
        Some(())
    }

    fn add_fib(&mut self, data: Attributes<'_>) -> Option<()> {
        const FIB_DREG: u16 = 1;
        const FIB_RESULT: u16 = 2;
        const FIB_FLAGS: u16 = 3;
        const RESULT_ADDRTYPE: u32 = 3;
        const F_DADDR: u32 = 2;

        if (data.be32(FIB_RESULT)?, data.be32(FIB_FLAGS)?) == (RESULT_ADDRTYPE, F_DADDR) {
            self.load(data.be32(FIB_DREG)?, Field::DestinationType);
        } else {
            self.load_unknown(None);
        }
        Some(())
    }

    /// No packet on the rings has an extension header of IPv6 or an option of IPv4.
    fn add_extension_header(&mut self, data: Attributes<'_>) {
        const EXTHDR_DREG: u16 = 1;
        const EXTHDR_FLAGS: u16 = 5;
        const EXTHDR_OP: u16 = 6;
        const OP_IPV6: u32 = 0;
        const OP_IPV4: u32 = 2;

        let is_of_ip = matches!(data.be32(EXTHDR_OP), None | Some(OP_IPV6 | OP_IPV4));
        let only_asks_if_present = data.be32(EXTHDR_FLAGS).unwrap_or(0) != 0;
        match data.be32(EXTHDR_DREG) {
            None => self.act(Effect::Mangle),
            Some(_) if !is_of_ip => self.load_unknown(Some(CONTENTS)),
            Some(_) if only_asks_if_present => self.load_unknown(None),
            Some(_) => self.steps.push(Step::Unmatchable),
        }
    }

    fn add_mask(&mut self, data: Attributes<'_>) {
        const BITWISE_SREG: u16 = 1;
        const BITWISE_DREG: u16 = 2;
        const BITWISE_MASK: u16 = 4;
        const BITWISE_XOR: u16 = 5;

        let masked = |(register, field, earlier): (u32, Field, Vec<u8>)| {
            // The kernel computes `(value & mask) ^ xor`, and we follow only a single, plain mask.
            let only_masks = value(data, BITWISE_XOR)?.iter().all(|&byte| byte == 0);
            let applies = data.be32(BITWISE_SREG)? == register && earlier.is_empty() && only_masks;
            applies.then_some((data.be32(BITWISE_DREG)?, field, value(data, BITWISE_MASK)?))
        };
        self.register = self.register.take().and_then(masked);
    }

    fn add_comparison(&mut self, data: Attributes<'_>) -> Option<()> {
        const CMP_SREG: u16 = 1;
        const CMP_OP: u16 = 2;
        const CMP_DATA: u16 = 3;

        let value = value(data, CMP_DATA)?;
        let least = vec![0; value.len()];
        let most = vec![0xff; value.len()];
        // Each strict comparison is the negation of an inclusive range.
        let (range, negated) = match data.be32(CMP_OP)? as i32 {
            libc::NFT_CMP_EQ => ((value.clone(), value), false),
            libc::NFT_CMP_NEQ => ((value.clone(), value), true),
            libc::NFT_CMP_LT => ((value, most), true),
            libc::NFT_CMP_LTE => ((least, value), false),
            libc::NFT_CMP_GT => ((least, value), true),
            libc::NFT_CMP_GTE => ((value, most), false),
            _ => return None,
        };
        self.test(data.be32(CMP_SREG), Some(vec![range]), negated);
        Some(())
    }

    fn add_range(&mut self, data: Attributes<'_>) -> Option<()> {
        const RANGE_SREG: u16 = 1;
        const RANGE_OP: u16 = 2;
        const RANGE_FROM_DATA: u16 = 3;
        const RANGE_TO_DATA: u16 = 4;

        let range = (value(data, RANGE_FROM_DATA)?, value(data, RANGE_TO_DATA)?);
        self.test(data.be32(RANGE_SREG), Some(vec![range]), data.be32(RANGE_OP)? != 0);
        Some(())
    }

    /// A named object, or one that a map gives, whose type we are then not told.
    fn add_object(&mut self, data: Attributes<'_>) {
        const OBJREF_IMM_TYPE: u16 = 1;
        const COUNTER: u32 = 1;
        const CT_HELPER: u32 = 3;
        const CT_TIMEOUT: u32 = 7;
        const SYNPROXY: u32 = 10;

        match data.be32(OBJREF_IMM_TYPE) {
            Some(COUNTER) => {}
            Some(CT_HELPER | CT_TIMEOUT) => self.act(Effect::Stateful),
            Some(SYNPROXY) => self.act(Effect::Divert),
            _ => self.steps.push(Step::PacketTest(LIMITS)),
        }
    }

    fn load(&mut self, register: u32, field: Field) {
        self.register = Some((register, field, Vec::new()));
    }

    /// `varies` names the kind of rule, if the value can differ within a flow. Some such loads end
    /// the rule where their value does not exist, so each counts as a test.
    fn load_unknown(&mut self, varies: Option<&'static str>) {
        self.steps.push(varies.map_or(Step::FlowTest, Step::PacketTest));
        self.register = None;
    }

    fn act(&mut self, effect: Effect) {
        self.steps.push(Step::Effect(effect));
    }

    /// Tests a register against `ranges`, if those are known.
    ///
    /// A concatenation is tested from its first register, which is not the one that was loaded last.
    fn test(&mut self, source: Option<u32>, ranges: Option<Vec<Range>>, negated: bool) {
        let loaded = self.register.clone().filter(|(register, ..)| source == Some(*register));
        self.steps.push(match loaded.zip(ranges) {
            Some(((_, field, mask), ranges)) => Step::Test(Test { field, mask, ranges, negated }),
            None => Step::FlowTest,
        });
    }
}
