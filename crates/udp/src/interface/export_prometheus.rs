//! The counters in a registry of `prometheus-client`.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
    registry::Registry,
};

use qxdp_engine::Metric;

use super::{Interface, InterfaceState, samples::Sample};

impl Interface {
    /// Puts each field of [`Stats`](crate::Stats) in `registry`, with the prefix `qxdp_`. Each
    /// worker's counters have the prefix `qxdp_worker_`, and each queue's `qxdp_queue_`.
    ///
    /// They are read at each scrape, and vanish once the interface has closed: the registry does
    /// not keep it open. Give a second interface a sub-registry with a prefix of its own.
    pub fn register_metrics(&self, registry: &mut Registry) {
        let collector = StatsCollector(Arc::downgrade(&self.state));
        registry.sub_registry_with_prefix("qxdp").register_collector(Box::new(collector));
    }
}

#[derive(Debug)]
struct StatsCollector(Weak<InterfaceState>);

impl Collector for StatsCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let samples = self.0.upgrade().map(|state| state.samples()).unwrap_or_default();
        for family in samples.chunk_by(|one, next| one.name() == next.name()) {
            let name = family[0].name();
            let Metric { help, is_gauge, .. } = family[0].metric;
            let kind = if is_gauge { MetricType::Gauge } else { MetricType::Counter };
            let mut encoder = encoder.encode_descriptor(&name, help, None, kind)?;
            for Sample { labels, metric, .. } in family {
                if is_gauge {
                    encoder.encode_gauge(&(metric.value as i64))?;
                } else if labels.is_empty() {
                    encoder.encode_counter::<NoLabelSet, _, u64>(&metric.value, None)?;
                } else {
                    let mut encoder = encoder.encode_family(labels)?;
                    encoder.encode_counter::<NoLabelSet, _, u64>(&metric.value, None)?;
                }
            }
        }
        Ok(())
    }
}
