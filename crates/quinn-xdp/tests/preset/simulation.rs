//! Downloads that share one path, on quinn's state machines alone and in simulated time.

use std::{
    collections::BTreeMap,
    mem,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use quinn_proto::{
    ClientConfig, Connection, ConnectionHandle, DatagramEvent, Dir, EcnCodepoint, Endpoint,
    EndpointConfig, Event, ServerConfig, Side, StreamId, Transmit, TransportConfig,
};
use qxdp_lab::{Bottleneck, Path, PathCounts};
use rustls::{RootCertStore, client::Resumption, pki_types::PrivatePkcs8KeyDer};

/// Each endpoint has one peer, so addresses mean nothing here.
const PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4433);
/// The most datagrams in one of quinn's transmits.
const MAX_SEGMENTS: usize = 10;
static CHUNK: [u8; 256 << 10] = [0; _];

pub(crate) struct Simulation {
    start: Instant,
    now: Instant,
    /// Each client has an even index, and its server the next one.
    ends: Vec<End>,
    /// From the clients, and from the servers.
    directions: [Bottleneck; 2],
    /// By time of arrival, and then in the order of sending.
    on_the_way: BTreeMap<(Instant, u64), Datagram>,
    serial: u64,
    buffer: Vec<u8>,
    /// Whether the path carries ECN. If not, it clears the field.
    pub(crate) has_ecn: bool,
    /// The longest that an end waits for a core. Each does so once in twice that time.
    pub(crate) stall: Duration,
    /// How often the path was empty and everyone waited for a timer.
    pub(crate) timer_waits: u32,
}

struct Datagram {
    receiver: usize,
    ecn: Option<EcnCodepoint>,
    payload: BytesMut,
}

/// One download of a [`Simulation`].
#[derive(Clone, Copy)]
pub(crate) struct Flow(usize);

impl Simulation {
    pub(crate) fn new(path: Path) -> Self {
        let start = Instant::now();
        Self {
            start,
            now: start,
            ends: Vec::new(),
            directions: path.directions(),
            on_the_way: BTreeMap::new(),
            serial: 0,
            buffer: Vec::new(),
            has_ecn: false,
            stall: Duration::ZERO,
            timer_waits: 0,
        }
    }

    /// Starts a connection whose server has `len` bytes to send.
    pub(crate) fn connect(&mut self, transport: TransportConfig, len: usize) -> Flow {
        let (mut server_config, mut client_config) = CONFIGS.clone();
        server_config.transport_config(Arc::new(transport));
        // Like a browser, the client has large windows and asks nothing of the server's ACKs.
        let mut transport = TransportConfig::default();
        transport.stream_receive_window((64u32 << 20).into()).mtu_discovery_config(None);
        client_config.transport_config(Arc::new(transport));

        let mut client = End::new(None);
        let connected = client.endpoint.connect(self.now, client_config, PEER, "localhost");
        client.connection = Some(connected.unwrap().1);
        let flow = Flow(self.ends.len());
        self.ends.extend([client, End::new(Some(server_config))]);
        self.advance(flow.0);
        self.supply(flow, len);
        flow
    }

    /// Gives a server `len` more bytes to send.
    pub(crate) fn supply(&mut self, flow: Flow, len: usize) {
        self.ends[flow.0 + 1].supplied += len;
        self.advance(flow.0 + 1);
    }

    pub(crate) fn reset_counts(&mut self) {
        for direction in &mut self.directions {
            direction.counts = PathCounts::default();
        }
    }

    pub(crate) fn change_path(&mut self, path: Path) {
        for direction in &mut self.directions {
            direction.path = path;
        }
    }

    /// Runs for `time`, and returns each flow's goodput in it, in Mbit/s.
    pub(crate) fn run_for(&mut self, time: Duration) -> Vec<f64> {
        let received =
            |ends: &[End]| Vec::from_iter(ends.iter().step_by(2).map(|end| end.received));
        let before = received(&self.ends);
        let deadline = self.now + time;
        while self.now < deadline {
            self.step(deadline);
        }
        let flows = received(&self.ends).into_iter().zip(before);
        flows.map(|(after, before)| (after - before) as f64 * 8e-6 / time.as_secs_f64()).collect()
    }

