//! quinn, h3 and tokio with every default, as a user would first write them.

use std::{net::SocketAddr, sync::Arc, thread};

use anyhow::{Result, bail};
use bytes::{Buf, Bytes};
use quinn::{
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
    rustls::{
        self, RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer},
    },
};
use tokio::runtime::Runtime;

use super::tally::Tally;

static CHUNK: [u8; 64 << 10] = [0x55; 64 << 10];

/// Answers every request with an endless body. Returns the certificate, for the client's flag.
pub(super) fn serve(address: SocketAddr) -> Result<String> {
    let (mut tls, flag) = server_tls()?;
    tls.alpn_protocols = vec![b"h3".into()];
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));

    let runtime = Runtime::new()?;
    let endpoint = runtime.block_on(async { quinn::Endpoint::server(config, address) })?;
    let accepting = runtime.spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(answer(incoming));
        }
    });
    // This thread only keeps the runtime alive.
    thread::spawn(move || runtime.block_on(accepting));
    Ok(flag)
}

pub(super) async fn download(
    target: SocketAddr,
    certificate: String,
    path: String,
    tally: Arc<Tally>,
) -> Result<()> {
    let mut tls = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(trust(&certificate)?)
        .with_no_client_auth();
    tls.alpn_protocols = vec![b"h3".into()];
    let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));

    let endpoint = quinn::Endpoint::client("[::]:0".parse()?)?;
    let connection = endpoint.connect_with(config, target, "localhost")?.await?;
    tally.watch(&connection);
    let (mut control, mut requests) =
        h3::client::new(h3_quinn::Connection::new(connection)).await?;
    tokio::spawn(async move { control.wait_idle().await });
    let mut stream = requests
        .send_request(http::Request::get(format!("https://localhost{path}")).body(())?)
        .await?;
    stream.finish().await?;
    stream.recv_response().await?;
    while let Some(chunk) = stream.recv_data().await? {
        tally.count_bytes(0, chunk.remaining());
    }
    bail!("the endless body ended")
}

/// A server's TLS with a new certificate, and that certificate for the client's flag.
pub(super) fn server_tls() -> Result<(rustls::ServerConfig, String)> {
    let (certificate, key, flag) = self_signed()?;
    let tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    Ok((tls, flag))
}

/// A certificate, its key, and the certificate as a list of bytes for the client's flag.
pub(super) fn self_signed() -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>, String)> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let bytes: Vec<_> = made.cert.der().iter().map(u8::to_string).collect();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    Ok((made.cert.into(), key, bytes.join(",")))
}

/// Trusts the certificate in a flag that [`self_signed`] has made.
pub(super) fn trust(flag: &str) -> Result<RootCertStore> {
    let bytes = flag.split(',').map(str::parse).collect::<Result<Vec<u8>, _>>()?;
    let mut roots = RootCertStore::empty();
    roots.add(bytes.into())?;
    Ok(roots)
}

async fn answer(incoming: quinn::Incoming) -> Result<()> {
    let mut connection =
        h3::server::Connection::new(h3_quinn::Connection::new(incoming.await?)).await?;
    let Some(request) = connection.accept().await? else {
        return Ok(());
    };
    let (_, mut stream) = request.resolve_request().await?;
    stream.send_response(http::Response::new(())).await?;
    loop {
        stream.send_data(Bytes::from_static(&CHUNK)).await?;
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
