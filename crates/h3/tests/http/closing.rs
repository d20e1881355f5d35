//! A connection ends when its client has read everything, and in bounded time if it never does.

use std::{sync::Arc, time::Duration};

use quinn::{ConnectionError, TransportConfig};
use qxdp_h3::Limits;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;

use crate::{
    peer::Peer,
    rig::{Rig, until},
};

const LONG: Duration = Duration::from_secs(60);
const GOAWAY: u8 = 0x07;

/// A client that has had a response and then a `GOAWAY`, and keeps its connection alive.
async fn dismissed_client(rig: &Rig, dismiss: impl FnOnce()) -> (Peer, quinn::RecvStream) {
    let mut transport = TransportConfig::default();
    transport.keep_alive_interval(Some(Duration::from_millis(50)));
    let peer = Peer::connect(rig, rig.address, transport).await;
    let mut control = peer.quic.accept_uni().await.unwrap();
    let _settings = control.read_chunk(usize::MAX, true).await.unwrap();
    peer.fetch("/synthetic/100K", "").await.end().await;
    dismiss();
    let frame = timeout(LONG, control.read_chunk(usize::MAX, true)).await.unwrap();
    assert_eq!(frame.unwrap().unwrap().bytes[0], GOAWAY);
    (peer, control)
}

#[tokio::test]
async fn a_connection_that_is_idle_retired_or_stopped_is_left_to_its_client_to_close() {
    let check = async |idle_timeout, dismiss: fn(&Rig)| {
        let rig = Rig::with(false, |limits| {
            limits.idle_timeout = idle_timeout;
            limits.drain_timeout = LONG;
        });
        let (peer, _control) = dismissed_client(&rig, || dismiss(&rig)).await;
        // This outlasts the notice that a retired server gives to a connection.
        sleep(Duration::from_millis(1500)).await;
        assert_eq!(peer.quic.close_reason(), None);
        drop(peer);
        until("the connection is gone", || rig.server.stats().quic.open == 0).await;
    };
    tokio::join!(
        check(Duration::from_secs(3), |_| {}),
        check(LONG, |rig| rig.server.set_retired(true)),
        check(LONG, |rig| rig.server.shutdown()),
    );
}

#[tokio::test]
async fn a_client_that_never_closes_cannot_keep_a_server_from_stopping() {
    let rig = Rig::with(false, |limits| limits.drain_timeout = Duration::from_secs(2));
    let (peer, _control) = dismissed_client(&rig, || rig.server.shutdown()).await;
    let reason = timeout(LONG, peer.quic.closed()).await.unwrap();
    assert!(matches!(reason, ConnectionError::ApplicationClosed(_)), "{reason}");
    timeout(LONG, rig.serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_client_that_never_closes_is_closed_after_its_time_to_read_or_for_a_newcomer() {
    // The client's packets alone keep this connection open until the server closes it.
    let rig = Rig::with(false, |limits| limits.idle_timeout = Duration::from_millis(1500));
    let timed_out = async {
        let (peer, _control) = dismissed_client(&rig, || rig.server.set_retired(true)).await;
        timeout(LONG, peer.quic.closed()).await.unwrap();
    };

    let full = Rig::with(false, |limits| limits.connections = 1);
    let evicted = async {
        let (_peer, _control) = dismissed_client(&full, || full.server.set_retired(true)).await;
        while full.connect().await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    let ((), evicted) = tokio::join!(timed_out, timeout(LONG, evicted));
    evicted.unwrap();
}

#[tokio::test]
async fn a_client_that_ignores_goaway_is_closed_so_that_it_connects_again() {
    let rig = Rig::with(false, |limits| limits.drain_timeout = 10 * LONG);
    let (peer, _control) = dismissed_client(&rig, || rig.server.shutdown()).await;
    let insist = async {
        while let Ok((mut request, _response)) = peer.quic.open_bi().await {
            _ = request.write_all(&[0x01]).await;
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(Duration::from_secs(20), insist).await.unwrap();
}

async fn request_over_tcp(
    limit: impl FnOnce(&mut Limits),
) -> (Rig, tokio_rustls::client::TlsStream<TcpStream>) {
    let rig = Rig::with(false, limit);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tcp = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let server = rig.server.clone();
    let identity = rig.identity.clone();
    tokio::spawn(async move { server.serve_tcp(listener, &identity, 443).await });
    let connector = TlsConnector::from(Arc::new(rig.client_tls(b"http/1.1")));
    let mut tls = connector.connect("127.0.0.1".try_into().unwrap(), tcp).await.unwrap();
    let request = b"GET /synthetic/1M HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    tls.write_all(request).await.unwrap();
    (rig, tls)
}

#[tokio::test]
async fn a_tcp_client_that_sends_while_it_reads_draws_no_reset() {
    let (rig, mut tls) = request_over_tcp(|_| {}).await;
    let mut received = 0;
    let mut buffer = [0; 16 << 10];
    while let len @ 1.. = tls.read(&mut buffer).await.unwrap() {
        received += len;
        tls.write_all(b"\r\n").await.unwrap();
        sleep(Duration::from_millis(2)).await;
    }
    assert!(received > 1 << 20);
    drop(tls);
    until("the connection is gone", || rig.server.stats().tcp.open == 0).await;
}

#[tokio::test]
async fn a_tcp_client_that_never_closes_is_closed_after_its_time_to_read() {
    let (rig, mut tls) =
        request_over_tcp(|limits| limits.idle_timeout = Duration::from_millis(200)).await;
    // A machine that stalls may miss the request, and the connection must end in either case.
    _ = tls.read_to_end(&mut Vec::new()).await;
    until("the connection is gone", || rig.server.stats().tcp.open == 0).await;
}
