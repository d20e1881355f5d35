//! What holds in every build, with AF_XDP and without.

#[path = "support/quinn.rs"]
mod library;
#[path = "suite/loopback.rs"]
mod loopback;
#[path = "support/mod.rs"]
mod support;

use std::{net::UdpSocket, sync::Arc};

use quinn::{Endpoint, EndpointConfig};
use quinn_xdp::{Interface, XdpMode, XdpRuntime};

use support::{MIB, client_config, connect, exchange, serve, server_config};

#[tokio::test]
async fn the_runtime_puts_new_and_rebound_sockets_on_its_interface() {
    let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
    let socket = || UdpSocket::bind("127.0.0.1:0").unwrap();
    let server = Endpoint::server(server_config(), "127.0.0.1:0".parse().unwrap()).unwrap();
    tokio::spawn(serve(server.clone()));
    let runtime = Arc::new(XdpRuntime::new(&nic));
    let mut client = Endpoint::new(EndpointConfig::default(), None, socket(), runtime).unwrap();
    client.set_default_client_config(client_config());
    let connection = connect(&client, server.local_addr().unwrap()).await;
    for _ in 0..2 {
        let before = nic.stats().tx_kernel_bytes;
        exchange(&connection, MIB).await;
        assert!(nic.stats().tx_kernel_bytes > before + MIB as u64);
        client.rebind(socket()).unwrap();
    }
}

#[test]
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
fn a_handover_is_refused_with_the_way_round() {
    let error = quinn_xdp::Handover::connect("socket").unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::Unsupported);
    assert!(error.to_string().contains("use `Workers::bind`"), "{error}");
}
