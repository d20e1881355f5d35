//! The `netdev` family of generic netlink: a driver's XDP features, and its NAPI instances.

use netlink_sys::protocols::NETLINK_GENERIC;

use super::{
    netlink::{Attributes, Netlink, with_attributes},
    version::kernel_version,
};

/// The length of `genlmsghdr`, which has a command, a version and two bytes of padding.
const HEADER: usize = 4;

/// The XDP features that a driver advertises.
#[derive(Clone, Copy, Debug)]
pub struct Offers {
    /// XDP in the driver.
    pub native: bool,
    /// AF_XDP in zero-copy.
    pub zero_copy: bool,
    /// Packets in several buffers.
    pub frags: bool,
    /// The most frames that a packet may take in zero-copy.
    pub zero_copy_chain: u32,
    /// Checksums on request in zero-copy.
    pub tx_checksum: bool,
}

/// Whether a NIC's interrupts can be suspended while its queues are polled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Suspension {
    /// Every queue has the settings.
    Ready,
    /// The NAPI instances with these IDs lack one of the three settings.
    Unset(Vec<u32>),
    /// No setting would help, for this reason.
    Impossible(&'static str),
}

impl Suspension {
    pub(super) const NO_NAPI: Self =
        Self::Impossible("the driver does not say which NAPI instance serves each queue");
    /// 6.13 has the setting, but its shortest epoll wait sleeps, and that of some 6.14 kernels hangs.
    const OLD_KERNEL: Self = Self::Impossible("polling with suspended interrupts needs Linux 6.15");

    /// Reads the settings for the receive queues that are `wanted`.
    pub(crate) fn read(
        netdev: Option<&mut Netdev>,
        ifindex: u32,
        wanted: impl Fn(u32) -> bool,
    ) -> Self {
        let netdev = netdev.filter(|_| kernel_version() >= (6, 15));
        netdev.and_then(|netdev| netdev.suspension(ifindex, wanted)).unwrap_or(Self::OLD_KERNEL)
    }
}

pub(crate) struct Netdev {
    netlink: Netlink,
    family: u16,
}

impl Netdev {
    /// `None` before Linux 6.3.
    pub(crate) fn open() -> Option<Self> {
        const CONTROLLER: u16 = 16;
        const GET_FAMILY: [u8; HEADER] = [3, 1, 0, 0];
        const FAMILY_ID: u16 = 1;
        const FAMILY_NAME: u16 = 2;

        let mut netlink = Netlink::open(NETLINK_GENERIC, &[]).ok()?;
        let family = netlink.get(CONTROLLER, &GET_FAMILY, &[(FAMILY_NAME, b"netdev\0")]).ok()?;
        Some(Self { netlink, family: Attributes::after(HEADER, &family).u16(FAMILY_ID)? })
    }

    pub(crate) fn offers(&mut self, ifindex: u32) -> Option<Offers> {
        const GET_DEVICE: [u8; HEADER] = [1, 1, 0, 0];
        const IFINDEX: u16 = 1;
        const XDP_FEATURES: u16 = 3;
        const ZERO_COPY_MAX_SEGMENTS: u16 = 4;
        const XSK_FEATURES: u16 = 6;
        const REDIRECT: u64 = 1 << 1;
        const ZERO_COPY: u64 = 1 << 3;
        const RX_SG: u64 = 1 << 5;
        const TX_CHECKSUM: u64 = 1 << 1;

        let request = [(IFINDEX, &ifindex.to_ne_bytes()[..])];
        let device = self.netlink.get(self.family, &GET_DEVICE, &request).ok()?;
        let device = Attributes::after(HEADER, &device);
        let flags = |kind| Some(u64::from_ne_bytes(device.bytes(kind)?.try_into().ok()?));
        let features = flags(XDP_FEATURES)?;
        Some(Offers {
            native: features & REDIRECT != 0,
            zero_copy: features & ZERO_COPY != 0,
            frags: features & RX_SG != 0,
            zero_copy_chain: device.u32(ZERO_COPY_MAX_SEGMENTS).unwrap_or(1),
            tx_checksum: flags(XSK_FEATURES).unwrap_or(0) & TX_CHECKSUM != 0,
        })
    }

    /// `None` if the kernel lacks a command or a setting.
    fn suspension(&mut self, ifindex: u32, wanted: impl Fn(u32) -> bool) -> Option<Suspension> {
        const GET_QUEUE: u8 = 10;
        const QUEUE_ID: u16 = 1;
        const QUEUE_IFINDEX: u16 = 2;
        const QUEUE_TYPE: u16 = 3;
        const QUEUE_NAPI: u16 = 4;
        const RECEIVE: u32 = 0;
        const GET_NAPI: u8 = 11;
        const NAPI_IFINDEX: u16 = 1;
        const NAPI_ID: u16 = 2;
        const NAPI_DEFER_HARD_IRQS: u16 = 5;
        const NAPI_GRO_FLUSH_TIMEOUT: u16 = 6;
        const NAPI_IRQ_SUSPEND_TIMEOUT: u16 = 7;
        const SETTINGS: [u16; 3] =
            [NAPI_DEFER_HARD_IRQS, NAPI_GRO_FLUSH_TIMEOUT, NAPI_IRQ_SUSPEND_TIMEOUT];

        let queues = self.dump(GET_QUEUE, QUEUE_IFINDEX, ifindex)?;
        let queues = queues.iter().map(|queue| Attributes::after(HEADER, queue)).filter(|queue| {
            queue.u32(QUEUE_TYPE) == Some(RECEIVE) && queue.u32(QUEUE_ID).is_some_and(&wanted)
        });
        let ids: Vec<_> = match queues.map(|queue| queue.u32(QUEUE_NAPI)).collect() {
            Some(ids) => ids,
            None => return Some(Suspension::NO_NAPI),
        };
        if ids.is_empty() {
            return Some(Suspension::Impossible("the device is down"));
        }
        let mut unset = Vec::new();
        for napi in self.dump(GET_NAPI, NAPI_IFINDEX, ifindex)? {
            let napi = Attributes::after(HEADER, &napi);
            let is_zero = |kind| Some(napi.bytes(kind)?.iter().all(|&byte| byte == 0));
            let zeroes: Vec<_> = SETTINGS.into_iter().map(is_zero).collect::<Option<_>>()?;
            unset.extend(napi.u32(NAPI_ID).filter(|id| ids.contains(id) && zeroes.contains(&true)));
        }
        unset.sort_unstable();
        Some(if unset.is_empty() { Suspension::Ready } else { Suspension::Unset(unset) })
    }

    /// The replies to a dump of one device's objects. `attribute` is the one that names it.
    fn dump(&mut self, command: u8, attribute: u16, ifindex: u32) -> Option<Vec<Vec<u8>>> {
        let request = with_attributes(&[command, 1, 0, 0], &[(attribute, &ifindex.to_ne_bytes())]);
        let each = |all: &mut Vec<_>, reply: &[u8]| all.push(reply.to_vec());
        self.netlink.dump(self.family, &request, each).ok()
    }
}
