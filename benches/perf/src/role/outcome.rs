//! What a client or a generator reports.

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::usage::Usage;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Outcome {
    /// The body bytes that each connection received.
    pub(crate) bytes: Vec<u64>,
    pub(crate) requests: u64,
    /// Connections that never opened, or broke. An older build does not count them.
    #[serde(default)]
    pub(crate) failed: u64,
    pub(crate) latency: Latency,
    pub(crate) usage: Usage,
    /// Only from the generator.
    pub(crate) traffic: Option<Traffic>,
}

impl Outcome {
    /// Not a number if nothing was answered, since the histogram's zero would win any comparison.
    pub(crate) fn latency(&self, figure: fn(&Latency) -> f64) -> f64 {
        if self.requests == 0 { f64::NAN } else { figure(&self.latency) }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Latency {
    pub(crate) mean_us: f64,
    pub(crate) deviation_us: f64,
    pub(crate) p25_us: f64,
    pub(crate) p50_us: f64,
    pub(crate) p75_us: f64,
    pub(crate) p90_us: f64,
    pub(crate) p99_us: f64,
    pub(crate) p999_us: f64,
}

impl Latency {
    /// For nanoseconds, up to ten minutes.
    pub(super) fn histogram() -> Result<Histogram<u64>> {
        Ok(Histogram::new_with_max(600_000_000_000, 3)?)
    }

    pub(super) fn of(nanoseconds: &Histogram<u64>) -> Self {
        let [p25_us, p50_us, p75_us, p90_us, p99_us, p999_us] = [0.25, 0.5, 0.75, 0.9, 0.99, 0.999]
            .map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
        Self {
            mean_us: nanoseconds.mean() / 1e3,
            deviation_us: nanoseconds.stdev() / 1e3,
            p25_us,
            p50_us,
            p75_us,
            p90_us,
            p99_us,
            p999_us,
        }
    }
}

/// What became of the datagrams, and how well the generator kept its own schedule.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Traffic {
    pub(crate) sent: u64,
    pub(crate) lost: u64,
    /// Replies that came after a later one.
    pub(crate) reordered: u64,
    /// The rate achieved over the rate asked for, less 1.
    pub(crate) rate_error: Option<f64>,
    /// How far the gaps between packets were from their schedule.
    pub(crate) gap_error: Option<Latency>,
    /// The share of its time that a closed loop slept with its window full.
    pub(crate) waiting_share: Option<f64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_without_an_answer_has_no_latency() {
        let median = |nanoseconds: &[u64]| {
            let mut histogram = Latency::histogram().unwrap();
            nanoseconds.iter().for_each(|&each| histogram.saturating_record(each));
            let outcome = Outcome {
                bytes: Vec::new(),
                requests: histogram.len(),
                failed: 0,
                latency: Latency::of(&histogram),
                usage: Usage::default(),
                traffic: None,
            };
            outcome.latency(|latency| latency.p50_us)
        };
        assert_eq!(median(&[1000]), 1.0);
        assert!(median(&[]).is_nan());
    }
}
