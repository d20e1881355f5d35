//! The guide's adapter for quinn's kind of trait.

#[allow(unreachable_pub, reason = "it is written for another crate")]
#[path = "../adapters/quinn_socket.rs"]
mod socket;

use std::sync::Arc;

use quinn::{Endpoint, TokioRuntime};
use qxdp_lab::Lab;
use qxdp_quic::QuicSocket;

use crate::support::{
    MIB, V4, V6, answer, connect, eth0, exchange_fast, open, server_config, stock_client,
};

#[test]
fn the_guide_shows_the_code_that_is_tested_and_each_socket_fits_in_fifty_lines() {
    let guide = include_str!("../../guides/adapters.md");
    let sockets =
        [include_str!("../adapters/quinn_socket.rs"), include_str!("../adapters/noq_socket.rs")];
    for code in sockets.into_iter().chain([include_str!("../adapters/noq_library.rs")]) {
        assert!(guide.contains(&format!("```rust\n{code}```")), "the guide lacks:\n{code}");
    }
    assert!(sockets.iter().all(|code| code.lines().count() <= 50));
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_guides_socket_takes_af_xdp_with_batches_and_mtu_discovery() {
    let lab = Lab::pair();
    let nic = open(&lab.server, eth0());
    let bound = lab.server.within(|| QuicSocket::bind(&nic, "[::]:4433".parse().unwrap()));
    let socket = Arc::new(socket::Socket(bound.unwrap()));
    let config = Some(server_config());
    let endpoint = Endpoint::new_with_abstract_socket(
        Default::default(),
        config,
        socket,
        Arc::new(TokioRuntime),
    );
    let endpoint = endpoint.unwrap();

    for address in [V4, V6] {
        let client = stock_client(&lab.client);
        let accept = async { endpoint.accept().await.unwrap().await.unwrap() };
        let (accepted, connection) = tokio::join!(accept, connect(&client, address));
        tokio::spawn(answer(accepted.clone()));
        exchange_fast(&[&nic], &connection, 2 * MIB).await;
        let stats = accepted.stats();
        assert!(stats.udp_tx.ios < stats.udp_tx.datagrams, "{stats:?}");
        assert!(stats.path.sent_plpmtud_probes > 0, "{stats:?}");
        assert_eq!(accepted.local_ip().map(|ip| ip.to_canonical()), Some(address.ip()));
    }
}
