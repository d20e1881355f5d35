//! The devices and addresses that matter to the interfaces that were named.

use std::{io, net::IpAddr};

use ipnet::IpNet;

use super::{
    link::Link,
    netlink::{Attributes, Netlink, RouteHeader, u32_at},
    stack::{Carrier, carriers},
};
use crate::sys::Ethtool;

/// The length of `ifaddrmsg`, and where it has its fields.
const ADDRESS_HEADER: usize = 8;
const IFA_FLAGS_AT: usize = 2;
const IFA_INDEX_AT: usize = 4;

/// An interface that the caller has named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Named {
    pub(crate) name: String,
    /// `None` while no device is taken to be it. A device that is renamed stays the one.
    pub(crate) index: Option<u32>,
}

/// A named interface, as it is now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    /// `None` once it is deleted, or has left the namespace.
    pub(crate) link: Option<Link>,
    /// The name of the bond, bridge or VRF that it is a port of.
    pub(crate) controller: Option<String>,
    pub(crate) carriers: Vec<Carrier>,
}

impl Interface {
    pub(crate) fn is_running(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.running)
    }

    pub(crate) fn active_carriers(&self) -> impl Iterator<Item = u32> {
        self.carriers.iter().filter(|carrier| carrier.active).map(|carrier| carrier.link.index)
    }

    /// Whether the kernel would send and receive the interface's frames by this NIC now.
    pub(crate) fn is_carried_by(&self, nic: u32) -> bool {
        self.active_carriers().any(|index| index == nic)
    }
}

/// A device that routes can name and whose frames our queues carry: an interface, or a VLAN on one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RoutedDevice {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: u32,
    /// The tag that its frames have on the NICs.
    pub(crate) vlan: Option<u16>,
    /// The position of its interface.
    pub(crate) exit: u8,
    /// The addresses that are steered on this device.
    pub(crate) addresses: Vec<IpAddr>,
    /// The device itself, and all beneath it that its packets pass.
    pub(crate) stack: Vec<u32>,
    /// A frame that seems to be this device's may have come by another VLAN.
    pub(super) hides_tags: bool,
}

/// A device whose hooks see packets that AF_XDP carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StackedDevice {
    pub(crate) index: u32,
    pub(crate) name: String,
}

/// What a device makes of a UDP packet that is to be cut into datagrams. The cheaper is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gso {
    /// It has no checksum offload, without which older kernels refuse the packet.
    Unsupported,
    /// The kernel cuts the packet up for it.
    Software,
    /// It cuts the packet up itself.
    Offloaded,
}

