//! The calls that an adapter uses, and connected sockets.

use std::{
    future::poll_fn,
    io::{ErrorKind, IoSliceMut},
    net::SocketAddr,
    time::Duration,
};

use qxdp_lab::Lab;
use qxdp_udp::{Interface, RecvMeta, Rules, Transmit, UdpSocket, XdpMode};
use tokio::time::{sleep, timeout};

use crate::rig::{
    QUIET, Rig, Route, V4, V6, bind, kernel_socket, patiently, send_until_fast, xdp_since,
};

/// Reads `count` datagrams into buffers of `size` bytes. Returns them, and the buffers it took.
async fn read_merged(socket: &UdpSocket, count: usize, size: usize) -> (Vec<Vec<u8>>, usize) {
    let mut memory = vec![0; 4 * size];
    let mut meta = [RecvMeta::default(); 4];
    let mut datagrams = Vec::new();
    let mut used = 0;
    while datagrams.len() < count {
        let mut buffers: Vec<_> = memory.chunks_mut(size).map(IoSliceMut::new).collect();
        let poll = poll_fn(|cx| socket.poll_recv_merged(cx, &mut buffers, &mut meta));
        let filled = patiently(poll).await.unwrap();
        for (buffer, meta) in buffers.iter().zip(&meta[..filled]) {
            datagrams.extend(buffer[..meta.len].chunks(meta.stride).map(<[u8]>::to_vec));
        }
        used += filled;
    }
    (datagrams, used)
}

async fn send_segments(socket: &UdpSocket, peer: SocketAddr, contents: &[u8], size: usize) {
    let mut sender = socket.sender();
    let mut transmit = Transmit::new(peer, contents);
    transmit.segment_size = Some(size);
    patiently(poll_fn(|cx| sender.poll_send(cx, &transmit))).await.unwrap();
}

#[tokio::test]
async fn the_kernel_path_has_gso_and_gro_whatever_the_options() {
    let off = || Interface::builder("").mode(XdpMode::Off);
    let rules = Rules::new().deny_ip([192, 0, 2, 9].into()).unwrap().clone();
    let contents = qxdp_lab::random_bytes(64 * 1200 - 7, 1);
    for builder in [off(), off().rules(rules), off().max_rate(1 << 30), off().tap(|_, _| {})] {
        let nic = builder.open().unwrap();
        let bind = || nic.socket().quic(true).bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let near = bind();
        let far = bind();
        let peer = far.local_addr().unwrap();

        // Loopback merges only what was sent with GSO, which takes two calls for so much.
        send_segments(&near, peer, &contents, 1200).await;
        let (datagrams, buffers) = read_merged(&far, 64, 65_535).await;
        assert!(datagrams.iter().eq(contents.chunks(1200)) && buffers == 2, "{buffers} buffers");

        // Smaller buffers and in-place calls must not cut a merged message short.
        send_segments(&near, peer, &contents, 1200).await;
        let mut datagrams = Vec::new();
        let mut keep =
            |datagram: &qxdp_udp::Datagram<'_>| datagrams.push(datagram.payload.to_vec());
        patiently(poll_fn(|cx| far.poll_recv_in_place(cx, 3, &mut keep))).await.unwrap();
        datagrams.extend(read_merged(&far, 61, 1500).await.0);
        assert!(datagrams.iter().eq(contents.chunks(1200)));
        assert_eq!((nic.stats().rx_kernel_packets, nic.stats().tx_kernel_packets), (128, 128));
    }
}

