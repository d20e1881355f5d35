//! The counts and their ratios, for people and for programs.

use serde_json::{Value, json};

use super::cases::{Case, Contestant, name};

/// The ratios that go by the baseline's name alone. The others are called `CASE/CONTESTANT`.
const HEADLINES: [(Case, Contestant); 3] = [
    (Case::File, Contestant::Kernel),
    (Case::File, Contestant::Gtlsserver),
    (Case::Memory, Contestant::KernelPlain),
];

/// A case's lines must be added with `xdp` first, since the others are compared with it.
pub(super) struct Report {
    pub(super) json: Value,
}

impl Report {
    pub(super) fn new(guest_kernel: &str) -> Self {
        Self { json: json!({ "name": "cost", "guest_kernel": guest_kernel, "ratios": {} }) }
    }

    /// Takes each round's instructions for a unit of work, and returns a line that describes them.
    pub(super) fn add(&mut self, case: Case, contestant: Contestant, runs: &[f64]) -> String {
        let mut sorted = runs.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        let (case_name, who, unit) = (name(case), name(contestant), case.unit());
        let results = &mut self.json["results"][&case_name];
        results[&who] = json!({
            "unit": format!("instructions/{unit}"),
            "value": { "median": median, "min": sorted[0], "max": sorted[last] },
            "runs": runs,
        });

        let mut line = format!("{case_name:<11} {who:<12} {median:>7.0} instructions/{unit}");
        if last > 0 {
            line += &format!(" ({:.0}-{:.0})", sorted[0], sorted[last]);
        }
        let ours = results.get("xdp").and_then(|ours| ours["value"]["median"].as_f64());
        if let Some(ours) = ours.filter(|_| contestant != Contestant::Xdp) {
            let is_headline = HEADLINES.contains(&(case, contestant));
            let key = if is_headline { who } else { format!("{case_name}/{who}") };
            self.json["ratios"][key] = json!(median / ours);
            line += &format!("; xdp is {:.2} times as good", median / ours);
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_above_one_when_xdp_needs_fewer_in_the_same_case() {
        let mut report = Report::new("7.3");
        report.add(Case::File, Contestant::Xdp, &[900.0, 100.0, 200.0]);
        report.add(Case::File, Contestant::Kernel, &[300.0]);
        report.add(Case::Memory, Contestant::KernelPlain, &[700.0]);
        report.add(Case::Udp, Contestant::Xdp, &[40.0]);
        report.add(Case::Udp, Contestant::Kernel, &[20.0]);
        assert_eq!(report.json["ratios"], json!({ "kernel": 1.5, "udp/kernel": 0.5 }));
    }
}
