//! Numbered messages on QUIC streams, between a *hub* and many *spokes*.
//!
//! The hub is written as most quinn programs are: one endpoint on tokio's multi-threaded runtime,
//! with a task for each connection. Each spoke is a connection with a socket of its own.

mod fan_out;
mod ingest;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use quinn::{ClientConfig, Connection, RecvStream, ServerConfig, crypto::rustls::QuicServerConfig};
use quinn_xdp::Interface;
use tokio::{runtime::Builder, task::JoinSet, time::sleep};

use super::{
    insecure, kernel,
    outcome::{Outcome, Traffic},
    process::{pin, raise_file_limit, runtime, wildcard_for},
    runner::{await_start, meter_server, report, report_warm},
    setup::Setup,
    stock,
    usage::{Meter, Usage},
};

const WORKER_THREADS: usize = 2;
const WARM_UP: Duration = Duration::from_millis(300);
/// How long after their time the last messages may arrive, before they count as lost.
const MOST_LATENESS: Duration = Duration::from_secs(20);
/// More handshakes at once would only wait for each other, and repeat their packets.
const MOST_HANDSHAKES: usize = 50;
/// A message starts with its serial number, and the rest repeats that number's lowest byte.
const SERIAL_BYTES: usize = 8;

/// The messages that the hub has written or read.
static HUB_MESSAGES: AtomicU64 = AtomicU64::new(0);

/// Exchange messages with `spokes`. One line of input starts the measurement, and the next ends it
#[derive(Args)]
pub(crate) struct HubOptions {
    #[arg(long)]
    listen: SocketAddr,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    setup: Setup,
}

/// Exchange messages with a `hub` that has the same load, once a line of input has come
#[derive(Args)]
pub(crate) struct SpokesOptions {
    #[arg(long)]
    target: SocketAddr,
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..=3_600_000))]
    milliseconds: u64,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Args, Clone, Copy)]
struct Load {
    #[arg(long, value_enum)]
    work: Work,
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000))]
    connections: u32,
    /// Messages a second on each connection
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// The bytes in a message
    #[arg(long, value_parser = value_parser!(u16).range(SERIAL_BYTES as i64..))]
    len: u16,
}

