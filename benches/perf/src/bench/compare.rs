//! The same work on `xdp` and on its baselines.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    chart::{Chart, Shape, number},
    role::usage::Usage,
    testbed::{Link, Run},
};

const KERNEL: Contestant = ("kernel", "--stack kernel");
const SPINNING: Contestant = ("kernel-spin", "--stack kernel --spin");

pub(super) const BULK: Comparison = Comparison {
    link: Link::Wire,
    server: "server",
    work: "client --path /synthetic/1T",
    contestants: &[
        ("xdp", "--stack xdp"),
        KERNEL,
        ("kernel-plain", "--stack kernel-plain"),
        ("stock", "--stack stock"),
        ("memory", "--stack memory"),
    ],
    further_ratios: &[],
    unit: "Mbit/s",
    value: Run::goodput_mbps,
    less_is_better: false,
};
pub(super) const BULK_VETH: Comparison =
    Comparison { link: Link::Veth, contestants: &[("xdp", "--stack xdp"), KERNEL], ..BULK };
pub(super) const BULK_JUMBO: Comparison = Comparison {
    contestants: &[
        ("xdp", "--stack xdp --mtu 9000"),
        ("xdp-1500", "--stack xdp"),
        ("kernel", "--stack kernel --mtu 9000"),
    ],
    ..BULK
};
pub(super) const REQUESTS: Comparison = Comparison {
    link: Link::Wire,
    work: "client --path /synthetic/1K --connections 200",
    unit: "requests/s",
    value: Run::requests_per_second,
    ..BULK_VETH
};
pub(super) const REQUESTS_OWN_SOCKETS: Comparison =
    Comparison { work: "client --path /synthetic/1K --connections 200 --own-sockets", ..REQUESTS };
pub(super) const BULK_NOQ: Comparison =
    Comparison { contestants: &[("xdp", "--stack noq"), ("kernel", "--stack noq-kernel")], ..BULK };
pub(super) const REQUESTS_NOQ: Comparison =
    Comparison { contestants: BULK_NOQ.contestants, ..REQUESTS };
pub(super) const LATENCY: Comparison = Comparison {
    link: Link::Veth,
    server: "server",
    work: "client --path /synthetic/64",
    contestants: &[("xdp", "--stack xdp"), KERNEL, SPINNING],
    further_ratios: &[],
    unit: "us",
    value: |run| run.client.latency(|latency| latency.p50_us),
    less_is_better: true,
};
pub(super) const LATENCY_SPIN: Comparison =
    Comparison { contestants: &[("xdp", "--stack xdp --spin"), KERNEL, SPINNING], ..LATENCY };

pub(super) const UDP: Comparison = Comparison {
    server: "reflect --sink",
    work: "generate --len 64",
    unit: "datagrams/s",
    value: Run::datagrams_per_second,
    ..REQUESTS
};
/// The sender's CPU time, since a receiver on veth also skips a checksum that is unfinished.
pub(super) const OFFLOAD: Comparison = Comparison {
    work: "generate --len 1452",
    contestants: &[("offload", "--stack xdp --checksum-offload"), ("software", "--stack xdp")],
    unit: "ns of the sender's core a datagram",
    value: |run| 1e9 * run.client.usage.core_seconds / run.client.usage.packets as f64,
    less_is_better: true,
    ..UDP
};
pub(super) const OFFLOAD_IN_PLACE: Comparison =
    Comparison { work: "generate --len 1452 --in-place", ..OFFLOAD };
pub(super) const LOOPBACK: Comparison = Comparison {
    link: Link::Loopback,
    contestants: &[
        ("xdp", "--stack xdp"),
        KERNEL,
        ("fallback", "--stack fallback"),
        ("fallback-rules", "--stack fallback --deny 203.0.113.0/24"),
    ],
    further_ratios: &[["fallback", "kernel"], ["fallback-rules", "kernel"]],
    ..BULK
};
pub(super) const NOISE: Comparison =
    Comparison { contestants: &[("kernel-again", KERNEL.1), KERNEL], ..BULK };

/// A name, and the flags for both ends.
type Contestant = (&'static str, &'static str);

pub(super) struct Comparison {
    link: Link,
    /// The server's role and the client's, with their flags.
    server: &'static str,
    work: &'static str,
    /// The ratios say how good the first is.
    contestants: &'static [Contestant],
    /// Pairs of names, for how good the one is against the other.
    further_ratios: &'static [[&'static str; 2]],
    unit: &'static str,
    value: fn(&Run) -> f64,
    less_is_better: bool,
}

