//! The same seeded frames go to a kernel socket and to ours, which must deliver the same.

use std::net::SocketAddr;

use fastrand::Rng;
use qxdp_lab::Lab;
use qxdp_udp::{Ecn, Interface, XdpMode};

use crate::{
    frames::{IP, Injector, extend_header, put, reseal},
    rig::{V4, V6, bind, kernel_socket, patiently},
};

const ROUNDS: u64 = 100;
const FRAMES: usize = 40;

type Delivered = Vec<(SocketAddr, Vec<u8>)>;

#[tokio::test]
#[ignore = "needs root"]
async fn ordinary_and_odd_frames_are_delivered_as_by_the_kernel() {
    let lab = Lab::pair();
    let mut injector = Injector::new(&lab);
    let oracle = kernel_socket(&lab.server, "[::]:7000");
    let expected = play(&mut injector, async |buffer| oracle.recv_from(buffer).await).await;
    drop(oracle);
    let total: usize = expected.iter().map(Vec::len).sum();
    assert!((1000..3500).contains(&total), "the mix is one-sided: {total} delivered");

    for mode in [XdpMode::Native, XdpMode::Generic] {
        let nic = lab.server.within(|| Interface::builder("eth0").mode(mode).open()).unwrap();
        let socket = bind(&lab.server, &nic, "[::]:7000");
        let delivered = play(&mut injector, async |buffer| socket.recv_from(buffer).await).await;
        for (seed, (ours, theirs)) in delivered.iter().zip(&expected).enumerate() {
            let only = |these: &Delivered, those: &Delivered| -> Vec<_> {
                these
                    .iter()
                    .filter(|item| !those.contains(item))
                    .map(|(source, bytes)| (*source, bytes.len()))
                    .collect()
            };
            assert!(
                ours == theirs,
                "{mode}, seed {seed}: only ours {:?}, only the kernel's {:?}",
                only(ours, theirs),
                only(theirs, ours)
            );
        }
        let stats = nic.stats();
        assert!(stats.rx_xdp_packets > 1000 && stats.rx_kernel_packets > 200, "{stats:?}");
        assert!(stats.rx_dropped_checksum > 0 && stats.rx_dropped_malformed > 0, "{stats:?}");
    }
}

async fn play(
    injector: &mut Injector,
    receive: impl AsyncFn(&mut [u8]) -> std::io::Result<(usize, SocketAddr)>,
) -> Vec<Delivered> {
    let mut rounds = Vec::new();
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        for _ in 0..FRAMES {
            for frame in generate(injector, &mut rng) {
                injector.send(&frame);
            }
        }
        // One marker for each path, since they are not ordered against each other.
        let mut marker = injector.frame("192.0.2.2:9".parse().unwrap(), V4, b"marker", Ecn::NotEct);
        injector.send(&marker);
        extend_header(&mut marker);
        injector.send(&marker);

        let mut delivered = Vec::new();
        let mut markers = 0;
        let mut buffer = [0; 4096];
        while markers < 2 {
            let (len, source) = patiently(receive(&mut buffer)).await.unwrap();
            match &buffer[..len] {
                b"marker" => markers += 1,
                payload => delivered.push((source, payload.to_vec())),
            }
        }
        delivered.sort();
        rounds.push(delivered);
    }
    rounds
}

/// One datagram. Its source port names the oddity, which helps when a run differs.
fn generate(injector: &Injector, rng: &mut Rng) -> Vec<Vec<u8>> {
    let v4 = rng.bool();
    let oddity = rng.u16(0..26);
    let pick = |rng: &mut Rng, v4s: &[&str], v6s: &[&str]| {
        rng.choice(if v4 { v4s } else { v6s }).unwrap().parse().unwrap()
    };
    let mut source = SocketAddr::new(
        pick(rng, &["192.0.2.2", "203.0.113.9"], &["2001:db8::2", "fe80::2"]),
        1000 + oddity,
    );
    let mut destination = if v4 { V4 } else { V6 };
    match oddity {
        0 => source.set_ip(pick(
            rng,
            &[
                "0.0.0.0",
                "0.1.2.3",
                "127.0.0.1",
                "224.0.0.1",
                "240.0.0.1",
                "255.255.255.255",
                "192.0.2.1",
                "192.0.2.255",
            ],
            &["::", "::1", "ff02::1", "::ffff:192.0.2.2", "2001:db8::1"],
        )),
        1 => destination.set_ip(pick(
            rng,
            &["192.0.2.3", "192.0.2.255", "127.0.0.1", "224.0.0.9"],
            &["2001:db8::3", "::1", "ff02::1", "::ffff:192.0.2.1"],
        )),
        2 => destination.set_port(7001),
        3 => source.set_port(0),
        _ => {}
    }
    let len = if rng.bool() { rng.usize(0..20) } else { rng.usize(0..1440) };
    let payload: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
    let mut frame = injector.frame(source, destination, &payload, Ecn::from_bits(rng.u8(..)));
    let (udp, ip_len) = if v4 { (IP + 20, IP + 2) } else { (IP + 40, IP + 4) };
    let nudge = |frame: &mut [u8], at: usize, rng: &mut Rng| {
        put(
            frame,
            at,
            u16::from_be_bytes([frame[at], frame[at + 1]]).wrapping_add_signed(rng.i16(-12..12)),
        );
    };
    match oddity {
        4 => frame.resize(frame.len().max(60) + rng.usize(0..8), 0xee),
        5 => frame.truncate(rng.usize(IP + 20..frame.len())),
        6 => put(&mut frame, udp + 6, 0),
        7 => *rng.choice(&mut frame[udp + 6..]).unwrap() ^= 1 << rng.u8(0..8),
        8 => nudge(&mut frame, ip_len, rng),
        9 => {
            nudge(&mut frame, udp + 4, rng);
            put(&mut frame, udp + 6, 0);
        }
        10 => extend_header(&mut frame),
        11 => frame[rng.usize(0..6)] ^= 4,
        12 => frame[..6].fill(0xff),
        13 => {
            let tag = [0x81, 0, 0x20, rng.u8(0..2)];
            frame.splice(12..12, tag);
            return vec![frame];
        }
        14 if v4 && len > 16 => return fragments(&frame, rng),
        15 | 16 => {
            *rng.choice(&mut frame[12..udp]).unwrap() ^= 1 << rng.u8(0..8);
            return vec![frame];
        }
        17 => frame[IP + if v4 { 8 } else { 7 }] = 0,
        18 => frame[IP] = rng.u8(..),
        19 => put(&mut frame, udp + 4, 0),
        20 => put(&mut frame, ip_len, 0),
        _ => {}
    }
    if v4 && oddity != 10 {
        reseal(&mut frame);
    }
    vec![frame]
}

fn fragments(frame: &[u8], rng: &mut Rng) -> Vec<Vec<u8>> {
    let (header, body) = frame.split_at(IP + 20);
    let id = rng.u16(..);
    let fragment = |(part, flags): (&[u8], u16)| {
        let mut fragment = [header, part].concat();
        put(&mut fragment, IP + 2, 20 + part.len() as u16);
        put(&mut fragment, IP + 4, id);
        put(&mut fragment, IP + 6, flags);
        reseal(&mut fragment);
        fragment
    };
    [(&body[16..], 2), (&body[..16], 0x2000)].map(fragment).into()
}
