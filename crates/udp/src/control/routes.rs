//! Asks the kernel how it would send a flow, and builds the same headers.

use std::{
    collections::HashMap,
    fs,
    net::{IpAddr, SocketAddr},
};

use qxdp_wire::{Flow, Template};

use super::{
    KernelSend,
    neighbours::Neighbours,
    netlink::{Attributes, Netlink, encode_ip, ip_from},
    topology::Topology,
};
use crate::{
    Nanos, SECOND,
    tx::paths::{FlowKey, Route},
};

const HEADER: usize = 12;
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;

/// The options of a socket that bear on its routes and headers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SocketOptions {
    pub(crate) port: u16,
    pub(crate) uid: u32,
    pub(crate) mark: u32,
    /// From `SO_BINDTODEVICE`.
    pub(crate) device: Option<u32>,
    pub(crate) v4: FamilyOptions,
    pub(crate) v6: FamilyOptions,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FamilyOptions {
    /// The type of service or traffic class, without its ECN bits.
    pub(crate) class: u8,
    pub(crate) hop_limit: Option<u8>,
}

impl SocketOptions {
    pub(crate) fn for_peer(&self, peer: IpAddr) -> FamilyOptions {
        if peer.to_canonical().is_ipv4() { self.v4 } else { self.v6 }
    }
}

pub(crate) struct Resolver {
    pub(crate) netlink: Netlink,
    pub(crate) neighbours: Neighbours,
    /// Settings under `/proc/sys/net`, which change without an event.
    settings: HashMap<String, Option<u32>>,
    frame_capacity: usize,
    ipv4_checksum: bool,
}

impl Resolver {
    pub(crate) fn new(netlink: Netlink, frame_capacity: usize, ipv4_checksum: bool) -> Self {
        Self {
            netlink,
            neighbours: Neighbours::default(),
            settings: HashMap::new(),
            frame_capacity,
            ipv4_checksum,
        }
    }

    /// The route, and the flow's two ends. `None` leaves the flow to the kernel.
    pub(crate) fn resolve(
        &mut self,
        key: &FlowKey,
        options: &SocketOptions,
        topology: &Topology,
    ) -> Option<(Route, SocketAddr, SocketAddr)> {
        let peer = SocketAddr::new(key.destination.to_canonical(), key.port);
        let source = Some(key.source.to_canonical()).filter(|ip| !ip.is_unspecified());
        let reply = self.ask(peer, source, key.scope, options)?;
        let route = Attributes::after(HEADER, &reply);
        if *reply.get(7)? != libc::RTN_UNICAST || route.bytes(RTA_ENCAP_TYPE).is_some() {
            return None;
        }
        let device = route.u32(libc::RTA_OIF)?;
        let port = topology.ports.iter().find(|port| port.index == device)?;
        let local = SocketAddr::new(source.or_else(|| route.ip(libc::RTA_PREFSRC))?, options.port);
        let ours = topology.ports.iter().any(|port| port.addresses.contains(&local.ip()));
        if !ours {
            return None;
        }

        let metrics = route.nested(libc::RTA_METRICS);
        let (default_hops, device_mtu) = match peer {
            SocketAddr::V4(_) => (self.setting("ipv4/ip_default_ttl".into()), None),
            SocketAddr::V6(_) => (
                self.setting(format!("ipv6/conf/{}/hop_limit", port.name)),
                self.setting(format!("ipv6/conf/{}/mtu", port.name)),
            ),
        };
        let family = options.for_peer(peer.ip());
        let hops =
            metrics.u32(RTAX_HOPLIMIT).or(default_hops).and_then(|hops| hops.try_into().ok());
        let mut flow = Flow::new(local, peer);
        (flow.source_mac, flow.vlan) = (port.mac, port.vlan);
        flow.hop_limit = family.hop_limit.or(hops).unwrap_or(flow.hop_limit);
        (flow.dscp, flow.checksum) = (family.class >> 2, self.ipv4_checksum);
        let template = Template::new(&flow)?;

        let mtu = metrics.u32(RTAX_MTU).or(device_mtu).unwrap_or(port.mtu).min(port.mtu);
        let via = route.bytes(RTA_VIA).and_then(|via| ip_from(via.get(2..)?));
        let next_hop = route.ip(libc::RTA_GATEWAY).or(via).unwrap_or(peer.ip());
        let route = Route {
            max_payload: (mtu as usize)
                .checked_sub(template.overhead())?
                .min(self.frame_capacity - template.header_len()),
            template,
            neighbour: self.neighbours.follow(&mut self.netlink, (device, next_hop)),
            kernel: KernelSend::Unknown,
            expires: Nanos::MAX,
        };
        Some((route, local, peer))
    }

    /// The least time for which conntrack keeps a UDP flow that it does not see.
    pub(crate) fn conntrack_timeout(&mut self) -> Nanos {
        let names = ["nf_conntrack_udp_timeout", "nf_conntrack_udp_timeout_stream"];
        let seconds = names.map(|name| self.setting(format!("netfilter/{name}")).unwrap_or(30));
        Nanos::from(seconds[0].min(seconds[1])) * SECOND
    }

    pub(crate) fn expire(&mut self) {
        self.settings.clear();
        self.neighbours.forget_unused();
    }

    /// Names everything that a routing rule or a multipath hash can depend on.
    fn ask(
        &mut self,
        peer: SocketAddr,
        source: Option<IpAddr>,
        scope: u32,
        options: &SocketOptions,
    ) -> Option<Vec<u8>> {
        let (family, destination) = encode_ip(peer.ip());
        let source = source.map(|ip| encode_ip(ip).1).unwrap_or_default();
        if !source.is_empty() && source.len() != destination.len() {
            return None;
        }
        let device = match peer.ip() {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                Some(scope).filter(|&scope| scope != 0).or(options.device)?
            }
            _ => options.device.unwrap_or(0),
        };
        let mut header = [0; HEADER];
        header[..3].copy_from_slice(&[family, 8 * destination.len() as u8, 8 * source.len() as u8]);
        header[3] = options.for_peer(peer.ip()).class;
        let attributes: [(u16, &[u8]); 8] = [
            (libc::RTA_DST, &destination),
            (libc::RTA_OIF, &device.to_ne_bytes()),
            (libc::RTA_MARK, &options.mark.to_ne_bytes()),
            (RTA_UID, &options.uid.to_ne_bytes()),
            (RTA_IP_PROTO, &[libc::IPPROTO_UDP as u8]),
            (RTA_SPORT, &options.port.to_be_bytes()),
            (RTA_DPORT, &peer.port().to_be_bytes()),
            (libc::RTA_SRC, &source),
        ];
        let used = attributes.len() - usize::from(source.is_empty());
        self.netlink.get(libc::RTM_GETROUTE, &header, &attributes[..used]).ok()
    }

    fn setting(&mut self, path: String) -> Option<u32> {
        let read = |path: &String| {
            fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
        };
        *self.settings.entry(path).or_insert_with_key(read)
    }
}
