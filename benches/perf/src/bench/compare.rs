//! The same work on `xdp` and on its baselines.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    chart::Chart,
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread, number},
};
use crate::{
    role::usage::Usage,
    testbed::{Link, Run},
    work::{self, Work},
};

/// A name, and the flags for both ends.
type Contestant<'a> = (&'a str, &'a str);

const XDP: Contestant = ("xdp", "--stack xdp");
const KERNEL: Contestant = ("kernel", "--stack kernel");
const KERNEL_SPIN: Contestant = ("kernel-spin", "--stack kernel --spin");
const NOQ: &[Contestant] = &[("xdp", "--stack noq"), ("kernel", "--stack noq-kernel")];

pub(super) const NOISE: Comparison =
    Comparison::new(work::BULK, &[("kernel-again", KERNEL.1), KERNEL]);
pub(super) const BULK: Comparison = Comparison::new(
    work::BULK,
    &[
        XDP,
        KERNEL,
        ("kernel-plain", "--stack kernel-plain"),
        ("stock", "--stack stock"),
        ("memory", "--stack memory"),
    ],
);
pub(super) const BULK_VETH: Comparison =
    Comparison::new(Work { link: Link::Veth, ..work::BULK }, &[XDP, KERNEL]);
pub(super) const BULK_JUMBO: Comparison = Comparison::new(
    work::BULK,
    &[
        ("xdp", "--stack xdp --mtu 9000"),
        ("xdp-1500", "--stack xdp"),
        ("kernel", "--stack kernel --mtu 9000"),
    ],
);
pub(super) const REQUESTS: Comparison = Comparison::new(work::REQUESTS, &[XDP, KERNEL]);
pub(super) const REQUESTS_OWN_SOCKETS: Comparison = Comparison::new(
    Work {
        client: "client --path /synthetic/1K --connections 200 --own-sockets",
        ..work::REQUESTS
    },
    &[XDP, KERNEL],
);
pub(super) const BULK_NOQ: Comparison = Comparison::new(work::BULK, NOQ);
pub(super) const REQUESTS_NOQ: Comparison = Comparison::new(work::REQUESTS, NOQ);
pub(super) const LATENCY: Comparison = Comparison::new(work::LATENCY, &[XDP, KERNEL, KERNEL_SPIN]);
pub(super) const LATENCY_SPIN: Comparison =
    Comparison::new(work::LATENCY, &[("xdp", "--stack xdp --spin"), KERNEL, KERNEL_SPIN]);
pub(super) const UDP: Comparison = Comparison::new(work::DATAGRAMS, &[XDP, KERNEL]);

/// Only the sender's time counts, since a receiver on veth also skips an unfinished checksum.
pub(super) const OFFLOAD: Comparison = Comparison::new(
    Work {
        client: "generate --len 1452",
        unit: "ns of the sender's core a datagram",
        value: |run| 1e9 * run.client.usage.core_seconds / run.client.usage.packets as f64,
        less_is_better: true,
        ..work::DATAGRAMS
    },
    &[("offload", "--stack xdp --checksum-offload"), ("software", "--stack xdp")],
);
pub(super) const OFFLOAD_IN_PLACE: Comparison = Comparison::new(
    Work { client: "generate --len 1452 --in-place", ..OFFLOAD.work },
    OFFLOAD.contestants,
);
pub(super) const LOOPBACK: Comparison = Comparison {
    work: Work { link: Link::Loopback, ..work::BULK },
    contestants: &[
        XDP,
        KERNEL,
        ("fallback", "--stack fallback"),
        ("fallback-rules", "--stack fallback --deny 203.0.113.0/24"),
    ],
    further_ratios: &[["fallback", "kernel"], ["fallback-rules", "kernel"]],
};

pub(super) struct Comparison {
    work: Work,
    /// The ratios say how good the first contestant is.
    contestants: &'static [Contestant<'static>],
    /// Pairs of names, for ratios that leave the first contestant out.
    further_ratios: &'static [[&'static str; 2]],
}

