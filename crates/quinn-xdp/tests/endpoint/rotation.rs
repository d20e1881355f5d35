//! Connection IDs that expire, which only quinn's workers have.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use quinn_xdp::{ConnectionIds, Direction};
use qxdp_lab::Lab;

use crate::{
    suite::workers::Fleet,
    support::{MIB, V4, connect, eth0, exchange, exchange_fast, patiently, stock_client},
};

const LIFETIME: Duration = Duration::from_secs(1);

#[tokio::test]
#[ignore = "needs root"]
async fn a_connection_that_migrates_follows_the_key_through_every_configuration_id() {
    let ids =
        |round: u8| ConnectionIds::new(&[7, 7], [round; 16]).unwrap().config_id(round % 7).unwrap();
    let lab = Lab::with_queues(4);
    let latest = Arc::new(Mutex::new(Vec::new()));
    let record = latest.clone();
    let tap = move |direction, frame: &[u8]| {
        if direction == Direction::Received && frame[42] & 0x80 == 0 {
            *record.lock().unwrap() = frame[43..][..9].into();
        }
    };
    let fleet = Fleet::start_with(&lab.server, eth0().workers(2).tap(tap), |workers| {
        workers.connection_ids(ids(0)).id_lifetime(LIFETIME)
    });
    let endpoint = stock_client(&lab.client);
    let connection = connect(&endpoint, V4).await;
    let migrate = |endpoint: &quinn::Endpoint| {
        let socket = lab.client.within(|| std::net::UdpSocket::bind("[::]:0")).unwrap();
        endpoint.rebind(socket).unwrap();
    };
    // quinn issues one ID too many if a client retires one just as others expire, and the client
    // then closes. So each migration here keeps clear of its own connection's expiries.
    for round in 1..=8 {
        fleet.rotation.rotate(ids(round)).unwrap();
        // A balancer that has only the newest key finds the host.
        let is_routed =
            || ids(round).decode(&latest.lock().unwrap()).is_some_and(|(host, _)| host == [7, 7]);
        patiently(async {
            while !is_routed() {
                exchange(&connection, 10_000).await;
            }
        })
        .await;
        exchange_fast(&[&fleet.nic], &connection, MIB).await;

        let other_endpoint = stock_client(&lab.client);
        let other = connect(&other_endpoint, V4).await;
        exchange(&other, 10_000).await;
        migrate(&other_endpoint);
        exchange_fast(&[&fleet.nic], &other, MIB).await;
    }
    let ids_received = || connection.stats().frame_rx.new_connection_id;
    let before = ids_received();
    while ids_received() == before {
        exchange(&connection, 10_000).await;
    }
    tokio::time::sleep(LIFETIME / 3).await;
    migrate(&endpoint);
    exchange_fast(&[&fleet.nic], &connection, MIB).await;
    assert!(connection.close_reason().is_none());
}
