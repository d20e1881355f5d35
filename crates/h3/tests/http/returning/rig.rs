//! A server with two endpoints, and a client that keeps its tickets.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use quinn::{Connection, Endpoint, RecvStream, crypto::rustls::QuicClientConfig};
use qxdp_h3::{Identities, Identity, Limits, Server, Site};
use rustls::{
    ClientConfig, RootCertStore, SupportedProtocolVersion,
    crypto::{CryptoProvider, SupportedKxGroup, aws_lc_rs},
    pki_types::{CertificateDer, pem::PemObject},
};
use tempfile::TempDir;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::first_flight::FirstFlight;

/// The field lines for these methods in QPACK's static table.
pub(super) const GET: u8 = 0xd1;
pub(super) const HEAD: u8 = 0xd2;
pub(super) const NAME: &str = "a.example";
pub(super) const OTHER_NAME: &str = "b.example";

pub(super) struct Rig {
    pub(super) server: Server,
    pub(super) identities: Identities,
    /// Each endpoint has a configuration of its own.
    pub(super) addresses: [SocketAddr; 2],
    pub(super) folder: TempDir,
    serving: JoinSet<()>,
    responses: Arc<AtomicUsize>,
}

impl Rig {
    pub(super) fn new(limit: impl FnOnce(&mut Limits)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut limits = Limits::default();
        limit(&mut limits);
        let responses = Arc::<AtomicUsize>::default();
        let counter = responses.clone();
        let server = Server::new(Site::open(folder.path()).unwrap().synthetic(true), limits)
            .access_log(move |_| _ = counter.fetch_add(1, Relaxed));
        let identities = Identities::new(Identity::self_signed([NAME, OTHER_NAME]).unwrap());

        let mut serving = JoinSet::new();
        let addresses = [(); 2].map(|()| {
            let config = server.quic_config(&identities, Default::default()).unwrap();
            let endpoint = Endpoint::server(config, loopback()).unwrap();
            let address = endpoint.local_addr().unwrap();
            let server = server.clone();
            serving.spawn(async move { server.serve(endpoint).await });
            address
        });
        Self { server, identities, addresses, folder, serving, responses }
    }

    /// The settings of a client that has no ticket yet.
    pub(super) fn tls(
        &self,
        version: &'static SupportedProtocolVersion,
        groups: &[&'static dyn SupportedKxGroup],
    ) -> ClientConfig {
        let pem = self.identities.all()[0].certificate_pem();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let provider = CryptoProvider { kx_groups: groups.into(), ..aws_lc_rs::default_provider() };
        ClientConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth()
    }

    pub(super) fn visitor(&self) -> Visitor {
        Visitor::new(self.tls(&rustls::version::TLS13, &[aws_lc_rs::kx_group::X25519]))
    }

    /// A client that has had one connection, to the first endpoint.
    pub(super) async fn known_visitor(&self) -> Visitor {
        let visitor = self.visitor();
        visitor.visit(self.addresses[0]).await;
        visitor
    }

    /// Stops the server, and returns the number of responses that it has logged.
    pub(super) async fn stop(self) -> usize {
        self.server.shutdown();
        patiently(self.serving.join_all()).await;
        self.responses.load(Relaxed)
    }
}

pub(super) struct Visitor {
    pub(super) endpoint: Endpoint,
    pub(super) config: quinn::ClientConfig,
}

impl Visitor {
    pub(super) fn new(mut tls: ClientConfig) -> Self {
        tls.alpn_protocols = vec![b"h3".into()];
        tls.enable_early_data = true;
        let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        Self { endpoint: Endpoint::client(loopback()).unwrap(), config }
    }

    pub(super) fn start(&self, address: SocketAddr, name: &str) -> quinn::Connecting {
        self.endpoint.connect_with(self.config.clone(), address, name).unwrap()
    }

    /// Makes one request, and stays until it has a ticket and a token.
    pub(super) async fn visit(&self, address: SocketAddr) {
        let connection = patiently(self.start(address, NAME)).await.unwrap();
        read(ask(&connection, GET, "/synthetic/1").await).await;
        // The server sends both together with the end of the handshake.
        until("there is a token", || connection.stats().frame_rx.new_token > 0).await;
        connection.close(0x100u32.into(), b"");
    }

    /// Starts a connection in 0-RTT, whose handshake the server will never see complete.
    pub(super) async fn return_early(&self, address: SocketAddr) -> (Connection, FirstFlight) {
        let path = FirstFlight::to(address).await;
        let early = self.start(path.address, NAME).into_0rtt();
        let (connection, _) = early.expect("no ticket allows early data");
        (connection, path)
    }
}

pub(super) async fn ask(connection: &Connection, method: u8, path: &str) -> RecvStream {
    let mut fields = vec![0, 0, method, 0xd7];
    for (name, value) in [(0x50, NAME), (0x51, path)] {
        fields.extend([name, value.len() as u8]);
        fields.extend(value.bytes());
    }
    let (mut send, recv) = connection.open_bi().await.unwrap();
    send.write_all(&[&[0x01, fields.len() as u8], &fields[..]].concat()).await.unwrap();
    send.finish().unwrap();
    recv
}

/// The frames of a whole response, which must have the status 200.
pub(super) async fn read(mut stream: RecvStream) -> Vec<u8> {
    let frames = patiently(stream.read_to_end(usize::MAX)).await.unwrap();
    let fields_start = 1 + (1 << (frames[1] >> 6));
    assert_eq!(frames[fields_start..][..3], [0, 0, 0xd9]);
    frames
}

pub(super) async fn patiently<T>(future: impl IntoFuture<Output = T>) -> T {
    timeout(Duration::from_secs(60), future).await.expect("timed out")
}

pub(super) async fn until(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    let outcome = timeout(Duration::from_secs(60), wait).await;
    outcome.unwrap_or_else(|_| panic!("timed out waiting until {what}"));
}

pub(super) fn loopback() -> SocketAddr {
    "127.0.0.1:0".parse().unwrap()
}
