//! One server with one path and one client, and its runs.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use qxdp_lab::{Lab, Path, PathCounts, Process, Relay};
use serde::Serialize;

use super::{
    download::Download,
    matrix::{CUBIC, Client, Length, SHORT_FILE_BYTES, Scenario, Selection},
};
use crate::{
    bench::servers::{Server, counters},
    counters::{Counters, Shares},
    site::Site,
    sys::{cpu_seconds_of_process, run_queue_seconds},
    testbed::TARGET,
};

/// The other flow of a shared path has its server on the client's host.
const NEIGHBOUR: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, TARGET.port()));
/// The other flow starts this much earlier, so that its slow start is over.
const HEAD_START: Duration = Duration::from_millis(1500);
/// How often the other flow's thread checks whether the run has ended.
const NEIGHBOUR_STEP: Duration = Duration::from_millis(50);

/// Where the files are, and how large.
pub(super) struct Files<'a> {
    pub(super) site: &'a Site,
    pub(super) selection: &'a Selection,
}

/// One server's part in a round. The counts are of the server's packets, over all its downloads.
#[derive(Clone, Serialize)]
pub(super) struct Run {
    /// The mean of the downloads.
    pub(super) seconds: f64,
    pub(super) goodput_mbps: f64,
    pub(super) cut_off: bool,
    /// What a client said as it gave up. Its download counts as if it had stalled there.
    pub(super) client_error: Option<String>,
    pub(super) packets: u64,
    pub(super) random_losses: u64,
    pub(super) queue_drops: u64,
    pub(super) mean_wait_ms: f64,
    /// On a shared path, this server's part of the packets that passed the bottleneck during the downloads.
    pub(super) share: Option<f64>,
    /// Drops at any socket or device of the two hosts, which mean that a core was too busy.
    pub(super) socket_drops: u64,
    /// Packets that the relay delivered over a millisecond late, which means the same.
    pub(super) overdue: u64,
    /// The time that the server's threads waited for a core, over the time of the downloads.
    pub(super) server_starved: f64,
    pub(super) server_cpu_seconds: f64,
}

/// A server, in a pair of namespaces of its own.
pub(super) struct Contestant {
    pub(super) scenario: &'static Scenario,
    pub(super) client: Client,
    name: &'static str,
    server: Server,
    process: Process,
    _neighbour_server: Option<Process>,
    lab: Lab,
    /// The counters of our server, once it had warmed up.
    warm_counters: OnceLock<Counters>,
}

impl Contestant {
    pub(super) fn start(
        name: &'static str,
        server: Server,
        scenario: &'static Scenario,
        client: Client,
        site: &Site,
    ) -> Result<Self> {
        let lab = Lab::try_pair(1)?;
        lab.send_packets_singly()?;
        let process = server.spawn_metered(&lab.server, None, site)?;
        let neighbour_server =
            scenario.is_shared.then(|| CUBIC.spawn_at(NEIGHBOUR, &lab.client, None, site));
        Ok(Self {
            scenario,
            client,
            name,
            server,
            process,
            _neighbour_server: neighbour_server.transpose()?,
            lab,
            warm_counters: OnceLock::new(),
        })
    }

    /// Makes a download that does not count.
    pub(super) fn warm_up(&self, files: &Files<'_>) -> Result<()> {
        let relay = self.lab.client.within(|| Relay::start(TARGET, Duration::ZERO, 1e9))?;
        let host = &self.lab.client;
        let mut download =
            Download::start(host, Client::Gtlsclient, relay.address, files.site, SHORT_FILE_BYTES)?;
        download.read_until(Instant::now() + files.selection.time_limit())?;
        if self.server.is_ours() {
            _ = self.warm_counters.set(counters(&self.lab.server)?);
        }
        Ok(())
    }

    pub(super) fn run(&self, files: &Files<'_>, length: Length, round: u32) -> Result<Run> {
        let drops_before = self.socket_drops()?;
        let starved_before = run_queue_seconds(self.process.id())?;
        let cpu_before = cpu_seconds_of_process(self.process.id())?;
        let fetches = if self.scenario.is_shared {
            self.beside_a_neighbour(files, |relay| {
                self.fetch_all(files, length, round, Some(relay))
            })
        } else {
            self.fetch_all(files, length, round, None)
        }?;
        let server_cpu_seconds = cpu_seconds_of_process(self.process.id())? - cpu_before;
        let starved_seconds = run_queue_seconds(self.process.id())? - starved_before;

        let sum = |count: fn(&Fetch) -> u64| fetches.iter().map(count).sum::<u64>();
        let seconds: f64 = fetches.iter().map(|fetch| fetch.time.as_secs_f64()).sum();
        let counts = PathCounts {
            sent: sum(|fetch| fetch.to_client.sent),
            random_losses: sum(|fetch| fetch.to_client.random_losses),
            queue_drops: sum(|fetch| fetch.to_client.queue_drops),
            waited: fetches.iter().map(|fetch| fetch.to_client.waited).sum(),
            ..PathCounts::default()
        };
        let all_passed = passed(counts) + sum(|fetch| fetch.neighbour_passed);
        Ok(Run {
            seconds: seconds / fetches.len() as f64,
            goodput_mbps: sum(|fetch| fetch.bytes) as f64 * 8.0 / 1e6 / seconds,
            cut_off: fetches.iter().any(|fetch| fetch.is_cut_off),
            client_error: fetches.iter().find_map(|fetch| fetch.client_error.clone()),
            packets: counts.sent,
            random_losses: counts.random_losses,
            queue_drops: counts.queue_drops,
            mean_wait_ms: counts.mean_wait().as_secs_f64() * 1e3,
            share: self.scenario.is_shared.then(|| passed(counts) as f64 / all_passed as f64),
            socket_drops: self.socket_drops()? - drops_before,
            overdue: sum(|fetch| fetch.overdue),
            server_starved: starved_seconds.max(0.0) / seconds,
            server_cpu_seconds,
        })
    }

