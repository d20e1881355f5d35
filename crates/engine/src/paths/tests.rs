//! Which answer serves which flow.

use super::*;
use crate::{
    testing::{FRESH, GATEWAY, route},
    time::SECOND,
};

const PEERS: u32 = 0xc612_0000;

fn classes(upper: Class) -> Option<Arc<Classes>> {
    let mut classes = Classes { port_ranges: vec![1000], ..Classes::default() };
    classes.v4.push(0, Class::new(1, true));
    classes.v4.push(PEERS + (1 << 16), upper);
    Some(Arc::new(classes))
}

fn key(peer: u32, port: u16) -> FlowKey {
    let destination = std::net::Ipv4Addr::from_bits(PEERS + peer).to_ipv6_mapped();
    FlowKey { destination, source: Ipv6Addr::UNSPECIFIED, socket: 0, revision: 0, scope: 0, port }
}

/// The hop limit of the flow's route, and what was asked.
fn look(paths: &mut Paths, key: FlowKey, kernel_arrival: Nanos) -> (Option<u8>, Followup) {
    let mut followup = Followup::default();
    let mut frame = [0; 64];
    let hops = paths.find(&key, kernel_arrival, &mut followup, SECOND).map(|path| {
        path.template.emit(&mut frame, &[], Default::default()).unwrap();
        let datagram = qxdp_wire::Datagram::parse(&frame, qxdp_wire::Verify::All).unwrap();
        assert_eq!(datagram.destination, (key.destination.to_canonical(), key.port).into());
        frame[22]
    });
    (hops, followup)
}

/// The lower class has an answer, with a hop limit of 9.
fn warm() -> Paths {
    let mut paths = Paths::new(1, &Arc::default());
    paths.set_classes(classes(Class::new(2, true)));
    paths.set_translations_read(SECOND);
    paths.update_neighbours(&[(GATEWAY, FRESH)]);
    let (hops, followup) = look(&mut paths, key(0, 1), 0);
    assert_eq!(hops, None);
    paths.answer(&followup.class.unwrap(), Some(route(9)), SECOND);
    paths
}

#[test]
fn one_answer_serves_a_whole_class_while_other_routes_change() {
    let mut paths = warm();
    for peer in 1..1 << 16 {
        if peer % 1000 == 0 {
            paths.set_classes(classes(Class::new(peer.into(), true)));
        }
        let (hops, followup) = look(&mut paths, key(peer, 1 + peer as u16 % 999), 0);
        assert!(hops == Some(9) && followup.is_empty());
    }
}

#[test]
fn a_flow_that_the_kernel_could_tell_apart_does_not_get_the_shared_answer() {
    let mut paths = warm();
    paths.update_exceptions(&[(key(5, 1).destination, true)]);
    for (key, kernel_arrival, why) in [
        (key(1 << 16, 1), 0, "another class"),
        (key(1, 1000), 0, "another range of ports"),
        (FlowKey { revision: 1, ..key(1, 1) }, 0, "other options"),
        (FlowKey { socket: 1, ..key(1, 1) }, 0, "another socket"),
        (FlowKey { source: Ipv6Addr::LOCALHOST, ..key(1, 1) }, 0, "another source"),
        (key(5, 1), 0, "a path MTU of its own"),
        (key(6, 1), SECOND, "it may be translated"),
    ] {
        let (hops, followup) = look(&mut paths, key, kernel_arrival);
        assert_eq!(hops, None, "{why}");
        paths.answer(&followup.flow.unwrap(), Some(route(3)), SECOND);
        assert_eq!(look(&mut paths, key, kernel_arrival).0, Some(3), "{why}");
    }
    paths.void();
    assert_eq!(look(&mut paths, key(1, 1), 0).0, None);
}

#[test]
fn each_icmp_message_about_a_peer_has_its_flows_looked_up_again() {
    let mut paths = warm();
    let flow = key(1 << 16, 1);
    for now in (0..3).map(|turn| SECOND + turn * SECOND / 5) {
        let mut followup = Followup::default();
        assert!(paths.find(&flow, 0, &mut followup, now).is_none());
        paths.answer(&followup.flow.unwrap(), Some(route(3)), now);
        assert!(paths.find(&flow, 0, &mut followup, now).is_some());
        paths.update_exceptions(&[(flow.destination, true)]);
    }
}

#[test]
fn a_stale_neighbour_is_probed_until_the_kernel_has_taken_a_datagram() {
    let mut paths = warm();
    paths.update_neighbours(&[(GATEWAY, Some(Neighbour { mac: [2; 6], stale: true }))]);
    assert_eq!(look(&mut paths, key(1, 1), 0).0, Some(9), "a first reply stays fast");
    for _ in 0..3 {
        let (hops, followup) = look(&mut paths, key(1, 1), 0);
        assert_eq!((hops, followup.probe), (None, Some(GATEWAY)));
    }
    paths.probed(GATEWAY);
    assert_eq!(look(&mut paths, key(1, 1), 0).0, Some(9));
    paths.update_neighbours(&[(GATEWAY, None)]);
    assert_eq!(look(&mut paths, key(1, 1), 0).0, None);
}
