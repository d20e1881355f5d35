//! Endpoints that leave AF_XDP for their kernel socket.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use quinn::{Endpoint, EndpointConfig, TokioRuntime};
use quinn_xdp::XdpSocket;
use qxdp_lab::{Host, Lab};
use tokio::time::timeout;

use crate::support::{
    Download, MIB, V4, connect, eth0, exchange, serve, server_config, stock_client,
};

#[tokio::test]
#[ignore = "needs root"]
async fn an_endpoint_that_is_rebound_to_its_kernel_socket_goes_on_serving() {
    let lab = Lab::pair();
    serve_across_a_rebind(&lab, &lab.client, V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_endpoint_that_is_rebound_to_its_kernel_socket_goes_on_serving_loopback() {
    let lab = Lab::pair();
    serve_across_a_rebind(&lab, &lab.server, "127.0.0.1:4433".parse().unwrap()).await;
}

/// quinn keeps reading its previous socket until the new one receives a connection's packet. When
/// it runs out of time for that socket, it does not come back unless the socket wakes it.
async fn serve_across_a_rebind(lab: &Lab, client: &Host, address: SocketAddr) {
    let (nic, clone, socket) = lab.server.within(|| {
        let nic = eth0().open().unwrap();
        let socket = std::net::UdpSocket::bind("[::]:4433");
        let socket = socket.unwrap();
        (nic.clone(), socket.try_clone().unwrap(), XdpSocket::adopt(&nic, socket).unwrap())
    });
    let server = Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        Some(server_config()),
        Arc::new(socket),
        Arc::new(TokioRuntime),
    );
    let server = server.unwrap();
    tokio::spawn(serve(server.clone()));
    let old = connect(&stock_client(client), address).await;
    let mut download = Download::start(&old, 8 * MIB).await;
    download.advance(2 * MIB).await;
    assert_eq!(nic.stats().rx_xdp_packets > 0, !address.ip().is_loopback());

    server.rebind(clone).unwrap();
    drop(nic);
    let stall = Duration::from_secs(20);
    let finished = timeout(stall, download.finish()).await;
    assert_eq!(finished.expect("the download hangs"), 8 * MIB);
    for _ in 0..4 {
        timeout(stall, exchange(&old, 2 * MIB)).await.expect("the old connection hangs");
        let visit = async { exchange(&connect(&stock_client(client), address).await, MIB).await };
        timeout(stall, visit).await.expect("a new connection hangs");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn releasing_a_socket_lets_a_rebound_endpoint_give_the_interface_back() {
    let lab = Lab::pair();
    let (clone, socket) = lab.server.within(|| {
        let nic = eth0().open().unwrap();
        let socket = std::net::UdpSocket::bind("[::]:4433").unwrap();
        (socket.try_clone().unwrap(), Arc::new(XdpSocket::adopt(&nic, socket).unwrap()))
    });
    let config = Some(server_config());
    let runtime = Arc::new(TokioRuntime);
    let server = Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        config,
        socket.clone(),
        runtime,
    );
    let server = server.unwrap();
    tokio::spawn(serve(server.clone()));
    let connection = connect(&stock_client(&lab.client), crate::support::V4).await;
    exchange(&connection, MIB).await;

    server.rebind(clone).unwrap();
    socket.release();
    drop(socket);
    crate::support::patiently(async {
        while lab.server.xdp_program("eth0").is_some() {
            exchange(&connection, MIB).await;
        }
    })
    .await;
    exchange(&connection, MIB).await;
}
