//! What a device and this thread offer, read without changing anything.
//!
//! Public for `qxdp doctor` alone, which is released together with this crate.

#![allow(missing_docs)]

use std::net::IpAddr;

use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use crate::{
    Builder, Error,
    budget::Plan,
    control::{
        netlink::{Attributes, Netlink},
        topology::{self, Link},
    },
    program,
    sys::Ethtool,
};

const GENERIC_HEADER: usize = 4;

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub index: u32,
    /// `None` unless the device is Ethernet.
    pub mac: Option<[u8; 6]>,
    pub kind: String,
    pub driver: Option<String>,
    pub mtu: u32,
    pub running: bool,
    pub controller: Option<String>,
    pub rx_queues: u32,
    pub tx_queues: u32,
    pub rx_descriptors: Option<u32>,
    /// `None` before Linux 6.3, which cannot say.
    pub offers: Option<Offers>,
    pub program: Option<String>,
    pub large_receive_offload: bool,
    pub strips_vlan_tags: bool,
    pub has_vlans: bool,
    /// The frame memory that the default options need at least.
    pub least_memory: usize,
}

impl Device {
    pub fn probe(name: &str) -> Result<Self, Error> {
        const FLAG_RX_VLAN: u32 = 1 << 8;
        const FLAG_LRO: u32 = 1 << 15;

        let netlink = Netlink::open(NETLINK_ROUTE, &[]);
        let mut netlink = netlink.map_err(Error::system("open a netlink socket"))?;
        let link = find(&mut netlink, name)?;
        let links = Link::all(&mut netlink).map_err(Error::system("list the interfaces"))?;
        let ethtool = Ethtool::new(&link.name).map_err(Error::system("open a socket"))?;
        let flags = ethtool.flags().unwrap_or(0);
        let (rx_queues, tx_queues) = queues(&link);
        let controller = links.iter().find(|other| Some(other.index) == link.controller);
        Ok(Self {
            index: link.index,
            mac: link.mac,
            driver: ethtool.driver().ok(),
            mtu: link.mtu,
            running: link.running,
            controller: controller.map(|controller| controller.name.clone()),
            rx_queues,
            tx_queues,
            rx_descriptors: ethtool.rx_descriptors().ok(),
            offers: offers(link.index),
            program: link.xdp_program.map(program::describe),
            large_receive_offload: flags & FLAG_LRO != 0,
            strips_vlan_tags: flags & FLAG_RX_VLAN != 0,
            has_vlans: links
                .iter()
                .any(|other| other.vlan.is_some_and(|(parent, _)| parent == link.index)),
            least_memory: match Plan::new(&Builder::new(name), 2048, rx_queues, 1, Some(0)) {
                Err(Error::LockedMemory { needed, .. }) => needed,
                _ => usize::MAX,
            },
            name: link.name.clone(),
            kind: link.kind.clone(),
        })
    }
}

/// The modes that a driver advertises.
#[derive(Clone, Copy, Debug)]
pub struct Offers {
    pub native: bool,
    pub zero_copy: bool,
}

#[derive(Clone, Debug)]
pub struct Privileges {
    /// The capabilities that opening an interface needs and this thread lacks.
    pub missing: Vec<&'static str>,
    /// `RLIMIT_MEMLOCK`, unless it is unlimited or `CAP_IPC_LOCK` lifts it.
    pub lock_limit: Option<usize>,
}

impl Privileges {
    pub fn current() -> Self {
        let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        let needed = [
            ("CAP_NET_RAW", CapabilitySet::NET_RAW),
            ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
            ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ];
        let missing = needed.into_iter().filter(|(_, any)| !held.intersects(*any));
        let limit = getrlimit(Resource::Memlock).current.map(|limit| limit as usize);
        Self {
            missing: missing.map(|(name, _)| name).collect(),
            lock_limit: limit.filter(|_| !held.contains(CapabilitySet::IPC_LOCK)),
        }
    }
}

/// The addresses of every device.
pub fn addresses() -> Vec<IpAddr> {
    let addresses =
        Netlink::open(NETLINK_ROUTE, &[]).and_then(|mut netlink| topology::addresses(&mut netlink));
    addresses.unwrap_or_default().into_iter().map(|(_, ip)| ip).collect()
}

pub(crate) fn find(netlink: &mut Netlink, name: &str) -> Result<Link, Error> {
    Link::named(netlink, name).ok_or_else(|| {
        let links = Link::all(netlink).unwrap_or_default().into_iter();
        Error::NoSuchInterface {
            name: name.into(),
            available: links
                .filter(|link| link.mac.is_some())
                .map(|link| link.name)
                .take(16)
                .collect(),
        }
    })
}

/// The receive and transmit queues in use.
pub(crate) fn queues(link: &Link) -> (u32, u32) {
    let in_use = Ethtool::new(&link.name).and_then(|ethtool| ethtool.queues());
    let (rx, tx) = in_use.unwrap_or(link.queues);
    (rx.max(1), tx.max(1))
}

/// Asks the `netdev` family of generic netlink.
pub(crate) fn offers(ifindex: u32) -> Option<Offers> {
    const CONTROLLER: u16 = 16;
    const GET_FAMILY: [u8; GENERIC_HEADER] = [3, 1, 0, 0];
    const GET_DEVICE: [u8; GENERIC_HEADER] = [1, 1, 0, 0];
    const FAMILY_ID: u16 = 1;
    const FAMILY_NAME: u16 = 2;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const REDIRECT: u64 = 1 << 1;
    const ZERO_COPY: u64 = 1 << 3;

    let mut netlink = Netlink::open(NETLINK_GENERIC, &[]).ok()?;
    let family = netlink.get(CONTROLLER, &GET_FAMILY, &[(FAMILY_NAME, b"netdev\0")]).ok()?;
    let family = Attributes::after(GENERIC_HEADER, &family).u16(FAMILY_ID)?;
    let device = netlink.get(family, &GET_DEVICE, &[(IFINDEX, &ifindex.to_ne_bytes())]).ok()?;
    let features = Attributes::after(GENERIC_HEADER, &device).bytes(XDP_FEATURES)?;
    let features = u64::from_ne_bytes(features.try_into().ok()?);
    Some(Offers { native: features & REDIRECT != 0, zero_copy: features & ZERO_COPY != 0 })
}
