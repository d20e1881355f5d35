//! noq with its default settings, on plain streams, since h3 has no adapter for it.
//!
//! A request is a length in eight bytes, and the response has that length.

use std::{net::SocketAddr, sync::Arc, thread, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use noq::{ClientConfig, Connection, Endpoint, RecvStream, SendStream, ServerConfig, TokioRuntime};
use quinn_xdp::Interface;
use tokio::task::JoinSet;

use super::{
    client::Fetchers,
    kernel,
    process::{runtime, wildcard_for},
    setup::Stack,
    stock::{self_signed, trust},
    tally::Tally,
};

static CHUNK: [u8; 64 << 10] = [0x55; 64 << 10];

/// Serves on a thread of its own. Returns the certificate, as the client's flag takes it.
pub(super) fn serve(stack: Stack, nic: &Interface, address: SocketAddr) -> Result<String> {
    let (certificate, key, flag) = self_signed()?;
    let config = ServerConfig::with_single_cert(vec![certificate], key)?;
    let runtime = runtime()?;
    let endpoint = runtime.block_on(async { endpoint(stack, nic, address) })?;
    endpoint.set_server_config(Some(config));
    let accept = async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(answer_all(incoming));
        }
    };
    thread::spawn(move || runtime.block_on(accept));
    Ok(flag)
}

/// Makes the connections, each of which then fetches `path` again and again.
pub(super) async fn start(
    stack: Stack,
    nic: &Interface,
    target: SocketAddr,
    certificate: &str,
    path: &str,
    tally: &Arc<Tally>,
) -> Result<Fetchers> {
    let len: u64 = match path {
        "/synthetic/1K" => 1 << 10,
        "/synthetic/1T" => 1 << 40,
        _ => bail!("noq's stacks fetch only /synthetic/1K and /synthetic/1T"),
    };
    let endpoint = endpoint(stack, nic, wildcard_for(target))?;
    let roots = Arc::new(trust(certificate)?);
    endpoint.set_default_client_config(ClientConfig::with_root_certificates(roots)?);

    let mut connecting = JoinSet::new();
    for _ in 0..tally.connections() {
        connecting.spawn(endpoint.connect(target, "localhost")?);
    }
    let mut fetchers = JoinSet::new();
    for (index, connection) in connecting.join_all().await.into_iter().enumerate() {
        let connection = connection?;
        let tally = tally.clone();
        let watched = connection.clone();
        tally.watch_with(move || {
            let stats = watched.stats();
            stats.udp_rx.datagrams + stats.udp_tx.datagrams
        });
        fetchers.spawn(async move {
            loop {
                fetch(&connection, len, &tally, index).await.context("a fetch failed")?;
            }
        });
    }
    Ok(fetchers)
}

fn endpoint(stack: Stack, nic: &Interface, address: SocketAddr) -> std::io::Result<Endpoint> {
    match stack {
        Stack::Noq => noq_xdp::client(nic, address),
        _ => {
            Endpoint::new(Default::default(), None, kernel::bind(address)?, Arc::new(TokioRuntime))
        }
    }
}

async fn fetch(connection: &Connection, len: u64, tally: &Tally, index: usize) -> Result<()> {
    let started = Instant::now();
    let mut received = 0;
    let (mut send, mut recv) = connection.open_bi().await?;
    send.write_all(&len.to_be_bytes()).await?;
    send.finish()?;
    while let Some(chunk) = recv.read_chunk(usize::MAX).await? {
        received += chunk.len() as u64;
        tally.count_bytes(index, chunk.len());
    }
    ensure!(received == len, "{received} of {len} bytes came");
    tally.count_request(started);
    Ok(())
}

async fn answer_all(incoming: noq::Incoming) -> Result<()> {
    let connection = incoming.await?;
    loop {
        let (send, recv) = connection.accept_bi().await?;
        tokio::spawn(answer(send, recv));
    }
}

async fn answer(mut send: SendStream, mut recv: RecvStream) -> Result<()> {
    let mut left = u64::from_be_bytes(recv.read_to_end(8).await?[..].try_into()?);
    while left > 0 {
        let chunk = &CHUNK[..left.min(CHUNK.len() as u64) as usize];
        send.write_chunk(Bytes::from_static(chunk)).await?;
        left -= chunk.len() as u64;
    }
    Ok(send.finish()?)
}
