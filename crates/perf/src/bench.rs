//! The benchmarks, and how their results are summed up.
//!
//! Machines are noisy, so a result is a ratio within one run: contestants take turns, and the
//! median and the range of the rounds' ratios are reported.

mod compare;
mod experiments;
mod peers;
mod profile;
mod report;
mod scenarios;
mod stalls;
mod sweep;
mod tune;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    chart::Chart,
    testbed::{Hosts, Link, Testbed, Unavailable},
};

/// Run one benchmark
#[derive(Args, Clone)]
pub(crate) struct Options {
    name: Name,
    /// Print one JSON object, with every run and the settings that took effect
    #[arg(long)]
    json: bool,
    /// Turns for each contestant
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The length of one run
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(100..=30_000))]
    milliseconds: u64,
    /// Packets a second in `flood`
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    flood_rate: u32,
    /// Role flags for both ends, such as '--stack xdp --batch-size 8'. Give it twice or more to
    /// replace the contestants of a comparison
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    contestant: Vec<String>,
    /// The folder for `report`
    #[arg(long, default_value = "report")]
    output: PathBuf,
    #[command(flatten)]
    hosts: Hosts,
}

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    /// The comparisons and the experiments, as JSON and as a page with plots
    Report,
    /// `kernel` against itself, which shows how far a ratio strays by chance
    Noise,
    /// Goodput of one download, on `wire`
    Bulk,
    /// The same on a default veth pair
    BulkVeth,
    /// Requests a second, with 200 connections that fetch 1 KiB in turn, on `wire`
    Requests,
    /// The median time of one 64-byte request at a time, on `veth`
    Latency,
    /// The same with the wait mode `spin`
    LatencySpin,
    /// 64-byte datagrams delivered a second, on `wire`
    Udp,
    /// Goodput of a file from `qxdp serve`, gtlsserver and caddy, on `wire`
    Peers,
    /// Goodput for each mode of the client with each mode of the server
    Matrix,
    /// Goodput against batch size
    Batch,
    /// Goodput against ring size
    Ring,
    /// Goodput and datagrams a second against the size of the receive ring alone
    RxRing,
    /// Goodput against frame size
    Frame,
    /// Goodput with and without UDP checksums
    Checksum,
    /// Request latency, and CPU use under light load, against spin time
    Spin,
    /// Goodput, and the time of a new connection's first fetch, against the frequency of ACKs
    Acks,
    /// Goodput against QUIC's receive window
    Window,
    /// The application and its interrupts on one core and on two
    Interrupts,
    /// The server's CPU time by category, from perf
    Profile,
    /// Round-trip latency against offered load, for each wait mode of the reflector
    Load,
    /// Goodput, memory and fairness with 1 to 1,000 connections
    Connections,
    /// Request latency over wait mode, need-wakeup, XDP mode and batch size, grouped by k-means
    Tune,
    /// Goodput under a flood, with and without the filter
    Flood,
    /// Eight downloads and a ninth connection's small requests, under a cap of 200 Mbit/s
    Fairness,
    /// Goodput and requests a second with one worker and with two
    Workers,
    /// The memory of `qxdp serve` when 100 and 1,000 clients each fetch 1 MiB at once
    Clients,
    /// Goodput 50 ms away, and memory, beside up to 10,000 connections with 100 unread downloads each
    Stalls,
    /// The time to load 100,000 prefixes into the filter
    Rules,
}

impl Name {
    fn label(self) -> String {
        self.to_possible_value().map(|name| name.get_name().into()).unwrap_or_default()
    }
}

/// A benchmark's result, for people and for programs.
struct Report {
    lines: Vec<String>,
    json: Value,
    charts: Vec<Chart>,
}

impl Report {
    fn new(options: &Options, link: Link) -> Self {
        Self {
            lines: Vec::new(),
            json: json!({ "link": options.hosts.describe(link) }),
            charts: Vec::new(),
        }
    }

    /// A report of one line, which stands in for results.
    fn instead(kind: &str, reason: &str) -> Self {
        let lines = vec![format!("{kind}: {reason}")];
        Self { lines, json: json!({ kind: reason }), charts: Vec::new() }
    }

