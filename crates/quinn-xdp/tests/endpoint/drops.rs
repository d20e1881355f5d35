//! Each datagram that is dropped moves a counter.

use std::{io::ErrorKind, time::Duration};

use quinn::{AsyncUdpSocket, udp::Transmit};
use quinn_xdp::{Interface, XdpMode, XdpSocket};
use qxdp_lab::Lab;
use tokio::time::{Instant, sleep};

use crate::support::{End, MIB, V4, connect, eth0, exchange, patiently, stock_client};

fn dropped_blocked(nic: &Interface) -> u64 {
    let metric = nic.stats().metrics().find(|metric| metric.name == "tx_dropped_blocked");
    metric.expect("there is no metric `tx_dropped_blocked`").value
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_refused_transmit_that_nobody_waits_to_retry_is_counted() {
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::pair();
        let nic = lab.server.within(|| eth0().mode(mode).max_rate(1_000_000).open()).unwrap();
        let socket = lab.server.within(|| XdpSocket::bind(&nic, V4)).unwrap();
        let send = |contents| {
            socket.try_send(&Transmit {
                destination: "192.0.2.2:9".parse().unwrap(),
                ecn: None,
                contents,
                segment_size: Some(1000),
                src_ip: None,
            })
        };
        patiently(async {
            while mode != XdpMode::Off && nic.stats().tx_xdp_packets == 0 {
                send(b"warm").unwrap();
                sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
        let refusal = (0..10_000).find_map(|_| send(&[0; 3000]).err()).expect("none was refused");
        assert_eq!(refusal.kind(), ErrorKind::WouldBlock);

        // The next send shows that no poller is going to take up the refusal.
        sleep(Duration::from_millis(1500)).await;
        let expected = 3 + u64::from(send(b"x").is_err());
        let deadline = Instant::now() + Duration::from_secs(5);
        while dropped_blocked(&nic) < 3 && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
        assert!((3..=expected).contains(&dropped_blocked(&nic)), "{mode}: {:?}", nic.stats());
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_refused_transmit_that_quinn_retries_is_not_counted_as_dropped() {
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::pair();
        let server = End::server(&lab.server, eth0().mode(mode).max_rate(20_000_000));
        exchange(&connect(&stock_client(&lab.client), V4).await, MIB).await;
        assert!(server.nic.stats().tx_blocked > 0, "{mode}");
        assert_eq!(dropped_blocked(&server.nic), 0, "{mode}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn datagrams_that_are_unread_when_their_socket_closes_are_counted() {
    let lab = Lab::pair();
    // The endpoint reads the ring, and so moves the other socket's datagrams to its inbox.
    let server = End::server(&lab.server, eth0());
    let address = "192.0.2.1:7000".parse().unwrap();
    let unread = lab.server.within(|| XdpSocket::bind(&server.nic, address)).unwrap();
    let peer = lab.client.within(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
    for _ in 0..10 {
        peer.send_to(b"x", address).unwrap();
    }
    patiently(async {
        while server.nic.stats().rx_xdp_packets < 10 {
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;

    drop(unread);
    let deadline = Instant::now() + Duration::from_secs(5);
    while server.nic.stats().rx_dropped_no_socket < 10 && Instant::now() < deadline {
        sleep(Duration::from_millis(5)).await;
    }
    assert_eq!(server.nic.stats().rx_dropped_no_socket, 10);
}