impl Load {
    /// The time between two messages on one connection.
    fn period(self) -> Duration {
        Duration::from_secs(1) / self.rate
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Work {
    /// The hub sends each message to every spoke
    FanOut,
    /// Every spoke sends messages to the hub
    Ingest,
}

pub(crate) fn run_hub(options: &HubOptions) -> Result<()> {
    let &HubOptions { listen, load, ref setup } = options;
    pin(&setup.cores)?;
    let nic = setup.builder()?.open()?;
    let (tls, _) = stock::server_tls()?;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(Arc::new(setup.transport()));

    let runtime =
        Builder::new_multi_thread().worker_threads(WORKER_THREADS).enable_all().build()?;
    let _entered = runtime.enter();
    let endpoint = if setup.stack.is_ours() {
        setup.preset().server(&nic, config, listen)?
    } else {
        kernel::endpoint(listen, Some(config), setup.mtu)?
    };
    match load.work {
        Work::FanOut => runtime.spawn(fan_out::hub(endpoint, load)),
        Work::Ingest => runtime.spawn(ingest::hub(endpoint, load)),
    };
    meter_server(&nic, &setup.cores, "", || HUB_MESSAGES.load(Relaxed))
}

pub(crate) fn run_spokes(options: &SpokesOptions) -> Result<()> {
    pin(&options.setup.cores)?;
    raise_file_limit();
    // Each endpoint has 3 MB of buffers that it hardly touches, and clearing huge pages for them
    // would stall the spokes for seconds.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let nic = options.setup.builder()?.open()?;
    await_start();
    report(&runtime()?.block_on(measure(options, &nic))?)
}

async fn measure(options: &SpokesOptions, nic: &Interface) -> Result<Outcome> {
    let load = options.load;
    let connections = connect(options, nic).await?;
    let length = WARM_UP + Duration::from_millis(options.milliseconds);
    let count = length.div_duration_f64(load.period()).ceil() as u32;
    let planned = load.period() * count;

    let started = Instant::now();
    let work = match load.work {
        Work::FanOut => tokio::spawn(fan_out::spokes(connections.clone(), load, count)),
        Work::Ingest => tokio::spawn(ingest::spokes(connections.clone(), load, count)),
    };
    sleep(WARM_UP).await;
    report_warm();
    let meter = Meter::start(nic, &options.setup.cores);
    let finished = tokio::time::timeout(planned + MOST_LATENESS, work).await;
    let arrived = finished.context("the run is void: not every message arrived")???;
    let rate_error = planned.div_duration_f64(started.elapsed()) - 1.0;
    let usage = Usage { packets: arrived, ..meter.stop() };
    // Closing the connections would cost the hub time while its meter still runs.
    std::mem::forget(connections);

    let sent = u64::from(count) * u64::from(load.connections);
    ensure!(arrived == sent, "the run is void: {arrived} of {sent} messages arrived");
    let traffic = Traffic { sent, rate_error: Some(rate_error), ..Traffic::default() };
    Ok(Outcome { requests: arrived, usage, traffic: Some(traffic), ..Outcome::default() })
}

async fn connect(options: &SpokesOptions, nic: &Interface) -> Result<Vec<Connection>> {
    let mut config = ClientConfig::new(Arc::new(insecure::client_config(&[])?));
    config.transport_config(Arc::new(options.setup.transport()));
    let mut connections = Vec::new();
    let mut handshakes = JoinSet::new();
    for _ in 0..options.load.connections {
        if handshakes.len() == MOST_HANDSHAKES
            && let Some(connection) = handshakes.join_next().await
        {
            connections.push(connection??);
        }
        let endpoint = options.setup.client(nic, wildcard_for(options.target))?;
        handshakes.spawn(endpoint.connect_with(config.clone(), options.target, "localhost")?);
    }
    for connection in handshakes.join_all().await {
        connections.push(connection?);
    }
    Ok(connections)
}

fn message(serial: u64, len: u16) -> Vec<u8> {
    let mut message = vec![serial as u8; len.into()];
    message[..SERIAL_BYTES].copy_from_slice(&serial.to_be_bytes());
    message
}

/// Reads the messages of one stream, and checks that none is missing or damaged.
struct Reader {
    stream: RecvStream,
    buffer: Vec<u8>,
    last_serial: Option<u64>,
}

impl Reader {
    fn new(stream: RecvStream, load: Load) -> Self {
        Self { stream, buffer: vec![0; load.len.into()], last_serial: None }
    }

    async fn read_one(&mut self) -> Result<()> {
        self.stream.read_exact(&mut self.buffer).await?;
        self.last_serial = Some(check(&self.buffer, self.last_serial)?);
        Ok(())
    }
}

/// Returns the serial number of a message that is whole, and follows `last_serial`.
fn check(message: &[u8], last_serial: Option<u64>) -> Result<u64> {
    let (serial, filling) = message.split_first_chunk().context("a message is too short")?;
    let serial = u64::from_be_bytes(*serial);
    let is_next = last_serial.is_none_or(|last| serial.checked_sub(1) == Some(last));
    // Folding has no early exit, so it compiles to vector instructions.
    let difference = filling.iter().fold(0, |bits, byte| bits | (byte ^ serial as u8));
    ensure!(is_next && difference == 0, "the run is void: a message is missing or damaged");
    Ok(serial)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_repeated_or_damaged_message_voids_the_run() {
        assert_eq!(check(&message(7, 200), None).unwrap(), 7);
        assert_eq!(check(&message(8, 200), Some(7)).unwrap(), 8);
        assert!(check(&message(9, 200), Some(7)).is_err());
        assert!(check(&message(7, 200), Some(7)).is_err());
        let mut damaged = message(8, 200);
        damaged[199] = 0;
        assert!(check(&damaged, Some(7)).is_err());
    }
}
