//! Echoes QUIC streams through AF_XDP, with plain quinn: `quic_echo eth0 '[::]:4433' cert.der`
//!
//! It writes its certificate, for the name `localhost`, to the given file.

use quinn::rustls::pki_types::PrivatePkcs8KeyDer;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, certificate] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: quic_echo INTERFACE ADDR:PORT CERTIFICATE_FILE");
    };
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    std::fs::write(certificate, made.cert.der())?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = quinn::ServerConfig::with_single_cert(vec![made.cert.into()], key.into())?;

    // These two lines stand for `quinn::Endpoint::server(config, address)`.
    let nic = quinn_xdp::Interface::open(interface)?;
    let endpoint = quinn_xdp::server(&nic, config, address.parse()?)?;
    println!("listening on {} in {} mode", endpoint.local_addr()?, nic.datapath());

    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(echo(incoming));
    }
    Ok(())
}

async fn echo(incoming: quinn::Incoming) -> anyhow::Result<()> {
    let connection = incoming.await?;
    loop {
        let (mut send, mut recv) = connection.accept_bi().await?;
        while let Some(chunk) = recv.read_chunk(usize::MAX, true).await? {
            send.write_chunk(chunk.bytes).await?;
        }
        send.finish()?;
    }
}
