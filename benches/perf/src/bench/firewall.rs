//! What an ordinary firewall costs: ufw with our port open, against a host with no rules.

use anyhow::Result;
use qxdp_lab::firewalls;
use serde_json::json;

use super::{
    echoes,
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    counters::Shares,
    role::population::Population,
    testbed::{Link, Run, TARGET, Testbed},
};

const FLOWS: Population = Population { peers: 100_000, routes: 1, gateways: 1 };
/// A lease lasts under two seconds, so this takes in at least two renewals of each.
const LEAST_MILLISECONDS: u64 = 4000;

#[derive(Clone, Copy)]
enum Work {
    Requests,
    Flows,
}

/// Each work's ratio, with the names of its results behind ufw and on an open host.
const CASES: [(Work, &str, [&str; 2]); 2] = [
    (Work::Requests, "open", ["ufw", "open"]),
    (Work::Flows, "open-100000-flows", ["ufw-100000-flows", "open-100000-flows"]),
];

pub(super) fn run(options: &Options) -> Result<Report> {
    let mut report = Report::new(options, Link::Wire);
    report.json["unit"] = json!("requests/s");
    for (work, ratio_name, names) in CASES {
        let runs = in_turns(options, 2, |index| measure(options, work, index == 0))?;
        for (name, runs) in names.into_iter().zip(&runs) {
            let rate = Spread::of(runs, Run::requests_per_second);
            let cost =
                Spread::of(runs, |run| 1e6 * run.server.core_share() / run.requests_per_second());
            let by_xdp = Spread::of(runs, |run| run.server.xdp_share);
            let memory = Spread::of(runs, |run| run.server.peak_resident_mib);
            report.lines.push(format!("{name:<18} {rate:.0} requests/s"));
            report.lines.push(format!(
                "    server: {cost} us a request; {by_xdp:.4} by AF_XDP; peaked at {memory:.0} MiB"
            ));
            report.json["results"][name] = json!({
                "value": rate,
                "cpu_us_per_request": cost,
                "xdp_share": by_xdp,
                "shares": Shares::median(runs.iter().map(|run| run.server.shares())),
                "peak_resident_mib": memory,
            });
            report.json["runs"][name] = json!(runs);
        }
        let ratio = Spread::of_ratios(&runs[0], &runs[1], Run::requests_per_second);
        report.lines.push(format!("{} keeps {ratio} of {}", names[0], names[1]));
        report.add_ratio(ratio_name, ratio);
    }
    Ok(report)
}

fn measure(options: &Options, work: Work, has_firewall: bool) -> Result<Run> {
    let mut testbed = options.testbed(Link::Wire)?;
    if has_firewall {
        firewalls::ufw(&testbed.lab()?.server, &[&format!("allow {}/udp", TARGET.port())])?;
    }
    let milliseconds = options.milliseconds.max(LEAST_MILLISECONDS);
    match work {
        Work::Requests => {
            let client = "client --path /synthetic/1K --connections 200 --stack xdp";
            testbed
                .measure("server --stack xdp", &format!("{client} --milliseconds {milliseconds}"))
        }
        Work::Flows => measure_flows(&mut testbed, milliseconds),
    }
}

fn measure_flows(testbed: &mut Testbed<'_>, milliseconds: u64) -> Result<Run> {
    testbed.target.set_ip(qxdp_lab::SERVER_V6);
    // The share that took AF_XDP is one of the results.
    testbed.needs_xdp = false;
    echoes::add_routes(&testbed.lab()?.server, &FLOWS)?;
    let peers = FLOWS.peers;
    let generator = format!("gateway --peers {peers} --warm-up 2000 --milliseconds {milliseconds}");
    testbed.measure("reflect --stack xdp", &generator)
}
