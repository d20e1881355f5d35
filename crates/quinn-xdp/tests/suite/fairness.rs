//! How connections divide a rate cap.

use std::time::Duration;

use qxdp_lab::Lab;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    library::{
        quic::{Connection, Endpoint},
        xdp::{Interface, XdpMode},
    },
    support::{Download, End, MIB, V4, connect, eth0, patiently, stock_client, warm_up},
};

const RATE: u64 = 10_000_000;

#[tokio::test]
#[ignore = "needs root"]
async fn new_clients_get_their_share_of_a_capped_kernel_path() {
    let lab = Lab::pair();
    let _server = End::server(&lab.server, eth0().mode(XdpMode::Off).max_rate(RATE));
    assert_equal_shares(&[(); 4].map(|()| stock_client(&lab.client)), &[]).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn two_connections_of_one_client_socket_share_a_cap_on_af_xdp() {
    let lab = Lab::pair();
    let server = End::server(&lab.server, eth0().max_rate(RATE));
    let client = stock_client(&lab.client);
    assert_equal_shares(&[client.clone(), client], &[&server.nic]).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn two_connections_of_one_client_socket_share_a_cap_on_the_kernel_path() {
    let lab = Lab::pair();
    let _server = End::server(&lab.server, eth0().mode(XdpMode::Off).max_rate(RATE));
    let client = stock_client(&lab.client);
    assert_equal_shares(&[client.clone(), client], &[]).await;
}

/// Starts an endless download from each client in turn, while the earlier ones fill the cap.
///
/// The shares are measured on traffic that takes AF_XDP on each of `fast_nics`.
async fn assert_equal_shares(clients: &[Endpoint], fast_nics: &[&Interface]) {
    let mut connections = Vec::new();
    let mut downloads = JoinSet::new();
    for (nth, client) in clients.iter().enumerate() {
        let start = async {
            let connection = connect(client, V4).await;
            let mut download = Download::start(&connection, 1024 * MIB).await;
            download.advance(MIB / 8).await;
            downloads.spawn(download.finish());
            connections.push(connection);
        };
        let started = timeout(Duration::from_secs(20), start).await;
        assert!(started.is_ok(), "connection {nth} is starved from its start");
    }

    let traffic = warm_up(fast_nics, &connections[0]).await;
    let received = |connection: &Connection| connection.stats().udp_rx.bytes;
    let before: Vec<_> = connections.iter().map(received).collect();
    let shares = || connections.iter().zip(&before).map(|(each, before)| received(each) - before);
    patiently(async {
        while shares().sum::<u64>() < 3 * MIB as u64 {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    let shares: Vec<_> = shares().collect();
    let equal = shares.iter().sum::<u64>() / shares.len() as u64;
    assert!(shares.iter().all(|&share| share > equal * 3 / 4), "bytes received: {shares:?}");
    traffic.assert_fast();
}
