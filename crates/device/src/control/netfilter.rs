//! Decides what this host's firewall and NAT mean for a port, since AF_XDP bypasses both.
//!
//! Reading the rules takes `CAP_NET_ADMIN`. So they are read once, and then followed by events.

mod conntrack;
mod rule;
mod ruleset;

use std::{collections::HashSet, fs, io, path::Path};

use netlink_sys::protocols::NETLINK_NETFILTER;
use qxdp_wire::Protocol;

use super::{netlink::Netlink, topology::Topology};
pub(crate) use conntrack::{Targets, Translations};
use rule::{Kind, Packet};
use ruleset::{Reach, Ruleset};

const GROUP_NFTABLES: u32 = 7;

/// How a port's packets get past netfilter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Treatment {
    /// Every packet to the port is steered. Replies to a translated flow still take the kernel.
    #[default]
    Direct,
    /// Each flow starts in the kernel, and moves to AF_XDP once netfilter has let a datagram of
    /// ours out unchanged. It returns now and then, so that conntrack does not forget it.
    Tracked,
    /// Nothing takes AF_XDP.
    Kernel,
}

/// What netfilter's rules mean for one port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assessment {
    /// How the port's packets get past netfilter.
    pub treatment: Treatment,
    /// The kind of rule that the treatment is for, unless it is direct.
    pub cause: Option<&'static str>,
    /// The kinds of rule that could match, and that packets on AF_XDP skip.
    pub skipped: Vec<&'static str>,
    pub(crate) sets_marks: bool,
    /// A rule that needs no conntrack explains why the kernel might refuse a datagram.
    pub(crate) explains_refusals: bool,
}

impl Assessment {
    /// A sentence on the treatment, unless it is direct.
    pub fn describe_treatment(&self) -> Option<String> {
        self.cause.map(|cause| match self.treatment {
            Treatment::Kernel => format!("all traffic takes the kernel, because of {cause}"),
            _ => format!(
                "each flow starts in the kernel, and stays there if it is translated or refused, \
                 because of {cause}"
            ),
        })
    }

    /// A sentence on the rules that are skipped, if there are any.
    pub fn describe_skipped(&self) -> Option<String> {
        let kinds = Some(self.skipped.join(", ")).filter(|kinds| !kinds.is_empty())?;
        Some(match self.treatment {
            Treatment::Tracked => format!("once a flow is on AF_XDP, these do not apply: {kinds}"),
            _ => format!("these do not apply to packets on AF_XDP: {kinds}"),
        })
    }
}

/// All that is known of netfilter in one namespace.
#[derive(Default)]
pub(crate) struct Firewall {
    ruleset: Ruleset,
    legacy: Legacy,
    pub(crate) targets: Targets,
    /// Some flows may be translated without our knowing.
    pub(crate) misses_translations: bool,
    /// The kernel has refused their packets since the rules last changed, for no reason that we saw.
    pub(crate) refused: HashSet<Protocol>,
}

impl Firewall {
    /// Joins the group that announces changes. `None` if the kernel has no nftables.
    pub(crate) fn subscribe() -> Option<Netlink> {
        Netlink::open(NETLINK_NETFILTER, &[GROUP_NFTABLES]).ok()
    }

    pub(crate) fn read() -> Self {
        Self { ruleset: Ruleset::read(), legacy: Legacy::read(), ..Self::default() }
    }

    pub(crate) fn follow(&mut self, events: &mut Netlink) {
        let lost = events.events(|kind, payload| {
            if Ruleset::is_change(kind) {
                self.refused.clear();
            }
            self.ruleset.apply(kind, payload);
        });
        if lost {
            self.ruleset.give_up();
        }
    }

    /// iptables-legacy announces nothing. Returns whether it has gained a table.
    pub(crate) fn look_for_legacy_tables(&mut self) -> bool {
        let found = Legacy::read();
        let now = Legacy { any: self.legacy.any || found.any, nat: self.legacy.nat || found.nat };
        std::mem::replace(&mut self.legacy, now) != now
    }

    /// Whether any rule could translate UDP, on any port.
    pub(crate) fn may_translate(&self) -> bool {
        self.may_redirect() || self.ruleset.has(Kind::SourceNat)
    }

