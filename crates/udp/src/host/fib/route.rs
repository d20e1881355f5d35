//! Reduces a route message to what the mirror keeps of it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;

use crate::host::netlink::{Attributes, u32_at};

/// The length of `rtmsg`.
pub(super) const HEADER: usize = 12;
const RTNH_F_ONLINK: u32 = 4;
const RTA_EXPIRES: u16 = 23;
const RTA_PAD: u16 = 24;

/// What tells the routes of one prefix apart, in the order that they are tried within a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    table: u32,
    /// A hash of the type of service and the source prefix. Its highest bit is clear.
    selector: u32,
    metric: u32,
}

impl Place {
    pub(super) const FIRST: Self = Self { table: 0, selector: 0, metric: 0 };
    /// Sorts after every route's.
    pub(super) const MARK: Self = Self { table: u32::MAX, selector: u32::MAX, metric: u32::MAX };
}

pub(super) struct RouteEntry {
    pub(super) prefix: IpNet,
    pub(super) place: Place,
    /// A hash of all else, even of attributes that we do not know.
    pub(super) signature: u64,
    pub(super) expires: bool,
}

impl RouteEntry {
    /// `None` unless it is a route of IPv4 or IPv6, and not a cached copy.
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let &[family, len, source_len, tos, table, protocol, scope, kind] =
            payload.first_chunk()?;
        let any: IpAddr = match i32::from(family) {
            libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
            libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let flags = u32_at(payload, 8)?;
        if flags & libc::RTM_F_CLONED != 0 {
            return None;
        }
        let attributes = Attributes::after(HEADER, payload);
        let mut hasher = DefaultHasher::new();
        (tos, source_len, attributes.bytes(libc::RTA_SRC)).hash(&mut hasher);
        let place = Place {
            table: attributes.u32(libc::RTA_TABLE).unwrap_or(table.into()),
            selector: hasher.finish() as u32 >> 1,
            metric: attributes.u32(libc::RTA_PRIORITY).unwrap_or(0),
        };
        (place.table, protocol, scope, kind, flags & RTNH_F_ONLINK).hash(&mut hasher);
        let mut expires = false;
        for (kind, value) in attributes.iter() {
            match kind {
                libc::RTA_DST | libc::RTA_PRIORITY | RTA_PAD => {}
                libc::RTA_CACHEINFO => expires |= u32_at(value, 8).is_some_and(|time| time != 0),
                RTA_EXPIRES => expires = true,
                _ => (kind, value).hash(&mut hasher),
            }
        }
        let prefix = IpNet::new(attributes.ip(libc::RTA_DST).unwrap_or(any), len).ok()?.trunc();
        Some(Self { prefix, place, signature: hasher.finish(), expires })
    }
}
