//! `qxdp serve` beside gtlsserver, over a distant path with a bottleneck and with random loss.

mod fetch;
mod server;

use std::{fs, os::unix::fs::PermissionsExt, thread, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use qxdp_lab::Path;
use serde::Serialize;
use serde_json::json;

use super::{
    options::Options,
    summary::{Report, Spread},
};
use crate::testbed::{Link, TARGET, Unavailable};
use fetch::{Fetch, File, TIME_LIMIT, fetch};
use server::Server;

/// The queue holds one round trip of data, which is the usual rule for a router's buffer.
const PATH: Path = Path {
    round_trip: Duration::from_millis(50),
    bits_per_second: 100e6,
    queue: Duration::from_millis(50),
    loss: 0.0,
    seed: 0,
};
/// Ours, the baseline with its default of Cubic, and the baseline's other models of the path.
const SERVERS: [&str; 4] = ["qxdp", "gtlsserver", "gtlsserver --cc=bbr", "gtlsserver --cc=bbr2"];
const CLIENTS: [&str; 2] = ["gtlsclient", "qxdp get"];
const FILES: [(&str, usize); 2] = [("256KiB", 256 << 10), ("100MiB", 100 << 20)];
/// The long cases get fewer rounds, so that the whole takes under five minutes.
const CASES: [Case; 4] = [
    Case { file: 0, loss: 0.0, fetches: 1, most_rounds: u32::MAX },
    Case { file: 0, loss: 0.01, fetches: 5, most_rounds: u32::MAX },
    Case { file: 1, loss: 0.0, fetches: 1, most_rounds: 3 },
    Case { file: 1, loss: 0.01, fetches: 1, most_rounds: 5 },
];
/// The time between the servers' starts, so that their handshakes do not compete for a core.
const STAGGER: Duration = Duration::from_millis(30);

struct Case {
    /// An index into [`FILES`].
    file: usize,
    loss: f64,
    /// Downloads in each run. A short one's time depends much on which packets are lost.
    fetches: u32,
    most_rounds: u32,
}

/// One server's part in a round. The counts are of the server's packets, over all fetches.
#[derive(Serialize)]
struct Run {
    /// The mean of the fetches.
    seconds: f64,
    goodput_mbps: f64,
    cut_off: bool,
    packets: u64,
    random_losses: u64,
    queue_drops: u64,
    /// At the relay's sockets or the client's, which means that a core was too busy.
    socket_drops: u64,
    server_cpu_seconds: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    ensure!(!options.hosts.are_real(), Unavailable("this needs namespaces of its own".into()));
    let folder = tempfile::tempdir()?;
    let files = prepare(folder.path())?;
    let servers = SERVERS.iter().map(|name| Server::start(name, folder.path()));
    let servers = servers.collect::<Result<Vec<_>>>()?;

    // A server's first handshake also sets up its crypto library.
    side_by_side(&servers, 0, |server| measure(server, CLIENTS[0], &files[0], &CASES[0], 0))?;

    let mut report = Report::new(options, Link::Wire);
    describe_path(&mut report);
    let rounds = |case: &Case| options.rounds.min(case.most_rounds);
    let progress =
        ProgressBar::new(CASES.iter().map(rounds).sum::<u32>() as u64 * CLIENTS.len() as u64);
    let (mut ratios, mut our_packets) = (Vec::new(), 0);
    for (case, client) in CASES.iter().flat_map(|case| CLIENTS.map(|client| (case, client))) {
        let (file, mut runs) = (&files[case.file], SERVERS.map(|_| Vec::new()));
        for round in 0..rounds(case) {
            let results =
                side_by_side(&servers, round, |server| measure(server, client, file, case, round))?;
            runs.iter_mut().zip(results).for_each(|(runs, run)| runs.push(run));
            progress.inc(1);
        }
        our_packets += runs[0].iter().map(|run| run.packets).sum::<u64>();
        let label = format!("{} with {}% loss to {client}", file.name, 100.0 * case.loss);
        ratios.push(summarise(&mut report, &label, &runs));
    }
    progress.finish_and_clear();
    ensure!(
        servers[0].kernel_datagrams() < our_packets / 100,
        "the run is void: over 1% of packets went through the kernel"
    );

    for (index, name) in ["gtlsserver", "gtlsserver-best"].into_iter().enumerate() {
        let cases = ratios.iter().map(|ratios| ratios[index]);
        let worst = cases.min_by(|a, b| a.median.total_cmp(&b.median)).context("no case ran")?;
        report.lines.push(format!("in its worst case, qxdp is {worst} times as good as {name}"));
        report.add_ratio(name, worst);
    }
    Ok(report)
}

fn prepare(folder: &std::path::Path) -> Result<[File; 2]> {
    let made = rcgen::generate_simple_self_signed([TARGET.ip().to_string()])?;
    fs::write(folder.join("cert"), made.cert.pem())?;
    fs::write(folder.join("key"), made.signing_key.serialize_pem())?;
    let www = folder.join("www");
    fs::create_dir(&www)?;
    fs::set_permissions(&www, fs::Permissions::from_mode(0o755))?;
    let files = FILES.map(|(name, len)| File { name, contents: qxdp_lab::random_bytes(len, 1) });
    files.iter().try_for_each(|file| fs::write(www.join(file.name), &file.contents))?;
    Ok(files)
}

/// Downloads mostly wait for the path, so all servers are measured at once, each on its own path.
fn side_by_side(
    servers: &[Server],
    round: u32,
    measure: impl Fn(&Server) -> Result<Run> + Sync,
) -> Result<Vec<Run>> {
    thread::scope(|scope| {
        let (measure, count) = (&measure, servers.len() as u32);
        let threads = Vec::from_iter(servers.iter().zip(round..).map(|(server, turn)| {
            scope.spawn(move || {
                thread::sleep(turn % count * STAGGER);
                measure(server)
            })
        }));
        let runs = threads.into_iter().zip(SERVERS).map(|(thread, name)| {
            let run = thread.join().map_err(|_| anyhow!("a measurement panicked"))?;
            run.with_context(|| format!("cannot download from {name}"))
        });
        runs.collect()
    })
}

/// In one round, every server's paths have the same seeds.
fn measure(server: &Server, client: &str, file: &File, case: &Case, round: u32) -> Result<Run> {
    let socket_drops = || server.neighbour().kernel_counter("UdpRcvbufErrors");
    let (drops_before, cpu_before) = (socket_drops(), server.cpu_seconds()?);
    let fetches = (0..case.fetches).map(|index| {
        let path = Path { loss: case.loss, seed: (round * case.fetches + index).into(), ..PATH };
        fetch(server.neighbour(), client, file, path)
    });
    let fetches = fetches.collect::<Result<Vec<_>>>()?;
    let sum = |count: fn(&Fetch) -> u64| fetches.iter().map(count).sum::<u64>();
    let seconds = fetches.iter().map(|fetch| fetch.time.as_secs_f64()).sum::<f64>();
    Ok(Run {
        seconds: seconds / f64::from(case.fetches),
        goodput_mbps: sum(|fetch| fetch.bytes as u64) as f64 * 8.0 / 1e6 / seconds,
        cut_off: fetches.iter().any(|fetch| fetch.bytes < file.contents.len()),
        packets: sum(|fetch| fetch.to_client.sent),
        random_losses: sum(|fetch| fetch.to_client.random_losses),
        queue_drops: sum(|fetch| fetch.to_client.queue_drops),
        socket_drops: socket_drops() - drops_before,
        server_cpu_seconds: server.cpu_seconds()? - cpu_before,
    })
}

fn describe_path(report: &mut Report) {
    let Path { round_trip, bits_per_second, queue, .. } = PATH;
    report.lines.push(format!(
        "The path has a round trip of {round_trip:?}, {} Mbit/s and a queue of {queue:?}. \
         A download is cut off after {TIME_LIMIT:?}, and its goodput until then counts.",
        bits_per_second / 1e6
    ));
    report.json["path"] = json!({
        "round_trip_ms": round_trip.as_millis(),
        "rate_mbps": bits_per_second / 1e6,
        "queue_ms": queue.as_millis(),
        "time_limit_seconds": TIME_LIMIT.as_secs(),
    });
}

/// Adds a case to the report, and returns our ratios to gtlsserver's default and to its best.
fn summarise(report: &mut Report, label: &str, runs: &[Vec<Run>]) -> [Spread; 2] {
    let goodput = |run: &Run| run.goodput_mbps;
    report.lines.push(label.into());
    for (name, runs) in SERVERS.iter().zip(runs) {
        let (value, seconds) = (Spread::of(runs, goodput), Spread::of(runs, |run| run.seconds));
        let drops = Spread::of(runs, |run| run.queue_drops as f64);
        let cpu = runs.iter().map(|run| run.server_cpu_seconds).sum::<f64>() / runs.len() as f64;
        let cut_off = runs.iter().filter(|run| run.cut_off).count();
        report.lines.push(format!(
            "  {name:<20} {:.3} s, {value:.1} Mbit/s, {drops:.0} queue drops, {cpu:.3} CPU s{}",
            seconds.median,
            if cut_off > 0 { format!("; {cut_off} of {} cut off", runs.len()) } else { "".into() }
        ));
        let socket_drops = runs.iter().map(|run| run.socket_drops).sum::<u64>();
        if socket_drops > 0 {
            report.lines.push(format!("    and a busy receiver dropped {socket_drops} in all"));
        }
        report.json["results"][label][name] =
            json!({ "value": value, "seconds": seconds, "queue_drops": drops, "runs": runs });
    }
    let median = |index: usize| Spread::of(&runs[index], goodput).median;
    let best = (1..runs.len()).max_by(|&a, &b| median(a).total_cmp(&median(b))).unwrap_or(1);
    let ratios = [1, best].map(|index| Spread::of_ratios(&runs[0], &runs[index], goodput));
    report.lines.push(format!(
        "  qxdp is {} times as good as gtlsserver, and {} against its best",
        ratios[0], ratios[1]
    ));
    report.add_ratio(label, ratios[0]);
    report.json["results"][label]["best"] = json!({ "server": SERVERS[best], "ratio": ratios[1] });
    ratios
}
