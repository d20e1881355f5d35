//! The figures of `wan`: each case in full, and then the tables of `docs/performance.md`.

use qxdp_lab::Queue;
use serde_json::{Value, json};

use super::{
    contestant::Run,
    matrix::{Client, Length, SERVERS, Scenario, Selection},
};
use crate::bench::summary::{Report, Spread, number};

/// Indices in [`SERVERS`].
const OURS: usize = 0;
const CUBIC: usize = 1;
const BBR: usize = 2;

/// The share of overdue packets from which a case is called disturbed.
const MOST_OVERDUE_SHARE: f64 = 0.05;
/// The same for the share of its time that a server waits for a core.
const MOST_STARVED_SHARE: f64 = 0.2;

pub(super) struct Case {
    pub(super) scenario: &'static Scenario,
    pub(super) length: Length,
    pub(super) client: Client,
    /// For each server, a run for each round.
    pub(super) runs: Vec<Vec<Run>>,
}

impl Case {
    fn label(&self) -> String {
        format!("{}, {} file, to {}", self.scenario.name, self.length, self.client)
    }

    fn spread(&self, server: usize, figure: fn(&Run) -> f64) -> Spread {
        Spread::of(&self.runs[server], figure)
    }

    fn ratio_to(&self, server: usize) -> Spread {
        Spread::of_ratios(&self.runs[OURS], &self.runs[server], goodput)
    }

    /// The baseline against which we do worse.
    fn best(&self) -> usize {
        if self.ratio_to(BBR).median < self.ratio_to(CUBIC).median { BBR } else { CUBIC }
    }

    fn ratio_to_best(&self) -> Spread {
        self.ratio_to(self.best())
    }
}

pub(super) fn add_to(report: &mut Report, selection: &Selection, cases: &[Case]) {
    let time_limit = selection.time_limit();
    report.lines.push(format!(
        "A download is cut off after {time_limit:?}, and its goodput until then counts."
    ));
    report.json["time_limit_seconds"] = time_limit.as_secs().into();
    for scenario in selection.scenarios() {
        report.json["paths"][scenario.name] = describe(scenario, selection);
    }
    for case in cases {
        add_case(report, case);
    }
    for length in selection.lengths() {
        add_table(report, cases, length);
    }

    report.lines.push(String::new());
    add_lowest(report, "gtlsserver", cases, |case| case.ratio_to(CUBIC));
    // Beside another flow, a baseline can win by being a bad neighbour.
    let unshared = cases.iter().filter(|case| !case.scenario.is_shared);
    add_lowest(report, "best-unshared", unshared, Case::ratio_to_best);
    if let Some(ratio) = add_lowest(report, "best", cases, Case::ratio_to_best) {
        report.add_ratio("gtlsserver-best", ratio);
    }
}

/// Adds the lowest of the cases' ratios under `name`, if there is any case.
fn add_lowest<'a>(
    report: &mut Report,
    name: &str,
    cases: impl IntoIterator<Item = &'a Case>,
    ratio: fn(&Case) -> Spread,
) -> Option<Spread> {
    let worst = cases.into_iter().min_by(|a, b| ratio(a).median.total_cmp(&ratio(b).median))?;
    let lowest = ratio(worst);
    report.lines.push(format!("against {name}, the lowest ratio is {lowest}: {}", worst.label()));
    report.add_ratio(name, lowest);
    report.json["worst_cases"][name] = worst.label().into();
    Some(lowest)
}

fn describe(scenario: &Scenario, selection: &Selection) -> Value {
    let path = scenario.path;
    let mut json = json!({
        "rate_mbps": path.bits_per_second / 1e6,
        "round_trip_ms": path.round_trip.as_millis(),
        "loss": path.loss,
        "reordering": path.reordering,
        "lateness_ms": path.lateness.as_millis(),
        "jitter_ms": path.jitter.as_millis(),
        "shared": scenario.is_shared,
        "short_fetches": scenario.short_fetches,
        "long_file_bytes": selection.file_bytes(scenario, Length::Long),
    });
    match path.queue {
        Queue::DropTail(limit) => json["queue_ms"] = json!(limit.as_millis()),
        Queue::Policer(bucket) => json["bucket_bytes"] = json!(bucket),
        Queue::CoDel => json["codel"] = json!(true),
    }
    json
}

