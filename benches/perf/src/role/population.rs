//! The peers that the `gateway` role plays, and the routes that lead to them.

use std::net::Ipv6Addr;

use clap::{Args, value_parser};

/// The routes are consecutive prefixes of this length, from `FIRST_ROUTE`.
pub(crate) const PREFIX_LEN: u32 = 56;
const FIRST_ROUTE: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0x8000, 0, 0, 0, 0, 0);
/// The MAC address that the reflector's device must have.
pub(crate) const REFLECTOR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// No device has these MAC addresses, so the kernel drops replies once they have been counted.
pub(crate) const GATEWAYS: [Gateway; 2] = [
    Gateway { address: "2001:db8::a", mac: [2, 0, 0, 0, 0, 0xa] },
    Gateway { address: "2001:db8::b", mac: [2, 0, 0, 0, 0, 0xb] },
];

/// A MAC address as `ip` takes it.
pub(crate) fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

#[derive(Clone, Copy)]
pub(crate) struct Gateway {
    pub(crate) address: &'static str,
    pub(crate) mac: [u8; 6],
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Population {
    /// Source addresses, all in 2001:db8:8000::/33
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000_000))]
    pub(crate) peers: u32,
    /// The prefixes that the peers are dealt into
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1 << 23))]
    pub(crate) routes: u32,
    /// The gateways that the prefixes alternate between
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=2))]
    pub(crate) gateways: u32,
}

impl Population {
    /// The prefix of a route, and its gateway.
    pub(crate) fn route(&self, index: u32) -> (Ipv6Addr, Gateway) {
        let prefix = FIRST_ROUTE.to_bits() | u128::from(index) << (128 - PREFIX_LEN);
        (prefix.into(), GATEWAYS[(index % self.gateways) as usize])
    }

    /// The sender of a datagram. It is computed, since a table of a million would miss the cache.
    pub(super) fn peer(&self, serial: u64) -> (Ipv6Addr, Gateway) {
        let peer = scatter(serial, self.peers);
        let (prefix, gateway) = self.route(peer % self.routes);
        // An odd factor gives each peer a different value, which fills the bits after the prefix.
        let host = (u128::from(peer) + 1).wrapping_mul(0x9e_3779_b97f_4a7c_15f3);
        let address = prefix.to_bits() | (host & (u128::MAX >> PREFIX_LEN));
        (address.into(), gateway)
    }
}

/// Visits each of `0..count` once in `count` serial numbers, in long strides.
pub(super) fn scatter(serial: u64, count: u32) -> u32 {
    // A prime above any count has no factor in common with it.
    const PRIME: u64 = 2_654_435_761;
    (serial % u64::from(count) * PRIME % u64::from(count)) as u32
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_million_peers_differ_and_use_every_route_with_its_gateway() {
        let population = Population { peers: 1_000_000, routes: 130_000, gateways: 2 };
        let prefix = |address: Ipv6Addr| address.to_bits() >> (128 - PREFIX_LEN);
        let describe = |(address, gateway): (_, Gateway)| (prefix(address), gateway.mac);
        let peers = || (0..1_000_000).map(|serial| population.peer(serial));
        assert_eq!(peers().map(|peer| peer.0).collect::<HashSet<_>>().len(), 1_000_000);
        let routes: HashSet<_> =
            (0..130_000).map(|index| describe(population.route(index))).collect();
        assert!(routes == peers().map(describe).collect());
        assert!(
            peers().zip(peers().skip(1)).all(|(a, b)| prefix(a.0).abs_diff(prefix(b.0)) > 1000)
        );
    }
}
