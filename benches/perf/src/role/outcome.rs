//! What a client or a generator reports.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::usage::Usage;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Outcome {
    /// The body bytes that each connection received.
    pub(crate) bytes: Vec<u64>,
    /// The requests or datagrams that were answered.
    pub(crate) requests: u64,
    /// Connections that never opened, or broke.
    pub(crate) failed: u64,
    pub(super) latency: Latency,
    pub(crate) usage: Usage,
    /// Only the roles that do not use QUIC report this.
    pub(crate) traffic: Option<Traffic>,
}

impl Outcome {
    pub(crate) fn total_bytes(&self) -> f64 {
        self.bytes.iter().sum::<u64>() as f64
    }

    pub(crate) fn goodput_mbps(&self) -> f64 {
        self.total_bytes() * 8.0 / 1e6 / self.usage.seconds
    }

    pub(crate) fn lost(&self) -> u64 {
        self.traffic.as_ref().map_or(0, |traffic| traffic.lost)
    }

    /// If nothing was answered, the figures are not numbers, since zeros would win any comparison.
    pub(crate) fn latency(&self) -> Latency {
        if self.requests == 0 {
            Latency::new(f64::NAN, f64::NAN, |_| f64::NAN)
        } else {
            self.latency
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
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
    /// A histogram for nanoseconds, up to ten minutes.
    pub(super) fn histogram() -> Histogram<u64> {
        Histogram::new_with_max(600_000_000_000, 3).expect("the bounds are valid")
    }

    pub(super) fn of(nanoseconds: &Histogram<u64>) -> Self {
        let quantile_us = |quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
        Self::new(nanoseconds.mean() / 1e3, nanoseconds.stdev() / 1e3, quantile_us)
    }

    fn new(mean_us: f64, deviation_us: f64, quantile_us: impl Fn(f64) -> f64) -> Self {
        Self {
            mean_us,
            deviation_us,
            p25_us: quantile_us(0.25),
            p50_us: quantile_us(0.5),
            p75_us: quantile_us(0.75),
            p90_us: quantile_us(0.9),
            p99_us: quantile_us(0.99),
            p999_us: quantile_us(0.999),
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
            let mut histogram = Latency::histogram();
            for &value in nanoseconds {
                histogram.saturating_record(value);
            }
            let latency = Latency::of(&histogram);
            Outcome { requests: histogram.len(), latency, ..Outcome::default() }.latency().p50_us
        };
        assert_eq!(median(&[1000]), 1.0);
        assert!(median(&[]).is_nan());
    }
}
