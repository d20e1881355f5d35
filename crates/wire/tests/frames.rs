//! Frames that we build and parse, held against etherparse.

use std::net::{IpAddr, SocketAddr};

use etherparse::{NetHeaders, PacketHeaders, TransportHeader};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use qxdp_wire::{Datagram, Ecn, Flow, ParseError, Protocol, Template, Verify, checksum};

fn flows() -> impl Strategy<Value = Flow> {
    let addresses = prop_oneof![
        any::<[[u8; 4]; 2]>().prop_map(|pair| pair.map(IpAddr::from)),
        any::<[[u8; 16]; 2]>().prop_map(|pair| pair.map(IpAddr::from)),
    ];
    let rest = any::<([u16; 2], [[u8; 6]; 2], u8)>();
    let vlan = proptest::option::of(1..4095u16);
    (addresses, rest, vlan, 0..64u8).prop_map(|(ips, (ports, macs, hop_limit), vlan, dscp)| {
        let end = |i: usize| SocketAddr::new(ips[i], ports[i]);
        let mut flow = Flow::new(end(0), end(1));
        [flow.source_mac, flow.destination_mac] = macs;
        flow.vlan = vlan;
        flow.hop_limit = hop_limit;
        flow.dscp = dscp;
        flow
    })
}

/// All zeroes and all ones are the two spellings of zero in a one's complement sum.
fn destinations() -> impl Strategy<Value = SocketAddr> {
    let octets = prop_oneof![4 => any::<[u8; 16]>(), 1 => Just([0; 16]), 1 => Just([0xff; 16])];
    let port = prop_oneof![4 => any::<u16>(), 1 => Just(0), 1 => Just(u16::MAX)];
    (any::<bool>(), octets, port).prop_map(|(ipv4, octets, port)| {
        if ipv4 {
            SocketAddr::from((*octets.first_chunk::<4>().unwrap(), port))
        } else {
            SocketAddr::from((octets, port))
        }
    })
}

fn build(flow: &Flow, payload: &[u8], ecn: Ecn) -> Vec<u8> {
    let mut frame = vec![0xa5; 2048];
    let len = Template::new(flow).unwrap().emit(&mut frame, payload, ecn);
    frame.truncate(len.unwrap());
    frame
}

fn v4() -> Flow {
    Flow::new("192.0.2.1:1".parse().unwrap(), "192.0.2.2:2".parse().unwrap())
}

fn v6() -> Flow {
    Flow::new("[2001:db8::1]:1".parse().unwrap(), "[2001:db8::2]:2".parse().unwrap())
}

fn checksum_field(frame: &mut [u8], payload_len: usize) -> &mut [u8] {
    let end = frame.len() - payload_len;
    &mut frame[end - 2..end]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(768),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn etherparse_reads_what_we_emit(flow in flows(), payload in vec(any::<u8>(), 0..1500), bits in 0..4u8) {
        let ecn = Ecn::from_bits(bits);
        let frame = build(&flow, &payload, ecn);
        let theirs = PacketHeaders::from_ethernet_slice(&frame).unwrap();
        let Some(TransportHeader::Udp(udp)) = &theirs.transport else { panic!("not UDP") };
        let (expected, class, hop_limit) = match theirs.net.as_ref().unwrap() {
            NetHeaders::Ipv4(ip, _) => {
                assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                let class = ip.dscp.value() << 2 | ip.ecn.value();
                (udp.calc_checksum_ipv4(ip, &payload), class, ip.time_to_live)
            }
            NetHeaders::Ipv6(ip, _) => (udp.calc_checksum_ipv6(ip, &payload), ip.traffic_class, ip.hop_limit),
            NetHeaders::Arp(_) => panic!("not IP"),
        };
        assert_eq!(udp.checksum, expected.unwrap());
        assert_eq!((class, hop_limit), (flow.dscp << 2 | bits, flow.hop_limit));
        assert_eq!(theirs.vlan_ids().first().map(|id| id.value()), flow.vlan);
        assert_eq!(frame[..12], [flow.destination_mac, flow.source_mac].concat());
        assert_eq!(theirs.payload.slice(), payload);

        let ours = Datagram::parse(&frame, Verify::All).unwrap();
        assert_eq!(ours, Datagram::new(flow.source, flow.destination, ecn, &payload));

        let mut in_place = vec![0xa5; frame.len()];
        let fill = |body: &mut [u8]| body.copy_from_slice(&payload);
        Template::new(&flow).unwrap().emit_with(&mut in_place, payload.len(), ecn, fill).unwrap();
        assert_eq!(in_place, frame);
    }

    #[test]
    fn a_tcp_segment_gets_the_checksum_that_etherparse_expects(mut flow in flows(), data in vec(any::<u8>(), 0..1400)) {
        flow.protocol = Protocol::Tcp;
        let header = etherparse::TcpHeader::new(flow.source.port(), flow.destination.port(), 7, 9);
        let mut frame = build(&flow, &[&header.to_bytes()[..], &data].concat(), Ecn::NotEct);
        let theirs = PacketHeaders::from_ethernet_slice(&frame).unwrap();
        let Some(TransportHeader::Tcp(tcp)) = &theirs.transport else { panic!("not TCP") };
        let expected = match theirs.net.as_ref().unwrap() {
            NetHeaders::Ipv4(ip, _) => tcp.calc_checksum_ipv4(ip, &data),
            NetHeaders::Ipv6(ip, _) => tcp.calc_checksum_ipv6(ip, &data),
            NetHeaders::Arp(_) => panic!("not IP"),
        };
        assert_eq!(tcp.checksum, expected.unwrap());

        let ours = Datagram::parse_tcp(&frame, Verify::All).unwrap();
        assert_eq!((ours.source, ours.destination, &ours.payload[20..]), (flow.source, flow.destination, &data[..]));
        assert_eq!(Datagram::from_tcp(flow.source.ip(), flow.destination.ip(), ours.payload), Ok(ours));
        assert_eq!(Datagram::parse(&frame, Verify::All), Err(ParseError::Unsupported));
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(Datagram::parse_tcp(&frame, Verify::All), Err(ParseError::Checksum));
    }

    #[test]
    fn a_device_that_finishes_an_offloaded_frame_gets_ours(mut flow in flows(), is_tcp: bool, mut payload in vec(any::<u8>(), 20..1400)) {
        flow.protocol = if is_tcp { Protocol::Tcp } else { Protocol::Udp };
        payload[16..18].fill(0);
        let expected = build(&flow, &payload, Ecn::Ect0);
        let template = Template::new(&flow).unwrap().offloaded();
        let (start, offset) = template.checksum_position();
        let mut frame = vec![0; expected.len()];
        template.emit(&mut frame, &payload, Ecn::Ect0).unwrap();
        let sum = checksum::sum(&frame[start..]).finish();
        frame[start + offset..][..2].copy_from_slice(&sum.to_be_bytes());
        assert_eq!(frame, expected);
    }

    #[test]
    fn a_readdressed_template_emits_what_a_fresh_one_does(
        mut flow in flows(),
        checksum in any::<bool>(),
        destinations in vec(destinations(), 1..12),
        payload in vec(any::<u8>(), 0..64),
        bits in 0..4u8,
    ) {
        flow.checksum = checksum;
        let ecn = Ecn::from_bits(bits);
        let mut template = Template::new(&flow).unwrap();
        for destination in destinations {
            let same_family = destination.is_ipv4() == flow.source.is_ipv4();
            assert_eq!(template.set_destination(destination), same_family);
            if same_family {
                flow.destination = destination;
            }
            let mut frame = [0xa5; 256];
            let len = template.emit(&mut frame, &payload, ecn).unwrap();
            assert_eq!(frame[..len], build(&flow, &payload, ecn));
        }
    }

    #[test]
    fn a_cut_frame_is_refused(flow in flows(), payload in vec(any::<u8>(), 0..64)) {
        let frame = build(&flow, &payload, Ecn::NotEct);
        for len in 0..frame.len() {
            assert_eq!(Datagram::parse(&frame[..len], Verify::All), Err(ParseError::Malformed));
        }
    }
}

