//! quinn's own calls, on `XdpRuntime`.

use std::{net::UdpSocket, sync::Arc};

use quinn::{Endpoint, EndpointConfig};
use quinn_xdp::XdpRuntime;
use qxdp_lab::Lab;

use crate::support::{Download, End, MIB, V4, client_config, eth0, open, warm_up};

#[tokio::test]
#[ignore = "needs root"]
async fn new_and_rebind_take_af_xdp_as_they_are() {
    let lab = Lab::pair();
    let _server = End::server(&lab.server, eth0());
    let nic = open(&lab.client, eth0());
    let socket = || lab.client.within(|| UdpSocket::bind("[::]:0")).unwrap();
    let runtime = Arc::new(XdpRuntime::new(&nic));
    let mut endpoint = Endpoint::new(EndpointConfig::default(), None, socket(), runtime).unwrap();
    endpoint.set_default_client_config(client_config());
    let client = End { endpoint, nic };

    let connection = client.connect(V4).await;
    let mut download = Download::start(&connection, 24 * MIB).await;
    for _ in 0..5 {
        let traffic = warm_up(&[&client.nic], &connection).await;
        download.advance(4 * MIB).await;
        traffic.assert_fast();
        client.endpoint.rebind(socket()).unwrap();
    }
    assert_eq!(download.finish().await, 24 * MIB);
    assert!(client.nic.stats().rx_xdp_bytes > 24 * MIB as u64);
}
