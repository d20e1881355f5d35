//! The classes against a model of the kernel's lookup, and the parsers against noise.

use std::net::Ipv4Addr;

use qxdp_engine::widen;

use super::*;

const NEW: u16 = libc::RTM_NEWROUTE;
const DELETE: u16 = libc::RTM_DELROUTE;
const REPLACE: u16 = libc::NLM_F_REPLACE as u16;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Route {
    prefix: IpNet,
    table: u8,
    metric: u32,
    device: u32,
}

impl Route {
    fn new(prefix: &str, device: u32) -> Self {
        Self { prefix: prefix.parse().unwrap(), table: 254, metric: 0, device }
    }

    fn message(self) -> Vec<u8> {
        let (family, address) = crate::host::netlink::encode_ip(self.prefix.addr());
        let header = [family, self.prefix.prefix_len(), 0, 0, self.table, 3, 0, 1, 0, 0, 0, 0];
        let device = attribute(libc::RTA_OIF, &self.device.to_ne_bytes());
        let metric = attribute(libc::RTA_PRIORITY, &self.metric.to_ne_bytes());
        [header.into(), attribute(libc::RTA_DST, &address), metric, device].concat()
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn rules(attributes: &[Vec<u8>]) -> Rules {
    let mut rules = Rules::default();
    rules.add(&[vec![libc::AF_INET as u8, 24], vec![0; 10], attributes.concat()].concat());
    rules
}

fn class(fib: &Fib, address: &str) -> Class {
    fib.class_of(address.parse().unwrap())
}

/// The device of each table's longest prefix and lowest metric. The first of equals wins.
fn look_up(routes: &[Route], address: IpAddr) -> [Option<u32>; 2] {
    [9, 254].map(|table| {
        let matching =
            routes.iter().filter(|route| route.table == table && route.prefix.contains(&address));
        matching
            .min_by_key(|route| (255 - route.prefix.prefix_len(), route.metric))
            .map(|route| route.device)
    })
}

#[test]
fn addresses_in_one_class_are_routed_alike_whatever_the_events() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fib = Fib::default();
        // The top of each family's space, where a prefix has no address after it.
        let ipv4 = seed % 2 == 0;
        let mut routes = Vec::<Route>::new();
        let address = |low: u8| {
            if ipv4 {
                IpAddr::from([255, 255, 255, low])
            } else {
                IpAddr::from((u128::MAX << 8 | u128::from(low)).to_be_bytes())
            }
        };
        let mut answers = std::collections::HashMap::new();
        for _ in 0..40 {
            let len = if ipv4 { 32 } else { 128 } - random.u8(0..9);
            let route = Route {
                prefix: IpNet::new(address(random.u8(..)), len).unwrap().trunc(),
                table: *random.choice(&[9, 254]).unwrap(),
                metric: random.u32(0..2),
                device: random.u32(1..4),
            };
            let same_place = |other: &Route| Route { device: route.device, ..*other } == route;
            match (random.u8(0..10), routes.iter().position(same_place)) {
                _ if routes.contains(&route) => {}
                (0..=2, _) if !routes.is_empty() => {
                    let gone = routes.remove(random.usize(..routes.len()));
                    fib.apply(DELETE, 0, &gone.message());
                }
                (3, _) => {
                    routes.retain(|other| other.device != route.device);
                    fib.suspect_silent_removals();
                    answers.clear();
                }
                (4..=6, Some(index)) => {
                    routes[index] = route;
                    fib.apply(NEW, REPLACE, &route.message());
                }
                _ => {
                    routes.push(route);
                    fib.apply(NEW, 0, &route.message());
                }
            }
            // A change of route ages no answer, so the earlier ones must still hold.
            let classes = fib.classes().unwrap();
            for address in (0..=255).map(address) {
                let class = classes.of(widen(address));
                let answer = look_up(&routes, address);
                assert_eq!(*answers.entry(class).or_insert(answer), answer, "seed {seed}");
            }
            let sample = address(random.u8(..));
            assert_eq!(classes.of(widen(sample)), fib.class_of(sample), "seed {seed}");
        }
    }
}

