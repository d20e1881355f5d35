//! Transfers that must finish while the network changes beneath them.

use std::time::{Duration, Instant};

use qxdp_lab::Lab;
use tokio::time::sleep;

use crate::{
    library::{path_stats, rebind, xdp::XdpSocket},
    support::{
        Download, End, MIB, V4, V6, both, connect, eth0, exchange, exchange_fast, patiently,
        stock_client, warm_up,
    },
};

const FORWARD: &str =
    "add table inet t; add chain inet t c { type filter hook forward priority 0; }";

#[tokio::test]
#[ignore = "needs root"]
async fn five_percent_loss_each_way_is_survived() {
    let lab = Lab::routed();
    lab.router().run(&format!(
        "nft '{FORWARD}; add rule inet t c meta l4proto udp numgen random mod 100 < 5 drop'"
    ));
    let (server, client) = both(&lab);
    for address in [V4, V6] {
        let connection = client.connect(address).await;
        exchange_fast(&[&server.nic, &client.nic], &connection, 2 * MIB).await;
        assert!(path_stats(&connection).lost_packets > 20);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn either_end_of_the_link_goes_down_for_two_seconds() {
    let lab = Lab::pair();
    let (server, client) = both(&lab);
    let connection = client.connect(V4).await;
    exchange_fast(&[&server.nic, &client.nic], &connection, MIB).await;
    let mut download = Download::start(&connection, 48 * MIB).await;
    for host in [&lab.server, &lab.client] {
        download.advance(4 * MIB).await;
        host.run("ip link set eth0 down");
        let outage = async {
            let calls = || server.nic.stats().tx_system_calls + client.nic.stats().tx_system_calls;
            // The far end learns of the lost carrier up to a second late.
            while server.nic.stats().link_up + client.nic.stats().link_up > 0 {
                sleep(Duration::from_millis(10)).await;
            }
            let before = calls();
            sleep(Duration::from_secs(2)).await;
            assert!(calls() - before < 200, "kicking a dead link");
            host.run("ip link set eth0 up");
        };
        tokio::join!(outage, download.advance(8 * MIB));
    }
    // The kernel announces a carrier up to a second late, and that event voids every path.
    lab.wait_for_carrier().unwrap();
    let traffic = warm_up(&[&server.nic, &client.nic], &connection).await;
    assert_eq!(download.finish().await, 48 * MIB);
    traffic.assert_fast();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_nat_that_rebinds_keeps_the_connection() {
    let lab = Lab::routed();
    let map_to = |port| {
        // Stateless, so that no remembered mapping outlives the rule.
        lab.router().run(&format!(
            "nft 'flush ruleset; {FORWARD}; add rule inet t c udp dport 4433 udp sport set {port}; \
             add rule inet t c udp dport {port} udp dport set 5000'"
        ));
    };
    let (server, client) = both(&lab);
    let socket = lab.client.within(|| XdpSocket::bind(&client.nic, "[::]:5000".parse().unwrap()));
    rebind(&client.endpoint, socket.unwrap());
    map_to(6000);
    let connection = client.connect(V4).await;
    let traffic = warm_up(&[&server.nic], &connection).await;
    let mut download = Download::start(&connection, 24 * MIB).await;
    for port in [6001, 6002] {
        download.advance(8 * MIB).await;
        map_to(port);
        // Only a packet from the client can show the server the new mapping.
        connection.send_datagram("here".into()).unwrap();
    }
    assert_eq!(download.finish().await, 24 * MIB);
    assert!(connection.stats().frame_rx.path_challenge >= 2);
    traffic.assert_fast();
}

#[tokio::test]
#[ignore = "needs root"]
async fn mtu_discovery_settles_below_a_narrow_hop() {
    let lab = Lab::routed();
    let (server, client) = both(&lab);
    let wide = client.connect(V4).await;
    exchange_fast(&[&server.nic], &wide, 4 * MIB).await;
    assert_eq!(path_stats(&wide).current_mtu, 1452);

    lab.router().run("ip link set to-server mtu 1300; ip link set to-client mtu 1300");
    for (address, most) in [(V4, 1272), (V6, 1252)] {
        let connection = client.connect(address).await;
        patiently(async {
            while path_stats(&connection).current_mtu == 1200 {
                exchange(&connection, MIB).await;
            }
        })
        .await;
        exchange(&connection, 4 * MIB).await;
        assert!((1201..=most).contains(&path_stats(&connection).current_mtu));
        // The search is over, so no further ICMP has the path looked up again.
        exchange_fast(&[&server.nic], &connection, MIB).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn our_own_mtu_is_lowered_mid_transfer() {
    let lab = Lab::pair();
    let (server, client) = both(&lab);
    let connection = client.connect(V6).await;
    exchange_fast(&[&server.nic], &connection, MIB).await;
    let mut download = Download::start(&connection, 24 * MIB).await;
    download.advance(8 * MIB).await;
    lab.server.run("ip link set eth0 mtu 1300");
    assert_eq!(download.finish().await, 24 * MIB);
    assert!(server.nic.stats().tx_dropped_too_large > 0);
    exchange_fast(&[&server.nic], &connection, 4 * MIB).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn one_unreachable_client_does_not_hold_up_another() {
    let lab = Lab::pair();
    let (server, client) = both(&lab);
    let mut stranded = Download::start(&client.connect(V4).await, 16 * MIB).await;
    let other = client.connect(V6).await;
    stranded.advance(4 * MIB).await;

    lab.client.run("ip address delete 192.0.2.2/24 dev eth0");
    lab.server.run("ip -4 neighbour flush all");
    let outage = async {
        tokio::join!(exchange(&other, 8 * MIB), sleep(Duration::from_secs(2)));
        lab.client.configure("eth0", &["192.0.2.2/24"]).unwrap();
    };
    assert_eq!(tokio::join!(stranded.finish(), outage).0, 16 * MIB);
    // The kernel gets all that is sent to a neighbour that does not answer, a whole window at first.
    let stats = server.nic.stats();
    assert!(stats.tx_xdp_bytes > 20 * MIB as u64 && stats.frames_lost == 0, "{stats:?}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn route_churn_leaves_a_transfer_on_the_fast_path() {
    let lab = Lab::routed();
    let (server, client) = both(&lab);
    let connection = client.connect(V4).await;
    let traffic = warm_up(&[&server.nic], &connection).await;
    let mut download = Download::start(&connection, 40 * MIB).await;
    for round in 0..20 {
        lab.server.run(&format!(
            "seq 250 | sed 's|.*|route replace 203.0.113.& via 192.0.2.254 metric {round}|' | ip -batch -"
        ));
        download.advance(MIB).await;
    }
    traffic.assert_fast();

    // A change of device voids every path, so the transfer has to find its way back each time.
    for _ in 0..20 {
        lab.server.run("ip link add scratch type bridge; ip link delete scratch");
        download.advance(MIB).await;
        _ = warm_up(&[&server.nic], &connection).await;
    }
    exchange_fast(&[&server.nic], &connection, MIB).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn closing_mid_transfer_detaches_even_if_frames_never_leave() {
    let lab = Lab::pair();
    let server = End::server(&lab.server, eth0().max_rate(64_000));
    let connection = connect(&stock_client(&lab.client), V4).await;
    Download::start(&connection, MIB).await.advance(4000).await;
    let socket = lab.server.within(|| server.nic.bind("[::]:0".parse().unwrap())).unwrap();
    // An endpoint keeps its socket until its connections have drained, which is not ours to bound.
    server.endpoint.close(0u32.into(), b"");
    patiently(server.endpoint.wait_idle()).await;

    // At this rate, 120 frames take over 20 seconds to leave. A flow may queue only a few.
    patiently(async {
        while server.nic.stats().frames_sending < 120 {
            for port in 1..=32 {
                _ = socket.try_send_to(&[0; 1400], ([192, 0, 2, 2], port).into());
            }
            sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
    let started = Instant::now();
    drop((socket, server));
    let bound = Duration::from_secs(5);
    while lab.server.xdp_program("eth0").is_some() && started.elapsed() < bound {
        sleep(Duration::from_millis(50)).await;
    }
    assert!(started.elapsed() < bound, "attached for {:?} after closing", started.elapsed());
}
