//! Fetches one path again and again, on many connections at once.

use std::{
    fs::File,
    io::{BufWriter, Write},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use quinn::Endpoint;
use quinn_xdp::Interface;
use qxdp_h3::{Client, Connection, Trust};
use tokio::{
    runtime::Runtime,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    outcome::Outcome,
    process::{keep_polling, pin, raise_file_limit, runtime, wildcard_for},
    runner::{await_start, report, report_warm},
    setup::{Setup, Stack},
    tally::Tally,
    usage::{Meter, Usage},
};

/// A task for each connection. It ends only when its connection fails, or under `--once`.
pub(super) type Fetchers = JoinSet<Result<()>>;

/// Fetch from a server, once a line of input has come
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    #[arg(long)]
    path: String,
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..=3_600_000))]
    milliseconds: u64,
    /// Milliseconds from the last handshake to the measurement, for congestion windows to open
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u64).range(..=3_600_000))]
    warm_up: u64,
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=10_000))]
    connections: u32,
    /// Give each connection a socket and a port of its own
    #[arg(long)]
    own_sockets: bool,
    /// Count the connections that fail, and go on without them
    #[arg(long)]
    count_failures: bool,
    /// Fetch once on each connection, all at the same moment, in place of running for a time
    #[arg(long)]
    once: bool,
    /// Time only a further connection, which fetches 64 bytes every millisecond or so
    #[arg(long)]
    probe: bool,
    /// The server's certificate, for `stock` and noq
    #[arg(long, default_value = "")]
    certificate: String,
    /// The core of the server, for `memory`
    #[arg(long, value_parser = value_parser!(u16).range(..1024))]
    server_core: Option<u16>,
    /// Save the body in this file
    #[arg(long, value_name = "FILE", requires = "once", conflicts_with_all = ["connections", "probe"])]
    output: Option<PathBuf>,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: Options) -> Result<()> {
    pin(&options.setup.cores)?;
    raise_file_limit();
    let nic = options.setup.builder()?.open()?;
    let runtime = if options.setup.stack == Stack::Stock { Runtime::new()? } else { runtime()? };
    await_start();
    report(&runtime.block_on(runtime.spawn(measure(options, nic)))??)
}

async fn measure(options: Options, nic: Interface) -> Result<Outcome> {
    let tally = Arc::new(Tally::new(options.connections as usize));
    let mut fetchers = start(&options, &nic, &tally).await?;
    if !options.once {
        sleep(Duration::from_millis(options.warm_up)).await;
        tally.end_warm_up();
    }
    report_warm();

    let packets_before = tally.packets();
    let meter = Meter::start(&nic, &options.setup.cores);
    let all_fetched = async {
        while let Some(fetched) = fetchers.join_next().await {
            match fetched? {
                Err(error) if options.count_failures => tally.count_failure(&error),
                fetched => fetched?,
            }
        }
        anyhow::Ok(())
    };
    match timeout(Duration::from_millis(options.milliseconds), all_fetched).await {
        Ok(fetched) => fetched?,
        Err(_) => ensure!(!options.once, "the fetches did not finish in time"),
    }
    Ok(tally.outcome(Usage { packets: tally.packets() - packets_before, ..meter.stop() }))
}

async fn start(options: &Options, nic: &Interface, tally: &Arc<Tally>) -> Result<Fetchers> {
    let Options { target, certificate, path, setup, .. } = options;
    match setup.stack {
        Stack::Xdp | Stack::Fallback | Stack::Kernel | Stack::KernelPlain => {
            start_http3(options, tally, || Ok(setup.client(nic, wildcard_for(*target))?)).await
        }
        #[cfg(feature = "full")]
        Stack::Memory => {
            ensure!(options.connections == 1 && !options.probe, "`memory` carries one connection");
            let endpoint = || super::memory::endpoint(*target, options.server_core);
            start_http3(options, tally, endpoint).await
        }
        #[cfg(feature = "full")]
        Stack::Stock => {
            let download =
                super::stock::download(*target, certificate.clone(), path.clone(), tally.clone());
            Ok(JoinSet::from_iter([download]))
        }
        #[cfg(feature = "full")]
        Stack::Noq | Stack::NoqKernel => {
            ensure!(
                !(options.once || options.probe || options.own_sockets),
                "noq's stacks take no --once, --probe or --own-sockets"
            );
            super::noq::start(setup.stack, nic, *target, certificate, path, tally).await
        }
        #[cfg(not(feature = "full"))]
        _ => anyhow::bail!("this stack needs the feature `full`"),
    }
}

/// Makes all the connections first, so that no fetch competes with a handshake.
async fn start_http3(
    options: &Options,
    tally: &Arc<Tally>,
    new_endpoint: impl Fn() -> Result<Endpoint>,
) -> Result<Fetchers> {
    let new_client =
        || anyhow::Ok(Client::new(new_endpoint()?, &Trust::insecure(), options.setup.transport())?);
    let shared = new_client()?;
    let target = options.target;
    let mut connecting = JoinSet::new();
    for _ in 0..options.connections + u32::from(options.probe) {
        let client = if options.own_sockets { new_client()? } else { shared.clone() };
        connecting
            .spawn(async move { client.connect(&target.ip().to_string(), target.port()).await });
    }

    let mut fetchers = JoinSet::new();
    for (index, connection) in connecting.join_all().await.into_iter().enumerate() {
        let connection = match connection {
            Err(error) if options.count_failures => {
                tally.count_failure(&error);
                continue;
            }
            connection => connection?,
        };
        tally.watch(connection.quic());
        let is_probe = index == tally.connections();
        let path = if is_probe { "/synthetic/64" } else { &options.path };
        let output = options.output.as_ref().map(File::create).transpose()?;
        let fetcher = Fetcher {
            connection,
            index,
            uri: format!("https://localhost{path}").parse()?,
            output: output.map(|file| BufWriter::with_capacity(1 << 20, file)),
            tally: tally.clone(),
            is_timed: is_probe || !options.probe,
            is_probe,
        };
        fetchers.spawn(fetcher.run(options.once));
    }
    if options.setup.spins_on_kernel() {
        tokio::spawn(keep_polling());
    }
    Ok(fetchers)
}

/// The work of one connection.
struct Fetcher {
    connection: Connection,
    /// The connection's number in the tally.
    index: usize,
    uri: http::Uri,
    output: Option<BufWriter<File>>,
    tally: Arc<Tally>,
    is_timed: bool,
    is_probe: bool,
}

impl Fetcher {
    async fn run(mut self, once: bool) -> Result<()> {
        loop {
            let started = Instant::now();
            self.fetch().await.context("a fetch failed")?;
            if self.is_timed {
                self.tally.count_request(started);
            }
            if once {
                return Ok(());
            }
            if self.is_probe {
                sleep(Duration::from_millis(1)).await;
            }
        }
    }

    async fn fetch(&mut self) -> Result<()> {
        let request = http::Request::get(self.uri.clone()).body(())?;
        let mut response = self.connection.send(request).await?;
        ensure!(response.status().is_success(), "HTTP {}", response.status());
        while let Some(chunk) = response.chunk().await? {
            self.tally.count_bytes(self.index, chunk.len());
            if let Some(output) = &mut self.output {
                output.write_all(&chunk)?;
            }
        }
        if let Some(output) = &mut self.output {
            output.flush()?;
        }
        Ok(())
    }
}