    /// Runs until the client has all that its server was given, and returns how long that took.
    #[track_caller]
    pub(crate) fn finish(&mut self, flow: Flow) -> Duration {
        let started = self.now;
        let deadline = started + Duration::from_secs(600);
        while self.ends[flow.0].received < self.ends[flow.0 + 1].supplied {
            assert!(self.now < deadline, "stalled on {:?}", self.directions[1].path);
            self.step(deadline);
        }
        self.now - started
    }

    /// What became of the clients' datagrams.
    pub(crate) fn upstream(&self) -> PathCounts {
        self.directions[0].counts
    }

    /// What became of the servers' datagrams.
    pub(crate) fn downstream(&self) -> PathCounts {
        self.directions[1].counts
    }

    /// The share of a server's packets that quinn has declared lost.
    pub(crate) fn lost_share(&self, flow: Flow) -> f64 {
        let path = self.ends[flow.0 + 1].connection.as_ref().unwrap().stats().path;
        path.lost_packets as f64 / path.sent_packets as f64
    }

    /// Moves to the next arrival or timer, or to `deadline` if that comes first.
    fn step(&mut self, deadline: Instant) {
        // tokio's timers fire on whole milliseconds.
        let tick = |timer: Instant| {
            self.start + Duration::from_millis((timer - self.start).as_millis() as u64 + 1)
        };
        let timers =
            self.ends.iter().enumerate().filter_map(|(index, end)| Some((end.timer?, index)));
        let timer = timers
            .min()
            .map(|(timer, index)| (self.running_at(tick(timer), index).max(self.now), index));
        let wake_at = timer.map_or(deadline, |(timer, _)| timer.min(deadline));
        self.timer_waits += u32::from(self.on_the_way.is_empty());

        if let Some(first) = self.on_the_way.first_entry().filter(|first| first.key().0 < wake_at) {
            let ((due, _), datagram) = first.remove_entry();
            self.now = due;
            let receiver = datagram.receiver;
            self.ends[receiver].receive(due, datagram);
            self.advance(receiver);
            return;
        }
        self.now = wake_at;
        if let Some((_, index)) = timer {
            self.ends[index].connection.as_mut().unwrap().handle_timeout(self.now);
            self.advance(index);
        }
    }

    /// The first moment from `time` on at which an end has a core.
    fn running_at(&self, time: Instant, index: usize) -> Instant {
        if self.stall.is_zero() {
            return time;
        }
        let period = 2 * self.stall;
        let number = (time - self.start).div_duration_f64(period) as u32;
        let mut random = fastrand::Rng::with_seed(u64::from(number) << 8 | index as u64);
        let begins = self.start + number * period + self.stall.mul_f64(random.f64());
        let ends = begins + self.stall.mul_f64(random.f64());
        if (begins..ends).contains(&time) { ends } else { time }
    }

    /// Lets one end read, write and send.
    fn advance(&mut self, index: usize) {
        self.ends[index].use_streams();
        let mut buffer = mem::take(&mut self.buffer);
        while let Some(transmit) = self.ends[index].poll_transmit(self.now, &mut buffer) {
            let ecn = transmit.ecn.filter(|_| self.has_ecn);
            for payload in buffer.chunks(transmit.segment_size.unwrap_or(transmit.size)) {
                self.send(Datagram { receiver: index ^ 1, ecn, payload: payload.into() });
            }
            buffer.clear();
        }
        self.buffer = buffer;
    }

    fn send(&mut self, mut datagram: Datagram) {
        let direction = &mut self.directions[1 - datagram.receiver % 2];
        let arrival = direction.carry(self.now, datagram.payload.len(), datagram.ecn.is_some());
        let Some(arrival) = arrival else { return };
        if arrival.is_marked {
            datagram.ecn = Some(EcnCodepoint::Ce);
        }
        self.serial += 1;
        let due = self.running_at(arrival.due, datagram.receiver);
        self.on_the_way.insert((due, self.serial), datagram);
    }
}

