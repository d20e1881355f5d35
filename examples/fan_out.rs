//! Relays one stream of messages to many subscribers: `fan_out eth0 '[::]:4433' cert.der`
//!
//! A message is a 16-bit length and that many bytes. The publisher opens a unidirectional stream,
//! and writes messages to it. A subscriber opens a bidirectional stream, and gets an empty message
//! and then all that is published. Any client may publish, so a real relay would authenticate it.
//! The certificate, for the name `localhost`, is written to the given file.

use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use quinn::{RecvStream, SendStream, rustls::pki_types::PrivatePkcs8KeyDer};
use tokio::{io::AsyncReadExt, sync::broadcast};

/// All subscribers share one backlog. One that falls further behind loses its connection, so it
/// can neither hold up the others nor make the relay keep more.
const BACKLOG_MESSAGES: usize = 1024;
/// The most that quinn keeps for one subscriber until it is acknowledged.
const SEND_WINDOW_BYTES: u64 = 512 << 10;
const TOO_SLOW: u32 = 1;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, certificate] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: fan_out 'INTERFACE [OPTION=VALUE..]' ADDR:PORT CERTIFICATE_FILE");
    };
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    std::fs::write(certificate, made.cert.der())?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let mut config = quinn::ServerConfig::with_single_cert(vec![made.cert.into()], key.into())?;
    let mut transport = quinn_xdp::transport_preset();
    transport.send_window(SEND_WINDOW_BYTES);
    config.transport_config(Arc::new(transport));

    let nic = interface.parse::<quinn_xdp::Builder>()?.open_async().await?;
    let endpoint = quinn_xdp::server(&nic, config, address.parse()?)?;
    println!("listening on {} in {} mode", endpoint.local_addr()?, nic.datapath());

    let topic = broadcast::Sender::new(BACKLOG_MESSAGES);
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(serve(incoming, topic.clone()));
    }
    Ok(())
}

async fn serve(incoming: quinn::Incoming, topic: broadcast::Sender<Bytes>) -> anyhow::Result<()> {
    let connection = incoming.await?;
    tokio::select! {
        stream = connection.accept_uni() => publish(stream?, &topic).await,
        streams = connection.accept_bi() => {
            let (mut stream, _request) = streams?;
            tokio::select! {
                outcome = forward(&mut stream, topic.subscribe()) => outcome?,
                // Without this, a subscriber that leaves a quiet topic would keep its task.
                _ = connection.closed() => return Ok(()),
            }
            connection.close(TOO_SLOW.into(), b"too slow");
            Ok(())
        }
    }
}

async fn publish(mut stream: RecvStream, topic: &broadcast::Sender<Bytes>) -> anyhow::Result<()> {
    loop {
        let len = stream.read_u16().await?;
        let mut message = BytesMut::with_capacity(2 + usize::from(len));
        message.put_u16(len);
        message.put_bytes(0, len.into());
        stream.read_exact(&mut message[2..]).await?;
        // Sending never waits, and fails only while there is no subscriber.
        _ = topic.send(message.freeze());
    }
}

/// Returns once the subscriber has missed a message.
async fn forward(
    stream: &mut SendStream,
    mut messages: broadcast::Receiver<Bytes>,
) -> anyhow::Result<()> {
    stream.write_all(&[0, 0]).await?;
    while let Ok(message) = messages.recv().await {
        // Every subscriber's stream refers to the same bytes, so nothing is copied here.
        stream.write_chunk(message).await?;
    }
    Ok(())
}
