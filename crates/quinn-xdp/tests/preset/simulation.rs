//! Downloads that share one path, on quinn's state machines alone and in simulated time.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use quinn_proto::{
    ClientConfig, Connection, ConnectionHandle, DatagramEvent, Dir, Endpoint, EndpointConfig,
    ServerConfig, Side, StreamId, TransportConfig,
};
use qxdp_lab::Path;
use rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer};

/// Each endpoint has one peer, so addresses mean nothing here.
const PEER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 4433);
static CHUNK: [u8; 16 << 10] = [0; _];

#[derive(Debug, PartialEq)]
pub(crate) struct Outcome {
    /// What each download received.
    pub(crate) bytes: Vec<usize>,
    pub(crate) time: Duration,
    /// How often the path was empty and everyone waited for a timer.
    pub(crate) timer_waits: u32,
    /// The datagrams of the clients, and of the servers.
    pub(crate) datagrams: [u64; 2],
    /// Of the servers' datagrams.
    pub(crate) queue_drops: u64,
}

/// Runs a download for each of `transports`, until all have `len` bytes or `limit` has passed.
pub(crate) fn simulate(
    path: Path,
    transports: &[fn() -> TransportConfig],
    len: usize,
    limit: Duration,
) -> Outcome {
    let start = Instant::now();
    // Each client has an even index, and its server the next one.
    let mut ends = Vec::from_iter(transports.iter().flat_map(|make| pair(make(), len, start)));
    let mut directions = path.directions();
    let mut on_the_way = BTreeMap::new();
    let mut now = start;
    let mut serial = 0u64;
    let mut timer_waits = 0;
    while now < start + limit {
        for (index, end) in ends.iter_mut().enumerate() {
            for datagram in end.advance(now) {
                serial += 1;
                if let Some(arrival) = directions[index % 2].carry(now, datagram.len(), false) {
                    on_the_way.insert((arrival.due, serial), (index ^ 1, datagram));
                }
            }
        }
        if ends.iter().step_by(2).all(|client| client.received == len) {
            break;
        }
        let timers = ends.iter_mut().filter_map(|end| end.connection.as_mut()?.poll_timeout());
        let timer = timers.min().expect("every connection has an idle timer");
        // tokio's timers fire on whole milliseconds.
        let timer = start + Duration::from_millis((timer - start).as_millis() as u64 + 1);
        timer_waits += u32::from(on_the_way.is_empty());
        match on_the_way.first_entry().filter(|first| first.key().0 < timer) {
            Some(first) => {
                let ((due, _), (index, datagram)) = first.remove_entry();
                now = due;
                ends[index].receive(now, &datagram);
            }
            None => now = timer,
        }
    }
    Outcome {
        bytes: ends.iter().step_by(2).map(|client| client.received).collect(),
        time: now - start,
        timer_waits,
        queue_drops: directions[1].counts.queue_drops,
        datagrams: directions.map(|direction| direction.counts.sent),
    }
}

/// A client that is connecting, and its server.
fn pair(transport: TransportConfig, len: usize, now: Instant) -> [End; 2] {
    // With this kind of key and a fixed serial number, every handshake has the same size.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let mut names = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    names.serial_number = Some(1.into());
    let cert = names.self_signed(&key).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(cert.der().clone()).unwrap();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let mut server_config = ServerConfig::with_single_cert(vec![cert.into()], key.into()).unwrap();
    let mut client_config = ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    server_config.transport_config(Arc::new(transport));
    client_config.transport_config(server_config.transport.clone());

    let mut client = End::new(None, 0);
    let (_, connection) = client.endpoint.connect(now, client_config, PEER, "localhost").unwrap();
    client.connection = Some(connection);
    [client, End::new(Some(server_config), len)]
}

struct End {
    endpoint: Endpoint,
    connection: Option<Connection>,
    sending: Option<StreamId>,
    unsent: usize,
    received: usize,
}

impl End {
    fn new(server_config: Option<ServerConfig>, unsent: usize) -> Self {
        let config = Arc::new(EndpointConfig::default());
        let endpoint = Endpoint::new(config, server_config.map(Arc::new), true, Some([0; 32]));
        Self { endpoint, connection: None, sending: None, unsent, received: 0 }
    }

    fn receive(&mut self, now: Instant, datagram: &[u8]) {
        let reply = &mut Vec::new();
        match self.endpoint.handle(now, PEER, None, None, datagram.into(), reply) {
            Some(DatagramEvent::NewConnection(incoming)) => {
                self.connection = Some(self.endpoint.accept(incoming, now, reply, None).unwrap().1);
            }
            Some(DatagramEvent::ConnectionEvent(_, event)) => {
                self.connection.as_mut().unwrap().handle_event(event);
            }
            _ => {}
        }
    }

    /// Does all that is due, and returns the datagrams to send.
    fn advance(&mut self, now: Instant) -> Vec<Vec<u8>> {
        let Some(connection) = &mut self.connection else { return Vec::new() };
        connection.handle_timeout(now);
        while connection.poll().is_some() {}
        while let Some(event) = connection.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(ConnectionHandle(0), event) {
                connection.handle_event(answer);
            }
        }
        if self.unsent > 0 && !connection.is_handshaking() {
            let id =
                *self.sending.get_or_insert_with(|| connection.streams().open(Dir::Uni).unwrap());
            while self.unsent > 0 {
                let chunk = Bytes::from_static(&CHUNK[..self.unsent.min(CHUNK.len())]);
                let Ok(written) = connection.send_stream(id).write_chunks(&mut [chunk]) else {
                    break;
                };
                self.unsent -= written.bytes;
            }
        }
        if connection.side() == Side::Client {
            let mut stream = connection.recv_stream(StreamId::new(Side::Server, Dir::Uni, 0));
            let mut chunks = stream.read(true).unwrap();
            while let Ok(Some(chunk)) = chunks.next(usize::MAX) {
                self.received += chunk.bytes.len();
            }
            _ = chunks.finalize();
        }
        let next = || {
            let mut datagram = Vec::new();
            connection.poll_transmit(now, 1, &mut datagram).map(|_| datagram)
        };
        std::iter::from_fn(next).collect()
    }
}
