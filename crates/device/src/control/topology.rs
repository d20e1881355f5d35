//! The devices and addresses that matter to one interface.

use std::{io, net::IpAddr};

use super::netlink::{Attributes, Netlink, u16_at, u32_at};

const LINK_MESSAGE_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_SKB: u8 = 2;
const IFLA_XDP_PROG_ID: u16 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    /// The type of a virtual device, such as `veth` or `bond`.
    pub(crate) kind: String,
    /// `None` unless the device is Ethernet.
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) mtu: u32,
    /// Up, with a carrier.
    pub(crate) running: bool,
    pub(crate) loopback: bool,
    /// The bond, bridge or VRF that the device is a port of.
    pub(crate) controller: Option<u32>,
    /// The parent and the id of an 802.1Q device.
    pub(crate) vlan: Option<(u32, u16)>,
    /// The receive and transmit queues that the driver allocated.
    pub(crate) queues: (u32, u32),
    pub(crate) xdp_program: Option<u32>,
    /// That program runs in generic mode.
    pub(crate) xdp_generic: bool,
}

impl Link {
    pub(crate) fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let each = |links: &mut Vec<Self>, payload: &[u8]| links.extend(Self::parse(payload));
        netlink.dump(libc::RTM_GETLINK, &[0; LINK_MESSAGE_HEADER], each)
    }

    /// Finds a device by its name, or by one of its alternative names.
    pub(crate) fn named(netlink: &mut Netlink, name: &str) -> Option<Self> {
        if name.len() > 127 || name.contains('\0') {
            return None;
        }
        let name = [name.as_bytes(), &[0]].concat();
        let attributes = [(libc::IFLA_ALT_IFNAME, &name[..])];
        Self::parse(&netlink.get(libc::RTM_GETLINK, &[0; LINK_MESSAGE_HEADER], &attributes).ok()?)
    }

    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let flags = u32_at(payload, 8)? as i32;
        let running = libc::IFF_UP | libc::IFF_LOWER_UP;
        let ethernet = u16_at(payload, 2)? == libc::ARPHRD_ETHER;
        let attributes = Attributes::after(LINK_MESSAGE_HEADER, payload);
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
        let data = info.nested(libc::IFLA_INFO_DATA);
        let tagged = kind == "vlan"
            && data.bytes(IFLA_VLAN_PROTOCOL) == Some(&[0x81, 0x00])
            // Such a parent is in another namespace, where its index means something else.
            && attributes.bytes(libc::IFLA_LINK_NETNSID).is_none();
        let mac = attributes.bytes(libc::IFLA_ADDRESS).filter(|_| ethernet);
        let xdp = attributes.nested(libc::IFLA_XDP);
        let count = |kind| attributes.u32(kind).unwrap_or(1);
        Some(Self {
            index: u32_at(payload, 4)?,
            name: attributes.text(libc::IFLA_IFNAME)?,
            kind,
            mac: mac.and_then(|mac| mac.try_into().ok()),
            mtu: attributes.u32(libc::IFLA_MTU)?,
            running: flags & running == running,
            loopback: flags & libc::IFF_LOOPBACK != 0,
            controller: attributes.u32(libc::IFLA_MASTER),
            vlan: attributes.u32(libc::IFLA_LINK).zip(data.u16(IFLA_VLAN_ID)).filter(|_| tagged),
            queues: (count(libc::IFLA_NUM_RX_QUEUES), count(libc::IFLA_NUM_TX_QUEUES)),
            xdp_program: xdp.u32(IFLA_XDP_PROG_ID),
            xdp_generic: xdp.bytes(IFLA_XDP_ATTACHED) == Some(&[XDP_ATTACHED_SKB]),
        })
    }
}