    fn add_ratio(&mut self, name: &str, ratio: Spread) {
        self.json["ratios"][name] = json!(ratio.median);
        self.json["ranges"][name] = json!([ratio.min, ratio.max]);
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let report = options.measure()?;
    println!("{}", if options.json { report.json.to_string() } else { report.lines.join("\n") });
    Ok(())
}

impl Options {
    fn measure(&self) -> Result<Report> {
        let report = available(match self.name {
            Name::Report => report::run(self),
            Name::Noise => compare::NOISE.run(self),
            Name::Bulk => compare::BULK.run(self),
            Name::BulkVeth => compare::BULK_VETH.run(self),
            Name::Requests => compare::REQUESTS.run(self),
            Name::Latency => compare::LATENCY.run(self),
            Name::LatencySpin => compare::LATENCY_SPIN.run(self),
            Name::Udp => compare::UDP.run(self),
            Name::Peers => peers::run(self),
            Name::Matrix => experiments::matrix(self),
            Name::Batch => sweep::BATCH.run(self),
            Name::Ring => sweep::RING.run(self),
            Name::RxRing => sweep::RX_RING.run(self),
            Name::Frame => sweep::FRAME.run(self),
            Name::Checksum => sweep::CHECKSUM.run(self),
            Name::Spin => sweep::SPIN.run(self),
            Name::Acks => sweep::ACKS.run(self),
            Name::Window => sweep::WINDOW.run(self),
            Name::Interrupts => experiments::interrupts(self),
            Name::Profile => profile::run(self),
            Name::Load => experiments::load(self),
            Name::Connections => experiments::connections(self),
            Name::Tune => tune::run(self),
            Name::Flood => scenarios::flood(self),
            Name::Fairness => scenarios::fairness(self),
            Name::Workers => scenarios::workers(self),
            Name::Clients => scenarios::clients(self),
            Name::Stalls => stalls::run(self),
            Name::Rules => scenarios::rules(self),
        })?;
        let mut report = report.unwrap_or_else(|reason| Report::instead("unavailable", &reason));
        report.json["name"] = json!(self.name.label());
        report.json["runner_kernel"] = json!(rustix::system::uname().release().to_string_lossy());
        Ok(report)
    }

    fn testbed(&self, link: Link) -> Result<Testbed<'_>> {
        Testbed::new(&self.hosts, link, 1)
    }
}

/// Tells what the machine lacks, with the reason, from a failure.
fn available<T>(outcome: Result<T>) -> Result<Result<T, String>> {
    outcome.map(Ok).or_else(|error| error.downcast().map(|Unavailable(reason)| Err(reason)))
}

/// Measures each of `count` contestants once a round, and returns the results by contestant.
fn in_turns<T>(
    options: &Options,
    count: usize,
    mut measure: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let progress = ProgressBar::new(u64::from(options.rounds) * count as u64);
    let mut results: Vec<Vec<T>> = (0..count).map(|_| Vec::new()).collect();
    for round in 0..options.rounds {
        for turn in 0..count {
            // Every other round runs backwards, so that drift favours nobody.
            let contestant = if round % 2 == 0 { turn } else { count - 1 - turn };
            results[contestant].push(measure(contestant)?);
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(results)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

impl Spread {
    fn of<T>(items: impl IntoIterator<Item = T>, value: impl FnMut(T) -> f64) -> Self {
        let mut values: Vec<f64> = items.into_iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }

    /// Each round's ratio, so that a slow moment touches both sides alike.
    fn of_ratios<T>(above: &[T], below: &[T], value: impl Fn(&T) -> f64) -> Self {
        Self::of(above.iter().zip(below), |(above, below)| value(above) / value(below))
    }

    fn bar(self, label: &str) -> (String, [f64; 3]) {
        (label.into(), [self.median, self.min, self.max])
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(f, "{:.digits$} ({:.digits$}-{:.digits$})", self.median, self.min, self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_the_rounds() {
        let spread =
            Spread::of_ratios(&[2.0, 30.0, 4.0, 8.0], &[1.0, 10.0, 4.0, 1.0], |&value| value);
        assert_eq!(spread, Spread { median: 2.5, min: 1.0, max: 8.0 });
    }
}
