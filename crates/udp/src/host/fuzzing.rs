//! Gives the same bytes to every parser of the kernel's messages.

use std::net::SocketAddr;

use qxdp_engine::widen;

use super::{
    default_routes, exceptions,
    fib::{Fib, Rules},
    ipsec::{self, IpsecPolicies},
    link::Link,
    neighbours,
    netlink::messages,
    topology::parse_address,
};

/// Reads `bytes` as one payload of each kind, and as a run of netlink messages.
///
/// # Panics
///
/// If a parser does, or if the two ways of finding an address's class disagree.
#[cfg_attr(not(feature = "fuzzing"), allow(unreachable_pub))]
pub fn parse_as_every_message(bytes: &[u8]) {
    let mut fib = Fib::default();
    let mut rules = Rules::default();
    let mut policies = IpsecPolicies::default();
    let kinds = [
        libc::RTM_NEWROUTE,
        ipsec::NEW_POLICY,
        ipsec::DELETE_POLICY,
        ipsec::POLICY_EXPIRED,
        ipsec::FLUSH_POLICIES,
        ipsec::GET_DEFAULT,
    ];
    let whole = kinds.map(|kind| (kind, 0, bytes));
    let framed = messages(bytes).map(|message| (message.kind, message.flags, message.payload));
    for (kind, flags, payload) in whole.into_iter().chain(framed) {
        fib.apply(kind, flags, payload);
        rules.add(payload);
        policies.apply(kind, payload);
        _ = (Link::parse(payload), parse_address(payload), neighbours::parse(payload));
        _ = default_routes::parse(payload);
    }
    crate::host::policy::parse_as_rules(bytes);
    assert_ne!(crate::sys::Details::parse(bytes).segment_size, Some(0));
    _ = [true, false].map(|ipv4| exceptions::peer_of(bytes, ipv4));

    fib.set_rules(rules, &policies.destinations().collect::<Vec<_>>());
    for local in [([192, 0, 2, 1], 1).into(), ([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1], 1).into()] {
        let ip = SocketAddr::ip(&local);
        _ = (
            policies.cover_inbound(qxdp_wire::Protocol::Udp, local, None),
            policies.cover_outbound(qxdp_wire::Protocol::Udp, local, ip, None, Some(0)),
        );
        assert_eq!(fib.classes().map(|classes| classes.of(widen(ip))), Some(fib.class_of(ip)));
    }
}

#[test]
fn no_noise_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        // Small numbers make lengths, families and attribute types that parse.
        let byte = |_| random.choice([0, 0, 0, 0, 1, 2, 4, 8, 10, 20, 24, 32, 255]).unwrap();
        parse_as_every_message(&(0..300).map(byte).collect::<Vec<u8>>());
    }
}
