//! A server for a temporary folder, and a connection to it.

use std::{fs, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use http::{HeaderMap, Request};
use quinn::{TransportConfig, crypto::rustls::QuicClientConfig};
use qxdp_h3::{Client, ClientError, Connection, Identity, Limits, Response, Server, Site, Trust};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tempfile::TempDir;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) serving: JoinHandle<()>,
    pub(crate) client: Client,
    pub(crate) address: SocketAddr,
    pub(crate) identity: Identity,
    folder: TempDir,
}

pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(false, |_| {})
    }

    pub(crate) fn with(listings: bool, limit: impl FnOnce(&mut Limits)) -> Self {
        Self::with_site(|site, _| site.listings(listings), limit)
    }

    /// `configure` also gets the site's folder.
    pub(crate) fn with_site(
        configure: impl FnOnce(Site, &std::path::Path) -> Site,
        limit: impl FnOnce(&mut Limits),
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut limits = Limits::default();
        limit(&mut limits);
        fs::create_dir(folder.path().join("www")).unwrap();
        fs::write(folder.path().join("secret"), "outside").unwrap();
        let www = folder.path().join("www");
        let site = configure(Site::open(&www).unwrap().synthetic(true), &www);
        let server = Server::new(site, limits);
        let identity = Identity::self_signed(["127.0.0.1"]).unwrap();

        let loopback = "127.0.0.1:0".parse().unwrap();
        let endpoint = quinn::Endpoint::server(
            server.quic_config(&identity, Default::default()).unwrap(),
            loopback,
        )
        .unwrap();
        let client = Client::new(
            quinn::Endpoint::client(loopback).unwrap(),
            &Trust::identity(&identity),
            Default::default(),
        );
        let address = endpoint.local_addr().unwrap();
        let shared = server.clone();
        let serving = tokio::spawn(async move { shared.serve(endpoint).await });
        Self { server, serving, client: client.unwrap(), address, identity, folder }
    }

    pub(crate) fn path(&self, name: impl AsRef<std::path::Path>) -> PathBuf {
        self.folder.path().join("www").join(name)
    }

    pub(crate) async fn connect(&self) -> Result<Connection, ClientError> {
        self.client.connect("127.0.0.1", self.address.port()).await
    }

    /// A connection on which nothing of HTTP/3 has been sent.
    pub(crate) async fn connect_bare(&self) -> quinn::Connection {
        self.connect_bare_to(self.address, TransportConfig::default()).await
    }

    /// Like [`connect_bare`](Self::connect_bare), through a relay or with other windows.
    pub(crate) async fn connect_bare_to(
        &self,
        address: SocketAddr,
        transport: TransportConfig,
    ) -> quinn::Connection {
        let tls = QuicClientConfig::try_from(self.client_tls(b"h3")).unwrap();
        let mut config = quinn::ClientConfig::new(Arc::new(tls));
        config.transport_config(Arc::new(transport));
        let endpoint = quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
        endpoint.connect_with(config, address, "127.0.0.1").unwrap().await.unwrap()
    }

    /// Gives the server's side of each later connection these settings.
    pub(crate) fn set_transport(&self, transport: TransportConfig) {
        let config = Arc::new(self.server.quic_config(&self.identity, transport).unwrap());
        _ = self.server.clone().choose_config(move |_| Some(config.clone()));
    }

    pub(crate) fn client_tls(&self, protocol: &[u8]) -> rustls::ClientConfig {
        let mut roots = rustls::RootCertStore::empty();
        let pem = self.identity.certificate_pem();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = rustls::ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut tls = builder.with_root_certificates(roots).with_no_client_auth();
        tls.alpn_protocols = vec![protocol.into()];
        tls
    }

    pub(crate) async fn get(&self, path: &str) -> Answer {
        self.ask("GET", path, &[]).await
    }

    pub(crate) async fn ask(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> Answer {
        let mut request = request(path).method(method);
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let mut response =
            self.connect().await.unwrap().send(request.body(()).unwrap()).await.unwrap();
        Answer {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: read(&mut response).await.unwrap(),
        }
    }
}

impl Answer {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

pub(crate) fn request(path: &str) -> http::request::Builder {
    Request::get(format!("https://127.0.0.1{path}"))
}

pub(crate) async fn start(connection: &mut Connection, path: &str) -> Response {
    connection.send(request(path).body(()).unwrap()).await.unwrap()
}

pub(crate) async fn read(response: &mut Response) -> Result<Vec<u8>, ClientError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub(crate) async fn until(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(60), wait)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting until {what}"));
}
