//! The devices that the default routes leave by.

use std::io;

use super::{
    link::Link,
    netlink::{Attributes, Netlink, RouteHeader, u16_at, u32_at},
};

/// The length of `rtnexthop`, which starts with its own length, and where link has the device.
const NEXT_HOP_LEN: usize = 8;
const NEXT_HOP_DEVICE_AT: usize = 4;

/// Of every table and both families, in order of index. Tunnels and ports of a VRF are left out.
pub(crate) fn default_route_devices(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    let each = |found: &mut Vec<u32>, route: &[u8]| found.extend(parse(route));
    let indexes = netlink.dump(libc::RTM_GETROUTE, &[0; RouteHeader::LEN], each)?;
    let mut links = Link::all(netlink)?;
    links.retain(|link| {
        indexes.contains(&link.index) && link.mac.is_some() && link.controller.is_none()
    });
    links.sort_by_key(|link| link.index);
    Ok(links)
}

/// The device of each next hop, if link is a default route.
pub(super) fn parse(route: &[u8]) -> Vec<u32> {
    let is_default = RouteHeader::parse(route).is_some_and(|header| {
        [libc::AF_INET, libc::AF_INET6].contains(&header.family.into())
            && header.destination_len == 0
            && header.kind == libc::RTN_UNICAST
    });
    let mut devices = Vec::new();
    if !is_default {
        return devices;
    }
    let attributes = Attributes::after(RouteHeader::LEN, route);
    let mut hops = attributes.bytes(libc::RTA_MULTIPATH).unwrap_or_default();
    while let Some(len) = u16_at(hops, 0)
        && let Some(device) = u32_at(hops, NEXT_HOP_DEVICE_AT)
    {
        devices.push(device);
        let padded_len = usize::from(len).max(NEXT_HOP_LEN).next_multiple_of(4);
        hops = hops.get(padded_len..).unwrap_or_default();
    }
    devices.extend(attributes.u32(libc::RTA_OIF));
    devices
}
