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
        workers.connection_ids(ids(0)).id_lifetime(Duration::from_millis(100))
    });
    let endpoint = stock_client(&lab.client);
    let connection = connect(&endpoint, V4).await;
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
        endpoint
            .rebind(lab.client.within(|| std::net::UdpSocket::bind("[::]:0")).unwrap())
            .unwrap();
        exchange_fast(&[&fleet.nic], &connection, MIB).await;
    }
    assert!(connection.close_reason().is_none());
}
