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
    counters::Shares,
    role::usage::Usage,
    table::Table,
    testbed::{self, Link, Run},
    work::{self, Work},
};

const XDP: Contestant = Contestant::new("xdp", "--stack xdp");
const XDP_ONLY: Contestant = Contestant::new("xdp-only", testbed::XDP_ONLY);
const FALLBACK: Contestant = Contestant::new("fallback", "--stack fallback");
const KERNEL: Contestant = Contestant::new("kernel", "--stack kernel");
const KERNEL_SPIN: Contestant = Contestant::new("kernel-spin", "--stack kernel --spin");
const NOQ: &[Contestant] =
    &[Contestant::new("xdp", "--stack noq"), Contestant::new("kernel", "--stack noq-kernel")];

pub(super) const NOISE: Comparison =
    Comparison::new(work::BULK, &[Contestant { name: "kernel-again", ..KERNEL }, KERNEL]);
pub(super) const BULK: Comparison = Comparison {
    work: work::BULK,
    contestants: &[
        XDP,
        XDP_ONLY,
        FALLBACK,
        KERNEL,
        Contestant::new("kernel-plain", "--stack kernel-plain"),
        Contestant::new("stock", "--stack stock"),
        Contestant::new("memory", "--stack memory"),
    ],
    further_ratios: &[["xdp-only", "kernel"], ["fallback", "kernel"]],
};
pub(super) const BULK_VETH: Comparison = Comparison {
    work: Work { link: Link::Veth, ..work::BULK },
    contestants: &[
        Contestant { client: KERNEL.client, ..XDP },
        Contestant { client: KERNEL.client, ..XDP_ONLY },
        Contestant { client: KERNEL.client, ..FALLBACK },
        Contestant { name: "xdp-both-ends", ..XDP },
        KERNEL,
    ],
    further_ratios: &[["xdp-only", "kernel"], ["fallback", "kernel"], ["xdp-both-ends", "kernel"]],
};
pub(super) const BULK_JUMBO: Comparison = Comparison::new(
    work::BULK,
    &[
        Contestant::new("xdp", "--stack xdp --mtu 9000"),
        Contestant::new("xdp-1500", "--stack xdp"),
        Contestant::new("kernel", "--stack kernel --mtu 9000"),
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
pub(super) const LATENCY_SPIN: Comparison = Comparison::new(
    work::LATENCY,
    &[Contestant::new("xdp", "--stack xdp --spin"), KERNEL, KERNEL_SPIN],
);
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
    &[
        Contestant::new("offload", "--stack xdp --xdp-mode native --checksum-offload"),
        Contestant::new("software", "--stack xdp --xdp-mode native"),
    ],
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
        FALLBACK,
        Contestant::new("fallback-rules", "--stack fallback --deny 203.0.113.0/24"),
    ],
    further_ratios: &[["fallback", "kernel"], ["fallback-rules", "kernel"]],
};

#[derive(Clone, Copy)]
struct Contestant<'a> {
    name: &'a str,
    /// The flags of the server's role.
    server: &'a str,
    /// Those of the client's.
    client: &'a str,
}

