//! The kernel's IPsec policies. Traffic that one might cover goes through the kernel.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_XFRM;
use qxdp_wire::Protocol;

use super::netlink::{Attributes, Netlink, ip_from, u16_at, u32_at};
use super::policy::Reader;

const GROUP_EXPIRE: u32 = 2;
const GROUP_POLICY: u32 = 4;

pub(super) const NEW_POLICY: u16 = 0x13;
pub(super) const DELETE_POLICY: u16 = 0x14;
const GET_POLICY: u16 = 0x15;
const UPDATE_POLICY: u16 = 0x19;
pub(super) const POLICY_EXPIRED: u16 = 0x1b;
pub(super) const FLUSH_POLICIES: u16 = 0x1d;
const GET_COUNTS: u16 = 0x25;
pub(super) const GET_DEFAULT: u16 = 0x28;
const XFRMA_SPD_INFO: u16 = 1;
const XFRMA_TMPL: u16 = 5;
const XFRMA_POLICY: u16 = 7;
const XFRMA_POLICY_TYPE: u16 = 16;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;

/// The sizes of `xfrm_userpolicy_id` and `xfrm_userpolicy_info`.
const ID_LEN: usize = 64;
const INFO_LEN: usize = 168;
// Where `xfrm_userpolicy_info` has its fields. Each port is followed by its mask.
const DESTINATION_AT: usize = 0;
const SOURCE_AT: usize = 16;
const DESTINATION_PORT_AT: usize = 32;
const SOURCE_PORT_AT: usize = 36;
const FAMILY_AT: usize = 40;
const DESTINATION_PREFIX_AT: usize = 42;
const SOURCE_PREFIX_AT: usize = 43;
const PROTOCOL_AT: usize = 44;
const INDEX_AT: usize = 156;
const DIRECTION_AT: usize = 160;
const ACTION_AT: usize = 161;
/// `xfrmu_spdinfo` counts the system's policies in three directions, and then the sockets'.
const SOCKET_COUNTS: std::ops::Range<usize> = 12..24;

const INBOUND: u8 = 0;
const OUTBOUND: u8 = 1;
/// The directions from this one on are those of a single socket's policies.
const OF_A_SOCKET: u8 = 3;
const BLOCK: u8 = 1;

const UNREADABLE: &str =
    "the IPsec policies cannot be read, so all traffic uses the kernel until they can";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct IpsecPolicies {
    by_index: BTreeMap<u32, Selector>,
    /// The default is to block.
    closed: bool,
    /// Events were lost or could not be read, so any traffic might be covered.
    unknown: bool,
}

impl IpsecPolicies {
    /// Whether a policy might cover packets to `local`, from anyone.
    ///
    /// `mark` is the packets' firewall mark, or `None` if a netfilter rule may set it.
    pub(crate) fn cover_inbound(
        &self,
        protocol: Protocol,
        local: SocketAddr,
        mark: Option<u32>,
    ) -> bool {
        self.any(protocol, mark, |policy| {
            let Endpoint { net, .. } = policy.destination;
            // The unspecified address stands for any of its family.
            let is_any = local.ip().is_unspecified() && net.addr().is_ipv4() == local.is_ipv4();
            let ip = if is_any { net.addr() } else { local.ip() };
            policy.direction == INBOUND && policy.destination.matches((ip, local.port()).into())
        })
    }

    /// Whether an outbound policy that names a port might cover a flow from `port`.
    pub(super) fn select_by_port(&self, protocol: Protocol, port: u16) -> bool {
        self.unknown
            || self
                .naming_ports(protocol)
                .any(|policy| policy.source.matches((policy.source.net.addr(), port).into()))
    }

    /// Whether an outbound policy that names a port might cover this flow.
    pub(crate) fn cover_outbound_by_port(
        &self,
        protocol: Protocol,
        local: SocketAddr,
        peer: SocketAddr,
    ) -> bool {
        let covers =
            |policy: &Selector| policy.source.matches(local) && policy.destination.matches(peer);
        self.unknown || self.naming_ports(protocol).any(covers)
    }