#[test]
fn a_checksum_of_zero_is_sent_as_all_ones() {
    for flow in [v4(), v6()] {
        let cancelling = checksum_field(&mut build(&flow, &[0, 0], Ecn::NotEct), 2).to_vec();
        let mut frame = build(&flow, &cancelling, Ecn::NotEct);
        assert_eq!(checksum_field(&mut frame, 2), [0xff, 0xff]);
        assert!(Datagram::parse(&frame, Verify::All).is_ok());
    }
}

#[test]
fn only_ipv4_may_go_without_a_checksum() {
    for (mut flow, optional) in [(v4(), true), (v6(), false)] {
        flow.checksum = false;
        let mut frame = build(&flow, b"x", Ecn::NotEct);
        assert_eq!(checksum_field(&mut frame, 1) == [0, 0], optional);
        checksum_field(&mut frame, 1).fill(0);
        for verify in [Verify::All, Verify::Headers] {
            assert_eq!(Datagram::parse(&frame, verify).is_ok(), optional);
        }
    }
}

#[test]
fn a_damaged_payload_passes_only_when_unverified() {
    let mut frame = build(&v4(), b"abc", Ecn::NotEct);
    *frame.last_mut().unwrap() ^= 1;
    assert_eq!(Datagram::parse(&frame, Verify::All), Err(ParseError::Checksum));
    assert!(Datagram::parse(&frame, Verify::Headers).is_ok());
}

#[test]
fn an_unfinished_checksum_is_accepted_only_where_the_caller_expects_one() {
    let mut frame = build(&v4(), b"abc", Ecn::NotEct);
    let pseudo_header = [192, 0, 2, 1, 192, 0, 2, 2, 0, 17, 0, 11];
    let unfinished = (!checksum::sum(&pseudo_header).finish()).to_be_bytes();
    checksum_field(&mut frame, 3).copy_from_slice(&unfinished);
    assert_eq!(Datagram::parse(&frame, Verify::Finished).unwrap().payload, b"abc");
    assert_eq!(Datagram::parse(&frame, Verify::All), Err(ParseError::Checksum));
}

#[test]
fn padding_is_not_payload() {
    for payload in [&b""[..], b"x"] {
        let mut frame = build(&v4(), payload, Ecn::NotEct);
        frame.resize(60, 0xee);
        assert_eq!(Datagram::parse(&frame, Verify::All).unwrap().payload, payload);
    }
}

#[test]
fn stale_bytes_never_reach_the_payload() {
    let mut frame = [0xa5; 100];
    let template = Template::new(&v4()).unwrap();
    let len = template.emit_with(&mut frame, 8, Ecn::NotEct, |_| {}).unwrap();
    assert_eq!(Datagram::parse(&frame[..len], Verify::All).unwrap().payload, [0; 8]);
}

#[test]
fn what_cannot_be_a_frame_is_refused() {
    assert!(Template::new(&Flow::new(v4().source, v6().destination)).is_none());
    let template = Template::new(&v4()).unwrap();
    assert_eq!(template.emit(&mut [0; 42], b"x", Ecn::NotEct), None);
    let mut huge = vec![0; 70_000];
    assert_eq!(template.emit(&mut huge, &[0; 65_508], Ecn::NotEct), None);
    assert_eq!(template.emit(&mut huge, &[0; 65_507], Ecn::NotEct), Some(65_549));
}
