//! quinn's own calls, on `XdpRuntime`.

use std::{net::UdpSocket, sync::Arc};

use quinn::{Endpoint, EndpointConfig};
use quinn_xdp::XdpRuntime;
use qxdp_lab::Lab;

use crate::support::{Download, End, MIB, V4, client_config, eth0};

#[tokio::test]
#[ignore = "needs root"]
async fn new_and_rebind_take_af_xdp_as_they_are() {
    let lab = Lab::pair();
    let (_server, nic) =
        (End::server(&lab.server, eth0()), lab.client.within(|| eth0().open()).unwrap());
    let socket = || lab.client.within(|| UdpSocket::bind("[::]:0")).unwrap();
    let runtime = Arc::new(XdpRuntime::new(&nic));
    let mut endpoint = Endpoint::new(EndpointConfig::default(), None, socket(), runtime).unwrap();
    endpoint.set_default_client_config(client_config());
    let client = End { endpoint, nic };

    let mut download = Download::start(&client.connect(V4).await, 24 * MIB).await;
    for _ in 0..5 {
        download.advance(4 * MIB).await;
        client.endpoint.rebind(socket()).unwrap();
    }
    assert_eq!(download.finish().await, 24 * MIB);
    client.assert_fast();
    assert!(client.nic.stats().rx_xdp_bytes > 24 * MIB as u64);
}
