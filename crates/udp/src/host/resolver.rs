//! Asks the kernel how it would send a flow, and builds the same headers.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io,
    net::{IpAddr, SocketAddr},
};

use qxdp_engine::{FlowKey, Nanos, Question, Route, Subject};
use qxdp_wire::{Flow, Protocol, Template};

use super::{
    net_setting,
    netlink::{Attributes, Netlink, RouteHeader, encode_ip, ip_from},
    socket_options::SocketOptions,
    topology::Topology,
};

/// Asks for the route that matched, and not for what it means for one destination.
const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;

pub(crate) struct Resolver {
    netlink: Netlink,
    /// Settings under `/proc/sys/net`, which change without an event.
    settings: HashMap<String, Option<u32>>,
    ipv4_checksum: bool,
    label_seed: u32,
}

impl Resolver {
    pub(crate) fn open(ipv4_checksum: bool) -> io::Result<Self> {
        let label_seed = RandomState::new().hash_one(()) as u32;
        Ok(Self { netlink: Netlink::route()?, settings: HashMap::new(), ipv4_checksum, label_seed })
    }

    /// The route, and the flow's two ends. `None` if no route of ours would do the same.
    ///
    /// `frame_capacities` has the longest frame that each interface of `topology` can send.
    pub(crate) fn resolve(
        &mut self,
        question: &Question,
        options: &SocketOptions,
        topology: &Topology,
        frame_capacities: &[usize],
    ) -> Option<(Route, SocketAddr, SocketAddr)> {
        let key = &question.flow;
        let peer = SocketAddr::new(key.destination.to_canonical(), key.port);
        let source = Some(key.source.to_canonical()).filter(|ip| !ip.is_unspecified());
        let family = options.for_peer(peer.ip());
        if family.obstacle.is_some() {
            return None;
        }
        let reply = self.ask(key, options, 0)?;
        let route = Attributes::after(RouteHeader::LEN, &reply);
        // The kernel itself must send to a local or a broadcast address, and into a tunnel.
        if RouteHeader::parse(&reply)?.kind != libc::RTN_UNICAST
            || route.bytes(RTA_ENCAP_TYPE).is_some()
        {
            return None;
        }
        let device = route.u32(libc::RTA_OIF)?;
        let routed = topology.routed.iter().find(|routed| routed.index == device)?;
        let capacity = *frame_capacities.get(usize::from(routed.exit))?;
        let local = SocketAddr::new(source.or_else(|| route.ip(libc::RTA_PREFSRC))?, options.port);
        let is_assigned = topology.is_local(local.ip());
        if !is_assigned && !topology.is_in_local_prefix(local.ip()) {
            return None;
        }
        let mut metrics = route.nested(libc::RTA_METRICS);
        let matched;
        if question.subject != Subject::Flow {
            // What holds for the class is the route itself, without this peer's exceptions.
            matched = self.ask(key, options, RTM_F_FIB_MATCH)?;
            let matched = Attributes::after(RouteHeader::LEN, &matched);
            // Among several IPv6 addresses, the kernel picks the source by the destination.
            let source_varies = peer.is_ipv6()
                && topology.has_several_ipv6
                && source.or_else(|| matched.ip(libc::RTA_PREFSRC)).is_none();
            // Among several next hops, the kernel picks one by a hash of the flow.
            let next_hop_varies = matched.bytes(libc::RTA_MULTIPATH).is_some();
            // A redirect has sent this peer another way than the rest of its class.
            let is_redirected =
                matched.u32(libc::RTA_OIF) != Some(device) || gateway(matched) != gateway(route);
            if source_varies || next_hop_varies || is_redirected {
                return None;
            }
            metrics = matched.nested(libc::RTA_METRICS);
        }

        let (default_hops, device_mtu) = match peer {
            SocketAddr::V4(_) => (self.setting("ipv4/ip_default_ttl".into()), None),
            SocketAddr::V6(_) => (
                self.setting(format!("ipv6/conf/{}/hop_limit", routed.name)),
                self.setting(format!("ipv6/conf/{}/mtu", routed.name)),
            ),
        };
        let hops =
            metrics.u32(RTAX_HOPLIMIT).or(default_hops).and_then(|hops| hops.try_into().ok());
        let mut flow = Flow::new(local, peer);
        flow.protocol = options.protocol;
        flow.source_mac = routed.mac;
        flow.vlan = routed.vlan;
        // The socket's own hop limit comes before the route's, and that before the host's default.
        // A socket that has none reports the default, which may have changed since it was adopted.
        let own_hops = family.hop_limit.filter(|&hops| Some(hops.into()) != default_hops);
        flow.hop_limit = own_hops.or(hops).unwrap_or(flow.hop_limit);
        flow.dscp = family.routed_class() >> 2;
        flow.checksum = self.ipv4_checksum && !options.omits_ipv4_checksum;
        flow.label_seed =
            (peer.is_ipv6() && self.has_flow_labels(options)).then_some(self.label_seed);
        let template = Template::new(&flow)?;

        // A payload must fit both the path's MTU and our frames.
        let mtu = metrics.u32(RTAX_MTU).or(device_mtu).unwrap_or(routed.mtu).min(routed.mtu);
        let route = Route {
            max_payload: (mtu as usize)
                .checked_sub(template.overhead())?
                .min(capacity.checked_sub(template.header_len())?),
            template,
            device,
            exit: routed.exit,
            gateway: gateway(route),
            kernel: question.kernel,
            // Only sending shows whether the socket may use an IPv6 address that no device has.
            needs_lease: !is_assigned && local.is_ipv6(),
            longest_idle: Nanos::MAX,
        };
        Some((route, local, peer))
    }

