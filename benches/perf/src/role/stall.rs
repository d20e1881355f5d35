//! A crowd of connections that ask for downloads and never read them.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use clap::{Args, value_parser};
use quinn::TransportConfig;
use qxdp_h3::{Client, Trust};
use serde_json::json;
use tokio::{sync::Semaphore, time::sleep};

use super::{
    runner::await_runner,
    setup::{Setup, pin},
};

const DOWNLOADS: usize = 100;
/// Small, so that a million downloads fit in this process. The server holds no less for it.
const STREAM_WINDOW: u32 = 2048;
const HANDSHAKES: usize = 32;
/// The role ends by itself after this long.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Stall 100 downloads on each of many connections
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    #[arg(long, value_parser = value_parser!(u16).range(1..=20_000))]
    connections: u16,
    /// Come back this many seconds after being cut off [default: never]
    #[arg(long)]
    return_after: Option<u64>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Default)]
struct Tally {
    /// Connections that have made their first try.
    started: AtomicUsize,
    open: AtomicUsize,
    cut_off: AtomicUsize,
}

/// Is ready once every connection has asked, and then reports for a line from the runner.
pub(crate) fn run(options: &Options) -> Result<()> {
    pin(&options.setup.cores)?;
    // The client that is measured shares this core, which in real life it would not.
    rustix::process::nice(19)?;
    let nic = options.setup.builder()?.open()?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let endpoint = runtime.block_on(async {
        options.setup.client(&nic, "0.0.0.0:0".parse()?).map_err(anyhow::Error::from)
    })?;
    let mut transport = TransportConfig::default();
    transport
        .stream_receive_window(STREAM_WINDOW.into())
        .keep_alive_interval(Some(Duration::from_secs(10)));
    let client = Client::new(endpoint, &Trust::insecure(), transport)?;

    let (tally, handshakes) = (Arc::<Tally>::default(), Arc::new(Semaphore::new(HANDSHAKES)));
    let entered = runtime.enter();
    for _ in 0..options.connections {
        let (client, tally, handshakes) = (client.clone(), tally.clone(), handshakes.clone());
        let (target, return_after) = (options.target, options.return_after);
        runtime.spawn(tokio::time::timeout(TIME_LIMIT, async move {
            let mut first = true;
            loop {
                let turn = handshakes.acquire().await;
                let stalled = ask(&client, target).await;
                drop(turn);
                tally.started.fetch_add(std::mem::take(&mut first).into(), Relaxed);
                if let Ok((connection, _streams)) = stalled {
                    tally.open.fetch_add(1, Relaxed);
                    connection.quic().closed().await;
                    tally.open.fetch_sub(1, Relaxed);
                    tally.cut_off.fetch_add(1, Relaxed);
                }
                let Some(seconds) = return_after else { return };
                sleep(Duration::from_secs(seconds)).await;
            }
        }));
    }
    let report = || {
        println!(
            "{}",
            json!({ "open": tally.open.load(Relaxed), "cut_off": tally.cut_off.load(Relaxed) })
        )
    };
    let started = std::time::Instant::now();
    while tally.started.load(Relaxed) < options.connections.into() && started.elapsed() < TIME_LIMIT
    {
        std::thread::sleep(Duration::from_millis(10));
    }
    report();
    await_runner();
    report();
    drop(entered);
    runtime.shutdown_background();
    Ok(())
}

async fn ask(
    client: &Client,
    target: SocketAddr,
) -> Result<(qxdp_h3::Connection, Vec<quinn::RecvStream>)> {
    /// A `HEADERS` frame for `GET https://a/file`.
    const REQUEST: &[u8] = b"\x01\x0e\x00\x00\xd1\xd7\x50\x01a\x51\x05/file";
    let (connection, mut streams) =
        (client.connect(&target.ip().to_string(), target.port()).await?, Vec::new());
    for _ in 0..DOWNLOADS {
        let (mut send, recv) = connection.quic().open_bi().await?;
        send.write_all(REQUEST).await?;
        streams.push(recv);
    }
    Ok((connection, streams))
}
