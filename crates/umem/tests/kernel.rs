//! Queues on a veth pair, with a kernel socket at the other end.
//!
//! The feature `xsk-rs` chooses which rings these run on, so run them with and without it.

use std::{
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use qxdp_lab::{Host, Lab, SERVER_V4, eventually, random_bytes};
use qxdp_umem::{
    Bind, Layout, OpenError, Queue, Socket,
    wire::{Ecn, Flow, Template},
};

const SERVER: SocketAddr = SocketAddr::new(SERVER_V4, 7000);
const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

fn open(host: &Host, bind: Bind<'_>, layout: Layout) -> Result<(Queue, Socket), OpenError> {
    host.within(|| Queue::open(&bind, layout))
}

/// Sends datagrams of `len` bytes from a queue on the client, until its rings have wrapped many times.
fn assert_datagrams_arrive(bind: Bind<'_>, chains: bool, len: usize) {
    let lab = Lab::pair();
    lab.server.run("ip link set eth0 mtu 9000 address 02:00:00:00:00:01");
    lab.client.run("ip link set eth0 mtu 9000");
    let receiver = lab.server.within(|| UdpSocket::bind(SERVER)).unwrap();
    receiver.set_read_timeout(Some(Duration::from_secs(10))).unwrap();

    let mut layout = Layout::default();
    layout.chains = chains;
    layout.tx_ring = 16;
    layout.tx_frames = 16;
    let (Queue { mut tx, .. }, socket) = open(&lab.client, bind, layout).unwrap();
    assert!(!socket.is_zero_copy().unwrap());
    let mut flow = Flow::new("192.0.2.2:7000".parse().unwrap(), SERVER);
    flow.destination_mac = SERVER_MAC;
    let template = Template::new(&flow).unwrap();

    let mut buffer = vec![0; len + 1];
    for round in 0..50 {
        let payloads = [0, 1, 2].map(|serial| random_bytes(len, 3 * round + serial));
        for payload in &payloads {
            let mut frame = tx.take(template.header_len() + len).unwrap();
            tx.pool().build(&mut frame, &template, payload, Ecn::NotEct).unwrap();
            tx.submit(frame).unwrap();
        }
        tx.kick().unwrap();
        for payload in &payloads {
            let received = receiver.recv(&mut buffer).unwrap();
            assert!(buffer[..received] == *payload);
        }
        eventually("every frame has come back", || {
            tx.reclaim();
            tx.in_flight() == 0
        });
    }
    assert_eq!(tx.pool().available(), 16);
    assert_eq!(socket.stats().unwrap().tx_invalid_descs, 0);
}

#[test]
#[ignore = "needs root"]
fn datagrams_arrive_in_order_with_and_without_need_wakeup() {
    for need_wakeup in [true, false] {
        let mut bind = Bind::new("eth0", 0);
        bind.need_wakeup = need_wakeup;
        assert_datagrams_arrive(bind, false, 1200);
    }
}

#[test]
#[ignore = "needs root"]
fn jumbo_datagrams_arrive_whole() {
    assert_datagrams_arrive(Bind::new("eth0", 0), true, 8900);
}

#[test]
#[ignore = "needs root"]
fn datagrams_of_either_size_arrive_with_checksum_offload() {
    let mut bind = Bind::new("eth0", 0);
    bind.checksum_offload = true;
    assert_datagrams_arrive(bind, false, 1200);
    assert_datagrams_arrive(bind, true, 8900);
}

#[test]
#[ignore = "needs root"]
fn a_refused_bind_has_the_kernels_error_number() {
    let lab = Lab::pair();
    let refusal = |bind| match open(&lab.server, bind, Layout::default()) {
        Err(OpenError::Bind(error)) => error.raw_os_error(),
        other => panic!("{bind:?} gave {other:?}"),
    };
    let mut zero_copy = Bind::new("eth0", 0);
    zero_copy.zero_copy = true;
    assert_eq!(refusal(zero_copy), Some(libc::EOPNOTSUPP));
    assert_eq!(refusal(Bind::new("eth0", 99)), Some(libc::EINVAL));
    assert_eq!(refusal(Bind::new("absent", 0)), Some(libc::ENODEV));

    let first = open(&lab.server, Bind::new("eth0", 0), Layout::default()).unwrap();
    assert_eq!(refusal(Bind::new("eth0", 0)), Some(libc::EBUSY));
    drop(first);
    eventually("the queue is free again", || {
        open(&lab.server, Bind::new("eth0", 0), Layout::default()).is_ok()
    });
}
