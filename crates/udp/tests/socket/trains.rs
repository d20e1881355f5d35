//! Transmits that a QUIC socket joins on the kernel path.

use std::{future::poll_fn, net, time::Duration};

use qxdp_lab::Lab;
use qxdp_udp::{Interface, Sender, Transmit, UdpSocket, XdpMode};
use socket2::SockRef;

const DATAGRAM_BYTES: usize = 1200;

struct Rig {
    nic: Interface,
    socket: UdpSocket,
    peer: net::UdpSocket,
}

impl Rig {
    fn new(lab: &Lab, send_buffer_bytes: usize, is_quic: bool) -> Self {
        let peer = lab.client.within(|| net::UdpSocket::bind("192.0.2.2:7000")).unwrap();
        peer.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&peer, 32 << 20).unwrap();
        lab.client.run("echo 1 > /sys/class/net/eth0/queues/rx-0/rps_cpus");
        lab.server.run("ping -c 1 192.0.2.2");
        lab.server.within(|| {
            let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
            let kernel = net::UdpSocket::bind("192.0.2.1:0").unwrap();
            SockRef::from(&kernel).set_send_buffer_size(send_buffer_bytes).unwrap();
            Self { socket: nic.socket().quic(is_quic).adopt(kernel).unwrap(), nic, peer }
        })
    }
}

/// Sends `count` datagrams in one transmit. Each starts with its number, counted from `first`.
async fn send(sender: &mut Sender, first: u32, count: u32) {
    let datagram = |number: u32| number.to_be_bytes().repeat(DATAGRAM_BYTES / 4);
    let contents: Vec<u8> = (first..first + count).flat_map(datagram).collect();
    let mut transmit = Transmit::new("192.0.2.2:7000".parse().unwrap(), &contents);
    transmit.segment_size = Some(DATAGRAM_BYTES);
    poll_fn(|cx| sender.poll_send(cx, &transmit)).await.unwrap();
}

fn assert_received_in_order(peer: &net::UdpSocket, count: u32) {
    let mut buffer = [0; 2000];
    for number in 0..count {
        assert_eq!(peer.recv(&mut buffer).unwrap(), DATAGRAM_BYTES);
        assert_eq!(buffer[..4], number.to_be_bytes());
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_short_transmit_leaves_at_once_and_a_long_one_when_its_sender_pauses() {
    let lab = Lab::pair();
    let rig = Rig::new(&lab, 1 << 20, true);
    let sent = || rig.nic.stats().tx_kernel_packets;
    let mut sender = rig.socket.sender();
    send(&mut sender, 0, 1).await;
    send(&mut sender, 1, 7).await;
    assert_eq!(sent(), 8);

    send(&mut sender, 8, 10).await;
    assert_eq!(sent(), 8);
    for _ in 0..3 {
        tokio::task::yield_now().await;
    }
    assert_eq!((sent(), rig.nic.stats().tx_trains), (18, 1));

    // A call that must leave at once takes the train along, and so does closing the socket.
    send(&mut sender, 18, 10).await;
    let last = 28u32.to_be_bytes().repeat(DATAGRAM_BYTES / 4);
    rig.socket.try_send_to(&last, rig.peer.local_addr().unwrap()).unwrap();
    assert_eq!(sent(), 29);
    send(&mut sender, 29, 10).await;
    drop((sender, rig.socket));
    assert_received_in_order(&rig.peer, 39);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn a_train_that_finds_the_kernel_full_waits_and_loses_nothing() {
    let lab = Lab::pair();
    lab.server.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 100k limit 10m");
    let rig = Rig::new(&lab, 20_000, true);
    let mut sender = rig.socket.sender();
    let mut count = 0;
    for length in [10, 10, 10, 1, 10, 60, 10, 10, 3, 10].repeat(30) {
        send(&mut sender, count, length).await;
        count += length;
    }
    // Nothing follows the last transmit, so the socket must send it unasked.
    assert_received_in_order(&rig.peer, count);
    let stats = rig.nic.stats();
    assert!(stats.tx_blocked > 0 && stats.tx_dropped_other == 0, "{stats:?}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_transmit_that_fills_the_kernel_between_two_calls_loses_nothing() {
    let lab = Lab::pair();
    lab.server.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 100k limit 10m");
    let rig = Rig::new(&lab, 20_000, false);
    let mut sender = rig.socket.sender();
    // One call takes 54 of these datagrams, which are more than the buffer holds.
    for first in (0..640).step_by(64) {
        send(&mut sender, first, 64).await;
    }
    let peer = rig.peer;
    let stats = rig.nic.stats();
    assert!(stats.tx_blocked > 0 && stats.tx_dropped_other == 0, "{stats:?}");
    tokio::task::spawn_blocking(move || assert_received_in_order(&peer, 640)).await.unwrap();
}
