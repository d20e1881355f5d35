//! How evenly a server divides its sending between downloads.

use anyhow::Result;
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    counters::Shares,
    testbed::{Link, Run},
};

const CAP_MBPS: u64 = 200;
/// The cap counts IP packets, and the counters only their UDP payloads.
const IPV4_AND_UDP_HEADER_BYTES: u64 = 28;
const MANY_CONNECTIONS: usize = 1000;

/// Eight downloads, and a ninth connection that makes small requests.
pub(super) fn under_a_cap(options: &Options) -> Result<Report> {
    let server = format!("server --stack xdp {}", cap_flag());
    let client = format!(
        "client --stack xdp --path /synthetic/1T --connections 8 --own-sockets --probe \
         --milliseconds {}",
        2 * options.milliseconds
    );
    let builds = if options.against.is_some() { 2 } else { 1 };
    let runs = in_turns(options, builds, |build| {
        options.testbed_of_build(Link::Wire, build)?.measure(&server, &client)
    })?;

    let mut report = summarise_build(&runs[0]);
    if let [ours, theirs] = &runs[..] {
        let other = summarise_build(theirs);
        report.lines.push("against:".into());
        report.lines.extend(other.lines);
        report.json["against"] = other.json;
        for (name, ratio) in [
            ("goodput_mbps", Spread::of_ratios(ours, theirs, Run::goodput_mbps)),
            ("jain_index", Spread::of_ratios(ours, theirs, Run::jain_index)),
            ("p99_ms", Spread::of_ratios(theirs, ours, |run| run.latency().p99_us)),
        ] {
            report.lines.push(format!("{name}: this build is {ratio} times as good"));
            report.add_ratio(name, ratio);
        }
    }
    Ok(report)
}

/// A thousand downloads on each path, with and without the cap.
pub(super) fn shares(options: &Options) -> Result<Report> {
    // Each case has a name, the flags of both ends, and the server's cap.
    let cap = cap_flag();
    let mut cases = vec![
        ("xdp-capped", "--stack xdp", &*cap),
        ("xdp", "--stack xdp", ""),
        ("fallback-capped", "--stack fallback", &*cap),
        ("fallback", "--stack fallback", ""),
        ("kernel", "--stack kernel", ""),
    ];
    if !options.contestant.is_empty() {
        cases = options.contestant.iter().map(|flags| (&**flags, &**flags, "")).collect();
    }
    // Under the cap a connection gets 17 packets a second, and quinn sends up to 10 at a time. So
    // even a fair server looks unfair over one second.
    let client = format!(
        "client --path /synthetic/1T --connections {MANY_CONNECTIONS} --count-failures \
         --warm-up {} --milliseconds {} {}",
        3 * options.milliseconds,
        10 * options.milliseconds,
        if options.own_sockets { "--own-sockets" } else { "" }
    );
    let runs = in_turns(options, cases.len(), |index| {
        let (_, flags, cap) = cases[index];
        let testbed = options.testbed(Link::Wire)?;
        testbed.measure(&format!("server {flags} {cap}"), &format!("{client} {flags}"))
    })?;

    let mut report = Report::new(options, Link::Wire);
    report.json["connections"] = json!(MANY_CONNECTIONS);
    report.json["own_sockets"] = json!(options.own_sockets);
    for ((name, ..), runs) in cases.iter().zip(&runs) {
        let jain = Spread::of(runs, Run::jain_index);
        let goodput = Spread::of(runs, Run::goodput_mbps);
        let failed = Spread::of(runs, |run| run.client.failed as f64);
        let starved = Spread::of(runs, |run| {
            run.client.bytes.iter().filter(|&&bytes| bytes == 0).count() as f64
        });
        let server = Spread::of(runs, |run| run.server.core_share());
        let client = Spread::of(runs, |run| run.client.usage.core_share());
        report.lines.push(format!(
            "{name:<16} Jain index {jain:.3} at {goodput:.0} Mbit/s; {failed:.0} failed and \
             {starved:.0} got no byte; the server used {:.2} of a core and the client {:.2}",
            server.median, client.median
        ));
        report.json["results"][name] = json!({
            "jain_index": jain,
            "goodput_mbps": goodput,
            "failed": failed,
            "without_a_byte": starved,
            "server_core_share": server,
            "client_core_share": client,
            "shares": Shares::median(runs.iter().map(|run| run.server.shares())),
        });
        report.json["runs"][name] = json!(runs);
    }
    Ok(report)
}

fn cap_flag() -> String {
    format!("--max-rate {}", CAP_MBPS * 1_000_000)
}

fn summarise_build(runs: &[Run]) -> Report {
    let total = Spread::of(runs, |Run { server, .. }| {
        let packets = server.counter("tx_xdp_packets") + server.counter("tx_kernel_packets");
        let bytes = server.counter("tx_xdp_bytes") + server.counter("tx_kernel_bytes");
        (bytes + IPV4_AND_UDP_HEADER_BYTES * packets) as f64 * 8.0 / 1e6 / server.seconds
    });
    let goodput = Spread::of(runs, Run::goodput_mbps);
    let jain = Spread::of(runs, Run::jain_index);
    let p99 = Spread::of(runs, |run| run.latency().p99_us / 1e3);
    Report {
        lines: vec![
            format!("total        {total:.1} Mbit/s of IP packets, under a cap of {CAP_MBPS}"),
            format!("goodput      {goodput:.1} Mbit/s over eight downloads"),
            format!("Jain index   {jain:.4}"),
            format!("small p99    {p99} ms"),
        ],
        json: json!({
            "cap_mbps": CAP_MBPS,
            "total_mbps": total,
            "goodput_mbps": goodput,
            "jain_index": jain,
            "p99_ms": p99,
            "runs": runs,
        }),
        charts: Vec::new(),
    }
}
