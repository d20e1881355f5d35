//! The filter and the rate cap, on both paths.

use std::time::{Duration, Instant};

use qxdp_lab::Lab;
use qxdp_udp::Rules;

use crate::rig::{Rig, Route, V4, V6, at, kernel_socket, patiently, until};

#[tokio::test]
#[ignore = "needs root"]
async fn neither_fragments_nor_another_interface_get_round_a_rule() {
    let rig = Rig::new(Lab::pair());
    let other_port = kernel_socket(&rig.lab.server, "[::]:7001");
    rig.warm(V4).await;
    let mut rules = Rules::new();
    rules.deny("0.0.0.0/0").unwrap().deny("2001:db8::/32").unwrap().allow("2001:db8::2").unwrap();
    rig.nic.set_rules(rules).unwrap();

    let before = rig.nic.stats();
    rig.peer.send_to(b"in XDP", V4).await.unwrap();
    until(|| rig.nic.stats().rx_dropped_denied == 1).await;
    rig.peer.send_to(&[0; 3000], V4).await.unwrap();
    kernel_socket(&rig.lab.server, "0.0.0.0:0")
        .send_to(b"loopback", at("127.0.0.1"))
        .await
        .unwrap();
    assert!(rig.receives_nothing().await);
    let after = rig.nic.stats();
    assert_eq!((after.rx_dropped_denied, after.rx_xdp_packets), (3, before.rx_xdp_packets));

    rig.peer.send_to(b"x", "192.0.2.1:7001").await.unwrap();
    patiently(other_port.recv(&mut [0])).await.unwrap();
    assert!(rig.echo(V6, b"allowed").await.1.inbound);
    assert_eq!(rig.echo(V6, &[0; 3000]).await.1, Route::KERNEL);
    assert_eq!(rig.nic.stats().rx_allowed, 2);

    rig.nic.set_rules(Rules::new()).unwrap();
    rig.warm(V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_source_over_its_rate_is_cut_on_either_path() {
    for len in [10, 3000] {
        let rig = Rig::with(Lab::pair(), |builder| {
            builder.rules(Rules::new().source_rate(1).unwrap().clone())
        });
        let started = Instant::now();
        for _ in 0..30 {
            rig.peer.send_to(&vec![0; len], V4).await.unwrap();
        }
        let mut received = 0;
        while !rig.receives_nothing().await {
            received += 1;
        }
        assert!((10..=10 + started.elapsed().as_secs()).contains(&received), "{received}");
        assert_eq!(rig.nic.stats().rx_dropped_source_rate, 30 - received);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_rate_cap_holds_back_both_paths_and_loses_nothing() {
    let rig = Rig::with(Lab::pair(), |builder| builder.max_rate(8_000_000));
    let local = kernel_socket(&rig.lab.server, "[::1]:0");
    for (target, receiver, fast) in
        [(rig.warm(V6).await, &rig.peer, 300), (local.local_addr().unwrap(), &local, 0)]
    {
        let started = Instant::now();
        let before = rig.nic.stats().tx_xdp_packets;
        for _ in 0..300 {
            patiently(rig.socket.send_to(&[0; 952], target)).await.unwrap();
        }
        for _ in 0..300 {
            patiently(receiver.recv(&mut [0])).await.unwrap();
        }
        // 300 packets of 1,000 bytes take 300 ms, less the limiter's credit. A slow host only adds.
        assert!(started.elapsed() > Duration::from_millis(280), "{:?}", started.elapsed());
        assert_eq!(rig.nic.stats().tx_xdp_packets - before, fast);
    }
}