    pub(crate) fn forget_settings(&mut self) {
        self.settings.clear();
    }

    /// Names everything that a routing rule or a multipath hash can depend on.
    fn ask(&mut self, key: &FlowKey, options: &SocketOptions, flags: u32) -> Option<Vec<u8>> {
        let peer = SocketAddr::new(key.destination.to_canonical(), key.port);
        let source = Some(key.source.to_canonical()).filter(|ip| !ip.is_unspecified());
        let (family, destination) = encode_ip(peer.ip());
        let source = source.map(|ip| encode_ip(ip).1).unwrap_or_default();
        if !source.is_empty() && source.len() != destination.len() {
            return None;
        }
        // A link-local address means nothing without a device.
        let device = match peer.ip() {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                Some(key.scope).filter(|&scope| scope != 0).or(options.device)?
            }
            _ => options.device.unwrap_or(0),
        };
        let header = RouteHeader {
            family,
            destination_len: 8 * destination.len() as u8,
            source_len: 8 * source.len() as u8,
            tos: options.for_peer(peer.ip()).routed_class(),
            flags,
            ..RouteHeader::default()
        };
        let attributes: [(u16, &[u8]); 8] = [
            (libc::RTA_DST, &destination),
            (libc::RTA_OIF, &device.to_ne_bytes()),
            (libc::RTA_MARK, &options.mark.to_ne_bytes()),
            (RTA_UID, &options.uid.to_ne_bytes()),
            (RTA_IP_PROTO, &[options.protocol.number()]),
            (RTA_SPORT, &options.port.to_be_bytes()),
            (RTA_DPORT, &peer.port().to_be_bytes()),
            (libc::RTA_SRC, &source),
        ];
        // Without `RTA_SRC`, which comes last, the kernel picks the source.
        let used = attributes.len() - usize::from(source.is_empty());
        self.netlink.get(libc::RTM_GETROUTE, &header.to_bytes(), &attributes[..used]).ok()
    }

    /// Two values of the host's setting overrule the socket.
    fn has_flow_labels(&mut self, options: &SocketOptions) -> bool {
        const NEVER: u32 = 0;
        const ALWAYS: u32 = 3;
        match self.setting("ipv6/auto_flowlabels".into()) {
            // A TCP template has no ports to hash.
            _ if options.protocol == Protocol::Tcp => false,
            Some(NEVER) => false,
            Some(ALWAYS) => true,
            _ => options.has_flow_labels,
        }
    }

    fn setting(&mut self, path: String) -> Option<u32> {
        *self.settings.entry(path).or_insert_with_key(|path| net_setting(path))
    }
}

/// An IPv4 route may have an IPv6 gateway, which comes in another attribute.
fn gateway(route: Attributes<'_>) -> Option<IpAddr> {
    // `rtvia` has two bytes for the family before the address.
    route.ip(libc::RTA_GATEWAY).or_else(|| ip_from(route.bytes(RTA_VIA)?.get(2..)?))
}
