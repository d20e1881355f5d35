//! The counters in a registry of `prometheus-client`.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
    registry::Registry,
};

use super::metrics_of;
use crate::{Generation, handover::WeakGeneration};

impl Generation {
    /// Puts each field of [`HandoverStats`](crate::HandoverStats) in `registry`, with the prefix
    /// `qxdp_handover_`.
    ///
    /// They are read at each scrape, and vanish once the generation has been dropped: the registry
    /// does not keep it.
    pub fn register_metrics(&self, registry: &mut Registry) {
        let collector = StatsCollector(self.downgrade());
        registry.sub_registry_with_prefix("qxdp_handover").register_collector(Box::new(collector));
    }
}

#[derive(Debug)]
struct StatsCollector(WeakGeneration);

impl Collector for StatsCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for metric in self.0.stats().into_iter().flat_map(metrics_of) {
            let kind = if metric.is_gauge { MetricType::Gauge } else { MetricType::Counter };
            let mut encoder = encoder.encode_descriptor(metric.name, metric.help, None, kind)?;
            if metric.is_gauge {
                encoder.encode_gauge(&(metric.value as i64))?;
            } else {
                encoder.encode_counter::<NoLabelSet, _, u64>(&metric.value, None)?;
            }
        }
        Ok(())
    }
}
