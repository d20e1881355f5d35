//! `qxdp serve` beside other HTTP/3 servers: one file, one core each, and the same clients.

use anyhow::{Context, Result, ensure};
use qxdp_lab::{ngtcp2, write_random_file};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    servers::Server,
    site::Site,
    summary::{Report, Spread},
};
use crate::{
    chart::{Chart, Shape},
    testbed::{Link, TARGET, qxdp},
};

const FILE_BYTES: u64 = 256 << 20;
/// The ratios of goodput say how good the first is.
const SERVERS: [Server; 4] = [Server::Xdp, Server::Gtlsserver, Server::Caddy, Server::Tquic];
/// `qxdp get` on AF_XDP and on a kernel socket, and a client that shares no code with us.
const CLIENTS: [&str; 3] = ["xdp", "kernel", "gtlsclient"];
/// The ratios of CPU time say how good this server is, among those with the same client.
const FOR_CPU: (Server, &str) = (Server::XdpBlocking, "gtlsclient");

#[derive(Serialize)]
struct Download {
    goodput_mbps: f64,
    server_cpu_seconds_per_gib: f64,
    server_thread_seconds_per_gib: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let site = Site::new(|www| write_random_file(&www.join("file"), FILE_BYTES))?;
    let pairs = CLIENTS.iter().flat_map(|&client| SERVERS.map(|server| (server, client)));
    let pairs: Vec<_> = pairs.chain([FOR_CPU]).collect();
    let label = |(server, client): (Server, &str)| format!("{} to {client}", server.name());
    let runs = in_turns(options, pairs.len(), |index| {
        download(options, &site, pairs[index]).with_context(|| label(pairs[index]))
    })?;
    let runs_of = |pair| &runs[pairs.iter().position(|&other| other == pair).expect("it has run")];

    let (mut report, mut bars) = (Report::new(options, Link::Wire), Vec::new());
    let goodput = |run: &Download| run.goodput_mbps;
    let cpu = |run: &Download| run.server_cpu_seconds_per_gib;
    for (&(server, client), runs) in pairs.iter().zip(&runs) {
        let (label, value) = (label((server, client)), Spread::of(runs, goodput));
        let cost = Spread::of(runs, cpu).median;
        let mut line = format!("{label:<24} {value:.0} Mbit/s at {cost:.2} CPU s/GiB");
        if SERVERS[1..].contains(&server) {
            let ratio = Spread::of_ratios(runs_of((SERVERS[0], client)), runs, goodput);
            line += &format!("; qxdp is {ratio} times as good");
            report.add_ratio(&label, ratio);
        }
        report.lines.push(line);
        report.json["results"][&label] = json!({ "value": value, "runs": runs });
        bars.push(value.bar(&label));
    }
    for &server in &SERVERS[1..] {
        let (name, ours, theirs) = (server.name(), runs_of(FOR_CPU), runs_of((server, FOR_CPU.1)));
        let ratio = Spread::of_ratios(theirs, ours, cpu);
        report
            .lines
            .push(format!("in CPU time for each byte, qxdp is {ratio} times as good as {name}"));
        report.add_ratio(name, ratio);
        report.json["thread_ratios"][name] =
            json!(Spread::of_ratios(theirs, ours, |run| run.server_thread_seconds_per_gib).median);
    }
    report
        .charts
        .push(Chart { title: "A file's goodput, Mbit/s".into(), shape: Shape::Bars(bars) });
    Ok(report)
}

/// The clients discard the body, or saving it would set the pace.
fn download(options: &Options, site: &Site, (server, client): (Server, &str)) -> Result<Download> {
    let serving = server.start(options, site)?;
    let mut command = match client {
        "xdp" => serving.client(qxdp()?, "get --cacert cert.pem --json -i eth0")?,
        "kernel" => serving.client(qxdp()?, "get --cacert cert.pem --json")?,
        _ => serving.gtlsclient(ngtcp2::QUIET_CLIENT_FLAGS)?,
    };
    let served = serving.serve(command.arg(format!("https://{TARGET}/file")))?;

    let report: Value = serde_json::from_str(&served.client.stdout).unwrap_or_default();
    match client {
        "gtlsclient" => served.check_quiet_run(FILE_BYTES)?,
        _ => ensure!(report["bytes"] == FILE_BYTES, "the run is void: the body has the wrong size"),
    }
    ensure!(
        client != "xdp" || report["xdp_share"].as_f64() >= Some(0.99),
        "the run is void: over 1% of packets went through the kernel"
    );
    // Attaching takes time that is not the server's, so `qxdp get` times itself.
    let transfer = report["seconds"].as_f64().unwrap_or(served.seconds);
    let gib = FILE_BYTES as f64 / f64::from(1 << 30);
    Ok(Download {
        goodput_mbps: FILE_BYTES as f64 * 8.0 / 1e6 / transfer,
        server_cpu_seconds_per_gib: served.core_seconds / gib,
        server_thread_seconds_per_gib: served.thread_seconds / gib,
    })
}
