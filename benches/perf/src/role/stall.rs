//! A crowd of connections that ask for downloads and never read them.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, value_parser};
use quinn::TransportConfig;
use qxdp_h3::{Client, Connection, Trust};
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{
    process::{pin, wildcard_for},
    runner::{await_runner, report},
    setup::Setup,
};

const DOWNLOADS: usize = 100;
/// The window is small, so that a million downloads fit in this process. That does not lower what
/// the server holds.
const STREAM_WINDOW_BYTES: u32 = 2048;
const CONCURRENT_HANDSHAKES: usize = 32;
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

/// The role is ready once every connection has asked. It reports again after a line of input.
pub(crate) fn run(options: &Options) -> Result<()> {
    pin(&options.setup.cores)?;
    // The client that is measured shares this core, which in real life it would not.
    rustix::process::nice(19)?;
    let nic = options.setup.builder()?.open()?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let entered = runtime.enter();
    let endpoint = options.setup.client(&nic, wildcard_for(options.target))?;
    let mut transport = TransportConfig::default();
    transport
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .keep_alive_interval(Some(Duration::from_secs(10)));
    let crowd = Arc::new(Crowd {
        client: Client::new(endpoint, &Trust::insecure(), transport)?,
        target: options.target,
        return_after: options.return_after.map(Duration::from_secs),
        handshakes: Semaphore::new(CONCURRENT_HANDSHAKES),
        started: AtomicUsize::new(0),
        open: AtomicUsize::new(0),
        cut_off: AtomicUsize::new(0),
    });
    for _ in 0..options.connections {
        runtime.spawn(timeout(TIME_LIMIT, crowd.clone().play_member()));
    }

    let deadline = Instant::now() + TIME_LIMIT;
    while crowd.started.load(Relaxed) < options.connections.into() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    crowd.report()?;
    await_runner();
    crowd.report()?;
    drop(entered);
    runtime.shutdown_background();
    Ok(())
}

struct Crowd {
    client: Client,
    target: SocketAddr,
    return_after: Option<Duration>,
    handshakes: Semaphore,
    /// The members that have made their first try.
    started: AtomicUsize,
    open: AtomicUsize,
    cut_off: AtomicUsize,
}

impl Crowd {
    async fn play_member(self: Arc<Self>) {
        for attempt in 0u64.. {
            let stalled = self.ask().await;
            if attempt == 0 {
                self.started.fetch_add(1, Relaxed);
            }
            if let Ok((connection, _streams)) = stalled {
                self.open.fetch_add(1, Relaxed);
                connection.quic().closed().await;
                self.open.fetch_sub(1, Relaxed);
                self.cut_off.fetch_add(1, Relaxed);
            }
            let Some(pause) = self.return_after else { return };
            sleep(pause).await;
        }
    }

    /// Connects and asks for the downloads, which stall for as long as their streams are kept.
    async fn ask(&self) -> Result<(Connection, Vec<quinn::RecvStream>)> {
        /// A `HEADERS` frame for `GET https://a/file`.
        const REQUEST: &[u8] = b"\x01\x0e\x00\x00\xd1\xd7\x50\x01a\x51\x05/file";

        let _permit = self.handshakes.acquire().await?;
        let connection =
            self.client.connect(&self.target.ip().to_string(), self.target.port()).await?;
        let mut streams = Vec::new();
        for _ in 0..DOWNLOADS {
            let (mut send, recv) = connection.quic().open_bi().await?;
            send.write_all(REQUEST).await?;
            streams.push(recv);
        }
        Ok((connection, streams))
    }

    fn report(&self) -> Result<()> {
        report(&json!({ "open": self.open.load(Relaxed), "cut_off": self.cut_off.load(Relaxed) }))
    }
}
