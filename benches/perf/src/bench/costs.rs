//! The results of benchmarks that compare servers by their CPU time for the same work.

use serde::Serialize;
use serde_json::json;

use super::summary::{Report, Spread, number};
use crate::{counters::Shares, table::Table};

/// What one run cost a server.
#[derive(Serialize)]
pub(super) struct Cost {
    /// The CPU time of its process and its NAPI threads, in the benchmark's unit.
    pub(super) cpu: f64,
    /// The same time, over the length of the run.
    pub(super) core_share: f64,
    /// How fast the work went.
    pub(super) rate: f64,
    pub(super) shares: Option<Shares>,
}

/// Collects the results of several cases in a report, and in a table that ends the report.
pub(super) struct Costs {
    report: Report,
    table: Table,
}

impl Costs {
    /// The units are those of [`Cost::cpu`] and [`Cost::rate`].
    pub(super) fn new(mut report: Report, cpu_unit: &str, rate_unit: &str) -> Self {
        report.json["unit"] = json!(cpu_unit);
        report.json["rate_unit"] = json!(rate_unit);
        let header =
            ["Work", "Server", cpu_unit, "Ratio", rate_unit, "Cores", "By AF_XDP", "By trains"];
        Self { report, table: Table::new(&header) }
    }

    /// Adds the rounds of each server in one case, whose names in JSON start with `prefix`.
    ///
    /// A ratio is above 1 if the first server needs less. Returns those of the other servers.
    pub(super) fn add(
        &mut self,
        title: &str,
        prefix: &str,
        servers: &[&str],
        runs: &[Vec<Cost>],
    ) -> Vec<Spread> {
        let mut ratios = Vec::new();
        for (index, (server, rounds)) in servers.iter().zip(runs).enumerate() {
            let name = format!("{prefix}{server}");
            let value = Spread::of(rounds, |cost| cost.cpu);
            let rate = Spread::of(rounds, |cost| cost.rate);
            let core_share = Spread::of(rounds, |cost| cost.core_share);
            let shares = Shares::median(rounds.iter().map(|cost| cost.shares));
            self.report.json["results"][&name] = json!({
                "value": value,
                "rate": rate,
                "core_share": core_share,
                "shares": shares,
                "runs": rounds,
            });

            let ratio = (index > 0).then(|| Spread::of_ratios(rounds, &runs[0], |cost| cost.cpu));
            if let Some(ratio) = ratio {
                self.report.add_ratio(&name, ratio);
                ratios.push(ratio);
            }
            let cells = [
                if index == 0 { title.into() } else { String::new() },
                format!("`{server}`"),
                number(value.median),
                ratio.map(|ratio| ratio.to_string()).unwrap_or_default(),
                number(rate.median),
                format!("{:.0}%", 100.0 * core_share.median),
            ];
            self.table.add(cells.into_iter().chain(Shares::cells(shares)));
        }
        ratios
    }

    pub(super) fn finish(mut self) -> Report {
        self.report.lines.push(self.table.to_string());
        self.report
    }
}