#[test]
fn many_routes_by_two_gateways_make_two_classes() {
    let mut fib = Fib::default();
    fib.apply(NEW, 0, &Route::new("0.0.0.0/0", 1).message());
    let address = |index: u32| Ipv4Addr::from_bits(0xc612_0000 + index);
    for index in 0..10_000 {
        let route = Route::new(&format!("{}/32", address(index)), 1 + index % 2);
        fib.apply(NEW, 0, &Route { metric: index, ..route }.message());
    }
    let classes = fib.classes().unwrap();
    let seen = (0..20_000).map(|index| classes.of(address(index).to_ipv6_mapped()));
    assert_eq!(seen.collect::<std::collections::HashSet<_>>().len(), 2);
}

#[test]
fn routes_that_come_back_after_going_unannounced_share_a_class_again() {
    let mut fib = Fib::default();
    let prefixes = ["198.18.0.0/24", "198.18.1.0/24"];
    for prefix in prefixes {
        fib.apply(NEW, 0, &Route::new(prefix, 1).message());
    }
    fib.suspect_silent_removals();
    for prefix in prefixes {
        fib.apply(NEW, libc::NLM_F_EXCL as u16, &Route::new(prefix, 2).message());
    }
    assert_eq!(class(&fib, "198.18.0.1"), class(&fib, "198.18.1.1"));
}

#[test]
fn an_ipv6_route_is_forgotten_only_when_two_dumps_lack_it() {
    let mut fib = Fib::default();
    fib.apply(NEW, 0, &Route::new("2001:db8:1::/48", 1).message());
    for is_kept in [true, false] {
        fib = Fib::default().reconcile(Some(&fib));
        let has_own_class = class(&fib, "2001:db8:1::1") != class(&fib, "2001:db8:2::1");
        assert_eq!((has_own_class, fib.has_leftovers()), (is_kept, is_kept));
    }
}

#[test]
fn rules_policies_and_special_addresses_divide_classes() {
    let mut fib = Fib::default();
    for prefix in ["0.0.0.0/0", "198.18.0.0/15", "::/0"] {
        fib.apply(NEW, 0, &Route::new(prefix, 1).message());
    }
    let ports = attribute(24, &[53u16.to_ne_bytes(), 54u16.to_ne_bytes()].concat());
    fib.set_rules(
        rules(&[attribute(1, &[192, 0, 2, 0]), ports]),
        &["203.0.113.0/24".parse().unwrap()],
    );
    let ordinary = class(&fib, "198.51.100.1");
    assert!(ordinary.is_shared() && ordinary == class(&fib, "198.18.0.1"));
    for other in ["192.0.2.1", "203.0.113.1", "2001:db8::1"] {
        assert!(class(&fib, other).is_shared() && class(&fib, other) != ordinary, "{other}");
    }
    for special in
        ["0.0.0.1", "127.0.0.1", "224.0.0.1", "255.255.255.255", "::1", "fe80::1", "ff02::1"]
    {
        assert!(!class(&fib, special).is_shared(), "{special}");
    }
    let classes = fib.classes().unwrap();
    assert_eq!([52, 53, 54, 55].map(|port| classes.port_range(port)), [0, 1, 1, 2]);

    fib.set_rules(rules(&[attribute(14, &0u32.to_ne_bytes())]), &[]);
    assert_eq!(class(&fib, "192.0.2.1"), class(&fib, "198.51.100.1"));
    assert_ne!(class(&fib, "198.18.0.1"), class(&fib, "198.51.100.1"), "the default is suppressed");
    for unknown in [attribute(29, &0xff00u16.to_ne_bytes()), attribute(99, &[0; 4])] {
        fib.set_rules(rules(&[unknown]), &[]);
        assert!(!class(&fib, "198.51.100.1").is_shared());
    }
}

#[test]
fn no_damage_to_a_message_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut fib = Fib::default();
    for _ in 0..5000 {
        let prefix = random.choice(["198.18.0.0/15", "2001:db8::/32"]).unwrap();
        let mut message = Route::new(prefix, 1).message();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..message.len());
            message[at] = random.u8(..);
        }
        message.truncate(random.usize(..2 * message.len()));
        fib.apply(*random.choice(&[NEW, DELETE]).unwrap(), 0, &message);
        Rules::default().add(&message);
    }
    let classes = fib.classes().unwrap();
    let address = "198.18.0.1".parse().unwrap();
    assert_eq!(classes.of(widen(address)), fib.class_of(address));
}
