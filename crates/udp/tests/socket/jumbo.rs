//! Datagrams that take a chain of frames, on a link with an MTU of 9,000.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use qxdp_lab::{Lab, random_bytes};
use qxdp_udp::{Builder, Transmit, XdpMode};

use crate::rig::{Rig, Route, V4, V6, echo, patiently, until};

/// `None` before Linux 6.6, which has no chains.
fn rig(configure: impl FnOnce(Builder) -> Builder) -> Option<Rig> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    (version[..] >= [6, 6][..]).then(|| {
        let lab = Lab::pair();
        for host in [&lab.server, &lab.client] {
            host.run("ip link set eth0 mtu 9000");
        }
        Rig::with(lab, configure)
    })
}

fn longest_payload(address: SocketAddr) -> usize {
    9000 - if address.is_ipv4() { 28 } else { 48 }
}

async fn from_us(rig: &Rig) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    let len = patiently(rig.peer.recv(&mut buffer)).await.unwrap();
    buffer[..len].into()
}

#[tokio::test]
#[ignore = "needs root"]
async fn every_size_up_to_the_mtu_takes_af_xdp_both_ways() {
    let contents = random_bytes(9000, 1);
    for (frame_size, step) in [(4096, 1), (2048, 7)] {
        let Some(rig) = rig(|builder| builder.frame_size(frame_size)) else { return };
        assert_eq!(rig.nic.mtu(), Some(9000));
        for address in [V4, V6] {
            rig.warm(address).await;
            let before = rig.nic.stats();
            for len in (0..=longest_payload(address)).rev().step_by(step) {
                echo(&rig.socket, &rig.peer, address, &contents[9000 - len..]).await;
            }
            let after = rig.nic.stats();
            assert_eq!(after.rx_kernel_packets, before.rx_kernel_packets);
            // Now and then one goes through the kernel, to keep its neighbour entry fresh.
            assert!(after.tx_kernel_packets - before.tx_kernel_packets < 10, "{after:?}");
            let too_long = vec![7; longest_payload(address) + 1];
            assert_eq!(rig.echo(address, &too_long).await.1, Route::KERNEL);
        }
        let stats = rig.nic.stats();
        let faults = [stats.rx_dropped_undelivered, stats.ring_tx_invalid, stats.frames_lost];
        assert_eq!(faults, [0; 3], "{stats:?}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_calls_in_place_and_the_tap_see_a_chain_as_one_slice() {
    let tapped = Arc::new(Mutex::new(Vec::new()));
    let frames = tapped.clone();
    let tap = move |_, frame: &[u8]| frames.lock().unwrap().push(frame.to_vec());
    let Some(rig) = rig(|builder| builder.tap(tap)) else { return };
    let peer = rig.warm(V4).await;
    let payload = random_bytes(8972, 2);
    let before = rig.nic.stats();
    tapped.lock().unwrap().clear();

    rig.peer.send_to(&payload, V4).await.unwrap();
    let lent = rig.socket.recv_in_place(8, |datagram| assert!(datagram.payload == payload));
    assert_eq!(patiently(lent).await.unwrap(), 1);
    let fill = |_, bytes: &mut [u8]| {
        assert!(bytes.iter().all(|&byte| byte == 0));
        bytes.copy_from_slice(&payload);
    };
    rig.socket.send_in_place(peer, 3, payload.len(), fill).await.unwrap();
    for _ in 0..3 {
        assert!(from_us(&rig).await == payload);
    }

    let after = rig.nic.stats();
    assert_eq!(after.rx_xdp_packets - before.rx_xdp_packets, 1);
    assert_eq!(after.tx_xdp_packets - before.tx_xdp_packets, 3);
    let tapped = tapped.lock().unwrap();
    assert!(tapped.len() == 4 && tapped.iter().all(|frame| frame[42..] == payload));
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_longest_transmit_leaves_by_any_ring_and_under_a_rate_cap() {
    let configurations: [fn(Builder) -> Builder; 3] = [
        |builder| builder,
        |builder| builder.tx_ring(4).memory_budget(2 << 20),
        |builder| builder.max_rate(100_000_000),
    ];
    let contents = random_bytes(63 * 8972 + 100, 3);
    for configure in configurations {
        let Some(rig) = rig(configure) else { return };
        let mut transmit = Transmit::new(rig.warm(V4).await, &contents);
        transmit.segment_size = Some(8972);
        let before = rig.nic.stats().tx_xdp_packets;
        for _ in 0..3 {
            patiently(rig.socket.send_batch(&[transmit])).await.unwrap();
            for segment in contents.chunks(8972) {
                assert!(from_us(&rig).await == segment);
            }
        }
        let stats = rig.nic.stats();
        assert_eq!((stats.tx_xdp_packets - before, stats.frames_lost), (192, 0), "{stats:?}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_unread_ring_drops_whole_chains_at_the_gate_and_is_not_taken_for_deaf() {
    let Some(rig) = rig(|builder| builder.rx_ring(64)) else { return };
    rig.warm(V4).await;
    for round in 1..=3 {
        for serial in 0..50 {
            rig.peer.send_to(&[serial; 8972], V4).await.unwrap();
        }
        // 21 chains of three frames fit.
        until(|| rig.nic.stats().rx_dropped_ring_full == 29 * round).await;
        tokio::time::sleep(Duration::from_millis(700)).await;
        rig.lab.client.run(&format!("ping -M do -s 8972 -c 1 -w 20 {}", V4.ip()));
        for serial in 0..21 {
            assert!(rig.receive().await.0 == [serial; 8972]);
        }
    }
    let stats = rig.nic.stats();
    let faults = [stats.rx_dropped_no_frame, stats.rx_dropped_undelivered, stats.queues_deaf];
    assert_eq!(faults, [0; 3], "{stats:?}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn in_generic_mode_a_batch_that_would_fit_a_chain_is_still_split() {
    let Some(rig) = rig(|builder| builder.mode(XdpMode::Generic)) else { return };
    rig.warm(V6).await;
    assert_eq!(rig.echo(V6, &[7; 8000]).await.1, Route { inbound: false, outbound: true });
    let contents = random_bytes(6 * 1400, 4);
    let batch = quinn_udp::Transmit {
        destination: V6,
        ecn: None,
        contents: &contents,
        segment_size: Some(1400),
        src_ip: None,
    };
    let state = quinn_udp::UdpSocketState::new((&rig.peer).into()).unwrap();
    state.try_send((&rig.peer).into(), &batch).unwrap();
    for segment in contents.chunks(1400) {
        assert!(rig.receive().await.0 == segment);
    }
}