    fn naming_ports(&self, protocol: Protocol) -> impl Iterator<Item = &Selector> {
        self.by_index.values().filter(move |policy| {
            policy.direction == OUTBOUND
                && [0, protocol.number()].contains(&policy.protocol)
                && policy.source.port_mask | policy.destination.port_mask != 0
        })
    }

    /// Whether a policy might cover packets to a peer.
    ///
    /// Without a `port`, a policy counts if it covers any.
    pub(crate) fn cover_outbound(
        &self,
        protocol: Protocol,
        local: SocketAddr,
        peer: IpAddr,
        port: Option<u16>,
        mark: Option<u32>,
    ) -> bool {
        self.any(protocol, mark, |policy| {
            let port = port.unwrap_or(policy.destination.port);
            policy.direction == OUTBOUND
                && policy.source.matches(local)
                && policy.destination.matches((peer, port).into())
        })
    }

    /// The prefixes that outbound policies name.
    pub(super) fn destinations(&self) -> impl Iterator<Item = IpNet> {
        let outbound = self.by_index.values().filter(|policy| policy.direction == OUTBOUND);
        outbound.map(|policy| policy.destination.net)
    }

    fn any(
        &self,
        protocol: Protocol,
        mark: Option<u32>,
        covers: impl Fn(&Selector) -> bool,
    ) -> bool {
        let selects = |policy: &&Selector| {
            [0, protocol.number()].contains(&policy.protocol)
                && mark.is_none_or(|mark| mark & policy.mark_mask == policy.mark)
        };
        self.closed || self.unknown || self.by_index.values().filter(selects).any(covers)
    }

    pub(crate) fn apply(&mut self, kind: u16, payload: &[u8]) {
        let index = |info: &[u8]| u32_at(info, INDEX_AT).unwrap_or(0);
        match kind {
            NEW_POLICY | UPDATE_POLICY => match Selector::parse(payload) {
                Some(selector) if selector.applies => {
                    self.by_index.insert(index(payload), selector);
                }
                Some(_) => _ = self.by_index.remove(&index(payload)),
                None => self.unknown = true,
            },
            DELETE_POLICY => {
                let info = Attributes::after(ID_LEN, payload).bytes(XFRMA_POLICY);
                self.by_index.remove(&index(info.unwrap_or_default()));
            }
            POLICY_EXPIRED if payload.get(INFO_LEN).is_some_and(|&hard| hard != 0) => {
                self.by_index.remove(&index(payload));
            }
            FLUSH_POLICIES => {
                let flushed = policy_type(0, payload);
                self.by_index.retain(|_, policy| policy.policy_type != flushed);
            }
            // `xfrm_userpolicy_default` has a verdict for input, for forwarding and for output.
            GET_DEFAULT => self.closed = matches!(payload, [BLOCK, ..] | [_, _, BLOCK, ..]),
            _ => {}
        }
    }
}

/// Follows the events of IPsec's policies, and dumps them all again if it loses track.
pub(crate) struct IpsecWatcher {
    /// `None` if the kernel has no IPsec.
    events: Option<Netlink>,
    reader: Arc<Reader>,
    policies: IpsecPolicies,
}

impl IpsecWatcher {
    pub(crate) fn open(reader: &Arc<Reader>) -> io::Result<Self> {
        let mut watcher =
            Self { events: None, reader: reader.clone(), policies: IpsecPolicies::default() };
        match Netlink::open(NETLINK_XFRM, &[GROUP_EXPIRE, GROUP_POLICY]) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
                return Ok(watcher);
            }
            events => watcher.events = Some(events?),
        }
        watcher.policies = read_all(reader)?;
        if watcher.has_lost_track() {
            tracing::warn!("{UNREADABLE}");
        }
        Ok(watcher)
    }

    pub(crate) fn policies(&self) -> &IpsecPolicies {
        &self.policies
    }

    pub(crate) fn source(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    /// Whether [`update`](Self::update) is worth calling even without an event.
    pub(crate) fn has_lost_track(&self) -> bool {
        self.policies.unknown
    }

    /// Reads waiting events, and returns whether the policies have changed.
    pub(crate) fn update(&mut self) -> bool {
        let Some(events) = &mut self.events else {
            return false;
        };
        let before = self.policies.clone();
        let read = events.events(|kind, _, payload| self.policies.apply(kind, payload));
        if read.lost || before.unknown {
            // The events that the kernel has kept are older than the dump.
            while events.events(|_, _, _| {}).more {}
            match read_all(&self.reader) {
                Ok(policies) => self.policies = policies,
                Err(_) => self.policies.unknown = true,
            }
        }
        if self.policies.unknown && !before.unknown {
            tracing::warn!("{UNREADABLE}");
        }
        self.policies != before
    }
}

