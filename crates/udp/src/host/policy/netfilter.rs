//! Sorts netfilter's rules by what they could do to one port's packets.
//!
//! [`nftables`] and [`legacy`] translate the two kinds of rules into one [`Ruleset`]. That is then
//! walked with a [`Packet`] of which only our own end is known.

mod legacy;
mod nftables;
mod packet;
pub(super) mod programs;
mod rule;
mod ruleset;
#[cfg(test)]
mod tests;
mod xtables;

use std::sync::Arc;

use netlink_sys::protocols::NETLINK_NETFILTER;
use packet::{Direction, Packet};
use qxdp_wire::Protocol;
use rule::Effect;
use ruleset::{Outcome, Ruleset};

use super::{Ruling, Rulings, reader::Reader};
use crate::host::{Netlink, Topology};

/// The netlink group that announces changes to nftables.
const NFNLGRP_NFTABLES: u32 = 7;

const UNREADABLE: Ruling = Ruling::kernel("firewall rules that cannot be read");

/// The rules of one network namespace.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Firewall {
    nftables: Arc<Ruleset>,
    legacy: Arc<Ruleset>,
    /// The rules could not be read.
    nftables_failed: bool,
    legacy_failed: bool,
    /// Only root may list the tables of iptables-legacy, and asking for one would create it.
    legacy_is_hidden: bool,
    /// Some rule could apply DNAT to UDP, on any port.
    may_redirect: bool,
    /// Some rule could apply DNAT or SNAT to UDP, on any port.
    may_translate: bool,
    /// Some rule could keep conntrack from announcing a UDP flow.
    hides_flows: bool,
}

/// What conntrack's mirror adds to the rules.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conntrack {
    /// Some flows may be translated without our knowing.
    pub(crate) misses_translations: bool,
    /// NAT has given the port to another program's flow.
    pub(super) shares_port: bool,
}

/// What netfilter means for one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Assessment {
    pub(crate) rulings: Rulings,
    /// NAT could translate a flow that we start, so each flow must be looked up on its own.
    pub(crate) may_translate: bool,
    /// A packet's mark cannot be known, so any IPsec policy with a mark might cover it.
    pub(crate) sets_marks: bool,
}

impl Firewall {
    /// A socket that gets an event for each change to nftables, or `None` if the kernel has none.
    pub(crate) fn subscribe() -> Option<Netlink> {
        Netlink::open(NETLINK_NETFILTER, &[NFNLGRP_NFTABLES]).ok()
    }

    pub(crate) fn read_nftables(&mut self, reader: &Arc<Reader>) {
        let read = nftables::read(reader);
        self.nftables_failed = read.is_err();
        match read {
            Ok(ruleset) => self.nftables = Arc::new(ruleset),
            Err(error) => tracing::debug!(%error, "cannot read nftables"),
        }
        self.summarise();
    }

    pub(crate) fn read_legacy(&mut self, reader: &Reader) {
        let read = legacy::read(reader);
        self.legacy_failed = read.is_err();
        match read {
            Ok((ruleset, is_hidden)) => {
                self.legacy_is_hidden = is_hidden;
                if ruleset != *self.legacy {
                    self.legacy = Arc::new(ruleset);
                    self.summarise();
                }
            }
            Err(error) => tracing::debug!(%error, "cannot read iptables-legacy"),
        }
    }

    /// Whether the last read of nftables failed, so that it must be tried again without an event.
    pub(crate) fn is_outdated(&self) -> bool {
        self.nftables_failed
    }

    /// Whether any rule could translate UDP, on any port.
    pub(crate) fn may_translate(&self) -> bool {
        self.may_translate || self.legacy_is_hidden || self.nftables_failed || self.legacy_failed
    }

    /// Whether any rule could send another port's flows to one of ours.
    pub(crate) fn may_redirect(&self) -> bool {
        self.may_redirect || self.legacy_is_hidden
    }

