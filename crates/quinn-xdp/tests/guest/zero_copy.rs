//! Zero-copy and busy polling on real drivers.

use std::time::Duration;

use quinn_xdp::{Builder, Datapath, Interface, Wait, XdpMode};
use qxdp_lab::{
    Host, Lab, eventually,
    nics::{Driver, IGB, VIRTIO},
};
use qxdp_udp::UdpSocket;
use tokio::time::{sleep, timeout};

use crate::support::{
    Download, End, MIB, V4, V6, auto, connect, exchange, exchange_fast, patiently, stock_client,
};

macro_rules! on_each_driver {
    ($($test:ident),*) => {
        mod virtio {
            $(#[tokio::test] async fn $test() { super::$test(super::VIRTIO).await })*
        }
        mod igb {
            $(#[tokio::test] async fn $test() { super::$test(super::IGB).await })*
        }
    };
}

on_each_driver!(
    default_options_move_files_both_ways,
    a_kernel_socket_is_served_and_reached,
    lone_packets_leave_and_arrive,
    full_rings_recover,
    a_small_fill_ring_keeps_receiving,
    a_link_reset_is_survived,
    closing_under_load_frees_the_queue,
    busy_polling_runs_the_driver,
    forced_copy_modes_work
);

/// `Datapath::ZeroCopy` is reported only once the kernel has confirmed it for every socket.
fn ends(lab: &Lab, builder: Builder) -> (End, End) {
    let (server, client) = crate::support::ends(lab, builder);
    assert_eq!([server.nic.datapath(), client.nic.datapath()], [Datapath::ZeroCopy; 2]);
    lab.wait_for_carrier().unwrap();
    (server, client)
}

fn zero_copy() -> Builder {
    auto().mode(XdpMode::ZeroCopy)
}

fn socket(host: &Host, builder: Builder) -> (UdpSocket, Interface) {
    let nic = host.within(|| builder.open()).unwrap();
    (host.within(|| nic.bind("0.0.0.0:4433".parse().unwrap())).unwrap(), nic)
}

/// Two sockets, once the first reaches the second through AF_XDP.
async fn warm_sockets(lab: &Lab, builder: Builder) -> [(UdpSocket, Interface); 2] {
    let [near, far] = [&lab.client, &lab.server].map(|host| socket(host, builder.clone()));
    lab.wait_for_carrier().unwrap();
    patiently(async {
        while near.1.stats().tx_xdp_packets < 3 {
            _ = near.0.send_to(b"warm", V4).await;
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    drain(&far.0).await;
    [near, far]
}

async fn drain(socket: &UdpSocket) {
    while timeout(Duration::from_secs(1), socket.recv_in_place(64, |_| {})).await.is_ok() {}
}

async fn assert_arrives(from: &UdpSocket, to: &UdpSocket, len: usize) {
    let (sent, mut received) = (qxdp_lab::random_bytes(len, 1), [0; 2000]);
    from.send_to(&sent, V4).await.unwrap();
    let (len, _) =
        timeout(Duration::from_secs(20), to.recv_from(&mut received)).await.unwrap().unwrap();
    assert!(received[..len] == sent);
}

async fn default_options_move_files_both_ways(driver: Driver) {
    let lab = driver.lab();
    let (server, client) = ends(&lab, auto());
    for address in [V4, V6] {
        exchange_fast(&[&server.nic, &client.nic], &client.connect(address).await, 4 * MIB).await;
    }
}

async fn a_kernel_socket_is_served_and_reached(driver: Driver) {
    let lab = driver.lab();
    let ours = End::server(&lab.server, auto());
    let theirs = End::server(&lab.client, auto().mode(XdpMode::Off));
    assert_eq!(ours.nic.datapath(), Datapath::ZeroCopy);
    lab.wait_for_carrier().unwrap();
    exchange_fast(&[&ours.nic], &connect(&stock_client(&lab.client), V4).await, 3 * MIB).await;

    let mut outgoing = ours.endpoint.clone();
    outgoing.set_default_client_config(crate::support::client_config());
    exchange_fast(
        &[&ours.nic],
        &connect(&outgoing, "192.0.2.2:4433".parse().unwrap()).await,
        3 * MIB,
    )
    .await;
    assert_eq!(theirs.nic.datapath(), Datapath::Kernel);
}

async fn lone_packets_leave_and_arrive(driver: Driver) {
    let lab = driver.lab();
    let [near, far] = warm_sockets(&lab, zero_copy().wait(Wait::Block)).await;
    for len in [0, 1, 17, 18, 1023, 1472, 1472, 1] {
        sleep(Duration::from_millis(100)).await;
        assert_arrives(&near.0, &far.0, len).await;
    }
    assert!(near.1.stats().tx_xdp_packets >= 10 && far.1.stats().rx_kernel_packets == 0);
}

async fn full_rings_recover(driver: Driver) {
    let lab = driver.lab();
    let [near, far] = warm_sockets(&lab, zero_copy().tx_ring(8).rx_ring(64)).await;
    for _ in 0..20 {
        patiently(near.0.send_in_place(V4, 64, 1400, |_, _| {})).await.unwrap();
    }
    // Nobody reads, so the receiver's ring fills.
    patiently(async {
        while far.1.stats().rx_dropped_ring_full == 0 {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    drain(&far.0).await;
    assert_arrives(&near.0, &far.0, 100).await;
    let sent = near.1.stats();
    let received = far.1.stats();
    assert!(sent.tx_blocked > 0 && sent.frames_lost == 0, "{sent:?}");
    // QEMU would stop a virtio sender whose receiver ran out of frames.
    assert!(sent.tx_stalls == 0 && received.rx_dropped_ring_full > 0, "{sent:?} {received:?}");
    patiently(async {
        while near.1.stats().tx_xdp_packets == sent.tx_xdp_packets {
            assert_arrives(&near.0, &far.0, 100).await;
        }
    })
    .await;
    assert!(received.rx_xdp_packets >= 32 && received.frames_lost == 0, "{received:?}");
}

async fn a_small_fill_ring_keeps_receiving(driver: Driver) {
    let lab = driver.lab();
    let (server, client) = ends(&lab, auto().rx_ring(32).wait(Wait::Block));
    exchange_fast(&[&server.nic, &client.nic], &client.connect(V4).await, MIB).await;
}

async fn a_link_reset_is_survived(driver: Driver) {
    let lab = driver.lab();
    let (server, client) = ends(&lab, auto());
    let connection = client.connect(V4).await;
    let mut download = Download::start(&connection, 10 * MIB).await;
    for host in [&lab.server, &lab.client] {
        download.advance(2 * MIB).await;
        host.run("ip link set eth0 down; ip link set eth0 up");
    }
    let before = server.nic.stats().tx_xdp_packets;
    assert_eq!(download.finish().await, 10 * MIB);
    assert!(server.nic.stats().tx_xdp_packets > before + 2500, "{:?}", server.nic.stats());
    lab.wait_for_carrier().unwrap();
    exchange_fast(&[&server.nic, &client.nic], &connection, MIB / 2).await;
}

async fn closing_under_load_frees_the_queue(driver: Driver) {
    let lab = driver.lab();
    for _ in 0..3 {
        let [near, far] = warm_sockets(&lab, zero_copy()).await;
        for _ in 0..10 {
            patiently(near.0.send_in_place(V4, 64, 1400, |_, _| {})).await.unwrap();
            patiently(far.0.send_in_place("192.0.2.2:4433".parse().unwrap(), 64, 1400, |_, _| {}))
                .await
                .unwrap();
        }
        drop((far, near));
        // Inside a runtime, an interface closes on a blocking thread.
        eventually("both programs are detached", || {
            [&lab.server, &lab.client].map(|host| host.xdp_program("eth0")) == [None; 2]
        });
    }
    lab.wait_for_carrier().unwrap();
    let _server = End::server(&lab.server, auto().mode(XdpMode::Off));
    exchange(&connect(&stock_client(&lab.client), V4).await, MIB / 4).await;
}

async fn busy_polling_runs_the_driver(driver: Driver) {
    let lab = driver.lab();
    for host in [&lab.server, &lab.client] {
        host.run("cd /sys/class/net/eth0; echo 2 > napi_defer_hard_irqs; echo 2000000 > gro_flush_timeout");
    }
    for mode in [XdpMode::ZeroCopy, XdpMode::Native] {
        let [(near, client), (far, server)] =
            warm_sockets(&lab, auto().mode(mode).wait(Wait::BusyPoll)).await;
        let polled = || lab.server.kernel_counter("TcpExtBusyPollRxPackets");
        let before = polled();
        // Interrupts still take some packets, and more of them on a busy host.
        patiently(async {
            while polled() < before + 30 {
                for _ in 0..100 {
                    assert_arrives(&near, &far, 1400).await;
                }
            }
        })
        .await;
        assert_eq!(server.wait(), Wait::BusyPoll);
        assert_eq!((server.stats().rx_kernel_packets, client.stats().tx_stalls), (0, 0));
    }
    for host in [&lab.server, &lab.client] {
        host.run(
            "cd /sys/class/net/eth0; echo 0 > napi_defer_hard_irqs; echo 0 > gro_flush_timeout",
        );
    }
    let (server, client) = ends(&lab, auto().wait(Wait::BusyPoll));
    exchange_fast(&[&server.nic, &client.nic], &client.connect(V4).await, MIB).await;
}

async fn forced_copy_modes_work(driver: Driver) {
    let lab = driver.lab();
    let server = End::server(&lab.server, auto().mode(XdpMode::Generic));
    let client = End::client(&lab.client, auto().mode(XdpMode::Native));
    assert_eq!(
        [server.nic.datapath(), client.nic.datapath()],
        [Datapath::Generic, Datapath::Native]
    );
    lab.wait_for_carrier().unwrap();
    exchange_fast(&[&server.nic, &client.nic], &client.connect(V4).await, MIB).await;
}

/// Reserving huge pages changes the whole machine, so only a guest may.
#[tokio::test]
async fn huge_pages_are_used_once_some_are_reserved() {
    for (reserved, huge) in [(32, true), (0, false)] {
        std::fs::write("/proc/sys/vm/nr_hugepages", reserved.to_string()).unwrap();
        let lab = VIRTIO.lab();
        let (server, client) = ends(&lab, auto());
        exchange_fast(&[&server.nic, &client.nic], &client.connect(V4).await, MIB).await;
        let stats = server.nic.stats();
        assert_eq!(stats.huge_page_bytes, if huge { stats.frame_memory_bytes } else { 0 });
        drop((server, client));
        // The endpoints' tasks hold the NICs until they have drained.
        while [&lab.server, &lab.client].iter().any(|host| host.xdp_program("eth0").is_some()) {
            sleep(Duration::from_millis(200)).await;
        }
    }
}

#[tokio::test]
async fn igb_serves_every_queue() {
    let lab = IGB.lab_with_queues(4);
    let server = End::server(&lab.server, auto());
    assert_eq!((server.nic.datapath(), server.nic.stats().queues), (Datapath::ZeroCopy, 4));
    lab.wait_for_carrier().unwrap();
    for _ in 0..32 {
        exchange_fast(&[&server.nic], &connect(&stock_client(&lab.client), V4).await, MIB / 16)
            .await;
    }
    let used = lab.server.run("ethtool -S eth0 | grep -cE 'rx_queue_[0-9]+_packets: [0-9]{2}'");
    assert!(
        used.trim().parse::<u32>().unwrap() >= 3 && server.nic.stats().rx_kernel_packets == 0,
        "{used}"
    );
}

#[tokio::test]
async fn igb_is_never_given_small_zero_copy_frames() {
    let lab = IGB.lab();
    let error =
        lab.server.within(|| auto().frame_size(2048).mode(XdpMode::ZeroCopy).open()).unwrap_err();
    assert!(
        error.to_string().contains("needs 4096") && lab.server.xdp_program("eth0").is_none(),
        "{error}"
    );
    assert_eq!(
        lab.server.within(|| auto().frame_size(2048).open()).unwrap().datapath(),
        Datapath::Native
    );
}
