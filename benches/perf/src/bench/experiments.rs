//! Experiments that vary the conditions: modes, where interrupts run, load and connections.

use anyhow::Result;
use serde_json::json;

use super::{
    options::Options,
    rounds::{available, in_turns},
    summary::{Report, Spread},
};
use crate::{
    chart::{Chart, Shape, number},
    testbed::{Link, Run, Testbed},
};

const NATIVE: &str = "--stack xdp --xdp-mode native";
const GENERIC: &str = "--stack xdp --xdp-mode generic";
const NO_OFFLOADS: &str = "no offloads";
const MODES: [(&str, &str); 5] = [
    ("generic", GENERIC),
    ("native", NATIVE),
    ("zero-copy", "--stack xdp --xdp-mode zero-copy"),
    ("kernel", "--stack kernel"),
    (NO_OFFLOADS, "--stack kernel-plain"),
];

fn download(options: &Options, testbed: &Testbed<'_>, server: &str, client: &str) -> Result<Run> {
    testbed.measure(
        &format!("server {server}"),
        &format!("client {client} --path /synthetic/1T --milliseconds {}", options.milliseconds),
    )
}

pub(super) fn matrix(options: &Options) -> Result<Report> {
    let cell = |index: usize| (MODES[index / MODES.len()], MODES[index % MODES.len()]);
    let runs = in_turns(options, MODES.len().pow(2), |index| {
        let ((client, server), testbed) = (cell(index), options.testbed(Link::Wire)?);
        available((|| {
            for (is_server, (name, _)) in [(true, server), (false, client)] {
                if name == NO_OFFLOADS {
                    let lab = testbed.lab()?;
                    if is_server { &lab.server } else { &lab.client }
                        .try_run("ethtool -K eth0 tx off rx off gso off")?;
                }
            }
            download(options, &testbed, server.1, client.1)
        })())
    })?;

    let mut report = Report::new(options, Link::Wire);
    let mut cells = Vec::new();
    for (index, runs) in runs.iter().enumerate() {
        let ((client, _), (server, _)) = cell(index);
        let runs: Result<Vec<_>, _> = runs.iter().map(Result::as_ref).collect();
        let value = runs.as_ref().ok().map(|runs| Spread::of(runs, |run| run.goodput_mbps()));
        report.json["results"][client][server] = json!({ "value": value, "unavailable": runs.as_ref().err(), "runs": runs.as_ref().ok() });
        cells.push(value.map(|value| value.median));
    }
    report.lines.push(format!(
        "{:<16}{}",
        "client \\ server",
        MODES.map(|(name, _)| format!("{name:>13}")).concat()
    ));
    for ((client, _), row) in MODES.iter().zip(cells.chunks(MODES.len())) {
        let row: String = row
            .iter()
            .map(|cell| format!("{:>13}", cell.map_or("unavailable".into(), number)))
            .collect();
        report.lines.push(format!("{client:<16}{row}"));
    }
    let names = MODES.map(|(name, _)| name.into()).into();
    report.charts.push(Chart {
        title: "Goodput by mode, Mbit/s".into(),
        shape: Shape::Heat { names, cells },
    });
    Ok(report)
}

pub(super) fn interrupts(options: &Options) -> Result<Report> {
    let modes = [("generic", GENERIC), ("native", NATIVE), ("kernel", "--stack kernel")];
    let cases: Vec<_> =
        modes.into_iter().flat_map(|mode| [(mode, "same core"), (mode, "other core")]).collect();
    let runs = in_turns(options, cases.len(), |index| {
        let (((_, flags), _), mut testbed) = (cases[index], options.testbed(Link::Wire)?);
        testbed.lab()?;
        if index % 2 == 1 {
            // Without spare cores, each end's interrupts go to the other end's.
            let spare = (1..testbed.cores[1]).filter(|core| !testbed.cores.contains(core));
            testbed.napi_cores = spare
                .take(2)
                .collect::<Vec<_>>()
                .try_into()
                .unwrap_or([testbed.cores[1], testbed.cores[0]]);
        }
        download(options, &testbed, flags, flags)
    })?;

    let (mut report, mut goodputs, mut shares) =
        (Report::new(options, Link::Wire), Vec::new(), Vec::new());
    for (((mode, _), place), runs) in cases.iter().zip(&runs) {
        let (label, value) = (format!("{mode}, {place}"), Spread::of(runs, Run::goodput_mbps));
        let share = Spread::of(runs, |run| 100.0 * run.napi_shares.unwrap_or_default()[1]);
        report.lines.push(format!(
            "{label:<20} {value:.0} Mbit/s; the receiver's interrupts took {share:.0}% of a core"
        ));
        report.json["results"][&label] =
            json!({ "value": value, "interrupt_percent": share, "runs": runs });
        goodputs.push(value.bar(&label));
        shares.push(share.bar(&label));
    }
    report.charts.push(Chart {
        title: "Goodput by where interrupts run, Mbit/s".into(),
        shape: Shape::Bars(goodputs),
    });
    report.charts.push(Chart {
        title: "The receiver's interrupt work, % of a core".into(),
        shape: Shape::Bars(shares),
    });
    Ok(report)
}

