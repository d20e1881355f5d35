//! `qxdp get`: its flags, its endpoint and its deadline. `fetch` does the downloading.

mod exit;
mod fetch;
mod headers;
mod output;
mod partial;
mod proxy;
mod replace;
mod report;
mod resume;
mod retry;
mod sample;
mod target;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgGroup, Args, value_parser};
use quinn::{Endpoint, TokioRuntime};
use quinn_xdp::{Interface, JumboPreset, XdpSocket};
use qxdp_h3::{Client, ClientError, IpVersion, Trust};
use tokio::time::timeout;

use crate::{datapath, failure::BadFlags, log, units};
use exit::Exit;
pub(crate) use exit::{exit_code, failure_kind};
use fetch::Fetcher;
use headers::{HeaderFlag, Headers};
use output::Destination;
use report::Report;
pub(crate) use sample::{Sample, sample};
pub(crate) use target::Target;

/// How long after `--max-time` the process is ended, if it is stuck where no timer runs.
const WATCHDOG_DELAY: Duration = Duration::from_millis(250);
const OUT_OF_TIME: &str = "--max-time is over: raise it, or resume with --continue";

/// Download a URL over HTTP/3
///
/// Redirects are followed, up to 10. A file gets its name only once it is whole.
#[derive(Args)]
#[command(group(ArgGroup::new("destination").args(["output", "remote_name"])))]
#[command(after_help = "Example:
  qxdp get https://example.com/big.iso -o big.iso --interface eth0 --continue
  qxdp get -sSLO4 https://example.com/big.iso -H @headers.txt
  qxdp get https://example.com/big.iso -o big.iso --retry 5 -H 'Authorization: Bearer TOKEN'
  qxdp get https://example.com/big.iso -o big.iso --interface auto --queues 7

Exit codes, as curl's:
   6 unknown host    7 refused          18 short body    22 HTTP error    23 cannot write
  28 time-out       47 redirect loop    60 certificate    2 bad flags      1 anything else")]
pub(crate) struct Options {
    /// An https URL
    #[arg(value_parser = Target::parse)]
    url: Target,
    /// Where the body goes [default: standard output, or nowhere with --json or --repeat]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Save the body in the current folder, under the last name in the URL's path
    #[arg(long, short = 'O')]
    remote_name: bool,
    #[command(flatten)]
    trust: TrustFlags,
    /// Resume an interrupted download, if the file has not changed since
    #[arg(long = "continue", short = 'c', requires = "destination")]
    resume: bool,
    /// The same, as curl spells it
    #[arg(long, short = 'C', value_name = "-", value_parser = ["-"], requires = "destination")]
    continue_at: Option<String>,
    /// After a passing failure, try again up to this many times, from where the download stopped
    #[arg(long, value_name = "N", default_value_t = 0)]
    retry: u32,
    /// Send this header, or with no value leave ours out. @FILE has one on each line, and @- is
    /// standard input. Repeatable
    #[arg(long, short = 'H', value_name = "'K: V'", value_parser = HeaderFlag::parse)]
    header: Vec<HeaderFlag>,
    /// Use only IPv4
    #[arg(long, short = '4', overrides_with = "ipv6")]
    ipv4: bool,
    /// Use only IPv6
    #[arg(long, short = '6')]
    ipv6: bool,
    /// Print nothing to standard error: no progress, no log and no error
    #[arg(long, short)]
    silent: bool,
    /// With --silent, still print why the download has failed
    #[arg(long, short = 'S')]
    show_error: bool,
    /// Fetch this many times in turn, and report the mean and deviation
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1_000_000))]
    repeat: u32,
    /// Make a new connection for each fetch
    #[arg(long)]
    reconnect: bool,
    /// Print the timings as one JSON object
    #[arg(long)]
    json: bool,
    /// The time allowed to resolve and connect
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::seconds)]
    connect_timeout: Duration,
    /// Give up after this long without data
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = units::seconds)]
    timeout: Duration,
    /// Give up after this long in all
    #[arg(long, short, value_name = "SECONDS", value_parser = units::seconds)]
    max_time: Option<Duration>,
    #[command(flatten)]
    _always: AlwaysFlags,
    #[command(flatten)]
    datapath: datapath::Flags,
}

impl Options {
    fn resumes(&self) -> bool {
        self.resume || self.continue_at.is_some()
    }

    fn ip_version(&self) -> Option<IpVersion> {
        self.ipv4.then_some(IpVersion::V4).or(self.ipv6.then_some(IpVersion::V6))
    }

    fn destination(&self) -> Result<Destination> {
        if self.remote_name {
            return Destination::new(Some(&self.url.remote_name()?), false);
        }
        Destination::new(self.output.as_deref(), self.json || self.repeat > 1)
    }
}

/// Flags with which curl is asked for what this command always does.
#[derive(Args)]
struct AlwaysFlags {
    /// Follow redirects, as it always does
    #[arg(long, short = 'L')]
    location: bool,
    /// Fail on an HTTP error, as it always does
    #[arg(long, short)]
    fail: bool,
    /// Use HTTP/3, as it always does
    #[arg(long, alias = "http3")]
    http3_only: bool,
}

