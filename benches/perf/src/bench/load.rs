//! Round-trip latency against offered load, for each wait mode of the reflector.

use anyhow::Result;
use serde_json::json;

use super::{
    chart::{Chart, Lines},
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread, number},
};
use crate::testbed::{Link, Run};

const PACKETS_PER_SECOND: [u32; 4] = [1_000, 10_000, 100_000, 200_000];
const MODES: [(&str, &str); 5] = [
    ("block", "--stack xdp --spin-time 0"),
    ("adaptive", "--stack xdp"),
    ("spin", "--stack xdp --spin"),
    ("busy-poll", "--stack xdp --busy-poll"),
    ("kernel", "--stack kernel"),
];

/// A title, and how to get the figure from a run.
type Figure = (&'static str, fn(&Run) -> f64);

const FIGURES: [Figure; 5] = [
    ("p50 (us)", |run| run.latency().p50_us),
    ("p90 (us)", |run| run.latency().p90_us),
    ("p99 (us)", |run| run.latency().p99_us),
    ("p99.9 (us)", |run| run.latency().p999_us),
    ("CPU (%)", |run| 100.0 * run.server.core_share()),
];

pub(super) fn run(options: &Options) -> Result<Report> {
    let rates = PACKETS_PER_SECOND;
    let runs = in_turns(options, MODES.len() * rates.len(), |index| {
        let (_, flags) = MODES[index / rates.len()];
        let generator = format!(
            "generate --stack xdp --spin-time 0 --pattern poisson --rate {} --milliseconds {}",
            rates[index % rates.len()],
            options.milliseconds
        );
        options.testbed(Link::Veth)?.measure(&format!("reflect {flags}"), &generator)
    })?;

    let mut report = Report::new(options, Link::Veth);
    let mut measured = Vec::new();
    for (&(mode, _), by_rate) in MODES.iter().zip(runs.chunks(rates.len())) {
        // A socket that cannot busy-poll waits in another mode, and says so.
        if mode == "busy-poll" && by_rate[0][0].server.wait != mode {
            const REASON: &str = "the socket has no NAPI id";
            report.lines.push(format!("{mode:<9} unavailable: {REASON}"));
            report.json["results"][mode] = json!({ "unavailable": REASON });
            continue;
        }
        for (rate, runs) in rates.iter().zip(by_rate) {
            let figures = FIGURES
                .map(|(name, value)| format!("{name} {}", number(Spread::of(runs, value).median)))
                .join("; ");
            let lost: u64 = runs.iter().map(|run| run.client.lost()).sum();
            report.lines.push(format!("{mode:<9} {rate:>6}/s: {figures}; {lost} lost"));
            report.json["results"][mode][rate.to_string()] = json!({ "runs": runs });
        }
        measured.push((mode, by_rate));
    }

    for (name, value) in FIGURES {
        let mut series = Vec::new();
        for &(mode, by_rate) in &measured {
            let medians = by_rate.iter().map(|runs| Spread::of(runs, value).median);
            series.push((mode, medians.collect()));
        }
        let lines = Lines {
            axis: "packets a second offered",
            settings: rates.map(|rate| rate.to_string()).into(),
            series,
            is_logarithmic: name.ends_with("(us)"),
        };
        report.charts.push(Chart::lines(format!("The reflector's wait mode: {name}"), lines));
    }
    Ok(report)
}