#[tokio::test]
async fn a_source_rate_counts_each_datagram_of_a_merged_message() {
    let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
    nic.load_rules(Rules::new().source_rate(1).unwrap().clone()).await.unwrap();
    let socket = nic.socket().quic(true).bind("127.0.0.1:0".parse().unwrap()).unwrap();
    send_segments(&socket, socket.local_addr().unwrap(), &[7; 3000], 100).await;
    assert_eq!(read_merged(&socket, 10, 65_535).await.0.len(), 10);
    assert_eq!(nic.stats().rx_dropped_source_rate, 20);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_sender_and_a_merging_reader_take_af_xdp() {
    let rig = Rig::new(Lab::pair());
    let peer = rig.warm(V4).await;
    let contents = qxdp_lab::random_bytes(10_000, 1);
    let before = rig.nic.stats();
    send_segments(&rig.socket, peer, &contents, 1200).await;
    for expected in contents.chunks(1200) {
        let mut buffer = [0; 1500];
        let len = patiently(rig.peer.recv(&mut buffer)).await.unwrap();
        assert!(buffer[..len] == *expected);
        rig.peer.send_to(expected, V4).await.unwrap();
    }
    sleep(QUIET).await;
    let (datagrams, buffers) = read_merged(&rig.socket, 9, 20_000).await;
    assert!(datagrams.iter().eq(contents.chunks(1200)) && buffers == 3, "{buffers} buffers");
    let after = rig.nic.stats();
    assert_eq!(after.rx_xdp_packets - before.rx_xdp_packets, 9);
    assert_eq!(after.tx_xdp_packets - before.tx_xdp_packets, 9);
}

#[tokio::test]
#[ignore = "needs root"]
async fn segments_that_need_fragments_are_sent_singly() {
    let rig = Rig::new(Lab::pair());
    let peer = rig.warm(V4).await;
    let contents = qxdp_lab::random_bytes(9000, 1);
    send_segments(&rig.socket, peer, &contents, 3000).await;
    for expected in contents.chunks(3000) {
        let mut buffer = [0; 4000];
        let len = patiently(rig.peer.recv(&mut buffer)).await.unwrap();
        assert!(buffer[..len] == *expected);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_connected_socket_takes_af_xdp_and_is_otherwise_a_kernel_socket() {
    let Rig { socket, nic, lab, .. } = Rig::new(Lab::pair());
    drop(socket);
    for (address, peer_address) in [(V4, "192.0.2.2:9"), (V6, "[2001:db8::2]:9")] {
        let socket = bind(&lab.server, &nic, "[::]:7000");
        assert_eq!(socket.peer_addr().unwrap_err().kind(), ErrorKind::NotConnected);
        socket.send(b"x").await.unwrap_err();
        socket.connect(peer_address.parse().unwrap()).unwrap();
        assert_eq!(socket.local_addr().unwrap().ip().to_canonical(), address.ip());

        let peer = kernel_socket(&lab.client, peer_address);
        send_until_fast(&nic, &socket, peer_address.parse().unwrap()).await;
        while timeout(QUIET, peer.recv(&mut [0])).await.is_ok() {}
        let before = nic.stats();
        for _ in 0..40 {
            socket.send(b"x").await.unwrap();
            patiently(peer.recv(&mut [0])).await.unwrap();
            peer.send_to(b"y", address).await.unwrap();
            assert_eq!(patiently(socket.recv(&mut [0; 2])).await.unwrap(), 1);
            sleep(Duration::from_millis(2)).await;
        }
        assert_eq!(xdp_since(&nic, &before), (40, 40));

        let stranger = kernel_socket(&lab.client, "[::]:0");
        stranger.connect(address).await.unwrap();
        stranger.send(b"x").await.unwrap();
        let refused = patiently(stranger.recv(&mut [0])).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused, "the kernel answered");
        assert!(timeout(QUIET, socket.recv(&mut [0])).await.is_err());

        drop(peer);
        let mut buffer = [0];
        let (refused, _) = tokio::join!(patiently(socket.recv(&mut buffer)), async {
            sleep(QUIET).await;
            socket.send(b"x").await.unwrap();
        });
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_released_socket_goes_on_through_the_kernel() {
    let rig = Rig::new(Lab::pair());
    rig.warm(V4).await;
    rig.socket.release();
    rig.settle(V4, Route::KERNEL).await;
}
