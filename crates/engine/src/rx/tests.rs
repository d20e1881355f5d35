//! Sharing rings between sockets.

use std::{collections::HashSet, sync::Arc};

use qxdp_umem::{Layout, SimulatedDevice};
use qxdp_wire::{Ecn, Flow, Template};

use super::*;
use crate::{
    Claim, Counters,
    testing::{self, Wakes, address},
};

struct Rig {
    ingress: Ingress,
    device: SimulatedDevice,
    counters: Arc<Counters>,
}

impl Rig {
    fn new() -> Self {
        let (mut shard, device, counters) =
            testing::shard(Layout::default(), ShardConfig::default());
        shard.ingress.set_receiving_shards(2);
        Self { ingress: shard.ingress, device, counters }
    }

    fn join(&mut self, socket: SocketId, claim: Claim) -> Arc<Wakes> {
        let (wakes, waker) = Wakes::new();
        let recipient = Recipient { socket, home: 0 };
        self.ingress.join(&SocketEntry::new(recipient, claim), &waker);
        wakes
    }

    fn bind(&mut self, socket: SocketId, local: &str) -> Arc<Wakes> {
        self.join(socket, Claim::new(address(local)))
    }

    fn arrive(&self, from_port: u16, to_port: u16, payload: &[u8]) {
        let flow = Flow::new(([192, 0, 2, 2], from_port).into(), ([192, 0, 2, 1], to_port).into());
        let mut frame = [0; 1500];
        let len = Template::new(&flow).unwrap().emit(&mut frame, payload, Ecn::NotEct).unwrap();
        assert!(self.device.receive(&frame[..len]));
    }

    /// The source ports of all that the socket can read.
    fn read(&mut self, socket: SocketId) -> Vec<u16> {
        let mut ports = Vec::new();
        while self
            .ingress
            .receive(socket, 8, &mut |datagram| ports.push(datagram.source.port()))
            .more
        {}
        ports
    }
}

#[test]
fn an_unread_socket_fills_only_its_own_inbox_and_its_mail_is_counted_at_close() {
    let mut rig = Rig::new();
    rig.bind(1, "0.0.0.0:1");
    rig.bind(2, "0.0.0.0:2");
    for _ in 0..5000 {
        rig.arrive(9, 2, &[0; 1024]);
        rig.arrive(8, 1, b"wanted");
        assert_eq!(rig.read(1), [8]);
    }
    assert_eq!(rig.counters.rx_dropped_inbox_full.get(), 5000 - 2048);
    rig.ingress.leave(2);
    assert_eq!(rig.counters.rx_dropped_no_socket.get(), 2048);
}

#[test]
fn what_is_on_a_queue_that_is_given_up_can_still_be_read() {
    let mut rig = Rig::new();
    rig.bind(1, "0.0.0.0:1");
    for port in 1..=3 {
        rig.arrive(port, 1, b"x");
    }
    assert_eq!(rig.ingress.remove_queues(0).len(), 1);
    assert_eq!(rig.read(1), [1, 2, 3]);
}

#[test]
fn the_inbox_wakes_its_reader_and_comes_before_the_ring() {
    let mut rig = Rig::new();
    let wakes = rig.bind(1, "[::]:1");
    rig.arrive(1, 1, b"");
    rig.ingress.drain_to_inboxes(32);
    rig.arrive(2, 1, b"");
    assert_eq!((wakes.take(), rig.read(1)), (1, vec![1, 2]));
}

#[test]
fn a_new_socket_does_not_get_its_predecessors_datagrams() {
    let mut rig = Rig::new();
    rig.bind(1, "0.0.0.0:1");
    rig.ingress.leave(1);
    rig.arrive(9, 1, b"late");
    rig.bind(2, "0.0.0.0:1");
    assert_eq!((rig.read(2), rig.counters.rx_dropped_no_socket.get()), (vec![], 1));
}

#[test]
fn the_most_specific_socket_gets_a_datagram_whoever_reads() {
    let bound = Claim::new(address("192.0.2.1:1"));
    let claims = [
        Claim { peer: Some(address("192.0.2.2:9")), ..bound },
        Claim { device: Some(7), ..bound },
        bound,
        Claim::new(address("0.0.0.0:1")),
        Claim::new(address("[::]:1")),
    ];
    let mut rig = Rig::new();
    rig.join(10, Claim { device: Some(8), ..bound });
    rig.join(11, Claim { peer: Some(address("192.0.2.2:8")), ..bound });
    rig.join(12, Claim { dual_stack: false, ..claims[4] });
    for (socket, claim) in (0..).zip(claims) {
        rig.join(socket, claim);
    }
    for socket in 0..5 {
        rig.arrive(9, 1, b"");
        assert_eq!((rig.read(12), rig.read(socket)), (vec![], vec![9]), "socket {socket}");
        rig.ingress.leave(socket);
    }
}

