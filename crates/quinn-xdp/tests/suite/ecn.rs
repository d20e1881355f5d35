//! Paths on which a box drops the packets that carry an ECN mark.

use std::time::Duration;

use qxdp_lab::{Host, Lab};
use tokio::time::timeout;

use crate::{
    library::{
        rebind,
        xdp::{Interface, XdpMode, XdpSocket},
    },
    support::{End, MIB, V4, V6, both, eth0, exchange, exchange_fast, stock_client},
};

const FORWARD: &str =
    "add table inet t; add chain inet t c { type filter hook forward priority 0; }";
const TO_SERVER: &str = "udp dport 4433";
const TO_CLIENT: &str = "udp sport 4433";

/// A lab whose router drops the marked packets of these directions.
fn dropping_marks(directions: &[&str]) -> Lab {
    let lab = Lab::routed();
    for direction in directions {
        lab.router().run(&format!(
            "nft '{FORWARD}; add rule inet t c {direction} ip ecn != not-ect counter drop; \
             add rule inet t c {direction} ip6 ecn != not-ect counter drop'"
        ));
    }
    lab
}

/// The packets that each of the router's rules has counted.
fn counts(router: &Host) -> Vec<u64> {
    let rules = router.run("nft list ruleset");
    let counters = rules.split("counter packets ").skip(1);
    counters.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_path_that_drops_marks_either_way_connects_on_af_xdp() {
    let run = async |directions: &[&str]| {
        let lab = dropping_marks(directions);
        let (server, client) = both(&lab);
        let connections = tokio::join!(client.connect(V4), client.connect(V6));
        for connection in [connections.0, connections.1] {
            exchange_fast(&[&server.nic, &client.nic], &connection, MIB / 4).await;
        }
        assert!(counts(lab.router()).iter().all(|&dropped| dropped > 0));
    };
    tokio::join!(run(&[TO_SERVER]), run(&[TO_CLIENT]), run(&[TO_SERVER, TO_CLIENT]));
}

#[tokio::test]
#[ignore = "needs root"]
async fn without_af_xdp_it_connects_too_where_the_library_s_own_socket_does_not() {
    let lab = dropping_marks(&[TO_SERVER, TO_CLIENT]);
    let server = End::server(&lab.server, eth0().mode(XdpMode::Off));
    let client = End::client(&lab.client, Interface::builder("missing0").fallback(true));
    let stock = stock_client(&lab.client);
    let stock_attempt = stock.connect(V4, "localhost").unwrap();

    exchange(&client.connect(V4).await, MIB / 4).await;
    assert!(timeout(Duration::from_millis(100), stock_attempt).await.is_err());
    for nic in [&server.nic, &client.nic] {
        assert_eq!(nic.stats().tx_xdp_packets, 0);
    }
}

/// A server starts to mark again for each new address of its client.
#[tokio::test]
#[ignore = "needs root"]
async fn a_client_behind_such_a_box_can_change_its_port() {
    let lab = dropping_marks(&[TO_SERVER, TO_CLIENT]);
    let (server, client) = both(&lab);
    let connection = client.connect(V4).await;
    exchange(&connection, MIB / 4).await;

    let socket = lab.client.within(|| XdpSocket::bind(&client.nic, "[::]:0".parse().unwrap()));
    rebind(&client.endpoint, socket.unwrap());
    exchange_fast(&[&server.nic, &client.nic], &connection, MIB / 4).await;
    assert!(connection.stats().frame_rx.path_challenge > 0);
}

/// A connection does give up its marks if the wrong packet of its handshake is lost, so the test
/// asks for a majority.
#[tokio::test]
#[ignore = "needs root"]
async fn marks_stay_on_a_lossy_path_and_beside_a_connection_that_gave_them_up() {
    const CONNECTIONS: usize = 9;
    let lab = Lab::routed();
    let router = lab.router();
    let (server, client) = both(&lab);
    router.run(&format!("nft '{FORWARD}; add rule inet t c ip6 ecn != not-ect drop'"));
    let unmarked = client.connect(V6).await;

    router.run("nft 'add rule inet t c ip protocol udp numgen random mod 100 < 1 drop'");
    let mut marked_both_ways = 0;
    for _ in 0..CONNECTIONS {
        let connection = client.connect(V4).await;
        exchange(&unmarked, 1000).await;
        exchange_fast(&[&server.nic, &client.nic], &connection, MIB / 8).await;
        router.run(&format!(
            "nft 'add chain inet t marks {{ type filter hook forward priority 1; }}; \
             flush chain inet t marks; \
             add rule inet t marks {TO_SERVER} ip ecn ect0 counter; \
             add rule inet t marks {TO_CLIENT} ip ecn ect0 counter'"
        ));
        exchange(&connection, MIB / 8).await;
        if counts(router).iter().all(|&marked| marked > 50) {
            marked_both_ways += 1;
        }
    }
    assert!(marked_both_ways > CONNECTIONS / 2, "{marked_both_ways}");
}