static CONFIGS: LazyLock<(ServerConfig, ClientConfig)> = LazyLock::new(|| {
    // With this kind of key and a fixed serial number, every handshake has the same size.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let mut names = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    names.serial_number = Some(1.into());
    let cert = names.self_signed(&key).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(cert.der().clone()).unwrap();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let server = ServerConfig::with_single_cert(vec![cert.into()], key.into()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let versions = rustls::ClientConfig::builder_with_provider(provider);
    let tls = versions.with_safe_default_protocol_versions().unwrap();
    let mut tls = tls.with_root_certificates(roots).with_no_client_auth();
    // Resuming would make a simulation depend on those before it.
    tls.resumption = Resumption::disabled();
    let tls = quinn_proto::crypto::rustls::QuicClientConfig::try_from(tls).unwrap();
    (server, ClientConfig::new(Arc::new(tls)))
});

struct End {
    endpoint: Endpoint,
    connection: Option<Connection>,
    timer: Option<Instant>,
    sending: Option<StreamId>,
    /// The bytes that a server was given, and those of them that it has handed to quinn.
    supplied: usize,
    written: usize,
    received: usize,
}

impl End {
    fn new(server_config: Option<ServerConfig>) -> Self {
        let mut config = EndpointConfig::default();
        config.max_udp_payload_size(9000).unwrap();
        let server_config = server_config.map(Arc::new);
        Self {
            endpoint: Endpoint::new(Arc::new(config), server_config, true, Some([0; 32])),
            connection: None,
            timer: None,
            sending: None,
            supplied: 0,
            written: 0,
            received: 0,
        }
    }

    fn receive(&mut self, now: Instant, Datagram { ecn, payload, .. }: Datagram) {
        let reply = &mut Vec::new();
        match self.endpoint.handle(now, PEER, None, ecn, payload, reply) {
            Some(DatagramEvent::NewConnection(incoming)) => {
                self.connection = Some(self.endpoint.accept(incoming, now, reply, None).unwrap().1);
            }
            Some(DatagramEvent::ConnectionEvent(_, event)) => {
                self.connection.as_mut().unwrap().handle_event(event);
            }
            _ => {}
        }
    }

    fn poll_transmit(&mut self, now: Instant, buffer: &mut Vec<u8>) -> Option<Transmit> {
        let connection = self.connection.as_mut()?;
        let transmit = connection.poll_transmit(now, MAX_SEGMENTS, buffer);
        self.timer = connection.poll_timeout();
        transmit
    }

    fn use_streams(&mut self) {
        let Some(connection) = &mut self.connection else { return };
        while let Some(event) = connection.poll() {
            assert!(!matches!(event, Event::ConnectionLost { .. }), "{event:?}");
        }
        while let Some(event) = connection.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(ConnectionHandle(0), event) {
                connection.handle_event(answer);
            }
        }
        if connection.side() == Side::Client {
            let mut stream = connection.recv_stream(StreamId::new(Side::Server, Dir::Uni, 0));
            let mut chunks = stream.read(true).unwrap();
            while let Ok(Some(chunk)) = chunks.next(usize::MAX) {
                self.received += chunk.bytes.len();
            }
            _ = chunks.finalize();
        } else if !connection.is_handshaking() {
            let open = || connection.streams().open(Dir::Uni).unwrap();
            let id = *self.sending.get_or_insert_with(open);
            while self.written < self.supplied {
                let len = CHUNK.len().min(self.supplied - self.written);
                let chunk = Bytes::from_static(&CHUNK[..len]);
                let Ok(written) = connection.send_stream(id).write_chunks(&mut [chunk]) else {
                    break;
                };
                self.written += written.bytes;
            }
        }
    }
}
