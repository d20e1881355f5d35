//! The XDP program's verdicts, through the kernel's `test_run`.

use qxdp_engine::{Gate as _, LeaseTimer, MILLISECOND};
use qxdp_lab::Lab;
use qxdp_umem::{Bind, Layout, Queue, Socket};
use qxdp_wire::{Ecn, Flow, Protocol, Template};

use super::{
    layout::{Admission, Binding, FlowId},
    *,
};
use crate::{rules::Rules, sys};

const DROP: u32 = 1;
const PASS: u32 = 2;
const REDIRECT: u32 = 4;
/// `test_run` makes packets arrive by the loopback device.
const LOOPBACK: u32 = 1;
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

/// The program with port 7 bound on 192.0.2.1, 2001:db8::1, and 192.0.2.1 in VLAN 5, and with
/// TCP port 80 on the first two.
struct Rig {
    program: Program,
    loaded: OwnedFd,
    filter: KernelFilter,
    leases: Leases,
    connected: ConnectedFlows,
    verdicts: Verdicts,
    _queue: (Queue, Socket),
    _lab: Lab,
}

impl Rig {
    fn new() -> Self {
        Self::with(|admission| admission)
    }

    fn with(change: impl Fn(Admission) -> Admission) -> Self {
        let lab = Lab::pair();
        let queue =
            lab.server.within(|| Queue::open(&Bind::new("eth0", 0), Layout::default())).unwrap();
        let maps = SharedMaps::new().unwrap();
        let program = Program::new(&maps, 1).unwrap();
        let loaded = program.load(&Slots::new(0, false).unwrap()).unwrap();
        program.sockets().unwrap().set(0, &queue.1).unwrap();
        program.gate(0).set_limit(u64::MAX);
        let entry = |(ip, port, vlan): (&str, u16, u16)| {
            let common = Admission::new(LOOPBACK, [qxdp_lab::SERVER_V4].into_iter());
            let admission = change(common.for_device(LOOPBACK, MAC, 1500, vlan == 0));
            (Binding::new(ip.parse().unwrap(), port, vlan), admission)
        };
        let bound =
            [("192.0.2.1", 7, 0), ("2001:db8::1", 7, 0), ("192.0.2.1", 7, 5), ("192.0.2.1", 0, 0)];
        let tcp = [("192.0.2.1", 80, 0), ("2001:db8::1", 80, 0)].map(entry);
        let tcp = tcp.map(|(binding, admission)| (binding.of(Protocol::Tcp), admission));
        program
            .bindings()
            .unwrap()
            .replace(&[0, 7, 80], &bound.into_iter().map(entry).chain(tcp).collect());
        let filter = maps.filter().unwrap();
        let leases = maps.leases(Instant::now()).unwrap();
        let verdicts = maps.verdicts().unwrap();
        let connected = maps.connected_flows().unwrap();
        Self { program, loaded, filter, leases, connected, verdicts, _queue: queue, _lab: lab }
    }

    fn run(&self, frame: &[u8]) -> u32 {
        sys::test_run(self.loaded.as_fd(), frame, &[]).unwrap()
    }

    fn from(&self, source: &str) -> u32 {
        let destination = if source.contains(':') { "[2001:db8::1]:7" } else { "192.0.2.1:7" };
        self.run(&frame(source, destination, None, 10))
    }
}

fn frame(source: &str, destination: &str, vlan: Option<u16>, len: usize) -> Vec<u8> {
    let source = std::net::SocketAddr::new(source.parse().unwrap(), 9);
    let mut flow = Flow::new(source, destination.parse().unwrap());
    flow.destination_mac = MAC;
    flow.vlan = vlan;
    let mut frame = vec![0; 2048];
    let len = Template::new(&flow).unwrap().emit_with(&mut frame, len, Ecn::NotEct, |_| {});
    frame[..len.unwrap()].to_vec()
}

