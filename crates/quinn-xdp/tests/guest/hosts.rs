//! What real drivers need of us: frames for their rings, and room for jumbo frames.

use std::time::Duration;

use quinn_xdp::{Datapath, XdpMode};
use qxdp_lab::{
    Bystanders, Lab,
    nics::{Driver, IGB, VIRTIO},
};
use qxdp_udp::UdpSocket;
use tokio::time::timeout;

use crate::{
    jumbo_ends::grow_to,
    support::{End, MIB, V4, V6, auto, eth0, exchange_fast, patiently},
};

/// Reads until nothing comes for a second.
async fn drain(socket: &UdpSocket) {
    while timeout(Duration::from_secs(1), socket.recv_in_place(64, |_| {})).await.is_ok() {}
}

/// Floods until `enough`. An emulated NIC loses a share of each flood that varies.
fn flood_until(lab: &Lab, mut enough: impl FnMut() -> bool) {
    for _ in 0..50 {
        lab.flood(V4, 1000);
        if enough() {
            return;
        }
    }
    panic!("the flood did not arrive");
}

async fn a_socket_that_is_never_read_cuts_nobody_off(driver: Driver, queues: u32) {
    let lab = driver.lab_with_queues(queues);
    let mut bystanders = Bystanders::connect(&lab);
    for (mode, datapath) in [
        (XdpMode::ZeroCopy, Datapath::ZeroCopy),
        (XdpMode::Native, Datapath::Native),
        (XdpMode::Generic, Datapath::Generic),
    ] {
        let nic = lab.server.within(|| auto().mode(mode).rx_ring(256).open()).unwrap();
        let socket = lab.server.within(|| nic.bind(V4)).unwrap();
        lab.wait_for_carrier().unwrap();
        flood_until(&lab, || nic.stats().rx_dropped_ring_full > 600 * u64::from(queues));
        bystanders.assert_served(&lab, &format!("in {mode} mode"));

        drain(&socket).await;
        let held = nic.stats().rx_xdp_packets;
        assert!(held > 256 * u64::from(queues - 1), "only {held} frames waited on {queues} queues");
        lab.flood(V4, 64);
        drain(&socket).await;
        let stats = nic.stats();
        assert!(
            stats.rx_xdp_packets >= held + 60 && nic.datapath() == datapath,
            "{mode}: {stats:?}"
        );
        assert_eq!((stats.rx_kernel_packets, stats.queues_deaf, stats.frames_lost), (0, 0, 0));
    }
}

macro_rules! never_read {
    ($($name:ident: $driver:expr, $queues:expr;)*) => {
        mod a_socket_that_is_never_read_cuts_nobody_off {
            use super::*;
            $(#[tokio::test] async fn $name() { super::a_socket_that_is_never_read_cuts_nobody_off($driver, $queues).await })*
        }
    };
}

never_read! {
    virtio_with_one_queue: VIRTIO, 1;
    virtio_with_four_queues: VIRTIO, 4;
    igb_with_one_queue: IGB, 1;
    igb_with_four_queues: IGB, 4;
}

#[tokio::test]
async fn idle_queues_with_large_rings_cost_a_receive_no_system_call() {
    let lab = IGB.lab_with_queues(4);
    lab.server.run("ethtool -G eth0 rx 4096");
    let nic = lab.server.within(|| auto().open()).unwrap();
    let socket = lab.server.within(|| nic.bind(V4)).unwrap();
    assert!(nic.datapath() == Datapath::ZeroCopy && nic.stats().frames > 4 * (4096 + 512));
    lab.wait_for_carrier().unwrap();
    lab.client.run(&format!("ping -c 1 -w 20 {}", V4.ip()));

    let peer = lab.client.within(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
    for _ in 0..1000 {
        peer.send_to(b"x", V4).unwrap();
        patiently(socket.recv_from(&mut [0])).await.unwrap();
    }
    let stats = nic.stats();
    assert_eq!(stats.rx_xdp_packets, 1000);
    // The first receive may still answer the flag that binding sets.
    assert!(stats.rx_system_calls <= 1, "{stats:?}");
    println!("{} system calls for 1000 receives", stats.rx_system_calls);
}

#[tokio::test]
async fn a_budget_too_small_for_the_rings_steps_down_and_says_what_would_do() {
    let lab = IGB.lab_with_queues(4);
    lab.server.run("ethtool -G eth0 rx 4096");
    let open = |mode, mib| lab.server.within(|| auto().mode(mode).memory_budget(mib * MIB).open());
    let error = open(XdpMode::ZeroCopy, 64).unwrap_err().to_string();
    assert!(error.contains("raise the budget to 67 MiB"), "{error}");
    for (mib, datapath) in [(64, Datapath::Native), (67, Datapath::ZeroCopy)] {
        let nic = open(XdpMode::Auto, mib).unwrap();
        assert!(nic.datapath() == datapath && nic.stats().frame_memory_bytes <= (mib * MIB) as u64);
    }
}

#[tokio::test]
async fn virtio_carries_quic_natively_on_a_jumbo_link() {
    let lab = VIRTIO.lab();
    for host in [&lab.server, &lab.client] {
        host.run("ip link set eth0 mtu 9000");
    }
    let server = End::jumbo(&lab.server, eth0());
    let client = End::jumbo(&lab.client, eth0());
    lab.wait_for_carrier().unwrap();
    for address in [V4, V6] {
        let connection = client.connect(address).await;
        grow_to(&connection, 8952).await;
        exchange_fast(&[&server.nic, &client.nic], &connection, 8 * MIB).await;
    }
    lab.client.run(&format!("ping -M do -s 8972 -c 2 -i 0.2 -w 20 {}", V4.ip()));
    for end in [server, client] {
        assert_eq!(end.nic.datapath(), Datapath::Native);
    }
}

#[tokio::test]
async fn raising_the_mtu_of_virtio_under_us_costs_nobody_their_large_packets() {
    for mode in [XdpMode::ZeroCopy, XdpMode::Native] {
        let lab = VIRTIO.lab();
        let nic = lab.server.within(|| auto().mode(mode).open()).unwrap();
        // As a process that has handed over holds it.
        let hooks = nic.hooks().unwrap();
        assert_eq!(hooks.len(), 1);
        lab.wait_for_carrier().unwrap();
        for host in [&lab.server, &lab.client] {
            host.run("ip link set eth0 mtu 9000");
        }
        lab.client.run(&format!("ping -M do -s 8972 -c 2 -i 0.2 -w 20 {}", V4.ip()));
        assert!(nic.kernel_reason().is_some_and(|reason| reason.contains("MTU")), "{mode}");
        assert_eq!(lab.server.xdp_program("eth0"), None);
    }
}
