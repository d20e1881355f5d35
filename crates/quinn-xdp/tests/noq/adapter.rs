//! The guide's adapter for noq's kind of trait, with its workers and a handover.

#![allow(unreachable_pub, reason = "the guide's code is written for another crate")]

#[path = "../adapters/noq_library.rs"]
mod library;
#[path = "../adapters/noq_socket.rs"]
mod socket;

use qxdp_lab::Lab;
use qxdp_quic::Handover;

use crate::support::{
    MIB, V4, connect, eth0, exchange, exchange_fast, open, serve, server_config, stock_client,
};
use library::Fork;

#[tokio::test]
#[ignore = "needs root"]
async fn the_guides_adapter_takes_af_xdp_with_workers_and_through_a_handover() {
    let lab = Lab::with_queues(2);
    let folder = tempfile::tempdir().unwrap();
    let mut versions = Vec::new();
    let mut connections = Vec::new();
    for workers in [2, 1] {
        let nic = open(&lab.server, eth0().workers(workers).standby(true));
        let generation = lab.server.within(|| {
            let mut handover = Handover::<Fork>::connect(folder.path().join("socket")).unwrap();
            let workers = handover.workers(&nic, &[V4]).unwrap();
            for endpoint in workers.endpoints(server_config()).unwrap() {
                tokio::spawn(serve(endpoint));
            }
            handover.take_over().unwrap()
        });
        let connection = connect(&stock_client(&lab.client), V4).await;
        exchange_fast(&[&nic], &connection, 2 * MIB).await;
        connections.push(connection);
        versions.push(generation);
    }
    exchange(&connections[0], MIB).await;
    assert!(versions[1].stats().forwarded > 0);
}
