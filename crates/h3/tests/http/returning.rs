//! Resumption, 0-RTT, and connections that are served before their handshake is complete.

mod first_flight;
mod rig;

use std::{fs, net::SocketAddr, sync::Arc, time::Duration};

use quinn::NoneTokenStore;
use qxdp_h3::Identity;
use rustls::{
    ClientConfig, HandshakeKind, NamedGroup,
    client::{
        ClientSessionMemoryCache, ClientSessionStore, Resumption, Tls12ClientSessionValue,
        Tls12Resumption, Tls13ClientSessionValue,
    },
    crypto::aws_lc_rs::kx_group::{SECP384R1, X25519, X25519MLKEM768},
    pki_types::ServerName,
    version::{TLS12, TLS13},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::sleep,
};
use tokio_rustls::TlsConnector;

use first_flight::FirstFlight;
use rig::{GET, HEAD, NAME, OTHER_NAME, Rig, Visitor, ask, loopback, patiently, read, until};

/// More clients than rustls's own store has room for.
const OTHER_CLIENTS: usize = 270;

#[tokio::test]
async fn get_and_head_take_one_round_trip_after_other_clients_at_another_endpoint_and_a_reload() {
    let rig = Rig::new(|_| {});
    let visitor = rig.known_visitor().await;
    for _ in 0..OTHER_CLIENTS {
        rig.known_visitor().await;
    }
    // The client does not trust this certificate, so only resumption can succeed.
    rig.identities.set(0, Identity::self_signed([NAME]).unwrap());

    let (connection, _path) = visitor.return_early(rig.addresses[1]).await;
    let get = ask(&connection, GET, "/synthetic/1K").await;
    let head = ask(&connection, HEAD, "/synthetic/1K").await;
    assert!(read(get).await.len() > 1024);
    assert!(read(head).await.len() < 1024);
}

#[tokio::test]
async fn a_first_flight_that_is_replayed_gets_no_response() {
    let rig = Rig::new(|limits| limits.drain_timeout = Duration::ZERO);
    let visitor = rig.known_visitor().await;
    let (connection, path) = visitor.return_early(rig.addresses[0]).await;
    read(ask(&connection, GET, "/synthetic/1").await).await;

    let recorded = path.traffic().first_flight.clone();
    let socket = UdpSocket::bind(loopback()).await.unwrap();
    for datagram in recorded {
        socket.send_to(&datagram, rig.addresses[1]).await.unwrap();
    }
    patiently(socket.recv(&mut [0; 2048])).await.unwrap();
    // By the end of this visit, the endpoint has dealt with all that came before it.
    rig.visitor().visit(rig.addresses[1]).await;
    assert_eq!(rig.stop().await, 3, "there were two visits and one early request");
}

#[tokio::test]
async fn a_ticket_serves_only_the_name_that_it_was_issued_for() {
    let rig = Rig::new(|_| {});
    for (name, is_accepted) in [(NAME, true), (OTHER_NAME, false)] {
        let mut tls = rig.tls(&TLS13, &[X25519]);
        tls.resumption = Resumption::store(Arc::new(AnyName(ClientSessionMemoryCache::new(64))));
        let visitor = Visitor::new(tls);
        visitor.visit(rig.addresses[0]).await;
        let (_connection, accepted) = visitor.start(rig.addresses[0], name).into_0rtt().unwrap();
        assert_eq!(patiently(accepted).await, is_accepted);
    }
}

#[tokio::test]
async fn settings_are_in_the_first_flight_for_a_hello_of_one_packet_or_two() {
    let rig = Rig::new(|_| {});
    for group in [X25519, X25519MLKEM768] {
        let visitor = Visitor::new(rig.tls(&TLS13, &[group]));
        let path = FirstFlight::to(rig.addresses[0]).await;
        let connection = patiently(visitor.start(path.address, NAME)).await.unwrap();
        let mut control = patiently(connection.accept_uni()).await.unwrap();
        let mut types = [0xff; 2];
        patiently(control.read_exact(&mut types)).await.unwrap();
        assert_eq!(types, [0x00, 0x04]);
    }
    assert_eq!(rig.server.stats().quic.handshakes_completed, 0);
}