impl<'a> Contestant<'a> {
    /// A contestant with the same flags at both ends.
    const fn new(name: &'a str, flags: &'a str) -> Self {
        Self { name, server: flags, client: flags }
    }
}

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
            let Contestant { server, client, .. } = contestants[index];
            work.run_ends(&testbed, server, client, options.milliseconds)
        })?;

        let mut report = Report::new(options, work.link);
        report.json["unit"] = json!(work.unit);
        report.json["work"] = json!(work.client);
        let mut bars = Vec::new();
        for (index, (&Contestant { name, .. }, theirs)) in contestants.iter().zip(&runs).enumerate()
        {
            let value = Spread::of(theirs, work.value);
            let mut line = format!("{name:<13} {value:.1} {}", work.unit);
            if index > 0 {
                let ratio = work.ratio(&runs[0], theirs);
                line += &format!("; {} is {ratio} times as good", contestants[0].name);
                report.add_ratio(name, ratio);
            }
            let server = costs(theirs, |run| &run.server);
            let client = costs(theirs, |run| &run.client.usage);
            report.lines.extend([line, describe("server", &server), describe("client", &client)]);
            let shares = Shares::median(theirs.iter().map(|run| run.server.shares()));
            report.json["results"][name] =
                json!({ "value": value, "shares": shares, "server": server, "client": client });
            report.json["runs"][name] = json!(theirs);
            bars.push((name.to_owned(), value));
        }

        // The flags may have replaced the contestants that a further ratio names.
        let runs_of = |name| Some(&runs[contestants.iter().position(|other| other.name == name)?]);
        for &[one, other] in self.further_ratios {
            if let Some((ours, theirs)) = runs_of(one).zip(runs_of(other)) {
                let ratio = work.ratio(ours, theirs);
                report.lines.push(format!("{one} is {ratio} times as good as {other}"));
                report.add_ratio(&format!("{one}/{other}"), ratio);
            }
        }

        if let Some(baseline) = runs_of(KERNEL.name) {
            self.add_table(&mut report, &contestants, &runs, baseline);
        }
        let better = if work.less_is_better { "less" } else { "more" };
        let title = format!("{}: {} ({better} is better)", options.name.label(), work.unit);
        report.charts.push(Chart::bars(title, bars));
        Ok(report)
    }

    /// Sets each contestant against `kernel`, in the work's figure and in the server's CPU time.
    fn add_table(
        &self,
        report: &mut Report,
        contestants: &[Contestant<'_>],
        runs: &[Vec<Run>],
        baseline: &[Run],
    ) {
        let work = &self.work;
        let (cpu_unit, cpu) = server_cpu(&baseline[0]);
        let mut table = Table::new(&[
            "Contestant",
            work.unit,
            "Against `kernel`",
            cpu_unit,
            "Against `kernel`",
            "By AF_XDP",
            "By trains",
        ]);
        for (&Contestant { name, .. }, runs) in contestants.iter().zip(runs) {
            let cpu_ratio = Spread::of_ratios(baseline, runs, cpu);
            report.json["results"][name]["cpu_against_kernel"] = json!(cpu_ratio);
            let show =
                |ratio: Spread| if name == KERNEL.name { String::new() } else { ratio.to_string() };
            let cells = [
                format!("`{name}`"),
                number(Spread::of(runs, work.value).median),
                show(work.ratio(runs, baseline)),
                number(Spread::of(runs, cpu).median),
                show(cpu_ratio),
            ];
            let shares = Shares::median(runs.iter().map(|run| run.server.shares()));
            table.add(cells.into_iter().chain(Shares::cells(shares)));
        }
        report.lines.push(table.to_string());
    }

    /// Applies `--contestant` and `--against`.
    fn chosen_contestants<'a>(&self, options: &'a Options) -> Vec<Contestant<'a>> {
        let mut contestants: Vec<Contestant<'a>> = self.contestants.to_vec();
        if !options.contestant.is_empty() {
            contestants =
                options.contestant.iter().map(|flags| Contestant::new(flags, flags)).collect();
        }
        if options.against.is_some() {
            contestants = vec![contestants[0], Contestant { name: "against", ..contestants[0] }];
        }
        contestants
    }
}

/// A unit that suits the work of `run`, and how to get the time of the server's core in that unit.
fn server_cpu(run: &Run) -> (&'static str, fn(&Run) -> f64) {
    if run.client.traffic.is_some() {
        ("Server CPU, µs a datagram", |run| {
            1e6 * run.server.core_share() / run.datagrams_per_second()
        })
    } else if run.client.requests > 0 {
        ("Server CPU, µs a request", |run| {
            1e6 * run.server.core_share() / run.requests_per_second()
        })
    } else {
        ("Server CPU, s a GiB", |run| run.server.core_share() / run.gib_per_second())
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