#[derive(Args)]
pub(crate) struct TrustFlags {
    /// Trust the certificates in this file in place of the system's
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    cacert: Option<PathBuf>,
    /// Do not verify the server
    #[arg(long, short = 'k')]
    insecure: bool,
}

impl TrustFlags {
    pub(crate) fn get(&self) -> Result<Trust> {
        Ok(match &self.cacert {
            Some(path) => Trust::file(path).context(Exit::Certificate)?,
            None if self.insecure => Trust::insecure(),
            None => Trust::system(),
        })
    }
}

pub(crate) fn run(options: Options) -> Result<()> {
    if options.silent {
        log::silence(options.show_error);
    }
    let deadline = options.max_time.map(|time| Instant::now() + time);
    if let Some(time) = options.max_time {
        start_watchdog(time + WATCHDOG_DELAY)?;
    }
    let trust = options.trust.get()?;
    let headers = Headers::new(&options.header)?;
    ensure!(
        !(options.resumes() && headers.has_range()),
        BadFlags("--continue chooses the range itself: leave out one of them".into())
    );
    let destination = options.destination().context(Exit::Write)?;
    ensure!(
        !(options.json && matches!(destination, Destination::Stdout)),
        BadFlags("--json needs standard output: give -o a file".into())
    );
    let (nic, _capture) = options.datapath.open(|builder| builder)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (endpoint, client) = runtime.block_on(async { open_client(&nic, &trust) })?;
    let client = client.connect_timeout(options.connect_timeout).ip_version(options.ip_version());
    tracing::info!("fetching through {}", options.datapath.describe(&nic));

    let json = options.json;
    let fetcher = Fetcher::new(client, options.timeout, options.repeat == 1 && !options.silent)
        .headers(headers)
        .retries(options.retry);
    // tokio polls the future of `block_on` only when its tasks pause, so the download is a task.
    let download = runtime.spawn(async move {
        let limit =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let outcome = timeout(limit, fetch_all(&options, fetcher, &destination))
            .await
            .unwrap_or_else(|_| Err(anyhow!(OUT_OF_TIME).context(Exit::TimedOut)));
        close(&endpoint, outcome.is_ok()).await;
        outcome
    });
    let outcome = runtime.block_on(download).unwrap_or_else(|panic| Err(panic.into()));
    replace::end_copying();
    // A name lookup that timed out may still be running, and dropping the runtime would wait for
    // it.
    runtime.shutdown_background();
    outcome.map_err(advise)?.print(json, &nic)
}

/// Ends the process after `time`, even if it is stuck in a system call such as opening a pipe.
fn start_watchdog(time: Duration) -> Result<()> {
    thread::Builder::new().name("qxdp-deadline".into()).spawn(move || {
        thread::sleep(time);
        replace::end_copying();
        log::print(&format!("qxdp: {}: {OUT_OF_TIME}\n", Exit::TimedOut));
        log::exit(Exit::TimedOut as u8);
    })?;
    Ok(())
}

fn open_client(nic: &Interface, trust: &Trust) -> Result<(Endpoint, Client)> {
    // The kernel's socket is bound first, so that the client can have a copy to read errors from.
    let bind = |any| nic.socket().only_v6(false).bind_group(SocketAddr::new(any, 0));
    let mut group =
        bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))?;
    let socket = group.swap_remove(0);
    let ours = Arc::new(XdpSocket::adopt(nic, socket.try_clone()?)?);
    let config = JumboPreset::of(nic).endpoint_config()?;
    let endpoint = Endpoint::new_with_abstract_socket(config, None, ours, Arc::new(TokioRuntime))?;
    // The endpoint accepts jumbo packets. A client sends only small ones, so it need not probe.
    let mut transport = quinn_xdp::transport_preset();
    // Silence is timed by --timeout, and a slow consumer must not let the connection lapse. A
    // server that has restarted can say so only in answer to a packet.
    transport.max_idle_timeout(None).keep_alive_interval(Some(Duration::from_millis(500)));
    let client = Client::new(endpoint.clone(), trust, transport)?;
    Ok((endpoint, client.check_routes(true).watch_icmp(socket)))
}

/// Waits only for the close to be sent. Waiting out QUIC's draining period would gain nothing.
async fn close(endpoint: &Endpoint, has_everything: bool) {
    const H3_NO_ERROR: u32 = 0x100;
    const H3_REQUEST_CANCELLED: u32 = 0x10c;
    let code = if has_everything { H3_NO_ERROR } else { H3_REQUEST_CANCELLED };
    endpoint.close(code.into(), b"");
    _ = timeout(Duration::from_millis(5), endpoint.wait_idle()).await;
}

async fn fetch_all(
    options: &Options,
    mut fetcher: Fetcher,
    destination: &Destination,
) -> Result<Report> {
    for _ in 0..options.repeat {
        if options.reconnect {
            fetcher.disconnect();
        }
        fetcher.fetch(&options.url, destination, options.resumes()).await?;
    }
    Ok(fetcher.into_report())
}

fn advise(error: anyhow::Error) -> anyhow::Error {
    if !matches!(error.downcast_ref(), Some(ClientError::Certificate(_))) {
        return error;
    }
    error.context(
        "cannot verify the server (use a name on its certificate, and trust it with --cacert FILE)",
    )
}
