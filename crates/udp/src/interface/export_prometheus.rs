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

use super::{Interface, InterfaceState};

impl Interface {
    /// Puts each field of [`Stats`](crate::Stats) in `registry`, with the prefix `qxdp_`.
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
        for metric in self.0.upgrade().iter().flat_map(|state| state.stats().metrics()) {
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
