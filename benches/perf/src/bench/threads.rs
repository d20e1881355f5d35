//! The CPU time of one endpoint on tokio's multi-threaded runtime, for a fixed load of messages.

use anyhow::{Context, Result, ensure};

use super::{
    costs::{Cost, Costs},
    options::Options,
    rounds::in_turns,
    summary::Report,
};
use crate::testbed::{End, Link};

const CONTESTANTS: [(&str, &str); 2] = [("xdp", "--stack xdp"), ("kernel", "--stack kernel")];
/// A run whose messages took longer than planned by this share did not sustain its load.
const MOST_RATE_ERROR: f64 = 0.1;

struct Case {
    /// What the names of its results start with.
    prefix: &'static str,
    title: &'static str,
    /// The flags that both roles get.
    load: &'static str,
}

const CASES: [Case; 3] = [
    Case {
        prefix: "fan-out-200/",
        title: "Fan-out of 200 B to 200 subscribers",
        load: "--work fan-out --len 200 --connections 200 --rate 25",
    },
    Case {
        prefix: "fan-out-4096/",
        title: "Fan-out of 4 KB to 200 subscribers",
        load: "--work fan-out --len 4096 --connections 200 --rate 10",
    },
    Case {
        prefix: "ingest/",
        title: "Ingest of 100 B from 1,000 connections",
        load: "--work ingest --len 100 --connections 1000 --rate 5",
    },
];

pub(super) fn run(options: &Options) -> Result<Report> {
    let (names, flags): (Vec<_>, Vec<_>) = options.contestants_or(&CONTESTANTS).into_iter().unzip();
    let report = Report::new(options, Link::Wire);
    let mut costs = Costs::new(report, "Server CPU, µs a message", "Messages a second");
    let mut ratios_by_case = Vec::new();
    for case in &CASES {
        let runs = in_turns(options, names.len(), |index| {
            measure(options, case, flags[index])
                .with_context(|| format!("{}{}", case.prefix, names[index]))
        })?;
        ratios_by_case.push(costs.add(case.title, case.prefix, &names, &runs));
    }

    let mut report = costs.finish();
    for (index, name) in names[1..].iter().enumerate() {
        let ratios = ratios_by_case.iter().map(|ratios| ratios[index]);
        let lowest = ratios.min_by(|one, other| one.median.total_cmp(&other.median));
        let lowest = lowest.expect("there are cases");
        report
            .lines
            .insert(0, format!("At worst, {} is {lowest} times as good as {name}.", names[0]));
        report.add_ratio(name, lowest);
    }
    Ok(report)
}

fn measure(options: &Options, case: &Case, flags: &str) -> Result<Cost> {
    let testbed = options.testbed(Link::Wire)?;
    // The cores and the NAPI threads of real hosts are not known.
    testbed.lab()?;
    // The testbed adds the server's own core to this one, so that its threads may run on either.
    let second_core = testbed.cores[End::Client as usize];
    let run = testbed.measure(
        &format!("hub {} {flags} --cores {second_core}", case.load),
        &format!("spokes {} --stack kernel --milliseconds {}", case.load, options.milliseconds),
    )?;

    let rate_error = run.client.traffic.as_ref().and_then(|traffic| traffic.rate_error);
    let rate_error = rate_error.context("the clients gave no rate")?;
    ensure!(
        rate_error > -MOST_RATE_ERROR,
        "the run is void: the messages came {:.0}% slower than they were offered",
        -100.0 * rate_error
    );
    let rate = run.server.packets as f64 / run.server.seconds;
    let core_share = run.server_thread_share();
    Ok(Cost { cpu: 1e6 * core_share / rate, core_share, rate, shares: run.server.shares() })
}
