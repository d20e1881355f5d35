//! A QUIC server that sends and checks a known pattern, and its client.
//!
//! It runs on the QUIC library of the module `library` beside it.

#![allow(dead_code, reason = "each test program uses a part")]

mod fast_path;

use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use qxdp_lab::{Host, Lab};
use rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer};

use super::library::{
    is_source_settled,
    quic::{self, ClientConfig, Connection, Endpoint, RecvStream, SendStream, ServerConfig},
    read_chunk,
    xdp::{self, Builder, Interface},
};
#[allow(unused_imports, reason = "each test program uses a part")]
pub(crate) use fast_path::{exchange_fast, open, warm_up};

pub(crate) const V4: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V4, 4433);
pub(crate) const V6: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V6, 4433);
pub(crate) const MIB: usize = 1 << 20;

/// Its length is a prime, so that no misplaced packet lines up with it.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| qxdp_lab::random_bytes(65_521, 9));
/// The same in each copy of this module, so that one library's client trusts another's server.
static CONFIGS: LazyLock<(ServerConfig, Arc<RootCertStore>)> = LazyLock::new(|| {
    // An Ed25519 key in PKCS #8 is this header and a seed.
    let key = [&b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20"[..], &[7; 32]];
    let key = PrivatePkcs8KeyDer::from(key.concat());
    let params = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    let certificate = params.self_signed(&rcgen::KeyPair::try_from(&key).unwrap()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().clone()).unwrap();
    (ServerConfig::with_single_cert(vec![certificate.into()], key.into()).unwrap(), Arc::new(roots))
});

pub(crate) fn server_config() -> ServerConfig {
    CONFIGS.0.clone()
}

pub(crate) fn client_config() -> ClientConfig {
    let mut tls = rustls::ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_root_certificates(CONFIGS.1.clone())
    .with_no_client_auth();
    tls.enable_early_data = true;
    ClientConfig::new(Arc::new(quic::crypto::rustls::QuicClientConfig::try_from(tls).unwrap()))
}

/// An endpoint with its interface.
pub(crate) struct End {
    pub(crate) endpoint: Endpoint,
    pub(crate) nic: Interface,
}

impl End {
    /// Listens on port 4433, and leaves accepting to the caller.
    pub(crate) fn listener(host: &Host, builder: Builder) -> Self {
        let nic = open(host, builder);
        let endpoint =
            host.within(|| xdp::server(&nic, server_config(), "[::]:4433".parse().unwrap()));
        Self { endpoint: endpoint.unwrap(), nic }
    }

    pub(crate) fn server(host: &Host, builder: Builder) -> Self {
        let end = Self::listener(host, builder);
        tokio::spawn(serve(end.endpoint.clone()));
        end
    }

    pub(crate) fn client(host: &Host, builder: Builder) -> Self {
        let nic = open(host, builder);
        let mut endpoint = host.within(|| xdp::client(&nic, "[::]:0".parse().unwrap())).unwrap();
        endpoint.set_default_client_config(client_config());
        Self { endpoint, nic }
    }

    pub(crate) async fn connect(&self, address: SocketAddr) -> Connection {
        connect(&self.endpoint, address).await
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.endpoint.close(0u32.into(), b"");
    }
}

/// The default mode, which picks a datapath and may send bulk in trains.
pub(crate) fn auto() -> Builder {
    Interface::builder("eth0")
}

/// A mode that every test device has, and that keeps to its rings since it is named.
pub(crate) fn eth0() -> Builder {
    auto().mode(xdp::XdpMode::Native)
}

/// A server and a client, both on AF_XDP.
pub(crate) fn both(lab: &Lab) -> (End, End) {
    ends(lab, eth0())
}

pub(crate) fn ends(lab: &Lab, builder: Builder) -> (End, End) {
    (End::server(&lab.server, builder.clone()), End::client(&lab.client, builder))
}

/// A client as the library ships it.
pub(crate) fn stock_client(host: &Host) -> Endpoint {
    let mut endpoint = host.within(|| Endpoint::client("[::]:0".parse().unwrap())).unwrap();
    endpoint.set_default_client_config(client_config());
    endpoint
}

pub(crate) async fn connect(endpoint: &Endpoint, address: SocketAddr) -> Connection {
    patiently(endpoint.connect(address, "localhost").unwrap()).await.unwrap()
}

pub(crate) async fn serve(endpoint: Endpoint) {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(async move { answer(incoming.await.ok()?).await });
    }
}

/// Each stream asks for a length, and may upload the pattern after that.
pub(crate) async fn answer(connection: Connection) -> Option<()> {
    loop {
        let (mut send, mut recv) = connection.accept_bi().await.ok()?;
        tokio::spawn(async move {
            let mut len = [0; 8];
            recv.read_exact(&mut len).await.ok()?;
            Download { recv, position: 0 }.read(usize::MAX).await?;
            write_pattern(&mut send, u64::from_be_bytes(len) as usize).await
        });
    }
}

/// Flow control keeps the server at most about a megabyte ahead of what has been read.
pub(crate) struct Download {
    recv: RecvStream,
    position: usize,
}

impl Download {
    pub(crate) async fn start(connection: &Connection, len: usize) -> Self {
        Self::after_upload(connection, 0, len).await
    }

    pub(crate) async fn after_upload(connection: &Connection, upload: usize, len: usize) -> Self {
        let (mut send, recv) = connection.open_bi().await.unwrap();
        send.write_all(&(len as u64).to_be_bytes()).await.unwrap();
        patiently(write_pattern(&mut send, upload)).await.unwrap();
        Self { recv, position: 0 }
    }

    pub(crate) async fn advance(&mut self, len: usize) {
        let end = self.position + len;
        assert_eq!(patiently(self.read(end)).await, Some(end));
    }

    /// Reads to the end, and returns the whole length.
    pub(crate) async fn finish(mut self) -> usize {
        match patiently(self.read(usize::MAX)).await {
            Some(len) => len,
            None => panic!("the stream was lost: {:?}", read_chunk(&mut self.recv, 1).await),
        }
    }

    async fn read(&mut self, end: usize) -> Option<usize> {
        while self.position < end {
            let expected = &PATTERN[self.position % PATTERN.len()..];
            let Some(chunk) =
                read_chunk(&mut self.recv, expected.len().min(end - self.position)).await.ok()?
            else {
                break;
            };
            assert!(expected.starts_with(&chunk), "wrong bytes at {}", self.position);
            self.position += chunk.len();
        }
        Some(self.position)
    }
}

/// Uploads `len` bytes, which the server checks, and downloads as many.
pub(crate) async fn exchange(connection: &Connection, len: usize) {
    assert_eq!(Download::after_upload(connection, len, len).await.finish().await, len);
}

/// Fails a test that would otherwise hang.
pub(crate) async fn patiently<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("timed out")
}

async fn write_pattern(send: &mut SendStream, len: usize) -> Option<()> {
    for start in (0..len).step_by(PATTERN.len()) {
        send.write_chunk(Bytes::from_static(&PATTERN[..PATTERN.len().min(len - start)]))
            .await
            .ok()?;
    }
    send.finish().ok()
}
