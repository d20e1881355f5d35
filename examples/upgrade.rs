//! A QUIC echo server that is upgraded by running it again:
//! `upgrade eth0 '[::]:4433' cert.pem key.pem /run/echo.sock`

use std::time::Duration;

use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use quinn_xdp::{Handover, Interface, Phase};

fn main() -> anyhow::Result<()> {
    let [_, interface, address, cert, key, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: upgrade INTERFACE ADDR:PORT CERT KEY SOCKET");
    };
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let config = quinn::ServerConfig::with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;

    // In standby, the queues stay with the old process until `take_over`.
    let nic = Interface::builder(interface).standby(true).open()?;
    let mut handover = Handover::connect(path)?;
    let (sender, started) = std::sync::mpsc::channel();
    let workers = handover.workers(&nic, &[address.parse()?])?;
    let threads = workers.spawn(config, move |_, endpoint| {
        _ = sender.send(endpoint.clone());
        async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(echo(incoming));
            }
        }
    })?;
    let endpoints: Vec<quinn::Endpoint> = started.iter().take(threads.len()).collect();
    let generation = handover.take_over()?;
    println!("serving in {} mode", nic.datapath());

    // A real protocol would also ask its clients to reconnect, as HTTP/3 does with GOAWAY.
    let is_busy = || endpoints.iter().any(|endpoint| endpoint.open_connections() > 0);
    while generation.phase() == Phase::Serving || is_busy() {
        std::thread::sleep(Duration::from_millis(200));
    }
    println!("a newer process has taken over, and the last connection has ended");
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