pub(super) fn load(options: &Options) -> Result<Report> {
    const RATES: [u32; 4] = [1_000, 10_000, 100_000, 200_000];
    let modes = [
        ("block", "--stack xdp --spin-time 0"),
        ("adaptive", "--stack xdp"),
        ("spin", "--stack xdp --spin"),
        ("busy-poll", "--stack xdp --busy-poll"),
        ("kernel", "--stack kernel"),
    ];
    let runs = in_turns(options, modes.len() * RATES.len(), |index| {
        let ((_, flags), rate) = (modes[index / RATES.len()], RATES[index % RATES.len()]);
        let generator = format!(
            "generate --stack xdp --spin-time 0 --pattern poisson --rate {rate} --milliseconds {}",
            options.milliseconds
        );
        options.testbed(Link::Veth)?.measure(&format!("reflect {flags}"), &generator)
    })?;

    type Measure = (&'static str, fn(&Run) -> f64);
    let measures: [Measure; 5] = [
        ("p50 (us)", |run| run.client.latency(|latency| latency.p50_us)),
        ("p90 (us)", |run| run.client.latency(|latency| latency.p90_us)),
        ("p99 (us)", |run| run.client.latency(|latency| latency.p99_us)),
        ("p99.9 (us)", |run| run.client.latency(|latency| latency.p999_us)),
        ("CPU (%)", |run| 100.0 * run.server.core_share()),
    ];
    let (mut report, mut measured) = (Report::new(options, Link::Veth), Vec::new());
    for ((mode, _), by_rate) in modes.iter().zip(runs.chunks(RATES.len())) {
        if *mode == "busy-poll" && by_rate[0][0].server.wait != *mode {
            report.lines.push(format!("{mode:<9} unavailable: the socket has no NAPI id"));
            report.json["results"][mode] = json!({ "unavailable": "the socket has no NAPI id" });
            continue;
        }
        for (rate, runs) in RATES.iter().zip(by_rate) {
            let values = measures
                .map(|(name, value)| format!("{name} {}", number(Spread::of(runs, value).median)));
            let lost: u64 =
                runs.iter().filter_map(|run| Some(run.client.traffic.as_ref()?.lost)).sum();
            report.lines.push(format!("{mode:<9} {rate:>6}/s: {}; {lost} lost", values.join("; ")));
            report.json["results"][mode][rate.to_string()] = json!({ "runs": runs });
        }
        measured.push((mode, by_rate));
    }
    for (name, value) in measures {
        let line = |(mode, by_rate): &(&&str, &[Vec<Run>])| {
            (mode.to_string(), by_rate.iter().map(|runs| Spread::of(runs, value).median).collect())
        };
        let (settings, series) =
            (RATES.map(|rate| rate.to_string()).into(), measured.iter().map(line).collect());
        let shape = Shape::Lines {
            axis: "packets a second offered",
            settings,
            series,
            logarithmic: name.ends_with("(us)"),
        };
        report.charts.push(Chart { title: format!("The reflector's wait mode: {name}"), shape });
    }
    Ok(report)
}

pub(super) fn connections(options: &Options) -> Result<Report> {
    const COUNTS: [u32; 4] = [1, 10, 100, 1000];
    let stacks = ["xdp", "kernel"];
    let runs = in_turns(options, stacks.len() * COUNTS.len(), |index| {
        let (flags, count) =
            (format!("--stack {}", stacks[index / COUNTS.len()]), COUNTS[index % COUNTS.len()]);
        download(
            options,
            &options.testbed(Link::Wire)?,
            &flags,
            &format!("{flags} --connections {count}"),
        )
    })?;

    type Measure = (&'static str, fn(&Run) -> f64);
    let measures: [Measure; 3] = [
        ("Goodput, Mbit/s", Run::goodput_mbps),
        ("Server memory, MiB", |run| run.server.peak_resident_mib),
        ("Jain index", Run::jain_index),
    ];
    let mut report = Report::new(options, Link::Wire);
    for (index, runs) in runs.iter().enumerate() {
        let (stack, count) = (stacks[index / COUNTS.len()], COUNTS[index % COUNTS.len()]);
        let [goodput, memory, jain] = measures.map(|(_, value)| Spread::of(runs, value));
        report.lines.push(format!(
            "{stack:<6} {count:>4}: {goodput:.0} Mbit/s, {memory:.0} MiB, Jain index {jain}"
        ));
        report.json["results"][stack][count.to_string()] = json!({ "goodput_mbps": goodput, "memory_mib": memory, "jain_index": jain, "runs": runs });
    }
    for (title, value) in measures {
        let line = |(stack, by_count): (&&str, &[Vec<Run>])| {
            (
                stack.to_string(),
                by_count.iter().map(|runs| Spread::of(runs, value).median).collect(),
            )
        };
        let (settings, series) = (
            COUNTS.map(|count| count.to_string()).into(),
            stacks.iter().zip(runs.chunks(COUNTS.len())).map(line).collect(),
        );
        report.charts.push(Chart {
            title: title.into(),
            shape: Shape::Lines { axis: "connections", settings, series, logarithmic: false },
        });
    }
    Ok(report)
}
