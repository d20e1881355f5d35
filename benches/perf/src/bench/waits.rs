//! What the default wait costs a server in CPU time, and what it gains in latency, against `block`.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread, number},
    viewers,
};
use crate::{
    counters::Shares,
    site::Site,
    table::Table,
    testbed::Link,
    work::{BULK, LATENCY},
};

const WAITS: [(&str, &str); 2] =
    [("default", "--stack xdp"), ("block", "--stack xdp --spin-time 0")];
const CASES: [Case; 7] = [
    Case::Bulk,
    Case::Viewers,
    Case::Arrivals(1000),
    Case::Arrivals(10_000),
    Case::Arrivals(20_000),
    Case::Arrivals(50_000),
    Case::Latency,
];
/// The share of evenly spaced datagrams that may go unanswered.
const MOST_LOSS: f64 = 0.01;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Bulk,
    Viewers,
    /// Evenly spaced datagrams, at this many a second.
    Arrivals(u32),
    Latency,
}

/// A figure of which less is better, and the paths that the server's datagrams took.
type Sample = (f64, Option<Shares>);

pub(super) fn run(options: &Options) -> Result<Report> {
    // There are many cases, and a thread's CPU time is exact even over a short run.
    let options = &Options { milliseconds: options.milliseconds / 2, ..options.clone() };
    let site = viewers::site()?;
    let mut report = Report::default();
    let header = ["Work", "Default", "`block`", "Default over `block`", "By AF_XDP", "By trains"];
    let mut table = Table::new(&header);
    let mut cpu_ratios = Vec::new();
    for case in CASES {
        let name = case.name();
        let runs = in_turns(options, WAITS.len(), |index| {
            let (wait, flags) = WAITS[index];
            case.measure(options, &site, flags).with_context(|| format!("{name}/{wait}"))
        })?;

        let mut cells = vec![case.title(options)];
        for ((wait, _), runs) in WAITS.iter().zip(&runs) {
            let value = Spread::of(runs, |sample| sample.0);
            let shares = Shares::median(runs.iter().map(|sample| sample.1));
            report.json["results"][&name][wait] = json!({ "value": value, "shares": shares });
            cells.push(number(value.median));
        }
        let over_block = Spread::of_ratios(&runs[0], &runs[1], |sample| sample.0);
        report.json["results"][&name]["default_over_block"] = json!(over_block);
        cells.push(over_block.to_string());
        cells.extend(Shares::cells(Shares::median(runs[0].iter().map(|sample| sample.1))));
        table.add(cells);

        let ratio = Spread::of_ratios(&runs[1], &runs[0], |sample| sample.0);
        report.add_ratio(&format!("{name}/block"), ratio);
        if case != Case::Latency {
            cpu_ratios.push(ratio);
        }
    }
    let lowest = cpu_ratios.into_iter().min_by(|one, other| one.median.total_cmp(&other.median));
    report.add_ratio("block", lowest.expect("there are cases"));
    report.lines.push(table.to_string());
    Ok(report)
}

impl Case {
    fn name(self) -> String {
        match self {
            Self::Bulk => "bulk".into(),
            Self::Viewers => "viewers".into(),
            Self::Arrivals(rate) => format!("arrivals-{rate}"),
            Self::Latency => "latency".into(),
        }
    }

    fn title(self, options: &Options) -> String {
        match self {
            Self::Bulk => "One download, CPU s a GiB".into(),
            Self::Viewers => format!("{} viewers, CPU s a GiB", options.viewers.viewers),
            Self::Arrivals(rate) => format!("{rate} even arrivals a second, CPU µs each"),
            Self::Latency => "One request at a time, median µs".into(),
        }
    }

    fn measure(self, options: &Options, site: &Site, flags: &str) -> Result<Sample> {
        let milliseconds = options.milliseconds;
        match self {
            Self::Bulk => {
                let testbed = options.testbed(BULK.link)?;
                let run = BULK.run_ends(&testbed, flags, "--stack kernel", milliseconds)?;
                Ok((run.server_thread_share() / run.gib_per_second(), run.server.shares()))
            }
            Self::Viewers => {
                let cost = viewers::measure_role(options, site, flags)?;
                Ok((cost.cpu, cost.shares))
            }
            Self::Arrivals(rate) => {
                // On `veth` a datagram is received on its sender's core, so a spin can catch it, as
                // it can where a NIC interrupts another core. That is when spinning costs the most.
                let run = options.testbed(Link::Veth)?.measure(
                    &format!("reflect {flags}"),
                    &format!("generate --stack kernel --rate {rate} --milliseconds {milliseconds}"),
                )?;
                let lost = run.client.lost();
                let answered = run.client.requests as f64;
                ensure!(lost as f64 <= MOST_LOSS * answered, "the run is void: {lost} were lost");
                Ok((1e6 * run.server.process_cpu_seconds / answered, run.server.shares()))
            }
            Self::Latency => {
                let run = LATENCY.run(&options.testbed(LATENCY.link)?, flags, milliseconds)?;
                Ok((run.latency().p50_us, run.server.shares()))
            }
        }
    }
}