#[tokio::test]
async fn a_client_that_is_asked_for_another_key_share_is_served() {
    let rig = Rig::new(|_| {});
    Visitor::new(rig.tls(&TLS13, &[SECP384R1, X25519])).visit(rig.addresses[0]).await;
}

#[tokio::test]
async fn only_a_token_lifts_the_amplification_limit_and_any_endpoint_takes_it() {
    let rig = Rig::new(|_| {});
    let with_token = rig.known_visitor().await;
    let (connection, _path) = with_token.return_early(rig.addresses[1]).await;
    assert!(read(ask(&connection, GET, "/synthetic/8K").await).await.len() > 8 << 10);

    let mut without_token = rig.known_visitor().await;
    without_token.config.token_store(Arc::new(NoneTokenStore));
    let (connection, path) = without_token.return_early(rig.addresses[1]).await;
    let mut response = ask(&connection, GET, "/synthetic/1M").await;
    patiently(response.read_exact(&mut [0; 1024])).await.unwrap();
    rig.visitor().visit(rig.addresses[1]).await;
    let traffic = path.traffic();
    let received: usize = traffic.first_flight.iter().map(Vec::len).sum();
    // quinn fills the datagram in which it reaches the limit.
    assert!(traffic.bytes_to_client < 3 * received + 1200, "{}", traffic.bytes_to_client);
}

#[tokio::test]
async fn early_requests_from_forged_addresses_evict_nobody_and_end_with_the_handshake_s_time() {
    const BUDGET: usize = 16 << 20;
    const FORGED: usize = 8;
    let rig = Rig::new(|limits| {
        limits.response_memory = BUDGET;
        limits.handshakes = FORGED;
    });
    fs::write(rig.folder.path().join("file"), vec![7; 4 << 20]).unwrap();
    fs::write(rig.folder.path().join("small"), vec![7; 60_000]).unwrap();
    let mut visitors = Vec::new();
    for _ in 0..FORGED {
        visitors.push(rig.known_visitor().await);
    }
    let reader = rig.visitor().start(rig.addresses[0], NAME).await.unwrap();
    let paused = ask(&reader, GET, "/file").await;
    // A reader may be evicted once it has been stalled for two seconds.
    sleep(Duration::from_millis(2500)).await;
    let memory_before = rig.server.stats().response_memory;

    let mut forged = Vec::new();
    for visitor in &visitors {
        let (connection, path) = visitor.return_early(rig.addresses[0]).await;
        let mut responses = Vec::new();
        for file in ["/file", "/small"].repeat(50) {
            responses.push(ask(&connection, GET, file).await);
        }
        until("the server answers", || path.traffic().bytes_to_client > 0).await;
        forged.push((connection, path, responses));
    }
    until("they are served", || rig.server.stats().response_memory > memory_before).await;
    rig.known_visitor().await;
    assert!(rig.server.stats().quic.retries > 0);

    until("their time is over", || {
        let stats = rig.server.stats();
        assert!(stats.response_memory <= memory_before + BUDGET / 4, "{stats:?}");
        stats.quic.open == 1
    })
    .await;
    assert!(read(paused).await.len() > 4 << 20);
    until("all is given back", || rig.server.stats().response_memory == 0).await;
    let stats = rig.server.stats();
    assert_eq!(stats.evictions, 0);
    assert_eq!(stats.quic.handshakes_failed, FORGED as u64);
    assert_eq!(stats.quic.handshakes_completed, FORGED as u64 + 2);
}

#[tokio::test]
async fn an_early_request_that_finds_little_room_is_served_after_the_handshake() {
    let rig = Rig::new(|limits| limits.response_memory = 16 << 20);
    fs::write(rig.folder.path().join("file"), vec![7; 300_000]).unwrap();
    let visitor = rig.known_visitor().await;
    let (connection, _) = visitor.start(rig.addresses[0], NAME).into_0rtt().unwrap();
    let mut responses = Vec::new();
    for _ in 0..40 {
        responses.push(tokio::spawn(read(ask(&connection, GET, "/file").await)));
    }
    for response in responses {
        assert!(response.await.unwrap().len() > 300_000);
    }
}

