//! Reduces a route message to what the mirror keeps of it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;

use crate::host::netlink::{Attributes, RouteHeader, u32_at};

/// Where `rta_cacheinfo` has the time until the route expires.
const EXPIRES_AT: usize = 8;
const RTNH_F_ONLINK: u32 = 4;
const RTA_EXPIRES: u16 = 23;
const RTA_PAD: u16 = 24;

/// What tells the routes of one prefix apart, in the order that they are tried within a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    table: u32,
    /// A hash of the type of service and the source prefix. Its highest bit is clear.
    selector: u32,
    metric: u32,
}

impl Rank {
    pub(super) const FIRST: Self = Self { table: 0, selector: 0, metric: 0 };
    /// Sorts after every route's.
    pub(super) const MARK: Self = Self { table: u32::MAX, selector: u32::MAX, metric: u32::MAX };
}

pub(super) struct RouteEntry {
    pub(super) prefix: IpNet,
    pub(super) rank: Rank,
    /// A hash of all else, even of attributes that we do not know.
    pub(super) signature: u64,
    pub(super) expires: bool,
}

impl RouteEntry {
    /// `None` unless it is a route of IPv4 or IPv6, and not a cached copy.
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let RouteHeader {
            family,
            destination_len,
            source_len,
            tos,
            table,
            protocol,
            scope,
            kind,
            flags,
        } = RouteHeader::parse(payload)?;
        let any: IpAddr = match i32::from(family) {
            libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
            libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        if flags & libc::RTM_F_CLONED != 0 {
            return None;
        }
        let attributes = Attributes::after(RouteHeader::LEN, payload);
        let mut hasher = DefaultHasher::new();
        (tos, source_len, attributes.bytes(libc::RTA_SRC)).hash(&mut hasher);
        let rank = Rank {
            table: attributes.u32(libc::RTA_TABLE).unwrap_or(table.into()),
            selector: hasher.finish() as u32 >> 1,
            metric: attributes.u32(libc::RTA_PRIORITY).unwrap_or(0),
        };
        (rank.table, protocol, scope, kind, flags & RTNH_F_ONLINK).hash(&mut hasher);
        let mut expires = false;
        for (kind, value) in attributes.iter() {
            match kind {
                libc::RTA_DST | libc::RTA_PRIORITY | RTA_PAD => {}
                libc::RTA_CACHEINFO => {
                    expires |= u32_at(value, EXPIRES_AT).is_some_and(|time| time != 0)
                }
                RTA_EXPIRES => expires = true,
                _ => (kind, value).hash(&mut hasher),
            }
        }
        let destination = attributes.ip(libc::RTA_DST).unwrap_or(any);
        let prefix = IpNet::new(destination, destination_len).ok()?.trunc();
        Some(Self { prefix, rank, signature: hasher.finish(), expires })
    }
}
