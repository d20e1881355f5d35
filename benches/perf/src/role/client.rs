//! Fetches one path again and again, on many connections at once.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use quinn_xdp::Interface;
use qxdp_h3::{Client, Connection, Trust};
use tokio::{task::JoinSet, time::sleep};

use super::{
    memory, noq,
    outcome::{Latency, Outcome},
    runner::await_runner,
    setup::{Setup, Stack, keep_polling, pin, raise_file_limit},
    stock,
    tally::Tally,
    usage::{Meter, Usage},
};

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
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: Options) -> Result<()> {
    pin(&options.setup.cores)?;
    raise_file_limit();
    let nic = options.setup.builder()?.open()?;
    let runtime = match options.setup.stack {
        Stack::Stock => tokio::runtime::Runtime::new()?,
        _ => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
    };
    println!("{{}}");
    await_runner();
    let outcome = runtime.block_on(runtime.spawn(measure(options, nic)))??;
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}

async fn measure(options: Options, nic: Interface) -> Result<Outcome> {
    let tally = Arc::new(Tally {
        bytes: (0..=options.connections).map(|_| AtomicU64::new(0)).collect(),
        failed: AtomicU64::new(0),
        nanoseconds: Mutex::new(Latency::histogram()?),
        connections: Mutex::default(),
    });
    let mut fetchers = match options.setup.stack {
        Stack::Stock => JoinSet::from_iter([stock::download(
            options.target,
            options.certificate.clone(),
            options.path.clone(),
            tally.clone(),
        )]),
        stack @ (Stack::Noq | Stack::NoqKernel) => {
            let Options { target, certificate, path, .. } = &options;
            ensure!(
                !(options.once || options.probe || options.own_sockets),
                "noq's stacks take no --once, --probe or --own-sockets"
            );
            noq::start(stack, &nic, *target, certificate, path, &tally).await?
        }
        _ => start(&options, &nic, &tally).await?,
    };
    if !options.once {
        sleep(Duration::from_millis(options.warm_up)).await;
        tally.bytes.iter().for_each(|bytes| bytes.store(0, Relaxed));
        tally.nanoseconds.lock().expect("never poisoned").reset();
    }
    // The runner starts the server's meter on this line.
    println!("{{}}");
    let (packets, meter) = (tally.packets(), Meter::start(&nic, &options.setup.cores));
    let fetched = async {
        while let Some(fetched) = fetchers.join_next().await {
            match fetched? {
                Err(error) if options.count_failures => tally.count_failure(&error),
                fetched => fetched?,
            }
        }
        anyhow::Ok(())
    };
    match tokio::time::timeout(Duration::from_millis(options.milliseconds), fetched).await {
        Ok(fetched) => fetched?,
        Err(_) => ensure!(!options.once, "the fetches did not finish in time"),
    }

    let nanoseconds = tally.nanoseconds.lock().expect("never poisoned");
    Ok(Outcome {
        usage: Usage { packets: tally.packets() - packets, ..meter.stop() },
        bytes: tally.bytes[..options.connections as usize]
            .iter()
            .map(|bytes| bytes.load(Relaxed))
            .collect(),
        requests: nanoseconds.len(),
        failed: tally.failed.load(Relaxed),
        latency: Latency::of(&nanoseconds),
        traffic: None,
    })
}

async fn start(
    options: &Options,
    nic: &Interface,
    tally: &Arc<Tally>,
) -> Result<JoinSet<Result<()>>> {
    let any = if options.target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }.parse()?;
    let new_client = || {
        let endpoint = match options.setup.stack {
            Stack::Memory => {
                ensure!(
                    options.connections == 1 && !options.probe,
                    "`memory` carries one connection"
                );
                memory::endpoint(options.target, options.server_core)?
            }
            _ => options.setup.client(nic, any)?,
        };
        anyhow::Ok(Client::new(endpoint, &Trust::insecure(), options.setup.transport())?)
    };
    let (shared, target) = (new_client()?, options.target);
    let mut connecting = JoinSet::new();
    for _ in 0..options.connections + u32::from(options.probe) {
        let client = if options.own_sockets { new_client()? } else { shared.clone() };
        connecting
            .spawn(async move { client.connect(&target.ip().to_string(), target.port()).await });
    }

    let mut fetchers = JoinSet::new();
    for (index, connection) in connecting.join_all().await.into_iter().enumerate() {
        if let Err(error) = &connection
            && options.count_failures
        {
            tally.count_failure(error);
            continue;
        }
        let is_probe = index == options.connections as usize;
        let uri: http::Uri =
            format!("https://localhost{}", if is_probe { "/synthetic/64" } else { &options.path })
                .parse()?;
        let (mut connection, tally, once, timed) =
            (connection?, tally.clone(), options.once, is_probe == options.probe);
        tally.watch(connection.quic());
        fetchers.spawn(async move {
            loop {
                let started = Instant::now();
                fetch(&mut connection, uri.clone(), &tally.bytes[index])
                    .await
                    .context("a fetch failed")?;
                if timed {
                    tally.time(started);
                }
                if once {
                    return Ok(());
                } else if is_probe {
                    sleep(Duration::from_millis(1)).await;
                }
            }
        });
    }
    _ = options.setup.spins_on_kernel().then(|| tokio::spawn(keep_polling()));
    Ok(fetchers)
}

async fn fetch(connection: &mut Connection, uri: http::Uri, bytes: &AtomicU64) -> Result<()> {
    let mut response = connection.send(http::Request::get(uri).body(())?).await?;
    ensure!(response.status().is_success(), "HTTP {}", response.status());
    while let Some(chunk) = response.chunk().await? {
        bytes.fetch_add(chunk.len() as u64, Relaxed);
    }
    Ok(())
}