impl Comparison {
    pub(super) fn run(&self, options: &Options) -> Result<Report> {
        let chosen: Vec<_> = options.contestant.iter().map(|flags| (&**flags, &**flags)).collect();
        let contestants = if chosen.is_empty() { self.contestants } else { &chosen };
        let builds = [contestants[0], ("against", contestants[0].1)];
        let contestants = if options.against.is_some() { &builds } else { contestants };
        let runs = in_turns(options, contestants.len(), |index| {
            let flags = contestants[index].1;
            let client = format!("{} {flags} --milliseconds {}", self.work, options.milliseconds);
            options
                .testbed_of_build(self.link, index)?
                .measure(&format!("{} {flags}", self.server), &client)
        })?;

        let (mut report, mut bars) = (Report::new(options, self.link), Vec::new());
        (report.json["unit"], report.json["work"]) = (json!(self.unit), json!(self.work));
        for (index, ((name, _), theirs)) in contestants.iter().zip(&runs).enumerate() {
            let value = Spread::of(theirs, self.value);
            let mut line = format!("{name:<13} {value:.1} {}", self.unit);
            if index > 0 {
                let ratio = self.ratio(&runs[0], theirs);
                line += &format!("; {} is {ratio} times as good", contestants[0].0);
                report.add_ratio(name, ratio);
            }
            report.lines.push(line);
            (report.json["results"][name]["value"], report.json["runs"][name]) =
                (json!(value), json!(theirs));
            for (end, usage) in [
                ("server", (|run| &run.server) as fn(&Run) -> &Usage),
                ("client", |run| &run.client.usage),
            ] {
                let costs = costs(theirs, usage);
                let show = |name: &str| costs[name].as_f64().map_or("-".into(), number);
                report.lines.push(format!(
                    "    {end}: {} of a core; {} us and {} system calls a packet; {} CPU s/GiB; {} packets a wake-up",
                    show("core_share"), show("cpu_us_per_packet"), show("system_calls_per_packet"), show("cpu_seconds_per_gib"), show("packets_per_wake_up")
                ));
                report.json["results"][name][end] = costs;
            }
            bars.push(value.bar(name));
        }
        let runs_of = |name| Some(&runs[contestants.iter().position(|other| other.0 == name)?]);
        for &[one, other] in self.further_ratios {
            if let Some((ours, theirs)) = runs_of(one).zip(runs_of(other)) {
                let ratio = self.ratio(ours, theirs);
                report.lines.push(format!("{one} is {ratio} times as good as {other}"));
                report.add_ratio(&format!("{one}/{other}"), ratio);
            }
        }
        let better = if self.less_is_better { "less" } else { "more" };
        report.charts.push(Chart {
            title: format!("{}: {} ({better} is better)", options.name.label(), self.unit),
            shape: Shape::Bars(bars),
        });
        Ok(report)
    }

    /// Above 1 if `ours` is better.
    fn ratio(&self, ours: &[Run], theirs: &[Run]) -> Spread {
        let (above, below) = if self.less_is_better { (theirs, ours) } else { (ours, theirs) };
        Spread::of_ratios(above, below, self.value)
    }
}

/// The medians of what one end paid. What is unknown, or divides by zero, is null.
fn costs(runs: &[Run], usage: fn(&Run) -> &Usage) -> Value {
    let median =
        |cost: &dyn Fn(&Run, &Usage) -> f64| Spread::of(runs, |run| cost(run, usage(run))).median;
    let per_packet = |count: fn(&Usage) -> Option<u64>| {
        median(&|_, end| count(end).map_or(f64::NAN, |count| count as f64 / end.packets as f64))
    };
    json!({
        "core_share": median(&|_, end| end.core_share()),
        "cpu_us_per_packet": median(&|_, end| 1e6 * end.core_seconds / end.packets as f64),
        "cpu_seconds_per_gib": median(&|run, end| end.core_seconds * f64::from(1 << 30) / run.bytes()),
        "packets_per_wake_up": median(&|_, end| end.packets as f64 / end.wake_ups as f64),
        "system_calls_per_packet": per_packet(|end| Some(end.system_calls)),
        "cycles_per_packet": per_packet(|end| end.cycles),
        "instructions_per_packet": per_packet(|end| end.instructions),
    })
}
