//! The counts and their ratios, for people and for programs.

use serde_json::{Value, json};

use super::cases::{Case, Contestant, name};

/// The ratios that go by the baseline's name alone. The others are called `CASE/CONTESTANT`.
const HEADLINES: [(Case, Contestant); 3] = [
    (Case::File, Contestant::Kernel),
    (Case::File, Contestant::Gtlsserver),
    (Case::Memory, Contestant::KernelPlain),
];

/// A case's lines must be added in the order of its contestants.
pub(super) struct Report {
    pub(super) json: Value,
}

impl Report {
    pub(super) fn new(guest_kernel: &str) -> Self {
        Self { json: json!({ "name": "cost", "guest_kernel": guest_kernel, "ratios": {} }) }
    }

    /// Takes each round's instructions for a unit of work, and returns a line that describes them.
    pub(super) fn add(&mut self, case: Case, contestant: Contestant, runs: &[f64]) -> String {
        let [median, min, max] = spread(runs.to_vec());
        let (case_name, who, unit) = (name(case), name(contestant), case.unit());
        let results = &mut self.json["results"][&case_name];
        results[&who] = json!({
            "unit": format!("instructions/{unit}"),
            "value": { "median": median, "min": min, "max": max },
            "runs": runs,
        });

        let mut line = format!("{case_name:<11} {who:<12} {median:>7.0} instructions/{unit}");
        if runs.len() > 1 {
            line += &format!(" ({min:.0}-{max:.0})");
        }
        let first = name(case.contestants()[0]);
        let ours = results.get(&first).and_then(|ours| ours["value"]["median"].as_f64());
        if let Some(ours) = ours.filter(|_| who != first) {
            let is_headline = HEADLINES.contains(&(case, contestant));
            let key = if is_headline { who } else { format!("{case_name}/{who}") };
            self.json["ratios"][key] = json!(median / ours);
            line += &format!("; {first} is {:.2} times as good", median / ours);
        }
        line
    }

    /// Adds the medians of what each round measured beside its instructions.
    pub(super) fn add_figures(
        &mut self,
        case: Case,
        contestant: Contestant,
        rounds: &[&[(&str, f64)]],
    ) -> String {
        let describe = |(index, &(figure, _)): (usize, &(&str, f64))| {
            let [median, min, max] = spread(rounds.iter().map(|round| round[index].1).collect());
            self.json["results"][name(case)][name(contestant)][figure] =
                json!({ "median": median, "min": min, "max": max });
            format!("\n    {figure}: {median:.2} ({min:.2}-{max:.2})")
        };
        rounds[0].iter().enumerate().map(describe).collect()
    }
}

/// The median, the least and the greatest.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[last / 2].midpoint(values[last.div_ceil(2)]), values[0], values[last]]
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
