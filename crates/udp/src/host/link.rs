//! A network device, as netlink describes it.

use std::io;

use super::netlink::{Attributes, Netlink, u16_at, u32_at};

/// The length of `ifinfomsg`, and where it has its fields.
const LINK_MESSAGE_HEADER: usize = 16;
const IFI_TYPE_AT: usize = 2;
const IFI_INDEX_AT: usize = 4;
pub(super) const IFI_FLAGS_AT: usize = 8;
/// The longest alternative name, without its NUL.
const MAX_NAME_LEN: usize = 127;

const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_SKB: u8 = 2;
const IFLA_XDP_PROG_ID: u16 = 4;
const IFLA_PARENT_DEV_NAME: u16 = 56;
const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_AD_INFO: u16 = 23;
const IFLA_BOND_AD_INFO_AGGREGATOR: u16 = 1;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const IFLA_BOND_SLAVE_AD_AGGREGATOR_ID: u16 = 6;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    /// The type of a virtual device, such as `veth` or `bond`.
    pub(crate) kind: String,
    /// `None` unless the device is Ethernet.
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) mtu: u32,
    /// Set up, whether or not it has a carrier.
    pub(crate) up: bool,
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
    /// `xdp_program` runs in generic mode.
    pub(crate) xdp_generic: bool,
    /// The hardware that the device belongs to, such as a PCI address.
    pub(crate) hardware: Option<String>,
    /// The mode of a bond.
    pub(crate) bond_mode: Option<u8>,
    /// The device is a port of a bond, which sees its carrier and does not hold it in reserve.
    pub(crate) in_service: bool,
    /// Under 802.3ad, the aggregator of a port, or the one that a bond uses.
    pub(crate) aggregator: Option<u16>,
}

impl Link {
    pub(crate) fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let each = |links: &mut Vec<Self>, payload: &[u8]| links.extend(Self::parse(payload));
        netlink.dump(libc::RTM_GETLINK, &[0; LINK_MESSAGE_HEADER], each)
    }

    /// Finds a device by its name, or by one of its alternative names.
    pub(crate) fn named(netlink: &mut Netlink, name: &str) -> Option<Self> {
        if name.len() > MAX_NAME_LEN || name.contains('\0') {
            return None;
        }
        let name = [name.as_bytes(), &[0]].concat();
        let attributes = [(libc::IFLA_ALT_IFNAME, &name[..])];
        Self::parse(&netlink.get(libc::RTM_GETLINK, &[0; LINK_MESSAGE_HEADER], &attributes).ok()?)
    }

    pub(super) fn vlan_parent(&self) -> Option<u32> {
        self.vlan.map(|(parent, _)| parent)
    }

    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let flags = u32_at(payload, IFI_FLAGS_AT)? as i32;
        let running = libc::IFF_UP | libc::IFF_LOWER_UP;
        let ethernet = u16_at(payload, IFI_TYPE_AT)? == libc::ARPHRD_ETHER;
        let attributes = Attributes::after(LINK_MESSAGE_HEADER, payload);
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
        let data = info.nested(libc::IFLA_INFO_DATA);
        let tagged = kind == "vlan"
            && data.bytes(IFLA_VLAN_PROTOCOL) == Some(&(libc::ETH_P_8021Q as u16).to_be_bytes())
            // Such a parent is in another namespace, where its index means something else.
            && attributes.bytes(libc::IFLA_LINK_NETNSID).is_none();
        let mac = attributes.bytes(libc::IFLA_ADDRESS).filter(|_| ethernet);
        let xdp = attributes.nested(libc::IFLA_XDP);
        let in_bond = info.text(libc::IFLA_INFO_SLAVE_KIND).is_some_and(|kind| kind == "bond");
        let as_port = in_bond.then(|| info.nested(libc::IFLA_INFO_SLAVE_DATA));
        let as_bond = (kind == "bond").then_some(data);
        let chosen = as_bond
            .and_then(|bond| bond.nested(IFLA_BOND_AD_INFO).u16(IFLA_BOND_AD_INFO_AGGREGATOR));
        // Zero means `BOND_STATE_ACTIVE` in the first, and `BOND_LINK_UP` in the second.
        let states = [IFLA_BOND_SLAVE_STATE, IFLA_BOND_SLAVE_MII_STATUS];
        let count = |kind| attributes.u32(kind).unwrap_or(1);
        Some(Self {
            index: u32_at(payload, IFI_INDEX_AT)?,
            name: attributes.text(libc::IFLA_IFNAME)?,
            kind,
            mac: mac.and_then(|mac| mac.try_into().ok()),
            mtu: attributes.u32(libc::IFLA_MTU)?,
            up: flags & libc::IFF_UP != 0,
            running: flags & running == running,
            loopback: flags & libc::IFF_LOOPBACK != 0,
            controller: attributes.u32(libc::IFLA_MASTER),
            vlan: attributes.u32(libc::IFLA_LINK).zip(data.u16(IFLA_VLAN_ID)).filter(|_| tagged),
            queues: (count(libc::IFLA_NUM_RX_QUEUES), count(libc::IFLA_NUM_TX_QUEUES)),
            xdp_program: xdp.u32(IFLA_XDP_PROG_ID),
            xdp_generic: xdp.bytes(IFLA_XDP_ATTACHED) == Some(&[XDP_ATTACHED_SKB]),
            hardware: attributes.text(IFLA_PARENT_DEV_NAME),
            bond_mode: as_bond.and_then(|bond| bond.bytes(IFLA_BOND_MODE)?.first().copied()),
            in_service: as_port
                .is_some_and(|port| states.iter().all(|&state| port.bytes(state) == Some(&[0]))),
            aggregator: as_port
                .and_then(|port| port.u16(IFLA_BOND_SLAVE_AD_AGGREGATOR_ID))
                .or(chosen),
        })
    }
}
