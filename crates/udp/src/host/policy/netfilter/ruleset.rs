//! Chains of rules, and all that could become of a packet in them.
//!
//! A lease is sound if every packet of a flow fares as its first did. So the walk looks for a rule
//! whose match can differ within a flow, *and* whose match makes a difference. Most firewalls have
//! limits that make none: they guard a log line, or choose between two ways of refusing.

use super::{
    packet::{Direction, INET, NETDEV, Packet},
    rule::{CONTENTS, Effect, Match, Rule, Step, UNKNOWN, Verdict},
};
use crate::host::policy::Ruling;

/// nftables allows 16 nested jumps, and iptables-legacy any number.
const MAX_DEPTH: usize = 64;
const INET_INGRESS: i32 = 5;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Ruleset {
    pub(super) chains: Vec<Chain>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Chain {
    /// `None` unless it is a base chain.
    pub(super) hook: Option<Hook>,
    pub(super) rules: Vec<Rule>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Hook {
    pub(super) family: u8,
    pub(super) number: i32,
    /// For a hook of devices, their names. Empty if it may be on any.
    pub(super) devices: Vec<String>,
    pub(super) kind: ChainKind,
    pub(super) policy_drops: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChainKind {
    Filter,
    /// Sees only the first packet of each flow.
    Nat,
    /// Has the packet routed again if its mark has changed.
    Route,
}

// The ways in which a packet can leave a rule or a chain.
const ACCEPT: u8 = 1;
const DROP: u8 = 2;
const RETURN: u8 = 4;
const NEXT_RULE: u8 = 8;

/// All that could become of a packet.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outcome {
    exits: u8,
    effects: u16,
    /// Why the packets of one flow may fare differently, if they may.
    per_packet: Option<&'static str>,
}

impl Outcome {
    pub(super) fn has(self, effect: Effect) -> bool {
        self.effects & 1 << effect as u16 != 0
    }

    pub(super) fn may_drop(self) -> bool {
        self.exits & DROP != 0
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.exits |= other.exits;
        self.effects |= other.effects;
        self.per_packet = self.per_packet.or(other.per_packet);
    }

    /// The ruling for the direction that was walked, apart from NAT and conntrack.
    pub(super) fn ruling(self) -> Ruling {
        if self.has(Effect::Unknown) {
            Ruling::kernel(UNKNOWN)
        } else if self.has(Effect::Divert) {
            Ruling::kernel("firewall rules that queue, forward or duplicate packets")
        } else if self.has(Effect::Mangle) {
            Ruling::kernel("firewall rules that change packets")
        } else if let Some(cause) = self.per_packet {
            Ruling::kernel(cause)
        } else if self.may_drop() || self.has(Effect::Remember) {
            Ruling::leased("firewall rules that judge flows")
        } else {
            Ruling::default()
        }
    }

    fn leaving_by(exit: u8) -> Self {
        Self { exits: exit, ..Self::default() }
    }

    /// Whether it does anything but look at the packet.
    fn acts(self) -> bool {
        self.effects & !(1 << Effect::Stateful as u16) != 0
    }

    /// Has the packets that would leave by one exit leave by another.
    fn redirect(mut self, from: u8, to: u8) -> Self {
        if self.exits & from != 0 {
            self.exits = self.exits & !from | to;
        }
        self
    }
}

impl Ruleset {
    pub(super) fn walk(&self, packet: &Packet) -> Outcome {
        let mut all = Outcome::default();
        for chain in &self.chains {
            let Some(hook) = chain.hook.as_ref().filter(|hook| hook.sees(packet)) else {
                continue;
            };
            let on_device;
            let mut packet = packet;
            if hook.is_on_device() {
                let Some(seen) = packet.on_devices(&hook.devices) else {
                    continue;
                };
                on_device = seen;
                packet = &on_device;
            }
            let mut walk = Walk { ruleset: self, packet, known: vec![None; self.chains.len()] };
            let policy = if hook.policy_drops { DROP } else { ACCEPT };
            all.merge(hook.qualify(walk.rules(&chain.rules, policy, 0)));
        }
        all
    }
}

impl Hook {
    fn sees(&self, packet: &Packet) -> bool {
        let direction = match (self.family, self.number) {
            (NETDEV, libc::NF_NETDEV_INGRESS) => Direction::Inbound,
            (NETDEV, _) => Direction::Outbound,
            (family, _) if family != INET && family != packet.family => return false,
            (_, libc::NF_INET_FORWARD) => return false,
            (_, libc::NF_INET_LOCAL_OUT | libc::NF_INET_POST_ROUTING) => Direction::Outbound,
            _ => Direction::Inbound,
        };
        direction == packet.direction
    }

    fn is_on_device(&self) -> bool {
        self.family == NETDEV || self.number == INET_INGRESS
    }

    /// Adds what follows from the kind of the chain and from its hook.
    fn qualify(&self, mut outcome: Outcome) -> Outcome {
        let is_egress = self.family == NETDEV && self.number != libc::NF_NETDEV_INGRESS;
        match self.kind {
            ChainKind::Nat => outcome.per_packet = None,
            ChainKind::Route if outcome.has(Effect::Mark) => {
                outcome.per_packet = Some("firewall rules that route packets by a mark");
            }
            // `sendmsg` reports success for a packet that is dropped there, so it earns no lease.
            ChainKind::Filter if is_egress && outcome.may_drop() => {
                outcome.per_packet = Some("firewall rules on the device's egress hook");
            }
            ChainKind::Route | ChainKind::Filter => {}
        }
        outcome
    }
}

/// One packet's way from one base chain.
struct Walk<'a> {
    ruleset: &'a Ruleset,
    packet: &'a Packet,
    /// The outcome of each chain that has been walked.
    known: Vec<Option<Outcome>>,
}

impl Walk<'_> {
    fn chain(&mut self, index: usize, depth: usize) -> Outcome {
        let unknown =
            Outcome { exits: RETURN, effects: 1 << Effect::Unknown as u16, per_packet: None };
        let Some(chain) = self.ruleset.chains.get(index).filter(|_| depth < MAX_DEPTH) else {
            return unknown;
        };
        // A chain that is reached again while it is being walked is part of a loop.
        if let Some(outcome) = self.known[index] {
            return outcome;
        }
        self.known[index] = Some(unknown);
        let outcome = self.rules(&chain.rules, RETURN, depth + 1);
        self.known[index] = Some(outcome);
        outcome
    }

    /// Goes backwards, so that `rest` is what becomes of a packet that gets past the current rule.
    fn rules(&mut self, rules: &[Rule], end: u8, depth: usize) -> Outcome {
        let mut rest = Outcome::leaving_by(end);
        for rule in rules.iter().rev() {
            let (outcome, varies) = self.rule(rule, depth);
            let mut outcome = outcome.redirect(RETURN, end);
            if outcome.exits & NEXT_RULE != 0 {
                let can_leave = outcome.exits != NEXT_RULE;
                outcome.exits &= !NEXT_RULE;
                outcome.merge(rest);
                // A match that varies within a flow matters only if the packets that leave here can
                // fare otherwise than those that go on.
                if can_leave && (outcome.exits.count_ones() > 1 || rest.acts()) {
                    outcome.per_packet = outcome.per_packet.or(varies);
                }
            }
            rest = outcome;
        }
        rest
    }

    /// The outcome of one rule, and why its match can differ within a flow, if it can.
    fn rule(&mut self, rule: &Rule, depth: usize) -> (Outcome, Option<&'static str>) {
        let mut outcome = Outcome::default();
        let mut varies = None;
        for step in rule {
            let mut result = Outcome::leaving_by(NEXT_RULE);
            match *step {
                Step::Test(ref test) => match test.matches(self.packet) {
                    Match::Never => break,
                    Match::Maybe => {}
                    Match::Always => continue,
                },
                Step::ReadIpHeader { offset, len } => {
                    varies = varies.or((!self.packet.is_constant(offset, len)).then_some(CONTENTS));
                    continue;
                }
                Step::FlowTest => {}
                Step::PacketTest(cause) => varies = varies.or(Some(cause)),
                Step::Unmatchable => break,
                Step::Effect(effect) => {
                    result = Outcome { effects: 1 << effect as u16, ..Outcome::default() };
                }
                Step::Verdict(verdict) => result = self.verdict(verdict, depth),
            }
            // An effect behind a match that varies reaches only some of a flow's packets.
            if result.acts() {
                result.per_packet = result.per_packet.or(varies);
            }
            outcome.merge(result);
            if matches!(step, Step::Verdict(_)) {
                return (outcome, varies);
            }
        }
        outcome.exits |= NEXT_RULE;
        (outcome, varies)
    }

    fn verdict(&mut self, verdict: Verdict, depth: usize) -> Outcome {
        match verdict {
            Verdict::Accept => Outcome::leaving_by(ACCEPT),
            Verdict::Drop => Outcome::leaving_by(DROP),
            Verdict::Return => Outcome::leaving_by(RETURN),
            Verdict::Jump(index) => self.chain(index, depth).redirect(RETURN, NEXT_RULE),
            Verdict::Goto(index) => self.chain(index, depth),
        }
    }
}
