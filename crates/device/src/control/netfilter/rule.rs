//! One nftables rule: what it does, and whether it could match our packets.
//!
//! Only tests of the protocol, our port, our addresses and our devices are understood. Any other
//! test may or may not match. The rules of iptables-nft are read too.

use std::net::IpAddr;

use qxdp_wire::Protocol;

use crate::control::{
    netlink::{Attributes, encode_ip, u16_at},
    topology::Topology,
};

const INET: u8 = libc::NFPROTO_INET as u8;
const IPV4: u8 = libc::NFPROTO_IPV4 as u8;
const IPV6: u8 = libc::NFPROTO_IPV6 as u8;
const NETDEV: u8 = libc::NFPROTO_NETDEV as u8;
/// The bit of `ct state` for a packet that conntrack has no entry for.
const STATE_NEW: u32 = 8;

/// What a rule does, apart from its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    DestinationNat,
    SourceNat,
    /// Sets an address or a port, without conntrack.
    Rewrite,
    Drop,
    Limit,
    Mark,
    /// Sets another header field.
    Mangle,
    Divert,
    /// Asks conntrack.
    Stateful,
    /// Keeps conntrack from announcing a flow.
    Silence,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Kinds(u16);

impl Kinds {
    pub(super) fn has(self, kind: Kind) -> bool {
        self.0 & 1 << kind as u16 != 0
    }