    /// The paths that our server's packets took in all its runs. Fails if too many fell back.
    pub(super) fn checked_shares(&self) -> Result<Option<Shares>> {
        let Some((start, mode)) = self.warm_counters.get().zip(self.server.mode()) else {
            return Ok(None);
        };
        let counters = counters(&self.lab.server)?.since(start);
        counters.check(mode).with_context(|| format!("cannot use the downloads {self}"))?;
        Ok(counters.shares())
    }

    /// Makes the downloads of one run, each on a new connection.
    fn fetch_all(
        &self,
        files: &Files<'_>,
        length: Length,
        round: u32,
        neighbour: Option<&Relay>,
    ) -> Result<Vec<Fetch>> {
        let size = files.selection.file_bytes(self.scenario, length);
        let count = match length {
            Length::Short => self.scenario.short_fetches,
            Length::Long => 1,
        };
        let mut fetches = Vec::new();
        for index in 0..count {
            // In one round, every server's paths have the same seeds.
            let path = Path { seed: (round * count + index).into(), ..self.scenario.path };
            let relay = self.lab.client.within(|| match neighbour {
                Some(neighbour) => neighbour.beside(TARGET),
                None => Relay::over(TARGET, path),
            })?;
            fetches.push(self.fetch(files, size, &relay, neighbour)?);
        }
        Ok(fetches)
    }

    fn fetch(
        &self,
        files: &Files<'_>,
        size: usize,
        relay: &Relay,
        neighbour: Option<&Relay>,
    ) -> Result<Fetch> {
        let time_limit = files.selection.time_limit();
        let mut download =
            Download::start(&self.lab.client, self.client, relay.address, files.site, size)?;
        let started = self.await_first_datagram(relay, &mut download, time_limit)?;
        let neighbour_passed = || neighbour.map_or(0, |neighbour| passed(neighbour.to_client()));
        let neighbour_passed_before = neighbour_passed();
        download.read_until(started + time_limit)?;
        let time = if download.last_words.is_some() { time_limit } else { started.elapsed() };
        ensure!(download.received > 0, "no byte came in {time_limit:?}");
        Ok(Fetch {
            time,
            bytes: download.received as u64,
            is_cut_off: !download.is_whole(),
            client_error: download.last_words.take(),
            to_client: relay.to_client(),
            overdue: relay.overdue(),
            neighbour_passed: neighbour_passed() - neighbour_passed_before,
        })
    }

    /// The time that a client takes to start is no part of its download.
    fn await_first_datagram(
        &self,
        relay: &Relay,
        download: &mut Download,
        time_limit: Duration,
    ) -> Result<Instant> {
        let deadline = Instant::now() + time_limit;
        loop {
            if let Some(started) = relay.first_datagram() {
                return Ok(started);
            }
            ensure!(Instant::now() < deadline, "{} sent nothing in {time_limit:?}", self.client);
            download.read_until(Instant::now() + Duration::from_millis(5))?;
        }
    }

    /// Calls `measure` while a Cubic flow, whose relay it gets, is using the path.
    fn beside_a_neighbour<T>(
        &self,
        files: &Files<'_>,
        measure: impl FnOnce(&Relay) -> Result<T>,
    ) -> Result<T> {
        let host = &self.lab.client;
        let relay = host.within(|| Relay::over(NEIGHBOUR, self.scenario.path))?;
        let size = files.selection.neighbour_bytes(self.scenario);
        let mut download =
            Download::start(host, Client::Gtlsclient, relay.address, files.site, size)?;
        let started =
            self.await_first_datagram(&relay, &mut download, files.selection.time_limit())?;
        download.read_until(started + HEAD_START)?;

        let has_ended = AtomicBool::new(false);
        thread::scope(|scope| {
            let reader = scope.spawn(|| {
                while !has_ended.load(Relaxed) {
                    download.read_until(Instant::now() + NEIGHBOUR_STEP)?;
                    if let Some(error) = &download.last_words {
                        bail!("its client gave up: {error}");
                    }
                    ensure!(!download.is_whole(), "its file was too short");
                }
                ensure!(download.received > 0, "no byte came");
                Ok(())
            });
            let measured = measure(&relay);
            has_ended.store(true, Relaxed);
            let read = reader.join().map_err(|_| anyhow!("its thread panicked"));
            read.flatten().context("the other flow failed")?;
            measured
        })
    }

    fn socket_drops(&self) -> Result<u64> {
        Ok(self.lab.server.busy_drops()? + self.lab.client.busy_drops()?)
    }
}

impl fmt::Display for Contestant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} to {} over {}", self.name, self.client, self.scenario.name)
    }
}

/// One download.
struct Fetch {
    /// From the client's first datagram to the last byte, or to the time limit.
    time: Duration,
    bytes: u64,
    is_cut_off: bool,
    client_error: Option<String>,
    to_client: PathCounts,
    overdue: u64,
    /// The other flow's packets that passed the bottleneck meanwhile.
    neighbour_passed: u64,
}

/// The packets that got through.
fn passed(counts: PathCounts) -> u64 {
    counts.sent - counts.random_losses - counts.queue_drops
}
