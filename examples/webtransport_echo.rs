//! Echoes WebTransport datagrams and streams through AF_XDP:
//! `webtransport_echo eth0 '[::]:4433' cert.pem key.pem`
//!
//! `webtransport_echo.html` is its client. A browser accepts a certificate by its hash if the key
//! is ECDSA and it is valid for at most two weeks. These commands make one, and print its hash:
//!
//! ```sh
//! openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 10 -subj /CN=echo -keyout key.pem -out cert.pem
//! openssl x509 -in cert.pem -noout -fingerprint -sha256
//! ```

use std::sync::Arc;

use quinn::{
    crypto::rustls::QuicServerConfig,
    rustls::{
        self,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use web_transport_quinn::{RecvStream, Request, SendStream};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, cert, key] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: webtransport_echo INTERFACE ADDR:PORT CERT KEY");
    };
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    tls.alpn_protocols = vec![web_transport_quinn::ALPN.into()];
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));

    // These two lines stand for `quinn::Endpoint::server(config, address)`.
    let nic = quinn_xdp::Interface::builder(interface).open_async().await?;
    let endpoint = quinn_xdp::server(&nic, config, address.parse()?)?;
    println!("listening on {} in {} mode", endpoint.local_addr()?, nic.datapath());

    while let Some(incoming) = endpoint.accept().await {
        let nic = nic.clone();
        tokio::spawn(async move {
            let Err(end) = echo_session(incoming).await;
            let share = 100.0 * nic.stats().fallback_share();
            println!(
                "{share:.0}% of packets have fallen back to the kernel, and a session has ended: {end}"
            );
        });
    }
    Ok(())
}

async fn echo_session(incoming: quinn::Incoming) -> anyhow::Result<std::convert::Infallible> {
    let session = Request::accept(incoming.await?).await?.ok().await?;
    loop {
        tokio::select! {
            // One that is too large for the way back is lost, as any datagram may be.
            datagram = session.read_datagram() => drop(session.send_datagram(datagram?)),
            streams = session.accept_bi() => drop(tokio::spawn(echo_stream(streams?))),
        }
    }
}

async fn echo_stream((mut send, mut recv): (SendStream, RecvStream)) -> anyhow::Result<()> {
    tokio::io::copy(&mut recv, &mut send).await?;
    Ok(send.finish()?)
}
