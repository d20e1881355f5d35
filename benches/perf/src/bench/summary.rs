//! What a benchmark returns.

use serde_json::{Value, json};

use super::{chart::Chart, options::Options};
pub(super) use crate::spread::Spread;
use crate::testbed::Link;

/// A benchmark's result, for people and for programs.
#[derive(Default)]
pub(super) struct Report {
    pub(super) lines: Vec<String>,
    pub(super) json: Value,
    /// Only `bench report` draws these.
    pub(super) charts: Vec<Chart>,
}

impl Report {
    pub(super) fn new(options: &Options, link: Link) -> Self {
        Self { json: json!({ "link": options.hosts.describe(link) }), ..Self::default() }
    }

    /// A report of one line, which says why there are no results.
    pub(super) fn without_results(kind: &str, reason: &str) -> Self {
        let lines = vec![format!("{kind}: {reason}")];
        Self { lines, json: json!({ kind: reason }), charts: Vec::new() }
    }

    pub(super) fn add_ratio(&mut self, name: &str, ratio: Spread) {
        self.json["ratios"][name] = json!(ratio.median);
        self.json["ranges"][name] = json!([ratio.min, ratio.max]);
    }
}

/// Three significant digits, or all of a whole number.
pub(super) fn number(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(0.01).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}
