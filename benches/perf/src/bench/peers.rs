//! `qxdp serve` beside other HTTP/3 servers: one file, one core each, and the same clients.

use anyhow::{Context, Result, ensure};
use qxdp_lab::{ngtcp2, write_random_file};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    servers::Server,
    summary::{Report, Spread},
};
use crate::{
    site::Site,
    testbed::{Link, TARGET, qxdp},
};

const FILE_BYTES: u64 = 256 << 20;
const OTHER_SERVERS: [Server; 3] = [Server::GTLSSERVER, Server::Caddy, Server::Tquic];
/// `qxdp get` on AF_XDP and on a kernel socket, and a client that shares no code with us.
const CLIENTS: [&str; 3] = ["xdp", "kernel", "gtlsclient"];

/// A server, and one of the [`CLIENTS`].
type Pair = (Server, &'static str);

#[derive(Serialize)]
struct Download {
    goodput_mbps: f64,
    server_cpu_seconds_per_gib: f64,
    server_thread_seconds_per_gib: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let site = Site::new(|www| write_random_file(&www.join("file"), FILE_BYTES))?;
    let mut pairs: Vec<Pair> = Vec::new();
    for client in CLIENTS {
        pairs.push((Server::Xdp, client));
        pairs.extend(OTHER_SERVERS.map(|server| (server, client)));
    }
    // CPU time is compared with a server that does not spin.
    pairs.push((Server::XdpBlocking, "gtlsclient"));
    let runs = in_turns(options, pairs.len(), |index| {
        download(options, &site, pairs[index]).with_context(|| label(pairs[index]))
    })?;
    let runs_of = |pair| &runs[pairs.iter().position(|&other| other == pair).expect("it has run")];

    let mut report = Report::new(options, Link::Wire);
    let goodput = |run: &Download| run.goodput_mbps;
    let cpu = |run: &Download| run.server_cpu_seconds_per_gib;
    for (&(server, client), runs) in pairs.iter().zip(&runs) {
        let label = label((server, client));
        let value = Spread::of(runs, goodput);
        let cost = Spread::of(runs, cpu).median;
        let mut line = format!("{label:<24} {value:.0} Mbit/s at {cost:.2} CPU s/GiB");
        if OTHER_SERVERS.contains(&server) {
            let ratio = Spread::of_ratios(runs_of((Server::Xdp, client)), runs, goodput);
            line += &format!("; qxdp is {ratio} times as good");
            report.add_ratio(&label, ratio);
        }
        report.lines.push(line);
        report.json["results"][&label] = json!({ "value": value, "runs": runs });
    }

    let ours = runs_of((Server::XdpBlocking, "gtlsclient"));
    for server in OTHER_SERVERS {
        let name = server.name();
        let theirs = runs_of((server, "gtlsclient"));
        let ratio = Spread::of_ratios(theirs, ours, cpu);
        let line = format!("in CPU time for each byte, qxdp is {ratio} times as good as {name}");
        report.lines.push(line);
        report.add_ratio(name, ratio);
        let threads = Spread::of_ratios(theirs, ours, |run| run.server_thread_seconds_per_gib);
        report.json["thread_ratios"][name] = json!(threads.median);
    }
    Ok(report)
}

fn label((server, client): Pair) -> String {
    format!("{} to {client}", server.name())
}

/// The clients discard the body, since saving it would set the pace.
fn download(options: &Options, site: &Site, (server, client): Pair) -> Result<Download> {
    let serving = server.start(options, site)?;
    let mut command = match client {
        "xdp" => serving.client(qxdp()?, "get --cacert cert.pem --json -i eth0")?,
        "kernel" => serving.client(qxdp()?, "get --cacert cert.pem --json")?,
        _ => serving.gtlsclient(ngtcp2::QUIET_CLIENT_FLAGS)?,
    };
    let served = serving.serve(command.arg(format!("https://{TARGET}/file")))?;

    let report: Value = serde_json::from_str(&served.client.stdout).unwrap_or_default();
    if client == "gtlsclient" {
        served.check_quiet_run(FILE_BYTES)?;
    } else {
        ensure!(report["bytes"] == FILE_BYTES, "the run is void: the body has the wrong size");
    }
    ensure!(
        client != "xdp" || report["xdp_share"].as_f64() >= Some(0.99),
        "the run is void: over 1% of packets went through the kernel"
    );
    // Attaching takes time that is not the server's, so `qxdp get` times itself.
    let seconds = report["seconds"].as_f64().unwrap_or(served.seconds);
    let gib = FILE_BYTES as f64 / f64::from(1 << 30);
    Ok(Download {
        goodput_mbps: FILE_BYTES as f64 * 8.0 / 1e6 / seconds,
        server_cpu_seconds_per_gib: served.core_seconds / gib,
        server_thread_seconds_per_gib: served.thread_seconds / gib,
    })
}