impl Gso {
    fn of(device: &Link) -> Self {
        let features = features(device);
        let has = |wanted: &str| features.iter().any(|name| name.starts_with(wanted));
        if !has("tx-checksum-ip") {
            Self::Unsupported
        } else if has("tx-udp-segmentation") {
            Self::Offloaded
        } else {
            Self::Software
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Topology {
    pub(crate) interfaces: Vec<Interface>,
    /// The devices without a tag come first.
    pub(crate) routed: Vec<RoutedDevice>,
    /// The devices in the stack of any routed device.
    pub(crate) stack: Vec<StackedDevice>,
    /// What `ip route add local` has made ours, as anycast hosts do.
    pub(crate) local_prefixes: Vec<IpNet>,
    /// The carriers that take a VLAN's tag off before XDP can see it.
    pub(crate) stripping: Vec<u32>,
    /// How each carrier sends a GSO packet.
    pub(crate) gso: Vec<(u32, Gso)>,
    /// An interface or a VLAN on one has an address that is not link-local, whether up or down.
    pub(crate) has_address: bool,
    /// The host has more than one IPv6 address that a distant peer could be sent to from.
    pub(super) has_several_ipv6: bool,
    /// The interfaces, all that is above and beneath them, and the loopback device.
    devices: Vec<u32>,
}

impl Topology {
    /// An interface that is itself among the `attached` NICs is not looked beneath.
    pub(crate) fn read(
        netlink: &mut Netlink,
        named: &[Named],
        attached: &[u32],
    ) -> io::Result<Self> {
        let links = Link::all(netlink)?;
        let addresses = addresses(netlink)?;
        let find = |index: Option<u32>| links.iter().find(|link| Some(link.index) == index);
        let loopback = links.iter().find(|link| link.loopback).map(|link| link.index);
        // A service address behind a load balancer usually sits on the loopback device.
        let addresses_of = |device: &Link| -> Vec<IpAddr> {
            let serves = |&&(index, ip): &&(u32, IpAddr)| {
                index == device.index
                    || Some(index) == loopback && !ip.is_loopback() && !is_link_local(&ip)
            };
            addresses.iter().filter(serves).map(|&(_, ip)| ip).collect()
        };

        let mut topology = Self {
            has_several_ipv6: addresses.iter().filter(|(_, ip)| is_global_v6(ip)).count() > 1,
            devices: Vec::from_iter(loopback),
            local_prefixes: local_prefixes()?,
            ..Self::default()
        };
        for Named { name, index } in named {
            let mut interface = Interface { name: name.clone(), ..Interface::default() };
            if let Some(link) = find(*index) {
                interface.link = Some(link.clone());
                interface.controller = find(link.controller).map(|device| device.name.clone());
                interface.carriers = if attached.contains(&link.index) {
                    vec![Carrier::itself(link)]
                } else {
                    carriers(&links, link)
                };
                topology.add_devices(link, &interface.carriers, &links, addresses_of);
            }
            topology.interfaces.push(interface);
        }
        topology.routed.sort_by_key(|device| device.vlan.is_some());
        let is_stacked =
            |link: &&Link| topology.routed.iter().any(|device| device.stack.contains(&link.index));
        let stacked = |link: &Link| StackedDevice { index: link.index, name: link.name.clone() };
        topology.stack = links.iter().filter(is_stacked).map(stacked).collect();
        Ok(topology)
    }

    /// Adds the device of the next interface, and the VLANs on that device.
    fn add_devices(
        &mut self,
        link: &Link,
        carriers: &[Carrier],
        links: &[Link],
        addresses_of: impl Fn(&Link) -> Vec<IpAddr>,
    ) {
        let nics = || carriers.iter().map(|carrier| &carrier.link);
        // A VLAN that carries itself gets its frames with the tag already taken off.
        let own_tag = link.vlan.filter(|_| nics().all(|nic| nic.index != link.index));
        let mut devices = vec![(link, own_tag)];
        // The program reads only one tag, so a VLAN on a VLAN stays with the kernel.
        if own_tag.is_none() {
            let is_above = |other: &&Link| other.vlan_parent() == Some(link.index);
            devices.extend(links.iter().filter(is_above).map(|vlan| (vlan, vlan.vlan)));
        }
        let mut beneath = vec![link.index];
        beneath.extend(own_tag.map(|(parent, _)| parent));
        beneath.extend(nics().map(|nic| nic.index));

        // Each device on the way down must be able to pass a GSO packet on.
        self.gso.extend(nics().map(|nic| (nic.index, Gso::of(nic).min(Gso::of(link)))));
        let stripping: Vec<_> = nics().filter(|nic| strips_tags(nic)).collect();
        self.stripping.extend(stripping.iter().map(|nic| nic.index));
        // Every veth claims the offload, but its peer tags frames only to reach a VLAN here. A real
        // link can carry VLANs that this namespace knows nothing of.
        let has_vlans = devices.iter().any(|(_, tag)| tag.is_some());
        let hides_tags = stripping.iter().any(|nic| has_vlans || nic.kind != "veth");

        for (device, tag) in devices {
            let addresses = addresses_of(device);
            self.has_address |= addresses.iter().any(|ip| !is_link_local(ip));
            self.devices.push(device.index);
            // A controller takes its port's frames, and decides what becomes of them.
            let is_port = device.controller.is_some() || link.controller.is_some();
            let is_new = self.routed.iter().all(|other| other.index != device.index);
            if let Some(mac) = device.mac
                && device.running
                && !is_port
                && is_new
            {
                self.routed.push(RoutedDevice {
                    index: device.index,
                    name: device.name.clone(),
                    mac,
                    mtu: device.mtu,
                    vlan: tag.map(|(_, id)| id),
                    exit: self.interfaces.len() as u8,
                    addresses,
                    stack: [&[device.index][..], &beneath].concat(),
                    hides_tags,
                });
            }
        }
        self.devices.extend(nics().map(|nic| nic.index));
        self.devices.extend(link.controller);
        self.devices.extend(link.vlan_parent());
    }

    /// Whether an event could change anything here. Those of containers' devices mostly cannot.
    pub(crate) fn is_affected_by(&self, kind: u16, payload: &[u8]) -> bool {
        let is_ours = |index: u32| self.devices.contains(&index);
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => Link::parse(payload).is_none_or(|link| {
                let related = [Some(link.index), link.controller, link.vlan_parent()];
                related.into_iter().flatten().any(is_ours)
                    || self.interfaces.iter().any(|interface| interface.name == link.name)
            }),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                let ip = Attributes::after(ADDRESS_HEADER, payload).ip(libc::IFA_ADDRESS);
                u32_at(payload, IFA_INDEX_AT).is_none_or(is_ours)
                    || ip.as_ref().is_some_and(is_global_v6)
            }
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => parse_local_prefix(payload).is_some(),
            _ => false,
        }
    }

    pub(crate) fn carriers(&self) -> impl Iterator<Item = &Carrier> {
        self.interfaces.iter().flat_map(|interface| &interface.carriers)
    }

    /// Whether the address is one that is steered.
    pub(crate) fn is_local(&self, ip: IpAddr) -> bool {
        self.routed.iter().any(|device| device.addresses.contains(&ip))
    }

    /// Whether the address is ours by a local route.
    pub(crate) fn is_in_local_prefix(&self, ip: IpAddr) -> bool {
        self.local_prefixes.iter().any(|prefix| prefix.contains(&ip))
    }

    pub(crate) fn is_running(&self) -> bool {
        self.interfaces.iter().any(Interface::is_running)
    }
}

fn strips_tags(nic: &Link) -> bool {
    features(nic).iter().any(|name| name == "rx-vlan-hw-parse")
}

/// The offloads that are on. A device that has gone has none.
fn features(device: &Link) -> Vec<String> {
    Ethtool::new(&device.name).and_then(|ethtool| ethtool.features()).unwrap_or_default()
}

/// Each usable address, with its device.
pub(crate) fn addresses(netlink: &mut Netlink) -> io::Result<Vec<(u32, IpAddr)>> {
    let each = |addresses: &mut Vec<_>, payload: &[u8]| addresses.extend(parse_address(payload));
    netlink.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], each)
}

