//! `qxdp serve` beside gtlsserver, over a distant path with a bottleneck and with random loss.

mod fetch;

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use qxdp_lab::{Lab, Path, Process, random_bytes};
use serde::Serialize;
use serde_json::json;

use super::{
    options::Options,
    servers::{Server, check_took_xdp},
    summary::{Report, Spread},
};
use crate::{
    site::Site,
    sys::cpu_seconds_of_process,
    testbed::{Link, Unavailable},
};
use fetch::{Fetch, File, TIME_LIMIT, fetch};

/// The queue holds one round trip of data, which is the usual rule for a router's buffer.
const PATH: Path = Path::new(100.0, Duration::from_millis(50), Duration::from_millis(50));
/// Ours, the baseline with its default of Cubic, and the baseline's other congestion controllers.
/// Ours does not spin, which would save microseconds and take a core from the others.
const SERVERS: [(&str, Server); 4] = [
    ("qxdp", Server::XdpBlocking),
    ("gtlsserver", Server::Gtlsserver("-q")),
    ("gtlsserver --cc=bbr", Server::Gtlsserver("-q --cc=bbr")),
    ("gtlsserver --cc=bbr2", Server::Gtlsserver("-q --cc=bbr2")),
];
const CLIENTS: [&str; 2] = ["gtlsclient", "qxdp get"];
/// The time between the servers' starts, so that their handshakes do not compete for a core.
const STAGGER: Duration = Duration::from_millis(30);

struct Case<'a> {
    file: &'a File,
    loss: f64,
    /// Downloads in each run. A short download's time depends much on which packets are lost.
    fetches: u32,
    rounds: u32,
}

/// A server, in a pair of namespaces of its own.
struct Contestant {
    name: &'static str,
    process: Process,
    lab: Lab,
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
    /// Drops at the relay's sockets or the client's, which mean that a core was too busy.
    socket_drops: u64,
    server_cpu_seconds: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    ensure!(!options.hosts.are_real(), Unavailable::on_real_hosts());
    let short = File { name: "256KiB", contents: random_bytes(256 << 10, 1) };
    let long = File { name: "100MiB", contents: random_bytes(100 << 20, 1) };
    let site = Site::new(|www| {
        fs::write(www.join(short.name), &short.contents)?;
        fs::write(www.join(long.name), &long.contents)
    })?;
    // The long cases get fewer rounds, so that the whole takes under five minutes.
    let rounds = options.rounds;
    let cases = [
        Case { file: &short, loss: 0.0, fetches: 1, rounds },
        Case { file: &short, loss: 0.01, fetches: 5, rounds },
        Case { file: &long, loss: 0.0, fetches: 1, rounds: rounds.min(3) },
        Case { file: &long, loss: 0.01, fetches: 1, rounds: rounds.min(5) },
    ];
    let mut contestants = Vec::new();
    for (name, server) in SERVERS {
        let lab = Lab::try_pair(1)?;
        lab.send_packets_singly()?;
        contestants.push(Contestant {
            name,
            process: server.spawn(&lab.server, None, &site)?,
            lab,
        });
    }
    // This round does not count, since a server's first handshake also sets up its crypto library.
    run_round(&contestants, CLIENTS[0], &cases[0], 0)?;

    let mut report = Report::new(options, Link::Wire);
    describe_path(&mut report);
    let all_rounds: u32 = cases.iter().map(|case| case.rounds).sum();
    let progress = ProgressBar::new(u64::from(all_rounds) * CLIENTS.len() as u64);
    let mut ratios = Vec::new();
    let mut our_packets = 0;
    for case in &cases {
        for client in CLIENTS {
            let mut runs = SERVERS.map(|_| Vec::new());
            for round in 0..case.rounds {
                let results = run_round(&contestants, client, case, round)?;
                our_packets += results[0].packets;
                for (runs, run) in runs.iter_mut().zip(results) {
                    runs.push(run);
                }
                progress.inc(1);
            }
            let label = format!("{} with {}% loss to {client}", case.file.name, 100.0 * case.loss);
            ratios.push(summarise(&mut report, &label, &runs));
        }
    }
    progress.finish_and_clear();
    check_took_xdp(&contestants[0].lab.server, our_packets)?;

    for (index, name) in ["gtlsserver", "gtlsserver-best"].into_iter().enumerate() {
        let by_case = ratios.iter().map(|ratios| ratios[index]);
        let worst = by_case.min_by(|a, b| a.median.total_cmp(&b.median)).context("no case ran")?;
        report.lines.push(format!("in its worst case, qxdp is {worst} times as good as {name}"));
        report.add_ratio(name, worst);
    }
    Ok(report)
}

