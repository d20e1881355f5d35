//! Checksum offload and suspended interrupts on real drivers.

use std::time::{Duration, Instant};

use quinn_xdp::{Wait, XdpMode};
use qxdp_lab::{
    eventually,
    nics::{Driver, IGB, VIRTIO},
    set_napi,
};
use tokio::time::sleep;

use crate::support::{End, MIB, V4, V6, auto, connect, exchange, exchange_fast, stock_client};

#[tokio::test]
async fn virtio_finishes_the_checksums_of_copied_frames() {
    assert!(is_offloaded(VIRTIO, 4, XdpMode::Native).await);
}

#[tokio::test]
async fn igb_offers_no_checksums_so_they_stay_in_software() {
    assert!(!is_offloaded(IGB, 1, XdpMode::ZeroCopy).await);
}

/// The client's kernel verifies each checksum.
async fn is_offloaded(driver: Driver, queues: u32, mode: XdpMode) -> bool {
    let lab = driver.lab_with_queues(queues);
    if driver == IGB {
        lab.client.run("ethtool -K eth0 rx off");
    }
    // With a program attached, virtio-net takes only finished checksums from its host.
    let _program = lab.client.within(|| auto().open()).unwrap();
    let server = End::server(&lab.server, auto().mode(mode).checksum_offload(true));
    lab.wait_for_carrier().unwrap();
    for address in [V4, V6] {
        exchange_fast(&[&server.nic], &connect(&stock_client(&lab.client), address).await, MIB)
            .await;
    }
    for name in ["UdpInCsumErrors", "Udp6InCsumErrors"] {
        assert_eq!(lab.client.kernel_counter(name), 0);
    }
    lab.client.run("ethtool -K eth0 rx on || :");
    server.nic.devices()[0].checksum_offload
}

/// The timeout is so long that a packet which waited for it would fail the test.
#[tokio::test]
async fn suspended_interrupts_come_back_for_a_lone_packet() {
    const TIMEOUT: Duration = Duration::from_secs(4);
    // QEMU's igb goes on interrupting while its driver polls.
    let lab = VIRTIO.lab_with_queues(4);
    let server = End::server(&lab.server, auto().mode(XdpMode::ZeroCopy).wait(Wait::IrqSuspend));
    lab.wait_for_carrier().unwrap();
    let set = |settings, wait| {
        lab.server.within(|| set_napi("eth0", settings)).unwrap();
        eventually("the wait mode follows the settings", || server.nic.wait() == wait);
    };
    assert_eq!(server.nic.wait(), Wait::Adaptive);
    // An emulated CPU needs longer than a real one to get from an interrupt to its first poll.
    set([5, 10_000_000, TIMEOUT.as_nanos() as u32], Wait::IrqSuspend);

    let before = lab.server.kernel_counter("TcpExtBusyPollRxPackets");
    for _ in 0..3 {
        let connection = connect(&stock_client(&lab.client), V4).await;
        exchange_fast(&[&server.nic], &connection, MIB).await;
        sleep(Duration::from_millis(100)).await;
        let started = Instant::now();
        exchange(&connection, 1).await;
        assert!(started.elapsed() < TIMEOUT / 2);
    }
    assert!(lab.server.kernel_counter("TcpExtBusyPollRxPackets") > before);

    let thread_time = || {
        let times = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
        Duration::from_nanos(times.split(' ').next().unwrap().parse().unwrap())
    };
    sleep(Duration::from_millis(500)).await;
    let before = thread_time();
    sleep(Duration::from_secs(1)).await;
    assert!(thread_time() - before < Duration::from_millis(200));
    set([0; 3], Wait::Adaptive);
}
