//! The same work on `xdp` and on its baselines.

use anyhow::Result;
use serde_json::json;

use super::{Options, Report, Spread, in_turns};
use crate::testbed::{Link, Run, Testbed};

const KERNEL: Contestant = ("kernel", "--stack kernel");
const SPINNING: Contestant = ("kernel-spin", "--stack kernel --spin");

pub(super) const BULK: Comparison = Comparison {
    link: Link::Wire,
    work: "--path /synthetic/1T",
    contestants: &[
        ("xdp", "--stack xdp"),
        KERNEL,
        ("kernel-plain", "--stack kernel-plain"),
        ("stock", "--stack stock"),
    ],
    unit: "Mbit/s",
    value: Run::goodput_mbps,
    less_is_better: false,
};
pub(super) const BULK_VETH: Comparison =
    Comparison { link: Link::Veth, contestants: &[("xdp", "--stack xdp"), KERNEL], ..BULK };
pub(super) const REQUESTS: Comparison = Comparison {
    link: Link::Wire,
    work: "--path /synthetic/1K --connections 200",
    unit: "requests/s",
    value: Run::requests_per_second,
    ..BULK_VETH
};
pub(super) const LATENCY: Comparison = Comparison {
    link: Link::Veth,
    work: "--path /synthetic/64",
    contestants: &[("xdp", "--stack xdp"), KERNEL, SPINNING],
    unit: "us",
    value: |run| run.client.median_us,
    less_is_better: true,
};
pub(super) const LATENCY_SPIN: Comparison =
    Comparison { contestants: &[("xdp", "--stack xdp --spin"), KERNEL, SPINNING], ..LATENCY };

/// A name, and the flags for both ends.
type Contestant = (&'static str, &'static str);

pub(super) struct Comparison {
    link: Link,
    /// The client's flags.
    work: &'static str,
    /// `xdp` comes first.
    contestants: &'static [Contestant],
    unit: &'static str,
    value: fn(&Run) -> f64,
    less_is_better: bool,
}

impl Comparison {
    pub(super) fn run(&self, options: &Options) -> Result<Report> {
        let runs = in_turns(options, self.contestants.len(), |index| {
            let flags = format!(
                "{} {}",
                self.contestants[index].1,
                if index == 0 { &options.xdp_flags } else { "" }
            );
            let client = format!("{flags} {} --milliseconds {}", self.work, options.milliseconds);
            Testbed::new(self.link, 1)?.measure(&flags, &client, || Ok(()))
        })?;

        let mut report = Report {
            lines: Vec::new(),
            json: json!({ "link": self.link, "unit": self.unit, "work": self.work }),
        };
        for (index, ((name, _), theirs)) in self.contestants.iter().zip(&runs).enumerate() {
            let value = Spread::of(theirs, self.value);
            let server =
                Spread::of(theirs, |run| run.server.core_seconds / run.server.seconds).median;
            let client =
                Spread::of(theirs, |run| run.client.usage.core_seconds / run.client.usage.seconds)
                    .median;
            let mut line = format!(
                "{name:<13} {value:.1} {}, cores {:.0}% + {:.0}% busy",
                self.unit,
                100.0 * server,
                100.0 * client
            );
            report.json["results"][name] =
                json!({ "value": value, "server_core_share": server, "client_core_share": client });
            report.json["runs"][name] = json!(theirs);
            if index > 0 {
                let (above, below) =
                    if self.less_is_better { (theirs, &runs[0]) } else { (&runs[0], theirs) };
                let ratio = Spread::of_ratios(above, below, self.value);
                line += &format!("; xdp is {ratio} times as good");
                report.json["ratios"][name] = json!(ratio.median);
                report.json["ranges"][name] = json!([ratio.min, ratio.max]);
            }
            report.lines.push(line);
        }
        Ok(report)
    }
}
