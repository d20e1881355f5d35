//! The devices that the default routes leave by.

use std::io;

use super::{
    link::Link,
    netlink::{Attributes, Netlink, u16_at, u32_at},
};

/// The length of `rtmsg`.
const HEADER: usize = 12;
/// The length of `rtnexthop`.
const NEXT_HOP: usize = 8;

/// Of every table and both families, in order of index. Tunnels and ports of a VRF are left out.
pub(crate) fn devices(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    let each = |found: &mut Vec<u32>, route: &[u8]| found.extend(parse(route));
    let indexes = netlink.dump(libc::RTM_GETROUTE, &[0; HEADER], each)?;
    let mut links = Link::all(netlink)?;
    links.retain(|it| indexes.contains(&it.index) && it.mac.is_some() && it.controller.is_none());
    links.sort_by_key(|link| link.index);
    Ok(links)
}

/// The device of each next hop, if it is a default route.
pub(super) fn parse(route: &[u8]) -> Vec<u32> {
    let Some(&[family, 0, .., libc::RTN_UNICAST]) = route.first_chunk::<8>() else {
        return Vec::new();
    };
    if ![libc::AF_INET, libc::AF_INET6].contains(&family.into()) {
        return Vec::new();
    }
    let attributes = Attributes::after(HEADER, route);
    let mut hops = attributes.bytes(libc::RTA_MULTIPATH).unwrap_or_default();
    let several = std::iter::from_fn(|| {
        let (len, device) = (usize::from(u16_at(hops, 0)?), u32_at(hops, 4)?);
        hops = hops.get(len.max(NEXT_HOP).next_multiple_of(4)..).unwrap_or_default();
        Some(device)
    });
    several.chain(attributes.u32(libc::RTA_OIF)).collect()
}
