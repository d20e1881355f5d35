//! Serves an axum router over HTTP/3 through AF_XDP: `axum_h3 eth0 '[::]:4433' cert.pem key.pem`

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::{Path, State},
    routing::{get, post},
};
use quinn::{
    crypto::rustls::QuicServerConfig,
    rustls::{
        self,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use quinn_xdp::Interface;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, cert, key] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: axum_h3 INTERFACE ADDR:PORT CERT KEY");
    };
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    tls.alpn_protocols = vec![b"h3".into()];
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));

    // These two lines stand for `quinn::Endpoint::server(config, address)`.
    let nic = Interface::builder(interface).open_async().await?;
    let endpoint = quinn_xdp::server(&nic, config, address.parse()?)?;
    println!("listening on {} in {} mode", endpoint.local_addr()?, nic.datapath());

    let app = Router::new()
        .route("/hello/{name}", get(async |Path(name): Path<String>| format!("Hello, {name}!\n")))
        // axum refuses a body over 2 MiB, unless a `DefaultBodyLimit` says otherwise.
        .route("/echo", post(async |body: Bytes| body))
        .route(
            "/fallback",
            get(async |nic: State<Interface>| nic.stats().fallback_share().to_string()),
        )
        .with_state(nic);
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(serve(incoming, app.clone()));
    }
    Ok(())
}

async fn serve(incoming: quinn::Incoming, app: Router) -> anyhow::Result<()> {
    let quic = h3_quinn::Connection::new(incoming.await?);
    // h3 sets no limit on a request's headers by itself.
    let mut connection = h3::server::builder().max_field_section_size(16 << 10).build(quic).await?;
    while let Some(request) = connection.accept().await? {
        tokio::spawn(h3_axum::serve_h3_with_axum(app.clone(), request));
    }
    Ok(())
}