impl Comparison {
    const fn new(work: Work, contestants: &'static [Contestant<'static>]) -> Self {
        Self { work, contestants, further_ratios: &[] }
    }

    pub(super) fn run(&self, options: &Options) -> Result<Report> {
        let work = &self.work;
        let contestants = self.chosen_contestants(options);
        let runs = in_turns(options, contestants.len(), |index| {
            let testbed = options.testbed_of_build(work.link, index)?;
            work.run(&testbed, contestants[index].1, options.milliseconds)
        })?;

        let mut report = Report::new(options, work.link);
        report.json["unit"] = json!(work.unit);
        report.json["work"] = json!(work.client);
        let mut bars = Vec::new();
        for (index, (&(name, _), theirs)) in contestants.iter().zip(&runs).enumerate() {
            let value = Spread::of(theirs, work.value);
            let mut line = format!("{name:<13} {value:.1} {}", work.unit);
            if index > 0 {
                let ratio = work.ratio(&runs[0], theirs);
                line += &format!("; {} is {ratio} times as good", contestants[0].0);
                report.add_ratio(name, ratio);
            }
            let server = costs(theirs, |run| &run.server);
            let client = costs(theirs, |run| &run.client.usage);
            report.lines.extend([line, describe("server", &server), describe("client", &client)]);
            report.json["results"][name] =
                json!({ "value": value, "server": server, "client": client });
            report.json["runs"][name] = json!(theirs);
            bars.push((name.to_owned(), value));
        }

        // The flags may have replaced the contestants that a further ratio names.
        let runs_of = |name| Some(&runs[contestants.iter().position(|other| other.0 == name)?]);
        for &[one, other] in self.further_ratios {
            if let Some((ours, theirs)) = runs_of(one).zip(runs_of(other)) {
                let ratio = work.ratio(ours, theirs);
                report.lines.push(format!("{one} is {ratio} times as good as {other}"));
                report.add_ratio(&format!("{one}/{other}"), ratio);
            }
        }

        let better = if work.less_is_better { "less" } else { "more" };
        let title = format!("{}: {} ({better} is better)", options.name.label(), work.unit);
        report.charts.push(Chart::bars(title, bars));
        Ok(report)
    }

    /// Applies `--contestant` and `--against`.
    fn chosen_contestants<'a>(&self, options: &'a Options) -> Vec<Contestant<'a>> {
        let mut contestants: Vec<Contestant<'a>> = self.contestants.to_vec();
        if !options.contestant.is_empty() {
            contestants = options.contestant.iter().map(|flags| (&**flags, &**flags)).collect();
        }
        if options.against.is_some() {
            contestants = vec![contestants[0], ("against", contestants[0].1)];
        }
        contestants
    }
}

/// The medians of what one end paid. A cost that is unknown, or divides by zero, is null.
fn costs(runs: &[Run], end: fn(&Run) -> &Usage) -> Value {
    let median = |cost: fn(&Usage) -> f64| Spread::of(runs.iter().map(end), cost).median;
    let per_packet = |count: fn(&Usage) -> Option<u64>| {
        let cost = |end: &Usage| count(end).map_or(f64::NAN, |n| n as f64 / end.packets as f64);
        Spread::of(runs.iter().map(end), cost).median
    };
    let per_gib = |run: &Run| end(run).core_seconds * f64::from(1 << 30) / run.client.total_bytes();
    json!({
        "core_share": median(Usage::core_share),
        "cpu_us_per_packet": median(|end| 1e6 * end.core_seconds / end.packets as f64),
        "cpu_seconds_per_gib": Spread::of(runs, per_gib).median,
        "packets_per_wake_up": median(|end| end.packets as f64 / end.wake_ups as f64),
        "system_calls_per_packet": per_packet(|end| Some(end.system_calls)),
        "cycles_per_packet": per_packet(|end| end.cycles),
        "instructions_per_packet": per_packet(|end| end.instructions),
    })
}

fn describe(end: &str, costs: &Value) -> String {
    let show = |name: &str| costs[name].as_f64().map_or("-".into(), number);
    format!(
        "    {end}: {} of a core; {} us and {} system calls a packet; {} CPU s/GiB; \
         {} packets a wake-up",
        show("core_share"),
        show("cpu_us_per_packet"),
        show("system_calls_per_packet"),
        show("cpu_seconds_per_gib"),
        show("packets_per_wake_up"),
    )
}