fn add_case(report: &mut Report, case: &Case) {
    let label = case.label();
    report.lines.push(format!("\n{label}"));
    for (server, (name, _)) in SERVERS.iter().enumerate() {
        let runs = &case.runs[server];
        let value = case.spread(server, goodput);
        let seconds = case.spread(server, seconds);
        let wait = case.spread(server, mean_wait_ms);
        let loss = case.spread(server, loss);
        let cpu = case.spread(server, |run| run.server_cpu_seconds);
        let share = case.scenario.is_shared.then(|| case.spread(server, share));

        let mut line = format!(
            "  {name:<20} {:.3} s, {value:.1} Mbit/s, {:.1} ms in the queue, {:.2}% lost, {:.3} CPU s",
            seconds.median,
            wait.median,
            100.0 * loss.median,
            cpu.median,
        );
        if let Some(share) = share {
            line += &format!(", a share of {share}");
        }
        let cut_off = runs.iter().filter(|run| run.cut_off).count();
        if cut_off > 0 {
            line += &format!("; {cut_off} of {} cut off", runs.len());
        }
        report.lines.push(line);
        for error in runs.iter().filter_map(|run| run.client_error.as_ref()) {
            report.lines.push(format!("    the client gave up: {error}"));
        }
        report.lines.extend(disturbance(runs));
        report.json["results"][&label][name] = json!({
            "value": value,
            "seconds": seconds,
            "mean_wait_ms": wait,
            "loss": loss,
            "queue_drops": case.spread(server, |run| run.queue_drops as f64),
            "server_cpu_seconds": cpu,
            "share": share,
            "runs": runs,
        });
    }

    let to_cubic = case.ratio_to(CUBIC);
    let to_best = case.ratio_to_best();
    report
        .lines
        .push(format!("  qxdp is {to_cubic} against Cubic, and {to_best} against the best"));
    report.add_ratio(&label, to_best);
    report.json["results"][&label]["best"] =
        json!({ "server": SERVERS[case.best()].0, "ratio": to_best });
}

/// A warning, if the machine was a limit besides the path.
fn disturbance(runs: &[Run]) -> Option<String> {
    let sum = |count: fn(&Run) -> u64| runs.iter().map(count).sum::<u64>();
    let drops = sum(|run| run.socket_drops);
    let overdue = sum(|run| run.overdue) as f64 / sum(|run| run.packets) as f64;
    let starved = Spread::of(runs, |run| run.server_starved).median;
    (drops > 0 || overdue > MOST_OVERDUE_SHARE || starved > MOST_STARVED_SHARE).then(|| {
        format!(
            "    a busy core dropped {drops} packets, delayed {:.0}%, and kept the server waiting \
             {:.0}% of the time",
            100.0 * overdue,
            100.0 * starved,
        )
    })
}

/// Adds a table with a row for each path. Its figures are those of the first client, and it has a
/// ratio for every client.
fn add_table(report: &mut Report, cases: &[Case], length: Length) {
    let cases: Vec<&Case> = cases.iter().filter(|case| case.length == length).collect();
    let rows: Vec<&[&Case]> = cases.chunk_by(|a, b| a.scenario.name == b.scenario.name).collect();
    let Some(first_row) = rows.first() else { return };
    let columns: &[Column] = match length {
        Length::Short => &[("Time, ms", |run| 1e3 * seconds(run)), LOSS_COLUMN],
        Length::Long => &[
            ("Goodput, Mbit/s", goodput),
            ("Wait, ms", mean_wait_ms),
            LOSS_COLUMN,
            ("Server CPU, s", |run| run.server_cpu_seconds),
        ],
    };

    report.lines.push(format!(
        "\nThe {length} file to {}, as qxdp / Cubic / BBRv2, and the ratios to the best:",
        first_row[0].client
    ));
    let titles = columns.iter().map(|(title, _)| title.to_string());
    let ratio_titles = first_row.iter().map(|case| format!("Ratio, {}", case.client));
    add_header(report, titles.chain(ratio_titles).collect());
    for row in &rows {
        let figures = columns.iter().map(|&(_, figure)| cell(row[0], figure));
        let ratios = row.iter().map(|case| case.ratio_to_best().to_string().replace('-', "–"));
        add_row(report, row[0].scenario, figures.chain(ratios).collect());
    }

    let shared: Vec<_> = rows.iter().filter(|row| row[0].scenario.is_shared).collect();
    if length == Length::Long && !shared.is_empty() {
        let titles = first_row.iter().map(|case| format!("Share in %, {}", case.client));
        add_header(report, titles.collect());
        for row in shared {
            let shares = row.iter().map(|case| cell(case, |run| 100.0 * share(run)));
            add_row(report, row[0].scenario, shares.collect());
        }
    }
}

/// Starts a table in Markdown, whose first column has the paths.
fn add_header(report: &mut Report, titles: Vec<String>) {
    report.lines.push(format!("\n| Path | {} |", titles.join(" | ")));
    report.lines.push(format!("|---|{}", "---|".repeat(titles.len())));
}

fn add_row(report: &mut Report, scenario: &Scenario, cells: Vec<String>) {
    report.lines.push(format!("| `{}` | {} |", scenario.name, cells.join(" | ")));
}

/// A title, and the figure under it.
type Column = (&'static str, fn(&Run) -> f64);

const LOSS_COLUMN: Column = ("Loss, %", |run| 100.0 * loss(run));

/// Each server's median of a figure.
fn cell(case: &Case, figure: fn(&Run) -> f64) -> String {
    let medians = [OURS, CUBIC, BBR].map(|server| case.spread(server, figure).median);
    medians
        .map(|median| if median < 1.0 { format!("{median:.2}") } else { number(median) })
        .join(" / ")
}

fn goodput(run: &Run) -> f64 {
    run.goodput_mbps
}

fn seconds(run: &Run) -> f64 {
    run.seconds
}

fn mean_wait_ms(run: &Run) -> f64 {
    run.mean_wait_ms
}

/// The share of the server's packets that the bottleneck dropped. Random loss is not its doing.
fn loss(run: &Run) -> f64 {
    run.queue_drops as f64 / run.packets as f64
}

fn share(run: &Run) -> f64 {
    run.share.unwrap_or(1.0)
}
