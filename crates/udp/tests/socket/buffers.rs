//! A socket that is not read for a while keeps no fewer datagrams than its buffer would.

use std::{net, time::Duration};

use qxdp_lab::Lab;
use qxdp_udp::UdpSocket;
use rustix::net::sockopt::set_socket_recv_buffer_size_force;
use tokio::time::{sleep, timeout};

use crate::rig::{QUIET, V4, bind, catch_up, large_socket, open, patiently, until};

const BUFFER_BYTES: usize = 4 << 20;

fn with_buffer(lab: &Lab) -> net::UdpSocket {
    let socket = lab.server.within(|| net::UdpSocket::bind("[::]:7000")).unwrap();
    set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES).unwrap();
    socket
}

/// Sends the numbers below `count`, slowly enough for the link to lose none.
async fn send_numbers(lab: &Lab, count: u32, len: usize, pause: impl AsyncFn()) {
    let peer = large_socket(&lab.client, "[::]:0");
    let mut payload = vec![0; len];
    for number in 0..count {
        payload[..4].copy_from_slice(&number.to_ne_bytes());
        peer.send_to(&payload, V4).unwrap();
        if number % 100 == 0 {
            pause().await;
        }
    }
}

async fn stall() {
    std::thread::sleep(Duration::from_millis(1));
}

async fn receive_numbers(socket: &UdpSocket, count: u32) {
    let mut number = [0; 4];
    for expected in 0..count {
        patiently(socket.recv(&mut number)).await.unwrap();
        assert_eq!(u32::from_ne_bytes(number), expected);
    }
}

/// How many datagrams of `len` bytes fill a kernel socket's buffer.
async fn kernels_capacity(lab: &Lab, len: usize) -> u32 {
    let oracle = with_buffer(lab);
    oracle.set_nonblocking(true).unwrap();
    send_numbers(lab, 15_000, len, stall).await;
    std::iter::from_fn(|| oracle.recv(&mut [0]).ok()).count() as u32
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_stalled_runtime_loses_no_more_than_a_kernel_socket_and_keeps_the_order() {
    for (len, is_late) in [(300, false), (1200, true)] {
        let lab = Lab::pair();
        let count = kernels_capacity(&lab, len).await;
        assert!((3000..15_000).contains(&count), "{count}");
        let nic = open(&lab.server);
        let socket = if is_late {
            let socket = bind(&lab.server, &nic, "[::]:7000");
            set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES).unwrap();
            catch_up(&nic);
            socket
        } else {
            let socket = with_buffer(&lab);
            lab.server.within(|| nic.adopt(socket)).unwrap()
        };
        for _ in 0..2 {
            let before = nic.stats();
            send_numbers(&lab, count, len, stall).await;
            receive_numbers(&socket, count).await;
            assert!(timeout(QUIET / 10, socket.recv(&mut [0])).await.is_err());
            let after = nic.stats();
            assert_eq!(after.rx_xdp_packets - before.rx_xdp_packets, 2048);
            assert_eq!(after.rx_spilled - before.rx_spilled, u64::from(count) - 2048);
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_socket_that_is_not_read_beside_another_holds_as_much_too() {
    let lab = Lab::pair();
    let count = kernels_capacity(&lab, 1200).await;
    let nic = open(&lab.server);
    let _other = bind(&lab.server, &nic, "[::]:7001");
    let socket = with_buffer(&lab);
    let socket = lab.server.within(|| nic.adopt(socket)).unwrap();
    send_numbers(&lab, count, 1200, async || sleep(Duration::from_millis(1)).await).await;
    until(|| nic.stats().rx_xdp_packets == u64::from(count)).await;
    receive_numbers(&socket, count).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_reader_that_never_catches_up_returns_to_the_rings() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    let socket = with_buffer(&lab);
    let socket = lab.server.within(|| nic.adopt(socket)).unwrap();
    send_numbers(&lab, 3000, 100, stall).await;
    let peer = large_socket(&lab.client, "[::]:0");
    for _ in 0..20_000 {
        peer.send_to(b"x", V4).unwrap();
        patiently(socket.recv(&mut [0])).await.unwrap();
    }
    let stats = nic.stats();
    assert!(stats.rx_spilled > 10_000 && stats.rx_xdp_packets > 2048, "{stats:?}");
}
