//! Every value that the exporters publish.

use qxdp_engine::Metric;

use super::InterfaceState;

/// The present value of one time series.
pub(super) struct Sample {
    /// What stands between `qxdp_` and the metric's name.
    pub(super) scope: &'static str,
    pub(super) labels: Vec<(&'static str, String)>,
    pub(super) metric: Metric,
}

impl Sample {
    pub(super) fn name(&self) -> String {
        format!("{}{}", self.scope, self.metric.name)
    }
}

impl InterfaceState {
    /// The series of the interface, its workers and its queues. Those of one name are together.
    pub(super) fn samples(&self) -> Vec<Sample> {
        let totals = self.stats().metrics();
        let mut samples: Vec<_> =
            totals.map(|metric| Sample { scope: "", labels: Vec::new(), metric }).collect();
        let total_count = samples.len();

        for (worker, stats) in self.shards.stats_of_each().enumerate() {
            let labels = vec![("worker", worker.to_string())];
            let sample = |metric| Sample { scope: "worker_", labels: labels.clone(), metric };
            samples.extend(stats.worker_metrics().map(sample));
        }
        for stats in self.queue_stats() {
            let labels = vec![
                ("device", stats.device.clone()),
                ("queue", stats.queue.to_string()),
                ("worker", stats.worker.to_string()),
            ];
            let sample = |metric| Sample { scope: "queue_", labels: labels.clone(), metric };
            samples.extend(stats.metrics().map(sample));
        }
        samples[total_count..].sort_by_key(|sample| (sample.scope, sample.metric.name));
        samples
    }
}
