//! The counters in a recorder of `metrics`.

use std::{sync::Arc, time::Duration};

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};
use qxdp_engine::Metric;

use super::Interface;

const MIN_PERIOD: Duration = Duration::from_millis(10);

impl Interface {
    /// Registers each field of [`Stats`](crate::Stats) with the current recorder, and returns a
    /// task to spawn on tokio, which updates them at this period of at least 10 ms.
    ///
    /// The names have the prefix `qxdp_`, the counters end in `_total`, and the label `interface`
    /// holds the interface's [name](Self::name). The task does not keep the interface open, and
    /// ends within a period of its closing.
    pub fn export_metrics(&self, period: Duration) -> impl Future<Output = ()> + Send + use<> {
        let mut series: Vec<_> =
            self.stats().metrics().map(|metric| Series::register(metric, self.name())).collect();
        let state = Arc::downgrade(&self.state);
        async move {
            while let Some(stats) = state.upgrade().map(|state| state.stats()) {
                for (series, metric) in series.iter_mut().zip(stats.metrics()) {
                    series.update(metric.value);
                }
                tokio::time::sleep(period.max(MIN_PERIOD)).await;
            }
        }
    }
}

enum Series {
    /// With the value so far. It adds, so that an interface that is opened again counts on.
    Counter(Counter, u64),
    Gauge(Gauge),
}

impl Series {
    fn register(metric: Metric, interface: &str) -> Self {
        let labels = [("interface", interface.to_owned())];
        if metric.is_gauge {
            let name = format!("qxdp_{}", metric.name);
            describe_gauge!(name.clone(), metric.help);
            Self::Gauge(gauge!(name, &labels))
        } else {
            let name = format!("qxdp_{}_total", metric.name);
            describe_counter!(name.clone(), metric.help);
            Self::Counter(counter!(name, &labels), 0)
        }
    }

    fn update(&mut self, value: u64) {
        match self {
            Self::Counter(counter, before) => {
                counter.increment(value.saturating_sub(*before));
                *before = value.max(*before);
            }
            Self::Gauge(gauge) => gauge.set(value as f64),
        }
    }
}
