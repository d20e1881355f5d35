//! The shared suite on noq, and the two adapters against each other.

#![cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
#![allow(unused_mut, reason = "quinn needs `mut` where noq does not")]

mod adapter;
mod library;
#[path = "../suite/loopback.rs"]
mod loopback;
#[path = "../suite/mod.rs"]
mod suite;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support"]
mod with_quinn {
    #[path = "quinn.rs"]
    mod library;
    #[path = "mod.rs"]
    #[allow(clippy::duplicate_mod, reason = "it is the same code on another library")]
    pub(crate) mod support;
}

use std::time::Duration;

use qxdp_lab::Lab;

use support::{End, MIB, V4, V6, eth0, exchange, exchange_fast, patiently};
use with_quinn::support as quinn_side;

#[tokio::test]
#[ignore = "needs root"]
async fn a_quinn_client_talks_to_a_noq_server() {
    let lab = Lab::pair();
    let server = End::server(&lab.server, eth0());
    let client = quinn_side::End::client(&lab.client, eth0());
    for address in [V4, V6] {
        quinn_side::exchange_fast(
            &[&server.nic, &client.nic],
            &client.connect(address).await,
            8 * MIB,
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_noq_client_talks_to_a_quinn_server() {
    let lab = Lab::pair();
    let server = quinn_side::End::server(&lab.server, eth0());
    let client = End::client(&lab.client, eth0());
    for address in [V4, V6] {
        exchange_fast(&[&server.nic, &client.nic], &client.connect(address).await, 8 * MIB).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn stateless_replies_over_a_cap_are_counted_and_hold_up_nobody() {
    let lab = Lab::pair();
    let server = End::server(&lab.server, eth0().max_rate(100_000));
    let peer = lab.client.within(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
    // An Initial of a version that nobody has, which draws a Version Negotiation.
    let mut packet = [0; 1200];
    packet[..6].copy_from_slice(&[0xc0, 0x1a, 0x2a, 0x3a, 0x4a, 8]);
    patiently(async {
        while server.nic.stats().tx_dropped_blocked == 0 {
            for _ in 0..50 {
                _ = peer.send_to(&packet, V4);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
    let client = End::client(&lab.client, eth0());
    exchange(&client.connect(V4).await, 1000).await;
    assert!(server.nic.stats().tx_xdp_packets > 0);
}