#[tokio::test]
async fn a_server_that_stops_during_a_handshake_finishes_its_early_response() {
    let rig = Rig::new(|limits| limits.drain_timeout = Duration::from_secs(60));
    let visitor = rig.known_visitor().await;
    let (connection, path) = visitor.return_early(rig.addresses[0]).await;
    let mut response = ask(&connection, GET, "/synthetic/1M").await;
    patiently(response.read_exact(&mut [0; 1000])).await.unwrap();

    rig.server.shutdown();
    assert!(rig.visitor().start(rig.addresses[0], NAME).await.is_err());
    path.open();
    let rest = patiently(response.read_to_end(usize::MAX)).await.unwrap();
    assert!(1000 + rest.len() > 1 << 20);
    connection.close(0x100u32.into(), b"");
    assert_eq!(rig.stop().await, 2);
}

#[tokio::test]
async fn a_server_that_retires_during_a_slow_handshake_answers_the_first_request() {
    let rig = Rig::new(|_| {});
    let visitor = rig.visitor();
    let path = FirstFlight::to(rig.addresses[0]).await;
    let connection = patiently(visitor.start(path.address, NAME)).await.unwrap();
    rig.server.set_retired(true);
    let response = ask(&connection, GET, "/synthetic/1").await;
    // This outlasts the notice that a retired server gives to a connection.
    sleep(Duration::from_millis(4500)).await;
    path.open();
    read(response).await;
}

#[tokio::test]
async fn a_handshake_counts_as_complete_even_if_the_close_comes_with_its_end() {
    let rig = Rig::new(|_| {});
    let visitor = rig.visitor();
    let connection = visitor.start(rig.addresses[0], NAME).await.unwrap();
    connection.close(0x100u32.into(), b"");
    // This client refuses the certificate.
    assert!(rig.visitor().start(rig.addresses[0], "c.example").await.is_err());
    until("both have ended", || rig.server.stats().quic.open == 0).await;
    let stats = rig.server.stats().quic;
    assert_eq!((stats.handshakes_completed, stats.handshakes_failed), (1, 1));
}

#[tokio::test]
async fn a_client_over_tcp_resumes_after_other_clients_and_at_another_listener() {
    let rig = Rig::new(|_| {});
    let mut addresses = Vec::new();
    for _ in 0..2 {
        let listener = TcpListener::bind(loopback()).await.unwrap();
        addresses.push(listener.local_addr().unwrap());
        let server = rig.server.clone();
        let identities = rig.identities.clone();
        tokio::spawn(async move { server.serve_tcp(listener, identities, 443).await });
    }
    let mut without_tickets = rig.tls(&TLS12, &[X25519]);
    without_tickets.resumption =
        Resumption::default().tls12_resumption(Tls12Resumption::SessionIdOnly);
    let clients = [rig.tls(&TLS13, &[X25519]), rig.tls(&TLS12, &[X25519]), without_tickets];

    for client in &clients {
        assert_eq!(visit_over_tcp(client, addresses[0]).await, HandshakeKind::Full);
    }
    for _ in 0..OTHER_CLIENTS {
        visit_over_tcp(&rig.tls(&TLS12, &[X25519]), addresses[0]).await;
    }
    for client in &clients {
        assert_eq!(visit_over_tcp(client, addresses[1]).await, HandshakeKind::Resumed);
    }
}

async fn visit_over_tcp(tls: &ClientConfig, address: SocketAddr) -> HandshakeKind {
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let connector = TlsConnector::from(Arc::new(tls.clone()));
    let mut stream = connector.connect(NAME.try_into().unwrap(), stream).await.unwrap();
    stream.write_all(b"GET /synthetic/1 HTTP/1.1\r\nhost: a.example\r\n\r\n").await.unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    stream.get_ref().1.handshake_kind().unwrap()
}

/// Offers its tickets to a server of any name.
#[derive(Debug)]
struct AnyName(ClientSessionMemoryCache);

impl ClientSessionStore for AnyName {
    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        self.0.insert_tls13_ticket(NAME.try_into().unwrap(), ticket);
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        self.0.take_tls13_ticket(&NAME.try_into().unwrap())
    }

    fn set_kx_hint(&self, _: ServerName<'static>, _: NamedGroup) {}

    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        None
    }

    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
}
