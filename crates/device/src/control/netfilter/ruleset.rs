//! A mirror of the nftables chains, with the rules that could matter to UDP or TCP.
//!
//! Events do not say where in its chain a rule went, so the order of rules is ignored. That
//! overstates what a packet can reach.

use std::collections::{BTreeMap, HashMap, HashSet};

use netlink_sys::protocols::NETLINK_NETFILTER;
use qxdp_wire::Protocol;

use super::rule::{Kind, Kinds, Match, Packet, Rule, Verdict};
use crate::control::netlink::{Attributes, Netlink};

const SUBSYSTEM: u16 = 10 << 8;
const DELETE_TABLE: u16 = SUBSYSTEM | 2;
const NEW_CHAIN: u16 = SUBSYSTEM | 3;
const GET_CHAIN: u16 = SUBSYSTEM | 4;
const DELETE_CHAIN: u16 = SUBSYSTEM | 5;
const NEW_RULE: u16 = SUBSYSTEM | 6;
const GET_RULE: u16 = SUBSYSTEM | 7;
const DELETE_RULE: u16 = SUBSYSTEM | 8;
const DESTROY_TABLE: u16 = SUBSYSTEM | 26;
const DESTROY_CHAIN: u16 = SUBSYSTEM | 27;
const DESTROY_RULE: u16 = SUBSYSTEM | 28;

/// The length of `nfgenmsg`.
const HEADER: usize = 4;
/// Every object's first attribute.
const TABLE_NAME: u16 = 1;
const CHAIN_HANDLE: u16 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;

#[derive(Default)]
pub(super) struct Ruleset {
    /// By family and name.
    tables: HashMap<(u8, String), Table>,
    /// The mirror may differ from the kernel's rules.
    unknown: bool,
}

#[derive(Default)]
struct Table {
    chains: HashMap<String, Chain>,
    /// The name of each chain, by handle.
    names: HashMap<u64, String>,
}

#[derive(Default)]
struct Chain {
    /// `None` unless it is a base chain.
    hook: Option<u32>,
    policy_drops: bool,
    rules: BTreeMap<u64, Rule>,
}

/// What packets can meet on their way.
#[derive(Default)]
pub(super) struct Reach {
    kinds: Kinds,
    /// A base chain drops all that no rule accepts, and no rule is sure to accept the packet.
    pub(super) drops_by_default: bool,
}

impl Reach {
    pub(super) fn has(&self, kind: Kind) -> bool {
        self.kinds.has(kind)
    }
}

impl Ruleset {
    pub(super) fn read() -> Self {
        let read = || {
            let mut netlink = Netlink::open(NETLINK_NETFILTER, &[])?;
            let mut ruleset =
                netlink.dump(GET_RULE, &[0; HEADER], |ruleset: &mut Self, rule| {
                    ruleset.apply(NEW_RULE, rule);
                })?;
            let chains = netlink.dump(GET_CHAIN, &[0; HEADER], |all: &mut Vec<_>, chain| {
                all.push(chain.to_vec());
            })?;
            chains.iter().for_each(|chain| ruleset.apply(NEW_CHAIN, chain));
            std::io::Result::Ok(ruleset)
        };
        read().unwrap_or_else(|error| {
            let absent = [libc::EPROTONOSUPPORT, libc::EINVAL, libc::EOPNOTSUPP].map(Some);
            Self { tables: HashMap::new(), unknown: !absent.contains(&error.raw_os_error()) }
        })
    }

    pub(super) fn apply(&mut self, kind: u16, message: &[u8]) {
        if !self.unknown && self.try_apply(kind, message).is_none() {
            self.give_up();
        }
    }

    pub(super) fn give_up(&mut self) {
        self.unknown = true;
    }

    pub(super) fn is_unknown(&self) -> bool {
        self.unknown
    }

    /// Whether any rule that could match UDP is of this kind.
    pub(super) fn has(&self, kind: Kind) -> bool {
        let chains = self.tables.values().flat_map(|table| table.chains.values());
        let mut rules = chains.flat_map(|chain| chain.rules.values());
        rules.any(|rule| rule.kinds.has(kind) && rule.protocols.contains(&Protocol::Udp))
    }

    /// Whether an event is about a table, a chain or a rule, and not about a set.
    pub(super) fn is_change(kind: u16) -> bool {
        matches!(kind, SUBSYSTEM..=DELETE_RULE | DESTROY_TABLE..=DESTROY_RULE)
    }