/// Downloads mostly wait for the path, so all servers are measured at once, each on its own path.
fn run_round(
    contestants: &[Contestant],
    client: &str,
    case: &Case<'_>,
    round: u32,
) -> Result<Vec<Run>> {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        // Another server starts first in each round.
        for (contestant, turn) in contestants.iter().zip(round..) {
            threads.push(scope.spawn(move || {
                thread::sleep(turn % contestants.len() as u32 * STAGGER);
                let run = measure(contestant, client, case, round);
                run.with_context(|| format!("cannot download from {}", contestant.name))
            }));
        }
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|run| run.map_err(|_| anyhow!("a measurement panicked"))?).collect()
    })
}

fn measure(contestant: &Contestant, client: &str, case: &Case<'_>, round: u32) -> Result<Run> {
    let host = &contestant.lab.client;
    let socket_drops = || host.kernel_counter("UdpRcvbufErrors");
    let cpu_seconds = || cpu_seconds_of_process(contestant.process.id());
    let drops_before = socket_drops();
    let cpu_before = cpu_seconds()?;

    let mut fetches = Vec::new();
    for index in 0..case.fetches {
        // In one round, every server's paths have the same seeds.
        let seed = (round * case.fetches + index).into();
        fetches.push(fetch(host, client, case.file, Path { loss: case.loss, seed, ..PATH })?);
    }

    let sum = |count: fn(&Fetch) -> u64| fetches.iter().map(count).sum::<u64>();
    let seconds: f64 = fetches.iter().map(|fetch| fetch.time.as_secs_f64()).sum();
    Ok(Run {
        seconds: seconds / f64::from(case.fetches),
        goodput_mbps: sum(|fetch| fetch.bytes as u64) as f64 * 8.0 / 1e6 / seconds,
        cut_off: fetches.iter().any(|fetch| fetch.bytes < case.file.contents.len()),
        packets: sum(|fetch| fetch.to_client.sent),
        random_losses: sum(|fetch| fetch.to_client.random_losses),
        queue_drops: sum(|fetch| fetch.to_client.queue_drops),
        socket_drops: socket_drops() - drops_before,
        server_cpu_seconds: cpu_seconds()? - cpu_before,
    })
}

fn describe_path(report: &mut Report) {
    let Path { round_trip, bits_per_second, .. } = PATH;
    let queue = round_trip;
    let mbps = bits_per_second / 1e6;
    report.lines.push(format!(
        "The path has a round trip of {round_trip:?}, {mbps} Mbit/s and a queue of {queue:?}. \
         A download is cut off after {TIME_LIMIT:?}, and its goodput until then counts."
    ));
    report.json["path"] = json!({
        "round_trip_ms": round_trip.as_millis(),
        "rate_mbps": mbps,
        "queue_ms": queue.as_millis(),
        "time_limit_seconds": TIME_LIMIT.as_secs(),
    });
}

/// Adds a case to the report, and returns our ratios to gtlsserver's default and to its best.
fn summarise(report: &mut Report, label: &str, runs: &[Vec<Run>]) -> [Spread; 2] {
    let goodput = |run: &Run| run.goodput_mbps;
    report.lines.push(label.into());
    for ((name, _), runs) in SERVERS.iter().zip(runs) {
        let value = Spread::of(runs, goodput);
        let seconds = Spread::of(runs, |run| run.seconds);
        let drops = Spread::of(runs, |run| run.queue_drops as f64);
        let cpu = runs.iter().map(|run| run.server_cpu_seconds).sum::<f64>() / runs.len() as f64;
        let mut line = format!(
            "  {name:<20} {:.3} s, {value:.1} Mbit/s, {drops:.0} queue drops, {cpu:.3} CPU s",
            seconds.median
        );
        let cut_off = runs.iter().filter(|run| run.cut_off).count();
        if cut_off > 0 {
            line += &format!("; {cut_off} of {} cut off", runs.len());
        }
        report.lines.push(line);
        let socket_drops: u64 = runs.iter().map(|run| run.socket_drops).sum();
        if socket_drops > 0 {
            report.lines.push(format!("    and a busy receiver dropped {socket_drops} in all"));
        }
        report.json["results"][label][name] =
            json!({ "value": value, "seconds": seconds, "queue_drops": drops, "runs": runs });
    }

    let median = |server: usize| Spread::of(&runs[server], goodput).median;
    let best = (1..runs.len()).max_by(|&a, &b| median(a).total_cmp(&median(b))).unwrap_or(1);
    let to_default = Spread::of_ratios(&runs[0], &runs[1], goodput);
    let to_best = Spread::of_ratios(&runs[0], &runs[best], goodput);
    report.lines.push(format!(
        "  qxdp is {to_default} times as good as gtlsserver, and {to_best} against its best"
    ));
    report.add_ratio(label, to_default);
    report.json["results"][label]["best"] = json!({ "server": SERVERS[best].0, "ratio": to_best });
    [to_default, to_best]
}
