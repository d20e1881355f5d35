//! A rule of either kind of netfilter, reduced to what matters for sorting it.

use super::packet::{Field, Packet};

/// The steps of a rule, in order. A test that fails ends the rule.
pub(super) type Rule = Vec<Step>;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    /// A test of a field whose value we may know.
    Test(Test),
    /// Any other test whose answer is the same for all packets of a flow.
    FlowTest,
    /// A test whose answer can differ within a flow. The text says what kind of rule has it.
    PacketTest(&'static str),
    /// Reads bytes of the IP header. Whether they can differ within a flow depends on the family.
    ReadIpHeader {
        offset: usize,
        len: usize,
    },
    /// A test that only a packet which never takes the rings can pass, such as a fragment.
    Unmatchable,
    Effect(Effect),
    Verdict(Verdict),
}

pub(super) const LIMITS: &str = "firewall rules with limits or quotas";
pub(super) const CONTENTS: &str = "firewall rules that inspect each packet";
pub(super) const UNKNOWN: &str = "firewall rules that we do not understand";

/// What a rule does, apart from its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    DestinationNat,
    SourceNat,
    /// Sets an address or a port, without conntrack.
    Rewrite,
    /// Sets another field of the packet.
    Mangle,
    /// Queues, forwards or duplicates the packet.
    Divert,
    /// Sets the packet's mark or priority.
    Mark,
    /// Adds to a set, or to a list of recent addresses, which other rules may consult.
    Remember,
    /// Reads or writes conntrack's entry.
    Stateful,
    /// Keeps conntrack from announcing a flow.
    Silence,
    Unknown,
}

/// Chains are named by their index in the [`Ruleset`](super::ruleset::Ruleset).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(usize),
    /// Like a jump, except that the chain does not come back here.
    Goto(usize),
}

/// Whether a field, under a mask, lies in one of some ranges. All are compared as strings of bytes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Test {
    pub(super) field: Field,
    /// Empty if the field is compared whole.
    pub(super) mask: Vec<u8>,
    pub(super) ranges: Vec<Range>,
    pub(super) negated: bool,
}

/// The first and the last value.
pub(super) type Range = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Match {
    Never,
    Maybe,
    Always,
}

impl Test {
    pub(super) fn equals(field: Field, mask: &[u8], value: &[u8], negated: bool) -> Self {
        Self { field, mask: mask.into(), ranges: vec![(value.into(), value.into())], negated }
    }

    pub(super) fn matches(&self, packet: &Packet) -> Match {
        let values = packet.values(self.field);
        let matching = values.iter().filter(|value| self.holds(value)).count();
        if values.is_empty() {
            // Nothing is known of the field.
            Match::Maybe
        } else if matching == 0 {
            Match::Never
        } else if matching == values.len() {
            Match::Always
        } else {
            Match::Maybe
        }
    }

    fn holds(&self, value: &[u8]) -> bool {
        // A value is cut or padded to the range's length, which is how a name is compared with a prefix.
        let contains = |(first, last): &Range| {
            let mask = self.mask.iter().chain(std::iter::repeat(&0xff));
            let padded = value.iter().chain(std::iter::repeat(&0));
            let masked = padded.zip(mask).map(|(byte, mask)| byte & mask).take(first.len());
            masked.clone().ge(first.iter().copied()) && masked.le(last.iter().copied())
        };
        self.ranges.iter().any(contains) != self.negated
    }
}
