//! Packets that AF_XDP programs are known to get wrong.

use std::net::SocketAddr;

use qxdp_lab::{Lab, random_bytes};
use qxdp_udp::{Ecn, XdpMode};

use crate::{
    frames::{IP, Injector, extend_header, put},
    rig::{Rig, Route, V4, V6, at, kernel_socket, patiently},
};

fn sender(destination: SocketAddr) -> SocketAddr {
    if destination.is_ipv4() { "192.0.2.2:9" } else { "[2001:db8::2]:9" }.parse().unwrap()
}

#[tokio::test]
#[ignore = "needs root"]
async fn unfinished_checksums_are_accepted_and_wrong_ones_dropped() {
    let rig = Rig::new(Lab::pair());
    assert!(rig.lab.client.run("ethtool -k eth0").contains("tx-checksumming: on"));
    let mut injector = Injector::new(&rig.lab);
    for address in [V4, V6] {
        rig.warm(address).await;
        let mut frame = injector.frame(sender(address), address, b"damaged", Ecn::NotEct);
        *frame.last_mut().unwrap() ^= 1;
        injector.send(&frame);
        assert!(rig.receives_nothing().await);
    }
    assert_eq!(rig.nic.stats().rx_dropped_checksum, 2);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_checksum_of_zero_is_handled_both_ways() {
    let rig = Rig::new(Lab::pair());
    let mut injector = Injector::new(&rig.lab);
    for (address, field) in [(V4, IP + 26), (V6, IP + 46)] {
        let peer = rig.warm(address).await;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let cancelling =
            injector.frame(address, peer, &[0, 0], Ecn::NotEct)[field..field + 2].to_vec();
        assert_eq!(rig.echo(address, &cancelling).await.1, Route::XDP);

        let mut frame = injector.frame(sender(address), address, b"unsummed", Ecn::NotEct);
        put(&mut frame, field, 0);
        injector.send(&frame);
        assert_eq!(rig.receives_nothing().await, address.is_ipv6());
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn padding_is_cut_and_foreign_frames_are_not_delivered() {
    let rig = Rig::new(Lab::pair());
    let mut injector = Injector::new(&rig.lab);
    for payload in [&b""[..], b"x"] {
        let mut frame = injector.frame(sender(V4), V4, payload, Ecn::NotEct);
        frame.resize(60, 0xee);
        injector.send(&frame);
        assert_eq!(rig.receive().await.0, payload);
    }
    assert_eq!(rig.nic.stats().rx_xdp_packets, 2);

    let mut for_another_mac = injector.frame(sender(V4), V4, b"x", Ecn::NotEct);
    for_another_mac[5] ^= 1;
    injector.send(&for_another_mac);
    for (source, destination) in [
        (sender(V4), at("192.0.2.3")),
        (at("127.0.0.1"), V4),
        (at("224.0.0.1"), V4),
        (at("::1"), V6),
        (at("ff02::1"), V6),
    ] {
        injector.send(&injector.frame(source, destination, b"x", Ecn::NotEct));
    }
    assert!(rig.receives_nothing().await);
}

#[tokio::test]
#[ignore = "needs root"]
async fn fragments_options_and_large_frames_come_through_the_kernel() {
    let lab = Lab::pair();
    lab.server.run("ip link set eth0 mtu 12000");
    lab.client.run("ip link set eth0 mtu 12000");
    let rig = Rig::with(lab, |builder| builder.frame_size(2048));
    let mut injector = Injector::new(&rig.lab);
    for address in [V4, V6] {
        rig.warm(address).await;
        // The first fits the MTU, but not the longest chain of frames.
        for len in [10_000, 20_000] {
            assert_eq!(rig.echo(address, &random_bytes(len, 1)).await.1, Route::KERNEL);
        }
        let mut frame = injector.frame(sender(address), address, b"extended", Ecn::NotEct);
        extend_header(&mut frame);
        injector.send(&frame);
        assert_eq!(rig.receive().await.0, b"extended");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_segmented_batch_is_not_taken_for_one_datagram() {
    let rig = Rig::with(Lab::pair(), |builder| builder.mode(XdpMode::Generic));
    assert!(rig.lab.client.run("ethtool -k eth0").contains("tx-udp-segmentation: on"));
    rig.warm(V4).await;
    let state = quinn_udp::UdpSocketState::new((&rig.peer).into()).unwrap();
    // 1,600 bytes would fit a frame, so only the MTU shows them to be a batch.
    for segments in [2, 10] {
        let contents = random_bytes(800 * segments, 1);
        let batch = quinn_udp::Transmit {
            destination: V6,
            ecn: None,
            contents: &contents,
            segment_size: Some(800),
            src_ip: None,
        };
        state.try_send((&rig.peer).into(), &batch).unwrap();
        for segment in contents.chunks(800) {
            assert!(rig.receive().await.0 == segment);
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn two_senders_keep_their_boundaries_and_order() {
    let rig = Rig::new(Lab::pair());
    let peers = [(); 2].map(|()| kernel_socket(&rig.lab.client, "0.0.0.0:0"));
    rig.warm(V4).await;
    let sizes = [1200, 1200, 300, 1200, 1400, 0];
    for len in sizes {
        for peer in &peers {
            peer.send_to(&vec![1; len], V4).await.unwrap();
        }
    }
    let mut received = Vec::new();
    for _ in 0..12 {
        received.push(rig.receive().await);
    }
    for port in peers.map(|peer| peer.local_addr().unwrap().port()) {
        assert!(
            received
                .iter()
                .filter(|(_, source)| source.port() == port)
                .map(|(bytes, _)| bytes.len())
                .eq(sizes)
        );
    }
    assert_eq!(rig.nic.stats().rx_kernel_packets, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn addresses_and_marks_look_the_same_on_both_paths() {
    let rig = Rig::new(Lab::routed());
    rig.lab.router().run(
        "nft 'add table inet t; add chain inet t c { type filter hook forward priority 0; }; \
                          add rule inet t c ip ecn set ce; add rule inet t c meta nfproto ipv6 meta l4proto udp @nh,0,16 set 0x6030'",
    );
    for (address, source, destination) in
        [(V4, "::ffff:198.51.100.2", "::ffff:192.0.2.1"), (V6, "2001:db8:1::2", "2001:db8::1")]
    {
        rig.warm(address).await;
        let mut seen = Vec::new();
        for len in [10, 3000] {
            rig.peer.send_to(&vec![0; len], address).await.unwrap();
            patiently(rig.socket.recv_in_place(1, |datagram| {
                seen.push((datagram.source, datagram.destination, datagram.ecn))
            }))
            .await
            .unwrap();
        }
        let source =
            SocketAddr::new(source.parse().unwrap(), rig.peer.local_addr().unwrap().port());
        assert_eq!(seen, [(source, at(destination), Ecn::Ce); 2]);
    }
    assert_eq!(rig.nic.stats().rx_kernel_packets, 2);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flood_on_one_path_does_not_starve_the_other() {
    let rig = Rig::new(Lab::pair());
    rig.warm(V4).await;
    let local = kernel_socket(&rig.lab.server, "[::]:0");
    for _ in 0..100 {
        rig.peer.send_to(b"ring", V4).await.unwrap();
        local.send_to(b"companion", at("::1")).await.unwrap();
    }
    tokio::time::sleep(crate::rig::QUIET).await;
    let mut from_ring = 0;
    for _ in 0..20 {
        from_ring += usize::from(rig.receive().await.0 == b"ring");
    }
    assert_eq!(from_ring, 10);
}
