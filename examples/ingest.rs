//! Takes in small messages from many connections, and prints them:
//! `ingest eth0 '[::]:4433' cert.der`
//!
//! A client opens a bidirectional stream and writes messages to it, each a length of one byte and
//! that many bytes. When it ends the stream, it gets the number of its messages in eight bytes.
//! The certificate, for the name `localhost`, is written to the given file.

use std::{io::ErrorKind, net::SocketAddr, sync::Arc};

use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};

/// When this many messages wait for the consumer, reading stops, and flow control slows the clients.
const QUEUE_MESSAGES: usize = 4096;
/// The most that one connection can have the server hold unread.
const RECEIVE_WINDOW_BYTES: u32 = 32 << 10;

type Message = (SocketAddr, Vec<u8>);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, certificate] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: ingest 'INTERFACE [OPTION=VALUE..]' ADDR:PORT CERTIFICATE_FILE");
    };
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    std::fs::write(certificate, made.cert.der())?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let mut config = quinn::ServerConfig::with_single_cert(vec![made.cert.into()], key.into())?;
    let mut transport = quinn_xdp::transport_preset();
    transport.receive_window(RECEIVE_WINDOW_BYTES.into()).datagram_receive_buffer_size(None);
    config.transport_config(Arc::new(transport));

    let nic = interface.parse::<quinn_xdp::Builder>()?.open_async().await?;
    let endpoint = quinn_xdp::server(&nic, config, address.parse()?)?;
    println!("listening on {} in {} mode", endpoint.local_addr()?, nic.datapath());

    // The consumer stands for a database or a log, and may block.
    let (queue, mut messages) = mpsc::channel::<Message>(QUEUE_MESSAGES);
    std::thread::spawn(move || {
        while let Some((client, message)) = messages.blocking_recv() {
            println!("{client} {}", message.escape_ascii());
        }
    });
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(read_messages(incoming, queue.clone()));
    }
    Ok(())
}

async fn read_messages(
    incoming: quinn::Incoming,
    queue: mpsc::Sender<Message>,
) -> anyhow::Result<()> {
    let connection = incoming.await?;
    let client = connection.remote_address();
    loop {
        let (mut receipt, mut stream) = connection.accept_bi().await?;
        let mut count = 0;
        loop {
            let mut message = match stream.read_u8().await {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                len => vec![0; len?.into()],
            };
            stream.read_exact(&mut message).await?;
            queue.send((client, message)).await?;
            count += 1;
        }
        receipt.write_u64(count).await?;
        receipt.finish()?;
    }
}
