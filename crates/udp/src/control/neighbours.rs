//! Next hops, mirrored from the kernel's neighbour table.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::netlink::{Attributes, Netlink, encode_ip, u16_at, u32_at};

const HEADER: usize = 12;
const VALID: u64 = 1 << 63;
const STALE: u64 = 1 << 62;

/// One next hop's MAC address and state, shared by every path through it.
#[derive(Debug, Default)]
pub(crate) struct Neighbour(AtomicU64);

impl Neighbour {
    /// The address to send to, or `None` if this transmit should go through the kernel.
    ///
    /// The kernel sees none of our traffic, so it lets the entry go stale. One transmit through
    /// the kernel then makes it probe the neighbour, which needs no capability.
    #[inline]
    pub(crate) fn mac_for_sending(&self) -> Option<[u8; 6]> {
        let state = self.0.load(Relaxed);
        if state & STALE != 0 {
            self.0.fetch_and(!STALE, Relaxed);
            return None;
        }
        let [mac @ .., _, _] = state.to_le_bytes();
        (state & VALID != 0).then_some(mac)
    }

    pub(crate) fn set(&self, mac: Option<[u8; 6]>, stale: bool) {
        let flags = if stale { VALID | STALE } else { VALID };
        let pack =
            |[a, b, c, d, e, f]: [u8; 6]| u64::from_le_bytes([a, b, c, d, e, f, 0, 0]) | flags;
        self.0.store(mac.map_or(0, pack), Relaxed);
    }

    fn set_from(&self, message: &[u8]) {
        let state = u16_at(message, 8).unwrap_or(libc::NUD_NONE);
        let unresolved =
            state == libc::NUD_NONE || state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0;
        let mac = Attributes::after(HEADER, message).bytes(libc::NDA_LLADDR);
        let mac = mac.filter(|_| !unresolved).and_then(|mac| mac.try_into().ok());
        self.set(mac, state & libc::NUD_STALE != 0);
    }

    fn query(&self, netlink: &mut Netlink, (ifindex, ip): (u32, IpAddr)) {
        let (family, address) = encode_ip(ip);
        let header = [[family, 0, 0, 0], ifindex.to_ne_bytes(), [0; 4]].concat();
        let reply = netlink.get(libc::RTM_GETNEIGH, &header, &[(libc::NDA_DST, &address)]);
        self.set_from(&reply.unwrap_or_default());
    }
}

/// The neighbours that cached paths use, by device and address.
#[derive(Default)]
pub(crate) struct Neighbours(HashMap<(u32, IpAddr), Arc<Neighbour>>);

impl Neighbours {
    pub(crate) fn follow(&mut self, netlink: &mut Netlink, key: (u32, IpAddr)) -> Arc<Neighbour> {
        let neighbour = self.0.entry(key).or_insert_with(|| {
            let neighbour = Arc::<Neighbour>::default();
            neighbour.query(netlink, key);
            neighbour
        });
        neighbour.clone()
    }

    pub(crate) fn apply(&self, kind: u16, message: &[u8]) {
        let key = u32_at(message, 4).zip(Attributes::after(HEADER, message).ip(libc::NDA_DST));
        let proxy = message.get(10).is_some_and(|flags| flags & libc::NTF_PROXY != 0);
        match key.filter(|_| !proxy).and_then(|key| self.0.get(&key)) {
            Some(neighbour) if kind == libc::RTM_NEWNEIGH => neighbour.set_from(message),
            Some(neighbour) => neighbour.set(None, false),
            None => {}
        }
    }

    pub(crate) fn query_all(&self, netlink: &mut Netlink) {
        for (&key, neighbour) in &self.0 {
            neighbour.query(netlink, key);
        }
    }

    pub(crate) fn forget_unused(&mut self) {
        self.0.retain(|_, neighbour| Arc::strong_count(neighbour) > 1);
    }
}
