//! The counters in a recorder of `metrics`.

use std::time::Duration;

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use super::{Metric, metrics_of};
use crate::Generation;

const MIN_PERIOD: Duration = Duration::from_millis(10);

impl Generation {
    /// Registers each field of [`HandoverStats`](crate::HandoverStats) with the current recorder,
    /// and returns a task to spawn on tokio, which updates them at this period of at least 10 ms.
    ///
    /// The names have the prefix `qxdp_handover_`, and the counters end in `_total`. The task does
    /// not keep the generation, and ends within a period of its being dropped.
    pub fn export_metrics(&self, period: Duration) -> impl Future<Output = ()> + Send + use<> {
        let mut series = metrics_of(self.stats()).map(Series::register);
        let generation = self.downgrade();
        async move {
            while let Some(stats) = generation.stats() {
                for (series, metric) in series.iter_mut().zip(metrics_of(stats)) {
                    match series {
                        Series::Counter(counter) => counter.absolute(metric.value),
                        Series::Gauge(gauge) => gauge.set(metric.value as f64),
                    }
                }
                tokio::time::sleep(period.max(MIN_PERIOD)).await;
            }
        }
    }
}

enum Series {
    Counter(Counter),
    Gauge(Gauge),
}

impl Series {
    fn register(metric: Metric) -> Self {
        if metric.is_gauge {
            let name = format!("qxdp_handover_{}", metric.name);
            describe_gauge!(name.clone(), metric.help);
            Self::Gauge(gauge!(name))
        } else {
            let name = format!("qxdp_handover_{}_total", metric.name);
            describe_counter!(name.clone(), metric.help);
            Self::Counter(counter!(name))
        }
    }
}
