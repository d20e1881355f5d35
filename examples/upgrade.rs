//! A QUIC echo server that is upgraded by running it again:
//! `upgrade eth0 '[::]:4433' cert.pem key.pem /run/echo.sock`

use std::time::Duration;

use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use quinn_xdp::{Generation, Handover, Interface, Phase};
use tokio::signal::unix::{SignalKind, signal};

/// How long open connections may go on after SIGTERM.
const DRAIN_TIME: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, cert, key, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: upgrade INTERFACE ADDR:PORT CERT KEY SOCKET");
    };
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let config = quinn::ServerConfig::with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;

    // In standby, the queues stay with the old process until this one takes over.
    let nic = Interface::builder(interface).standby(true).open_async().await?;
    let mut handover = Handover::connect_async(path).await?;
    let endpoint = handover.endpoint(&nic, address.parse()?, Default::default(), config)?;
    let generation = handover.take_over_async().await?;
    tokio::spawn(accept(endpoint.clone(), generation.clone()));

    // Before this point SIGTERM ends the process at once, and the old one serves on.
    let mut terminate = signal(SignalKind::terminate())?;
    println!("serving in {} mode", nic.datapath());

    // A real protocol would also ask its clients to reconnect, as HTTP/3 does with GOAWAY.
    tokio::select! {
        () = generation.until_finished(|| endpoint.wait_idle()) => {}
        _ = terminate.recv() => generation.stop(),
    }
    println!("finishing {} connections", endpoint.open_connections());
    _ = tokio::time::timeout(DRAIN_TIME, endpoint.wait_idle()).await;
    endpoint.close(0u32.into(), b"the server has stopped");
    endpoint.wait_idle().await;
    Ok(())
}

async fn accept(endpoint: quinn::Endpoint, generation: Generation) {
    while let Some(incoming) = endpoint.accept().await {
        if generation.phase() == Phase::Stopping {
            incoming.refuse();
        } else {
            tokio::spawn(echo(incoming));
        }
    }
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
