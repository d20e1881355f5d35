//! Many responses on one HTTP/2 connection.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::rig::{Rig, request};

#[tokio::test]
async fn six_downloads_all_move_beside_one_that_is_not_read() {
    let rig = Rig::new();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let server = rig.server.clone();
    let identity = rig.identity.clone();
    tokio::spawn(async move { server.serve_tcp(listener, &identity, 443).await });

    // The connection's window is the tightest limit in the first case, and TCP is in the second.
    for connection_window in [(1 << 20) + (64 << 10), 16 << 20] {
        let tcp = TcpStream::connect(address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        let connector = TlsConnector::from(Arc::new(rig.client_tls(b"h2")));
        let tls = connector.connect("127.0.0.1".try_into().unwrap(), tcp).await.unwrap();
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(1 << 20).initial_connection_window_size(connection_window);
        let (mut sender, driver) = builder.handshake::<_, bytes::Bytes>(tls).await.unwrap();
        tokio::spawn(driver);

        let mut bodies = Vec::new();
        for _ in 0..7 {
            let request = request("/synthetic/1G").body(()).unwrap();
            let (response, _) = sender.send_request(request, true).unwrap();
            bodies.push(response.await.unwrap().into_body());
        }
        let _unread = bodies.pop();
        let mut received = [0; 6];
        let read = poll_fn(|cx| {
            for (body, received) in bodies.iter_mut().zip(&mut received) {
                while let Poll::Ready(chunk) = body.poll_data(cx) {
                    let len = chunk.unwrap().unwrap().len();
                    body.flow_control().release_capacity(len).unwrap();
                    *received += len;
                }
            }
            if received.iter().sum::<usize>() < 32 << 20 { Poll::Pending } else { Poll::Ready(()) }
        });
        timeout(Duration::from_secs(60), read).await.unwrap();
        assert!(received.iter().all(|&bytes| bytes > 2 << 20), "{received:?}");
    }
}
