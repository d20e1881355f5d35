//! How a benchmark's runs are summed up.

use serde::Serialize;
use serde_json::{Value, json};

use super::options::Options;
use crate::{chart::Chart, testbed::Link};

/// A benchmark's result, for people and for programs.
pub(super) struct Report {
    pub(super) lines: Vec<String>,
    pub(super) json: Value,
    pub(super) charts: Vec<Chart>,
}

impl Report {
    pub(super) fn new(options: &Options, link: Link) -> Self {
        Self {
            lines: Vec::new(),
            json: json!({ "link": options.hosts.describe(link) }),
            charts: Vec::new(),
        }
    }

    /// A report of one line, which stands in for results.
    pub(super) fn instead(kind: &str, reason: &str) -> Self {
        let lines = vec![format!("{kind}: {reason}")];
        Self { lines, json: json!({ kind: reason }), charts: Vec::new() }
    }

    pub(super) fn add_ratio(&mut self, name: &str, ratio: Spread) {
        self.json["ratios"][name] = json!(ratio.median);
        self.json["ranges"][name] = json!([ratio.min, ratio.max]);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Spread {
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
}

impl Spread {
    pub(super) fn of<T>(items: impl IntoIterator<Item = T>, value: impl FnMut(T) -> f64) -> Self {
        let mut values: Vec<f64> = items.into_iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }

    /// Each round's ratio, so that a slow moment touches both sides alike.
    pub(super) fn of_ratios<T>(above: &[T], below: &[T], value: impl Fn(&T) -> f64) -> Self {
        Self::of(above.iter().zip(below), |(above, below)| value(above) / value(below))
    }

    pub(super) fn bar(self, label: &str) -> (String, [f64; 3]) {
        (label.into(), [self.median, self.min, self.max])
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(f, "{:.digits$} ({:.digits$}-{:.digits$})", self.median, self.min, self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_the_rounds() {
        let spread =
            Spread::of_ratios(&[2.0, 30.0, 4.0, 8.0], &[1.0, 10.0, 4.0, 1.0], |&value| value);
        assert_eq!(spread, Spread { median: 2.5, min: 1.0, max: 8.0 });
    }
}