/// A device whose frames our queues carry: the interface itself, or a VLAN on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: u32,
    pub(crate) vlan: Option<u16>,
    /// The addresses that are steered on this device.
    pub(crate) addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Topology {
    /// `None` once the interface is deleted, or has left the namespace.
    pub(crate) link: Option<Link>,
    pub(crate) ports: Vec<Port>,
    /// The name of the bond, bridge or VRF that the interface is a port of.
    pub(crate) controller: Option<String>,
    /// The interface or a VLAN on it has an address that is not link-local, whether up or down.
    pub(crate) has_address: bool,
    /// The host has more than one IPv6 address that a distant peer could be sent to from.
    pub(crate) has_several_ipv6: bool,
    /// The interface, its VLANs, its controller and the loopback device, whether up or down.
    devices: Vec<u32>,
}

impl Topology {
    pub(crate) fn read(netlink: &mut Netlink, ifindex: u32) -> io::Result<Self> {
        let links = Link::all(netlink)?;
        let addresses = addresses(netlink)?;

        let link = links.iter().find(|link| link.index == ifindex);
        let loopback = links.iter().find(|link| link.loopback).map(|link| link.index);
        // A service address behind a load balancer usually sits on the loopback device.
        let serves = |port: &Link, (index, ip): &(u32, IpAddr)| {
            *index == port.index
                || Some(*index) == loopback && !ip.is_loopback() && !is_link_local(ip)
        };
        let port = |port: &Link| {
            let vlan = port.vlan.filter(|_| port.index != ifindex);
            // A controller takes its port's frames, and decides what becomes of them.
            let free = port.controller.is_none() && link?.controller.is_none();
            let usable = port.running && free;
            let served = addresses.iter().filter(|address| serves(port, address));
            Some(Port {
                index: port.index,
                name: port.name.clone(),
                mac: port.mac.filter(|_| usable)?,
                mtu: port.mtu,
                vlan: vlan.map(|(_, id)| id),
                addresses: served.map(|&(_, ip)| ip).collect(),
            })
        };
        let on_interface = |port: &&Link| {
            port.index == ifindex || port.vlan.is_some_and(|(parent, _)| parent == ifindex)
        };
        let has_address = |port: &Link| {
            addresses.iter().any(|address| serves(port, address) && !is_link_local(&address.1))
        };
        let controller = link.and_then(|link| link.controller);
        let controller = links.iter().find(|link| Some(link.index) == controller);
        let devices = links.iter().filter(on_interface).chain(controller).map(|link| link.index);
        Ok(Self {
            devices: devices.chain(loopback).collect(),
            ports: links.iter().filter(on_interface).filter_map(port).collect(),
            link: link.cloned(),
            controller: controller.map(|controller| controller.name.clone()),
            has_address: links.iter().filter(on_interface).any(has_address),
            has_several_ipv6: addresses.iter().filter(|(_, ip)| is_global_v6(ip)).count() > 1,
        })
    }

    /// Whether an event could change anything here. Those of containers' devices mostly cannot.
    pub(crate) fn is_affected_by(&self, kind: u16, payload: &[u8]) -> bool {
        let is_ours = |index: u32| self.devices.contains(&index);
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => Link::parse(payload).is_none_or(|link| {
                is_ours(link.index) || link.vlan.is_some_and(|(parent, _)| is_ours(parent))
            }),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                let ip = Attributes::after(ADDRESS_HEADER, payload).ip(libc::IFA_ADDRESS);
                u32_at(payload, 4).is_none_or(is_ours) || ip.as_ref().is_some_and(is_global_v6)
            }
            _ => false,
        }
    }

    /// Whether the address is one that is steered.
    pub(crate) fn is_local(&self, ip: IpAddr) -> bool {
        self.ports.iter().any(|port| port.addresses.contains(&ip))
    }

    pub(crate) fn is_running(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.running)
    }
}

/// Each usable address, with its device.
pub(crate) fn addresses(netlink: &mut Netlink) -> io::Result<Vec<(u32, IpAddr)>> {
    let each = |addresses: &mut Vec<_>, payload: &[u8]| addresses.extend(parse_address(payload));
    netlink.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], each)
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
    let unproven = u32::from(*payload.get(2)?) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED);
    (unproven == 0 && !ip.is_multicast()).then_some((u32_at(payload, 4)?, ip))
}