#[test]
fn a_reuse_port_group_is_split_by_flow_and_takes_over_from_a_member_that_leaves() {
    let mut rig = Rig::new();
    let claim = Claim { reuse_port: true, ..Claim::new(address("[::]:1")) };
    for socket in 0..4 {
        rig.join(socket, claim);
    }
    let round = |rig: &mut Rig, readers: [SocketId; 4]| {
        for port in 1..=400 {
            rig.arrive(port, 1, b"");
        }
        let mut flows = readers.map(|socket| (socket, rig.read(socket)));
        flows.sort();
        flows.map(|(_, ports)| ports)
    };
    let flows = round(&mut rig, [0, 1, 2, 3]);
    assert!(flows.iter().all(|ports| (60..140).contains(&ports.len())), "{flows:?}");
    assert_eq!(round(&mut rig, [3, 2, 1, 0]), flows);
    rig.ingress.withdraw(2);
    let flows = round(&mut rig, [0, 1, 2, 3]);
    assert!(flows[2].is_empty() && flows.concat().iter().collect::<HashSet<_>>().len() == 400);
}

#[test]
fn a_payload_can_name_another_worker_whose_datagram_goes_to_the_outbox() {
    let mut rig = Rig::new();
    let claim = Claim { reuse_port: true, ..Claim::new(address("[::]:1")) };
    for home in 0..2 {
        let steer = Box::new(|payload: &[u8]| payload.first().map(|&worker| usize::from(worker)));
        let recipient = Recipient { socket: home as SocketId, home };
        rig.ingress.join(
            &SocketEntry { steer: Some(steer), ..SocketEntry::new(recipient, claim) },
            Waker::noop(),
        );
    }
    for (port, payload) in [(1, &[0][..]), (2, &[1]), (3, &[200]), (4, &[])] {
        rig.arrive(port, 1, payload);
    }
    assert_eq!(rig.read(0), [1, 3, 4]);
    let mut handed = Vec::new();
    rig.ingress
        .take_outbox()
        .unwrap()
        .forward(|to, datagram, _| handed.push((to.home, datagram.source.port())));
    assert_eq!(handed, [(1, 2)]);
}

#[test]
fn a_frame_wakes_at_most_two_of_a_thousand_sockets() {
    let mut rig = Rig::new();
    let wakes: Vec<_> = (0..1000).map(|id| rig.bind(id, &format!("[::]:{}", id + 1))).collect();
    for port in [5, 5, 700, 9] {
        rig.arrive(1, port, b"");
        while rig.ingress.dispatch() {}
        assert_eq!(wakes[usize::from(port) - 1].take().min(1), 1);
        assert!(wakes.iter().map(|wakes| wakes.take()).sum::<usize>() <= 1);
        assert_eq!(rig.read(SocketId::from(port) - 1), [1]);
    }
}

#[test]
fn a_marked_frame_and_those_behind_it_wait_for_the_renewal() {
    let mut rig = Rig::new();
    rig.bind(1, "0.0.0.0:1");
    rig.arrive(1, 1, b"");
    let mut flow = Flow::new(address("192.0.2.2:2"), address("192.0.2.1:1"));
    flow.destination_mac[..2].copy_from_slice(&[crate::lease::entry::MARK, AFTER_RENEWAL]);
    flow.destination_mac[2..].copy_from_slice(&77u32.to_ne_bytes());
    let mut frame = [0; 42];
    Template::new(&flow).unwrap().emit(&mut frame, b"", Ecn::NotEct).unwrap();
    assert!(rig.device.receive(&frame));
    rig.arrive(3, 1, b"");

    let mut ports = Vec::new();
    for _ in 0..2 {
        assert!(rig.ingress.receive(1, 8, &mut |datagram| ports.push(datagram.source.port())).more);
    }
    assert_eq!((ports, rig.ingress.awaited_renewal(1)), (vec![1], Some(77)));
    rig.ingress.stop_waiting(1);
    assert_eq!(rig.read(1), [2, 3]);
}

#[test]
fn only_a_virtual_device_can_deliver_an_unfinished_checksum() {
    let flow = Flow::new(address("192.0.2.2:9"), address("192.0.2.1:1"));
    let mut frame = [0; 45];
    Template::new(&flow).unwrap().emit(&mut frame, b"abc", Ecn::NotEct).unwrap();
    let pseudo_header = [192, 0, 2, 1, 192, 0, 2, 2, 0, 17, 0, 11];
    frame[40..42]
        .copy_from_slice(&(!qxdp_wire::checksum::sum(&pseudo_header).finish()).to_be_bytes());
    for is_virtual in [false, true] {
        let mut rig = Rig::new();
        rig.ingress.queues[0].is_virtual = is_virtual;
        rig.bind(1, "0.0.0.0:1");
        assert!(rig.device.receive(&frame));
        assert_eq!(rig.read(1).len(), usize::from(is_virtual));
        assert_eq!(rig.counters.rx_dropped_checksum.get(), u64::from(!is_virtual));
    }
}
