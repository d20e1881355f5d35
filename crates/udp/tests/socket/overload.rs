//! A socket that is not read, and counters that are read from awkward places.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering},
};

use qxdp_lab::{Bystanders, Lab};
use qxdp_udp::{Interface, XdpMode};

use crate::rig::{Rig, V4, patiently, until};

#[tokio::test]
#[ignore = "needs root"]
async fn a_full_ring_drops_and_counts_only_our_packets_and_is_not_taken_for_deaf() {
    for mode in [XdpMode::Native, XdpMode::Generic] {
        let rig = Rig::with(Lab::pair(), |builder| builder.mode(mode).rx_ring(64));
        let mut bystanders = Bystanders::connect(&rig.lab);
        rig.lab.flood(V4, 1000);
        until(|| rig.nic.stats().rx_dropped_ring_full == 1000 - 64).await;
        assert_eq!(rig.nic.queue_stats()[0].rx_dropped_ring_full, 1000 - 64);
        bystanders.assert_served(&rig.lab, "while the ring is full");
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;

        assert_eq!(patiently(rig.socket.recv_in_place(1000, |_| {})).await.unwrap(), 64);
        rig.warm(V4).await;
        let stats = rig.nic.stats();
        assert_eq!(
            (stats.queues_deaf, stats.rx_dropped_undelivered, stats.rx_kernel_packets),
            (0, 0, 0)
        );
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_counters_can_be_read_from_a_tap_and_from_an_in_place_receive() {
    let shared = Arc::new(Mutex::new(None::<Interface>));
    let seen = Arc::new(AtomicU64::new(0));
    let tapped = shared.clone();
    let calls = seen.clone();
    let rig = Rig::with(Lab::pair(), |builder| {
        builder.tap(move |_, _| {
            let stats = tapped.lock().unwrap().as_ref().map(Interface::stats).unwrap();
            assert!(stats.frames > 0 && stats.frames_lost == 0, "{stats:?}");
            calls.fetch_add(1, Ordering::Relaxed);
        })
    });
    *shared.lock().unwrap() = Some(rig.nic.clone());
    rig.warm(V4).await;
    let frames = rig.nic.stats().frames;
    rig.peer.send_to(b"x", V4).await.unwrap();
    patiently(rig.socket.recv_in_place(1, |_| assert_eq!(rig.nic.stats().frames, frames)))
        .await
        .unwrap();
    assert!(seen.load(Ordering::Relaxed) >= 7);
    shared.lock().unwrap().take();
}
