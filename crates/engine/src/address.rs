//! One form of address for both families.

use std::net::{IpAddr, Ipv6Addr};

/// Maps IPv4 into IPv6.
#[inline]
pub fn widen(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}