fn local_prefixes() -> io::Result<Vec<IpNet>> {
    let mut prefixes = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let header = RouteHeader {
            family: family as u8,
            table: libc::RT_TABLE_LOCAL,
            ..RouteHeader::default()
        };
        let each = |all: &mut Vec<_>, route: &[u8]| all.extend(parse_local_prefix(route));
        match Netlink::strict_route()?.dump(libc::RTM_GETROUTE, &header.to_bytes(), each) {
            // The table exists only once the family has an address.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => prefixes.extend(found?),
        }
    }
    Ok(prefixes)
}

/// The prefix of a local route, unless the kernel made it for one address or for loopback.
fn parse_local_prefix(route: &[u8]) -> Option<IpNet> {
    let header = RouteHeader::parse(route)?;
    let ip = Attributes::after(RouteHeader::LEN, route).ip(libc::RTA_DST)?;
    let prefix = IpNet::new(ip, header.destination_len).ok()?;
    let is_of_address =
        header.protocol == libc::RTPROT_KERNEL && prefix.prefix_len() == prefix.max_prefix_len();
    let is_local = header.table == libc::RT_TABLE_LOCAL && header.kind == libc::RTN_LOCAL;
    (is_local && !is_of_address && !ip.is_loopback()).then_some(prefix)
}

fn is_global_v6(ip: &IpAddr) -> bool {
    ip.is_ipv6() && !ip.is_loopback() && !is_link_local(ip)
}

fn is_link_local(ip: &IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The device and the address, unless duplicate detection has yet to pass it.
pub(super) fn parse_address(payload: &[u8]) -> Option<(u32, IpAddr)> {
    let attributes = Attributes::after(ADDRESS_HEADER, payload);
    let ip = attributes.ip(libc::IFA_LOCAL).or_else(|| attributes.ip(libc::IFA_ADDRESS))?;
    let unproven =
        u32::from(*payload.get(IFA_FLAGS_AT)?) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED);
    (unproven == 0 && !ip.is_multicast()).then_some((u32_at(payload, IFA_INDEX_AT)?, ip))
}