    /// Without a `port`, a rule counts if it could match any.
    ///
    /// With `bypass`, only what the traffic needs in order to work is honoured: NAT, and output
    /// rules, which judge the datagrams that go through the kernel in any case.
    pub(crate) fn assess(
        &self,
        protocol: Protocol,
        port: Option<u16>,
        topology: &Topology,
        conntrack: Conntrack,
        bypass: bool,
    ) -> Assessment {
        let [inbound, outbound] = [Direction::Inbound, Direction::Outbound]
            .map(|direction| self.walk(Packet::all(topology, protocol, port, direction)));
        let either = |effect| inbound.has(effect) || outbound.has(effect);
        let is_hidden = self.legacy_is_hidden && !bypass;
        let translates = either(Effect::DestinationNat) || either(Effect::SourceNat);
        // Without conntrack's events, we cannot tell the translated flows from the others.
        let is_blind = protocol == Protocol::Udp
            && (conntrack.misses_translations || self.hides_flows)
            && (self.may_redirect || translates);
        // Conntrack must see both directions of a flow, or it takes a reply for a new flow. A
        // lease shows it enough of UDP, but it follows the window of TCP packet by packet.
        let tracked = if protocol == Protocol::Udp { Ruling::leased } else { Ruling::kernel };
        let asks_conntrack = inbound.has(Effect::Stateful) && !bypass
            || outbound.has(Effect::Stateful) && outbound.may_drop();

        let mut rulings = Rulings::default();
        let both_ways = [
            (either(Effect::Rewrite), Ruling::kernel("stateless NAT rules")),
            (is_blind, Ruling::kernel("NAT rules, whose conntrack events are off or were lost")),
            (either(Effect::DestinationNat), tracked("DNAT, redirect or tproxy rules")),
            (either(Effect::SourceNat), tracked("SNAT or masquerade rules")),
            (conntrack.shares_port, tracked("a translated flow that uses the same port")),
            (asks_conntrack, tracked("a stateful firewall")),
            (self.nftables_failed || self.legacy_failed, UNREADABLE),
            (is_hidden, tracked("iptables-legacy, whose tables only root can list")),
        ];
        for (holds, ruling) in both_ways {
            if holds {
                rulings.tighten(Rulings::both(ruling));
            }
        }
        if !bypass {
            rulings.inbound.tighten(inbound.ruling());
            rulings.outbound.tighten(outbound.ruling());
        } else if outbound.may_drop() {
            rulings.outbound.tighten(Ruling::leased("output rules that drop"));
        }
        Assessment {
            rulings,
            may_translate: outbound.has(Effect::DestinationNat)
                || outbound.has(Effect::SourceNat)
                || is_hidden,
            sets_marks: either(Effect::Mark) || is_hidden,
        }
    }

    fn walk(&self, packets: impl IntoIterator<Item = Packet>) -> Outcome {
        let mut outcome = Outcome::default();
        for packet in packets {
            outcome.merge(self.nftables.walk(&packet));
            outcome.merge(self.legacy.walk(&packet));
        }
        outcome
    }

    /// Works out what the rules could do to UDP, whatever the port and the address.
    fn summarise(&mut self) {
        let anywhere = Topology::default();
        let packets = [Direction::Inbound, Direction::Outbound]
            .into_iter()
            .flat_map(|direction| Packet::all(&anywhere, Protocol::Udp, None, direction));
        let outcome = self.walk(packets);
        self.may_redirect = outcome.has(Effect::DestinationNat);
        self.may_translate = self.may_redirect || outcome.has(Effect::SourceNat);
        self.hides_flows = outcome.has(Effect::Silence);
    }
}

/// Reads `bytes` as a rule of nftables and as a table of iptables-legacy, and walks the results.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn parse_as_rules(bytes: &[u8]) {
    let firewall = Firewall {
        nftables: Arc::new(nftables::parse_as_one_chain(bytes)),
        legacy: Arc::new(legacy::parse_as_one_table(bytes)),
        ..Firewall::default()
    };
    firewall.assess(Protocol::Udp, Some(1), &Topology::default(), Conntrack::default(), false);
}