    pub(super) fn insert(&mut self, kind: Kind) {
        self.0 |= 1 << kind as u16;
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Verdict {
    #[default]
    Continue,
    Accept,
    Drop,
    Jump(String),
    Return,
    /// Looked up in a verdict map.
    Mapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match {
    Never,
    Maybe,
    Always,
}

#[derive(Debug, Default)]
pub(super) struct Rule {
    tests: Vec<Test>,
    /// It has a test that we do not understand.
    uncertain: bool,
    /// Those of UDP and TCP that it could match.
    pub(super) protocols: Vec<Protocol>,
    pub(super) kinds: Kinds,
    pub(super) verdict: Verdict,
}

/// Whether a field lies in a range, with both compared as strings of bytes.
#[derive(Debug)]
struct Test {
    load: Load,
    from: Vec<u8>,
    to: Vec<u8>,
    negated: bool,
}

#[derive(Clone, Debug)]
struct Load {
    field: Field,
    /// Empty if there is none.
    mask: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
enum Field {
    Network { offset: usize, len: usize },
    Transport { offset: usize, len: usize },
    Meta(i32),
    ConntrackState,
}

impl Rule {
    /// `None` if the rule does nothing that concerns us, or can match neither UDP nor TCP.
    pub(super) fn parse(family: u8, expressions: Attributes<'_>) -> Option<Self> {
        let (mut rule, mut register) = (Self::default(), None);
        for (_, expression) in expressions.iter() {
            let expression = Attributes::after(0, expression);
            let name = expression.text(1).unwrap_or_default();
            if rule.add(&name, expression.nested(2), &mut register).is_none() {
                rule.uncertain = true;
                register = None;
            }
        }
        let idle = rule.kinds == Kinds::default() && rule.verdict == Verdict::Continue;
        let families =
            [IPV4, IPV6].into_iter().filter(|own| [INET, NETDEV, *own].contains(&family));
        let could_match = |&protocol: &Protocol| {
            let packet = |family| Packet { family, protocol, inbound: true, ..Packet::default() };
            families.clone().any(|family| rule.matches(&packet(family)) != Match::Never)
        };
        rule.protocols = [Protocol::Udp, Protocol::Tcp].into_iter().filter(could_match).collect();
        (!idle && !rule.protocols.is_empty()).then_some(rule)
    }

    pub(super) fn matches(&self, packet: &Packet) -> Match {
        let most = if self.uncertain { Match::Maybe } else { Match::Always };
        self.tests.iter().map(|test| test.matches(packet)).fold(most, Match::min)
    }

    /// Whether it tests no more than the protocol. Such a rule is of use only at the end of a chain.
    pub(super) fn is_catch_all(&self) -> bool {
        self.tests.iter().all(|test| {
            matches!(
                test.load.field,
                Field::Network { len: 1, .. }
                    | Field::Meta(libc::NFT_META_L4PROTO | libc::NFT_META_NFPROTO)
            )
        })
    }

    /// Takes in one expression, or returns `None` if it is a test that we do not understand.
    ///
    /// `register` is the number and the contents of the register that was loaded last. The
    /// numbers of attributes are those of `linux/netfilter/nf_tables.h`.
    fn add(
        &mut self,
        name: &str,
        data: Attributes<'_>,
        register: &mut Option<(u32, Load)>,
    ) -> Option<()> {
        let value = |attribute| data.nested(attribute).bytes(1).map(<[u8]>::to_vec);
        let source = register.clone().filter(|(number, _)| data.be32(1) == Some(*number));
        let mut load = |field| {
            *register = data.be32(1).map(|number| (number, Load { field, mask: Vec::new() }))
        };
        match name {
            "payload" => {
                let (base, offset, len) =
                    (data.be32(2)? as i32, data.be32(3)? as usize, data.be32(4)? as usize);
                match (base, data.be32(5).is_some()) {
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, false) => {
                        load(Field::Network { offset, len })
                    }
                    (libc::NFT_PAYLOAD_TRANSPORT_HEADER, false) => {
                        load(Field::Transport { offset, len })
                    }
                    (_, false) => return None,
                    // Past the first 8 bytes come IPv6's addresses, or IPv4's TTL and then its own.
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, true) if offset + len > 10 => {
                        self.kinds.insert(Kind::Rewrite)
                    }
                    (libc::NFT_PAYLOAD_TRANSPORT_HEADER, true) if offset < 4 => {
                        self.kinds.insert(Kind::Rewrite)
                    }
                    (_, true) => self.kinds.insert(Kind::Mangle),
                }
            }
            "meta" => match (data.be32(2)? as i32, data.be32(3).is_some()) {
                (key, false) => load(Field::Meta(key)),
                (libc::NFT_META_MARK | libc::NFT_META_PRIORITY, true) => {
                    self.kinds.insert(Kind::Mark)
                }
                (_, true) => {}
            },
            "ct" if data.be32(2)? as i32 == libc::NFT_CT_EVENTMASK => {
                self.kinds.insert(Kind::Silence)
            }
            "ct" => {
                self.kinds.insert(Kind::Stateful);
                (data.be32(2)? as i32 == libc::NFT_CT_STATE)
                    .then(|| load(Field::ConntrackState))?;
            }
            "bitwise" => {
                let ((_, load), mask) = (source?, value(4)?);
                let only_masks = load.mask.is_empty() && value(5)?.iter().all(|&byte| byte == 0);
                *register = Some((data.be32(2)?, Load { mask, ..load })).filter(|_| only_masks);
            }
            "cmp" => {
                let ((_, load), value) = (source?, value(3)?);
                let (least, most) = (vec![0; value.len()], vec![0xff; value.len()]);
                let (from, to, negated) = match data.be32(2)? as i32 {
                    libc::NFT_CMP_EQ => (value.clone(), value, false),
                    libc::NFT_CMP_NEQ => (value.clone(), value, true),
                    libc::NFT_CMP_LT => (value, most, true),
                    libc::NFT_CMP_LTE => (least, value, false),
                    libc::NFT_CMP_GT => (least, value, true),
                    libc::NFT_CMP_GTE => (value, most, false),
                    _ => return None,
                };
                self.require(Test { load, from, to, negated })?;
            }
            "range" => {
                let negated = data.be32(2)? != 0;
                self.require(Test { load: source?.1, from: value(3)?, to: value(4)?, negated })?;
            }
            "immediate" => {
                let verdict = data.nested(2).nested(2);
                match verdict.be32(1).map(|code| code as i32) {
                    None => *register = None,
                    Some(libc::NF_ACCEPT) => self.verdict = Verdict::Accept,
                    Some(libc::NF_DROP) => self.verdict = Verdict::Drop,
                    Some(libc::NFT_JUMP | libc::NFT_GOTO) => {
                        self.verdict = Verdict::Jump(verdict.text(2)?)
                    }
                    Some(libc::NFT_RETURN) => self.verdict = Verdict::Return,
                    Some(_) => {}
                }
            }
            "lookup" => {
                if data.be32(3) == Some(libc::NFT_REG_VERDICT as u32) {
                    self.verdict = Verdict::Mapped;
                }
                return None;
            }
            "nat" if data.be32(1) == Some(libc::NFT_NAT_SNAT as u32) => {
                self.kinds.insert(Kind::SourceNat)
            }
            "match" => self.add_match(&data.text(1)?, data.bytes(3)?)?,
            // `xt_ct_target_info` has its mask of events here.
            "target" if data.text(1)? == "CT" && data.bytes(3)?.get(4..8)? != [0; 4] => {
                self.kinds.insert(Kind::Silence)
            }
            "target" => self.add_statement(&data.text(1)?)?,
            _ => self.add_statement(name)?,
        }
        Some(())
    }

    /// Takes in a match of iptables.
    fn add_match(&mut self, name: &str, info: &[u8]) -> Option<()> {
        match name {
            "comment" => {}
            // Both have a range of source ports and one of destination ports. Their negation
            // follows, in `xt_tcp` after an option and flags.
            "udp" | "tcp" => {
                let (further_tests, negation) = match name {
                    "udp" => (&[][..], info.get(8)?),
                    _ => (info.get(8..11)?, info.get(11)?),
                };
                for (index, offset) in [0, 2].into_iter().enumerate() {
                    let port = |at| Some(u16_at(info, 2 * offset + at)?.to_be_bytes().to_vec());
                    let load =
                        Load { field: Field::Transport { offset, len: 2 }, mask: Vec::new() };
                    let negated = negation >> index & 1 != 0;
                    let (from, to) = (port(0)?, port(2)?);
                    if negated || from != [0; 2] || to != [0xff; 2] {
                        self.require(Test { load, from, to, negated })?;
                    }
                }
                further_tests.iter().all(|&byte| byte == 0).then_some(())?;
            }
            _ => self.add_statement(name)?,
        }
        Some(())
    }

    /// Takes in what needs no more than its name. iptables writes its targets in capitals.
    fn add_statement(&mut self, name: &str) -> Option<()> {
        let (kind, is_test) = match name {
            "counter" | "log" | "notrack" | "LOG" | "NFLOG" | "CT" | "NOTRACK" => return Some(()),
            "reject" | "REJECT" => {
                self.verdict = Verdict::Drop;
                return Some(());
            }
            "nat" | "redir" | "tproxy" | "DNAT" | "REDIRECT" | "NETMAP" | "TPROXY" => {
                (Kind::DestinationNat, false)
            }
            "masq" | "SNAT" | "MASQUERADE" => (Kind::SourceNat, false),
            "SNPT" | "DNPT" => (Kind::Rewrite, false),
            "MARK" | "CONNMARK" | "CLASSIFY" => (Kind::Mark, false),
            "DSCP" | "TOS" | "TTL" | "HL" => (Kind::Mangle, false),
            "queue" | "fwd" | "dup" | "NFQUEUE" | "TEE" => (Kind::Divert, false),
            "limit" | "quota" | "connlimit" | "dynset" | "hashlimit" | "recent" => {
                (Kind::Limit, true)
            }
            "conntrack" | "state" | "connmark" => (Kind::Stateful, true),
            _ => return None,
        };
        self.kinds.insert(kind);
        (!is_test).then_some(())
    }

    /// A test does not hold back what the rule has already done.
    fn require(&mut self, test: Test) -> Option<()> {
        let acted = [Kind::Rewrite, Kind::Mark].into_iter().any(|kind| self.kinds.has(kind));
        (!acted).then(|| self.tests.push(test))
    }
}

impl Test {
    fn matches(&self, packet: &Packet) -> Match {
        let holds = |value: &Vec<u8>| {
            let mask = self.load.mask.iter().chain(std::iter::repeat(&0xff));
            let padded = value.iter().chain(std::iter::repeat(&0));
            let masked: Vec<_> =
                padded.zip(mask).map(|(byte, mask)| byte & mask).take(self.from.len()).collect();
            (self.from <= masked && masked <= self.to) != self.negated
        };
        let values = packet.values(self.load.field);
        match values.iter().filter(|value| holds(value)).count() {
            _ if values.is_empty() => Match::Maybe,
            0 => Match::Never,
            count if count == values.len() => Match::Always,
            _ => Match::Maybe,
        }
    }
}

/// What is known of the packets of one port, in one direction and one address family.
#[derive(Default)]
pub(super) struct Packet {
    family: u8,
    pub(super) protocol: Protocol,
    inbound: bool,
    port: Option<u16>,
    /// Our end has one of these. If there are none, it may have any.
    addresses: Vec<IpAddr>,
    devices: Vec<(u32, String)>,
}

impl Packet {
    pub(super) fn of(
        topology: &Topology,
        protocol: Protocol,
        port: Option<u16>,
        inbound: bool,
    ) -> impl Iterator<Item = Self> {
        let addresses: Vec<_> = topology.routed.iter().flat_map(|it| &it.addresses).collect();
        let packets = [IPV4, IPV6].map(|family| Self {
            family,
            protocol,
            inbound,
            port,
            addresses: addresses
                .iter()
                .filter(|ip| ip.is_ipv4() == (family == IPV4))
                .map(|ip| **ip)
                .collect(),
            devices: topology.routed.iter().map(|it| (it.index, it.name.clone())).collect(),
        });
        let any = addresses.is_empty();
        packets.into_iter().filter(move |packet| any || !packet.addresses.is_empty())
    }

    /// Whether it passes a hook of a table's family.
    pub(super) fn passes(&self, family: u8, hook: u32) -> bool {
        const INET_INGRESS: i32 = 5;
        let inbound = match (family, hook as i32) {
            (NETDEV, hook) => hook == libc::NF_NETDEV_INGRESS,
            _ if family != INET && family != self.family => return false,
            (_, libc::NF_INET_FORWARD) => return false,
            (_, hook) => {
                [libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_IN, INET_INGRESS].contains(&hook)
            }
        };
        inbound == self.inbound
    }

    /// The values that a field can have, or none if that is not known.
    fn values(&self, field: Field) -> Vec<Vec<u8>> {
        let (protocol, source, destination, ethertype) = match self.family {
            IPV4 => (9, 12, 16, libc::ETH_P_IP as u16),
            _ => (6, 8, 24, libc::ETH_P_IPV6 as u16),
        };
        let (own_address, own_port, index_key, name_key) = match self.inbound {
            true => (destination, 2, libc::NFT_META_IIF, libc::NFT_META_IIFNAME),
            false => (source, 0, libc::NFT_META_OIF, libc::NFT_META_OIFNAME),
        };
        let part = |whole: &[u8], start: usize, offset: usize, len: usize| {
            Some(whole.get(offset.checked_sub(start)?..)?.get(..len)?.to_vec())
        };
        let devices = self.devices.iter();
        match field {
            Field::Network { offset, len: 1 } if offset == protocol => {
                vec![vec![self.protocol.number()]]
            }
            Field::Network { offset, len } => self
                .addresses
                .iter()
                .filter_map(|&ip| part(&encode_ip(ip).1, own_address, offset, len))
                .collect(),
            Field::Transport { offset, len } => self
                .port
                .iter()
                .filter_map(|port| part(&port.to_be_bytes(), own_port, offset, len))
                .collect(),
            Field::Meta(libc::NFT_META_L4PROTO) => vec![vec![self.protocol.number()]],
            Field::Meta(libc::NFT_META_NFPROTO) => vec![vec![self.family]],
            Field::Meta(libc::NFT_META_PROTOCOL) => vec![ethertype.to_be_bytes().into()],
            Field::Meta(key) if key == index_key => {
                devices.map(|(index, _)| index.to_ne_bytes().into()).collect()
            }
            Field::Meta(key) if key == name_key => {
                devices.map(|(_, name)| name.as_bytes().into()).collect()
            }
            // This is how a reply looks when its request took AF_XDP.
            Field::ConntrackState if !self.inbound => vec![STATE_NEW.to_ne_bytes().into()],
            Field::Meta(_) | Field::ConntrackState => Vec::new(),
        }
    }
}