    /// Whether any rule could send another port's flows to one of ours.
    pub(crate) fn may_redirect(&self) -> bool {
        self.legacy.nat || self.ruleset.is_unknown() || self.ruleset.has(Kind::DestinationNat)
    }

    /// Without a `port`, a rule counts if it could match any.
    pub(crate) fn assess(
        &self,
        protocol: Protocol,
        port: Option<u16>,
        topology: &Topology,
    ) -> Assessment {
        let [inbound, outbound] = [true, false].map(|inbound| {
            let mut reach = Reach::default();
            for packet in Packet::of(topology, protocol, port, inbound) {
                self.ruleset.walk(&packet, &mut reach);
            }
            reach
        });
        let either = |kind| inbound.has(kind) || outbound.has(kind);
        // Only UDP flows are mirrored from conntrack.
        let is_udp = protocol == Protocol::Udp;
        let blind = is_udp
            && (self.misses_translations || self.ruleset.has(Kind::Silence))
            && (self.may_redirect() || either(Kind::SourceNat));
        let mut addresses = topology.routed.iter().flat_map(|it| &it.addresses);
        let targeted = is_udp
            && port
                .is_some_and(|port| addresses.any(|&ip| self.targets.contains((ip, port).into())));
        let causes = [
            (either(Kind::Rewrite), Treatment::Kernel, "stateless NAT rules"),
            (blind, Treatment::Kernel, "NAT rules, whose conntrack events are off or were lost"),
            (either(Kind::DestinationNat), Treatment::Tracked, "DNAT, redirect or tproxy rules"),
            (either(Kind::SourceNat), Treatment::Tracked, "SNAT or masquerade rules"),
            (
                outbound.drops_by_default,
                Treatment::Tracked,
                "an output chain that drops by default",
            ),
            (
                outbound.has(Kind::Stateful) && outbound.has(Kind::Drop),
                Treatment::Tracked,
                "stateful output rules that drop",
            ),
            (targeted, Treatment::Tracked, "a translated flow that uses the same port"),
            (self.legacy.any, Treatment::Tracked, "iptables-legacy rules, which we cannot read"),
            (self.ruleset.is_unknown(), Treatment::Tracked, "nftables rules that we lost track of"),
            (
                self.refused.contains(&protocol),
                Treatment::Tracked,
                "an output filter that refused a datagram",
            ),
        ];
        let cause = causes.into_iter().find(|&(holds, ..)| holds);
        let treatment = match cause {
            None => Treatment::Direct,
            Some((_, treatment, _)) if is_udp => treatment,
            // Conntrack follows a TCP connection's window, so it must see all of it.
            Some(_) => Treatment::Kernel,
        };
        let skipped = [
            (inbound.has(Kind::Drop), "input rules that drop or reject"),
            (outbound.has(Kind::Drop), "output rules that drop or reject"),
            (either(Kind::Limit), "rate limits and quotas"),
            (either(Kind::Mark), "rules that set marks"),
            (either(Kind::Mangle), "rules that change headers"),
            (either(Kind::Divert), "rules that queue, forward or duplicate"),
            (self.legacy.any, "iptables-legacy rules"),
        ];
        let skipped =
            skipped.into_iter().filter(|&(holds, _)| holds && treatment != Treatment::Kernel);
        Assessment {
            treatment,
            cause: cause.map(|(.., cause)| cause),
            skipped: skipped.map(|(_, kind)| kind).collect(),
            sets_marks: either(Kind::Mark) || self.legacy.any || self.ruleset.is_unknown(),
            explains_refusals: outbound.has(Kind::Drop) && !outbound.has(Kind::Stateful),
        }
    }
}

/// The tables of iptables-legacy that exist.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Legacy {
    any: bool,
    nat: bool,
}

impl Legacy {
    fn read() -> Self {
        let has = |table: &str| {
            ["ip", "ip6"].iter().any(|family| {
                match fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names")) {
                    Ok(names) => names.lines().any(|name| name == table),
                    // Only root may read the list. A loaded module is the next best sign.
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                        Path::new(&format!("/sys/module/{family}table_{table}/refcnt")).exists()
                    }
                    Err(_) => false,
                }
            })
        };
        let nat = has("nat");
        Self { nat, any: nat || has("filter") || has("mangle") }
    }
}
