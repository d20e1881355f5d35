//! Endpoints that share a port, with a BPF program that steers by connection ID.

use std::{sync::Arc, time::Duration};

use quinn::{ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig};
use quinn_xdp::XdpRuntime;
use qxdp_lab::{Lab, steer_by_byte};
use rustix::net::{AddressFamily, SocketType, sockopt};

use crate::support::{V4, connect, eth0, exchange, open, serve, server_config, stock_client};

const ENDPOINTS: u8 = 4;
/// A short header's connection ID starts at 1, and a long one's at 6. So the byte at this offset is
/// the sixth or the first of the ID.
const STEERING_BYTE: u32 = 6;

/// Puts its endpoint's number in both places.
struct Numbered(u8);

impl ConnectionIdGenerator for Numbered {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = fastrand::u64(..).to_ne_bytes();
        id[0] = self.0;
        id[5] = self.0;
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        8
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn every_connection_survives_its_clients_changes_of_port() {
    let lab = Lab::with_queues(2);
    let nic = open(&lab.server, eth0());
    let runtime = Arc::new(XdpRuntime::new(&nic));
    let start = |number| {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
        sockopt::set_socket_reuseport(&socket, true).unwrap();
        rustix::net::bind(&socket, &V4).unwrap();
        steer_by_byte(&socket, STEERING_BYTE, ENDPOINTS.into()).unwrap();
        let mut config = EndpointConfig::default();
        config.cid_generator(move || Box::new(Numbered(number)));
        Endpoint::new(config, Some(server_config()), socket.into(), runtime.clone()).unwrap()
    };
    for number in 0..ENDPOINTS {
        tokio::spawn(serve(lab.server.within(|| start(number))));
    }

    // Each client has several connections on one flow, and they belong to different endpoints.
    let clients = [(); 10].map(|()| stock_client(&lab.client));
    let mut connections = Vec::new();
    for client in clients.iter().cycle().take(40) {
        connections.push(connect(client, V4).await);
    }
    for _ in 0..3 {
        let before = nic.stats();
        for connection in &connections {
            exchange(connection, 200_000).await;
        }
        let after = nic.stats();
        let received = after.rx_xdp_bytes - before.rx_xdp_bytes;
        let sent = after.tx_xdp_bytes - before.tx_xdp_bytes;
        assert!(received.min(sent) > 40 * 100_000, "{after:?}");
        for client in &clients {
            client
                .rebind(lab.client.within(|| std::net::UdpSocket::bind("[::]:0")).unwrap())
                .unwrap();
        }
    }
}