fn read_all(reader: &Arc<Reader>) -> io::Result<IpsecPolicies> {
    let mut requests = Netlink::privileged(NETLINK_XFRM, reader)?;
    let each = |policies: &mut IpsecPolicies, info: &[u8]| policies.apply(NEW_POLICY, info);
    let mut policies = requests.dump(GET_POLICY, &[], each)?;
    if let Ok(defaults) = requests.get(GET_DEFAULT, &[0; 4], &[]) {
        policies.apply(GET_DEFAULT, &defaults);
    }
    Ok(policies)
}

/// Looks for policies that belong to a single socket, which no event announces.
#[derive(Default)]
pub(crate) struct SocketIpsec {
    /// The kernel's counts of such policies, as of the last dump.
    counts: Vec<u8>,
    exist: bool,
}

impl SocketIpsec {
    /// Whether any such policy protects or blocks. Those of an IKE daemon only exempt its sockets.
    pub(crate) fn exist(&mut self, reader: &Arc<Reader>) -> bool {
        let Ok(mut requests) = Netlink::privileged(NETLINK_XFRM, reader) else {
            return self.exist;
        };
        let reply = requests.get(GET_COUNTS, &[0; 4], &[]).unwrap_or_default();
        let info = Attributes::after(4, &reply).bytes(XFRMA_SPD_INFO).unwrap_or_default();
        let counts = info.get(SOCKET_COUNTS).unwrap_or_default();
        // A dump can be long, so it is made only when the counts have changed.
        if counts != self.counts {
            let each = |exist: &mut bool, info: &[u8]| {
                let has_template = Attributes::after(INFO_LEN, info).bytes(XFRMA_TMPL).is_some();
                let direction = info.get(DIRECTION_AT);
                let action = info.get(ACTION_AT);
                *exist |=
                    direction >= Some(&OF_A_SOCKET) && (has_template || action == Some(&BLOCK));
            };
            let any = counts.iter().any(|&byte| byte != 0);
            self.exist = any && requests.dump(GET_POLICY, &[], each).unwrap_or(true);
            self.counts = counts.into();
        }
        self.exist
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Selector {
    source: Endpoint,
    destination: Endpoint,
    direction: u8,
    policy_type: u8,
    mark: u32,
    mark_mask: u32,
    /// 0 for any.
    protocol: u8,
    /// False for other protocols than UDP and TCP, and for the policy of an xfrm interface, whose
    /// traffic is routed through that device and so never takes AF_XDP.
    applies: bool,
}

impl Selector {
    /// Reads an `xfrm_userpolicy_info` and its attributes.
    fn parse(info: &[u8]) -> Option<Self> {
        let address_len = if u16_at(info, FAMILY_AT)? == libc::AF_INET as u16 { 4 } else { 16 };
        let end = |address: usize, port: usize, prefix: usize| {
            let ip: IpAddr = ip_from(info.get(address..address + address_len)?)?;
            Some(Endpoint {
                net: IpNet::new(ip, *info.get(prefix)?).ok()?,
                port: u16::from_be(u16_at(info, port)?),
                port_mask: u16::from_be(u16_at(info, port + 2)?),
            })
        };
        let attributes = Attributes::after(INFO_LEN, info);
        // `xfrm_mark` is a value and its mask.
        let mark = attributes.bytes(XFRMA_MARK).unwrap_or(&[0; 8]);
        let protocol = *info.get(PROTOCOL_AT)?;
        Some(Self {
            protocol,
            applies: [0, libc::IPPROTO_UDP, libc::IPPROTO_TCP].contains(&protocol.into())
                && attributes.u32(XFRMA_IF_ID).unwrap_or(0) == 0,
            mark: u32_at(mark, 0)? & u32_at(mark, 4)?,
            mark_mask: u32_at(mark, 4)?,
            destination: end(DESTINATION_AT, DESTINATION_PORT_AT, DESTINATION_PREFIX_AT)?,
            source: end(SOURCE_AT, SOURCE_PORT_AT, SOURCE_PREFIX_AT)?,
            direction: *info.get(DIRECTION_AT)?,
            policy_type: policy_type(INFO_LEN, info),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Endpoint {
    net: IpNet,
    port: u16,
    port_mask: u16,
}

impl Endpoint {
    fn matches(&self, address: SocketAddr) -> bool {
        self.net.contains(&address.ip()) && (address.port() ^ self.port) & self.port_mask == 0
    }
}

/// 0 for a main policy, and 1 for a sub-policy.
fn policy_type(header_len: usize, payload: &[u8]) -> u8 {
    let attribute = Attributes::after(header_len, payload).bytes(XFRMA_POLICY_TYPE);
    attribute.and_then(<[u8]>::first).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outbound_policy_covers_its_prefix_and_port_until_it_is_flushed() {
        let mut info = [0; INFO_LEN];
        info[..4].copy_from_slice(&[198, 51, 100, 0]);
        info[32..36].copy_from_slice(&[0, 9, 0xff, 0xff]);
        info[40..42].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
        info[42] = 24;
        info[160] = OUTBOUND;
        let mut policies = IpsecPolicies::default();
        let local = "192.0.2.1:1".parse().unwrap();
        policies.apply(NEW_POLICY, &info);
        let covers = |peer: &str, port| {
            policies.cover_outbound(Protocol::Udp, local, peer.parse().unwrap(), port, None)
        };
        assert!(covers("198.51.100.7", Some(9)) && covers("198.51.100.7", None));
        assert!(!covers("198.51.100.7", Some(8)) && !covers("198.51.101.7", None));
        assert!(!policies.cover_inbound(Protocol::Udp, local, None));
        assert!(policies.destinations().eq("198.51.100.0/24".parse()));
        policies.apply(FLUSH_POLICIES, &[]);
        assert_eq!(policies, IpsecPolicies::default());
    }

    #[test]
    fn a_policy_that_cannot_be_read_covers_everything() {
        let local: SocketAddr = "192.0.2.1:1".parse().unwrap();
        let mut valid = [0; INFO_LEN];
        valid[40..42].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
        valid[44] = libc::IPPROTO_TCP as u8;
        let mut long_prefix = valid;
        long_prefix[42] = 33;
        for (info, covers) in [(&valid[..], false), (&valid[..100], true), (&long_prefix, true)] {
            let mut policies = IpsecPolicies::default();
            policies.apply(NEW_POLICY, info);
            assert_eq!(policies.cover_inbound(Protocol::Udp, local, Some(0)), covers);
            assert_eq!(
                policies.cover_outbound(Protocol::Udp, local, local.ip(), None, Some(0)),
                covers
            );
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn a_watcher_that_has_lost_track_recovers_without_an_event() {
        let host = qxdp_lab::Host::new().unwrap();
        host.run("ip xfrm policy add dst 192.0.2.0/24 dir out tmpl proto esp mode transport");
        host.within(|| {
            let mut watcher = IpsecWatcher::open(&Arc::new(Reader::Direct)).unwrap();
            watcher.policies = IpsecPolicies { unknown: true, ..IpsecPolicies::default() };
            assert!(watcher.update() && !watcher.has_lost_track());
            assert!(watcher.policies().destinations().eq("192.0.2.0/24".parse()));
        });
    }
}
