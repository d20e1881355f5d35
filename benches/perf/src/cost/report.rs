//! The counts and their ratios, for people and for programs.

use serde_json::{Value, json};

use super::{
    cases::{Case, Contestant, name},
    trial::Count,
};
use crate::{counters::Shares, spread::Spread, table::Table};

/// The ratios that go by the baseline's name alone. The others are called `CASE/CONTESTANT`.
const HEADLINES: [(Case, Contestant); 3] = [
    (Case::File, Contestant::Kernel),
    (Case::File, Contestant::Gtlsserver),
    (Case::Memory, Contestant::KernelPlain),
];

/// A case's results must be added in the order of its contestants.
pub(crate) struct Report {
    pub(crate) json: Value,
    ratios: Vec<(String, Spread)>,
    table: Table,
    /// The latest case whose first contestant has run, and that contestant's counts.
    reference: Option<(Case, Vec<f64>)>,
}

impl Report {
    pub(super) fn new(guest_kernel: &str) -> Self {
        Self {
            json: json!({ "name": "cost", "guest_kernel": guest_kernel, "ratios": {} }),
            ratios: Vec::new(),
            table: Table::new(&[
                "Case",
                "Server",
                "Instructions",
                "Ratio",
                "By AF_XDP",
                "By trains",
            ]),
            reference: None,
        }
    }

    pub(crate) fn ratios(&self) -> &[(String, Spread)] {
        &self.ratios
    }

    pub(crate) fn table(&self) -> String {
        self.table.to_string()
    }

    /// Adds a contestant's rounds in one case, and returns lines that describe them.
    pub(super) fn add(&mut self, case: Case, contestant: Contestant, counts: &[Count]) -> String {
        let case_name = name(case);
        let contestant_name = name(contestant);
        let unit = format!("instructions/{}", case.unit());
        let runs: Vec<_> = counts.iter().map(Count::instructions_per_unit).collect();
        let value = Spread::of(&runs, |&run| run);
        let shares = Shares::median(counts.iter().map(|count| count.shares));
        let mut result = json!({ "unit": unit, "value": value, "shares": shares, "runs": runs });
        let mut lines =
            format!("{case_name:<11} {contestant_name:<12} {:>7.0} {unit}", value.median);
        if runs.len() > 1 {
            lines += &format!(" ({:.0}-{:.0})", value.min, value.max);
        }

        let first = case.contestants()[0];
        let mut ratio_cell = String::new();
        if contestant == first {
            self.reference = Some((case, runs));
        } else if let Some((_, ours)) = self.reference.as_ref().filter(|(other, _)| *other == case)
        {
            let ratio = Spread::of_ratios(&runs, ours, |&run| run);
            ratio_cell =
                if runs.len() > 1 { ratio.to_string() } else { format!("{:.2}", ratio.median) };
            lines += &format!("; {} is {ratio_cell} times as good", name(first));
            let key = if HEADLINES.contains(&(case, contestant)) {
                contestant_name.clone()
            } else {
                format!("{case_name}/{contestant_name}")
            };
            self.json["ratios"][&key] = json!(ratio.median);
            self.ratios.push((key, ratio));
        }
        let cells = [
            format!("`{case_name}`"),
            format!("`{contestant_name}`"),
            format!("{:.0} for each {}", value.median, case.unit()),
            ratio_cell,
        ];
        self.table.add(cells.into_iter().chain(Shares::cells(shares)));

        for (index, (figure, _)) in counts[0].figures.iter().enumerate() {
            let spread = Spread::of(counts, |count| count.figures[index].1);
            lines += &format!("\n    {figure}: {spread}");
            result[figure] = json!(spread);
        }
        self.json["results"][case_name][contestant_name] = result;
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_above_one_when_the_first_contestant_needs_fewer_in_the_same_case() {
        let mut report = Report::new("7.3");
        let mut add = |case, contestant, rounds: &[u64]| {
            let counts: Vec<_> = rounds.iter().map(|&round| Count::new(round, 1)).collect();
            report.add(case, contestant, &counts);
        };
        add(Case::File, Contestant::Xdp, &[900, 100, 200]);
        add(Case::File, Contestant::Kernel, &[300; 3]);
        add(Case::Memory, Contestant::KernelPlain, &[700]);
        add(Case::Udp, Contestant::XdpOnly, &[40]);
        add(Case::Udp, Contestant::Kernel, &[20]);
        assert_eq!(report.json["ratios"], json!({ "kernel": 1.5, "udp/kernel": 0.5 }));
    }
}