    /// Adds what `packet` can meet to `reach`.
    pub(super) fn walk(&self, packet: &Packet, reach: &mut Reach) {
        for (&(family, _), table) in &self.tables {
            for base in table.chains.values() {
                if base.hook.is_some_and(|hook| packet.passes(family, hook)) {
                    table.walk(base, packet, reach);
                }
            }
        }
    }

    fn try_apply(&mut self, kind: u16, message: &[u8]) -> Option<()> {
        let attributes = Attributes::after(HEADER, message);
        let key = || Some((*message.first()?, attributes.text(TABLE_NAME)?));
        let handle = |kind| Some(u64::from_be_bytes(attributes.bytes(kind)?.try_into().ok()?));
        match kind {
            DELETE_TABLE | DESTROY_TABLE => _ = self.tables.remove(&key()?),
            NEW_CHAIN => {
                let (table, name) =
                    (self.tables.entry(key()?).or_default(), attributes.text(CHAIN_NAME)?);
                // Our rules would go on jumping to the old name of a chain that is renamed.
                if table
                    .names
                    .insert(handle(CHAIN_HANDLE)?, name.clone())
                    .is_some_and(|old| old != name)
                {
                    return None;
                }
                let chain = table.chains.entry(name).or_default();
                chain.hook = attributes.nested(CHAIN_HOOK).be32(HOOK_NUMBER);
                chain.policy_drops = attributes.be32(CHAIN_POLICY) == Some(libc::NF_DROP as u32);
            }
            DELETE_CHAIN | DESTROY_CHAIN => {
                if let Some(table) = self.tables.get_mut(&key()?) {
                    table.chains.remove(&attributes.text(CHAIN_NAME)?);
                    table.names.remove(&handle(CHAIN_HANDLE)?);
                }
            }
            NEW_RULE => {
                let key = key()?;
                if let Some(rule) = Rule::parse(key.0, attributes.nested(RULE_EXPRESSIONS)) {
                    let chains = &mut self.tables.entry(key).or_default().chains;
                    let chain = chains.entry(attributes.text(RULE_CHAIN)?).or_default();
                    chain.rules.insert(handle(RULE_HANDLE)?, rule);
                }
            }
            DELETE_RULE | DESTROY_RULE => {
                let (table, chain) = (self.tables.get_mut(&key()?), attributes.text(RULE_CHAIN)?);
                if let Some(chain) = table.and_then(|table| table.chains.get_mut(&chain)) {
                    chain.rules.remove(&handle(RULE_HANDLE)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

impl Table {
    fn walk(&self, base: &Chain, packet: &Packet, reach: &mut Reach) {
        let (mut accepted, mut dropped, mut mapped) = (false, base.policy_drops, false);
        // Each chain comes with whether the packet is sure to enter it.
        let mut pending = vec![(base, true)];
        let mut seen = HashSet::new();
        while let Some((chain, entered)) = pending.pop() {
            let leaves = |rule: &Rule| {
                rule.verdict == Verdict::Return && rule.matches(packet) != Match::Never
            };
            let may_return = chain.rules.values().any(leaves);
            for rule in chain.rules.values().filter(|it| it.protocols.contains(&packet.protocol)) {
                // Such a rule might have matched, had conntrack seen the request.
                if rule.kinds.has(Kind::Stateful) {
                    reach.kinds.insert(Kind::Stateful);
                }
                let matched = rule.matches(packet);
                if matched == Match::Never {
                    continue;
                }
                let surely = entered && matched == Match::Always;
                reach.kinds.extend(rule.kinds);
                let mut targets = Vec::new();
                match &rule.verdict {
                    Verdict::Accept => accepted |= surely && !may_return,
                    Verdict::Drop => {
                        dropped |= surely;
                        if !(surely && rule.is_catch_all()) {
                            reach.kinds.insert(Kind::Drop);
                        }
                    }
                    Verdict::Jump(name) => targets.extend(self.chains.get_key_value(name)),
                    // We do not read sets, so a verdict map may lead anywhere in its table.
                    Verdict::Mapped if !std::mem::replace(&mut mapped, true) => {
                        reach.kinds.insert(Kind::Drop);
                        targets
                            .extend(self.chains.iter().filter(|(_, chain)| chain.hook.is_none()));
                    }
                    Verdict::Mapped | Verdict::Return | Verdict::Continue => {}
                }
                let surely = surely && !may_return;
                let unseen = targets.into_iter().filter(|(name, _)| seen.insert((*name, surely)));
                pending.extend(unseen.map(|(_, chain)| (chain, surely)));
            }
        }
        if dropped && !accepted {
            reach.drops_by_default = true;
            reach.kinds.insert(Kind::Drop);
        }
    }
}