#[test]
#[ignore = "needs root"]
fn only_udp_for_a_bound_address_and_port_is_steered() {
    let rig = Rig::new();
    for (source, destination, vlan, len, verdict) in [
        ("192.0.2.2", "192.0.2.1:7", None, 0, REDIRECT),
        ("192.0.2.2", "192.0.2.1:7", None, 1472, REDIRECT),
        ("192.0.2.2", "192.0.2.1:7", Some(5), 1472, REDIRECT),
        ("2001:db8::2", "[2001:db8::1]:7", None, 1452, REDIRECT),
        // This source has the same `address_bit` as the local address.
        ("192.0.2.65", "192.0.2.1:7", None, 10, REDIRECT),
        ("192.0.2.2", "192.0.2.1:7", None, 1473, PASS),
        ("192.0.2.2", "192.0.2.1:7", Some(6), 10, PASS),
        ("192.0.2.2", "192.0.2.1:8", None, 10, PASS),
        ("192.0.2.2", "192.0.2.1:0", None, 10, PASS),
        ("192.0.2.2", "192.0.2.3:7", None, 10, PASS),
        ("2001:db8::2", "[2001:db8::3]:7", None, 10, PASS),
        ("2001:db8::2", "[::ffff:192.0.2.1]:7", None, 10, PASS),
    ] {
        assert_eq!(
            rig.run(&frame(source, destination, vlan, len)),
            verdict,
            "{destination} {vlan:?} {len}"
        );
    }
    for martian in ["0.0.0.0", "127.0.0.1", "224.0.0.1", "192.0.2.1", "::", "::1", "ff02::1"] {
        assert_eq!(rig.from(martian), PASS, "{martian}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_tcp_port_is_steered_apart_from_the_udp_port_of_that_number() {
    let rig = Rig::new();
    for (source, host, protocol_at) in
        [("192.0.2.2", "192.0.2.1", 23), ("2001:db8::2", "[2001:db8::1]", 20)]
    {
        for (protocol, port, verdict) in
            [(6, 80, REDIRECT), (17, 80, PASS), (6, 7, PASS), (132, 80, PASS)]
        {
            let mut frame = frame(source, &format!("{host}:{port}"), None, 12);
            frame[protocol_at] = protocol;
            assert_eq!(rig.run(&frame), verdict, "{host}:{port} by {protocol}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn everything_unusual_is_passed_to_the_kernel() {
    let rig = Rig::new();
    let v4 = frame("192.0.2.2", "192.0.2.1:7", None, 10);
    let v6 = frame("2001:db8::2", "[2001:db8::1]:7", None, 10);
    for (what, frame, offset, value) in [
        ("another host's MAC", &v4, 5, 2),
        ("ARP", &v4, 13, 0x06),
        ("IP options", &v4, 14, 0x46),
        ("a first fragment", &v4, 20, 0x20),
        ("a later fragment", &v4, 21, 0x01),
        ("TCP", &v4, 23, 6),
        ("ICMP", &v4, 23, 1),
        ("an extension header", &v6, 20, 60),
        ("ICMPv6", &v6, 20, 58),
    ] {
        let mut frame = frame.clone();
        frame[offset] = value;
        assert_eq!(rig.run(&frame), PASS, "{what}");
    }
    for len in 14..42 {
        assert_eq!(rig.run(&v4[..len]), PASS, "cut to {len}");
    }
    for len in 14..62 {
        assert_eq!(rig.run(&v6[..len]), PASS, "IPv6 cut to {len}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_filter_agrees_with_user_space_and_guards_only_our_port() {
    let mut rig = Rig::new();
    let mut rules = Rules::default();
    for (net, allow) in [
        ("198.51.100.0/24", false),
        ("198.51.100.128/25", true),
        ("198.51.100.200/32", false),
        ("::/0", false),
        ("2001:db8:1::/48", true),
    ] {
        if allow { rules.allow(net) } else { rules.deny(net) }.unwrap();
    }
    rig.filter.replace(&rules).unwrap();
    for source in [
        "198.51.100.1",
        "198.51.100.129",
        "198.51.100.200",
        "203.0.113.1",
        "2001:db8::2",
        "2001:db8:1::2",
    ] {
        let expected = if rules.admits(source.parse().unwrap()) { REDIRECT } else { DROP };
        assert_eq!(rig.from(source), expected, "{source}");
    }
    assert_eq!(rig.run(&frame("198.51.100.1", "192.0.2.1:8", None, 10)), PASS);

    let mut rules = Rules::default();
    rules.source_rate(1).unwrap();
    rig.filter.replace(&rules).unwrap();
    assert_eq!(rig.filter.rules.keys().count(), 0);
    let admitted = |source| (0..20).filter(|_| rig.from(source) == REDIRECT).count();
    let sources = ["198.51.100.1", "198.51.100.2", "2001:db8::2", "2001:db8::3", "2001:db8:0:1::2"];
    assert_eq!(sources.map(admitted), [10, 10, 10, 0, 10]);

    let verdicts = [layout::ALLOWED, layout::DENIED, layout::RATE_LIMITED];
    assert_eq!(verdicts.map(|verdict| rig.verdicts.total(verdict)), [2, 3, 60]);
}

#[test]
#[ignore = "needs root"]
fn a_closed_gate_drops_our_packets_and_no_others() {
    let rig = Rig::new();
    rig.program.gate(0).set_limit(2);
    assert_eq!([(); 3].map(|()| rig.from("192.0.2.2")), [REDIRECT, REDIRECT, DROP]);
    assert_eq!(rig.run(&frame("192.0.2.2", "192.0.2.1:8", None, 10)), PASS);
    assert_eq!((rig.program.gate(0).redirected(), rig.verdicts.total(layout::RING_FULL)), (2, 1));
}

#[test]
#[ignore = "needs root"]
fn the_gate_counts_every_frame_of_a_chain_and_lets_none_through_in_part() {
    let rig = Rig::new();
    let gate = rig.program.gate(0);
    gate.set_frame_bytes(500);
    gate.set_limit(8);
    for (vlan, len, verdict, redirected) in [
        (None, 500, REDIRECT, 1),
        (None, 501, REDIRECT, 3),
        (Some(5), 1001, REDIRECT, 6),
        (None, 1500, DROP, 6),
        (Some(5), 1000, REDIRECT, 8),
        (None, 60, DROP, 8),
    ] {
        let headers = if vlan.is_some() { 46 } else { 42 };
        let outcome = rig.run(&frame("192.0.2.2", "192.0.2.1:7", vlan, len - headers));
        assert_eq!((outcome, gate.redirected()), (verdict, redirected), "{len}");
    }
    assert_eq!(rig.verdicts.total(layout::RING_FULL), 2);
}

#[test]
#[ignore = "needs root"]
fn a_packet_of_another_device_is_counted_and_passed() {
    let rig = Rig::with(|admission| Admission { ifindex: LOOPBACK + 1, ..admission });
    assert_eq!((rig.from("192.0.2.2"), rig.verdicts.total(layout::OTHER_DEVICE)), (PASS, 1));
}

#[test]
#[ignore = "needs root"]
fn a_leased_port_steers_a_flow_only_after_the_kernel_has_delivered_it_and_not_for_long() {
    let rig = Rig::with(|admission| Admission { conditions: layout::NEEDS_LEASE, ..admission });
    let mut timer = LeaseTimer::default();
    let mut set_time = |time| rig.leases.set_clock(timer.clock(time * MILLISECOND));
    for (step, (local, peer)) in
        [("192.0.2.1:7", "192.0.2.2"), ("[2001:db8::1]:7", "2001:db8::2")].into_iter().enumerate()
    {
        let start = 10_000 * (step as u64 + 1);
        let grant = |protocol, device| {
            let peer = std::net::SocketAddr::new(peer.parse().unwrap(), 9);
            rig.leases.grant(0, protocol, local.parse().unwrap(), peer, device, None)
        };
        set_time(start);
        assert!(!grant(Protocol::Udp, LOOPBACK), "the program has not seen the flow");
        assert_eq!([rig.from(peer), rig.from(peer)], [PASS, PASS]);
        assert!(!grant(Protocol::Udp, LOOPBACK + 1) && !grant(Protocol::Tcp, LOOPBACK));
        assert_eq!(rig.from(peer), PASS);
        assert!(grant(Protocol::Udp, LOOPBACK));
        assert_eq!([rig.from(peer), rig.from("192.0.2.3")], [REDIRECT, PASS]);

        set_time(start + 1700);
        assert_eq!([(); 3].map(|()| rig.from(peer)), [PASS, REDIRECT, REDIRECT]);
        set_time(start + 1900);
        assert_eq!(rig.from(peer), PASS, "the kernel has not delivered the renewal");
    }
}

#[test]
#[ignore = "needs root"]
fn a_port_of_connected_sockets_steers_only_their_flows() {
    let mut rig =
        Rig::with(|admission| Admission { conditions: layout::ONLY_CONNECTED, ..admission });
    let flow =
        FlowId::new(Protocol::Udp, "192.0.2.1:7".parse().unwrap(), "192.0.2.2:9".parse().unwrap());
    rig.connected.replace(&[7], &[(flow, 0)].into());
    assert_eq!([rig.from("192.0.2.2"), rig.from("192.0.2.3")], [REDIRECT, PASS]);
    rig.connected.replace(&[7], &[].into());
    assert_eq!(rig.from("192.0.2.2"), PASS);
}

/// Only a recent kernel lets a test choose where the first buffer ends.
mod in_a_guest {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn headers_in_a_second_buffer_are_read() {
        let rig = Rig::new();
        // `xdp_md`, with `data_end` just past the Ethernet header.
        let context = [0u32, 14, 0, 0, 0, 0].map(u32::to_ne_bytes).concat();
        for (source, destination, verdict) in [
            ("192.0.2.2", "192.0.2.1:7", REDIRECT),
            ("2001:db8::2", "[2001:db8::1]:7", REDIRECT),
            ("192.0.2.2", "192.0.2.1:8", PASS),
        ] {
            let frame = frame(source, destination, None, 1000);
            let outcome = sys::test_run(rig.loaded.as_fd(), &frame, &context).unwrap();
            assert_eq!(outcome, verdict, "{destination}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn replacing_one_port_leaves_the_others_and_a_full_map_says_so() {
    let maps = Maps::default().with(&[("CONNECTED", Some(2))]).unwrap();
    let mut flows = SharedMaps(maps.clone()).connected_flows().unwrap();
    let kernels: aya::maps::HashMap<MapData, FlowId, u8> = maps.typed("CONNECTED").unwrap();
    let flow = |port| FlowId::new(Protocol::Udp, ([1; 4], port).into(), ([2; 4], 9).into());
    let held = || [1, 2, 3].map(|port| kernels.get(&flow(port), 0).is_ok());
    let fits = [1, 2, 3].map(|port| flows.replace(&[port], &[(flow(port), 0)].into()));
    assert_eq!((fits, held()), ([true, true, false], [true, true, false]));
    assert!(flows.replace(&[1, 3], &[(flow(3), 0)].into()));
    assert_eq!(held(), [false, true, true]);
    flows.clear();
    assert_eq!(held(), [false; 3]);
}
