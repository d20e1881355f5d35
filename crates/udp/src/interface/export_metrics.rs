//! The counters in a recorder of `metrics`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use super::{Interface, samples::Sample};

const MIN_PERIOD: Duration = Duration::from_millis(10);

impl Interface {
    /// Registers each field of [`Stats`](crate::Stats) with the current recorder, and returns a
    /// task to spawn on tokio, which updates them at this period of at least 10 ms.
    ///
    /// The names have the prefix `qxdp_`, the counters end in `_total`, and the label `interface`
    /// holds the interface's [name](Self::name). Each worker's counters have the prefix
    /// `qxdp_worker_`, and each queue's `qxdp_queue_`.
    ///
    /// The task does not keep the interface open, and
    /// ends within a period of its closing.
    pub fn export_metrics(&self, period: Duration) -> impl Future<Output = ()> + Send + use<> {
        let mut all = HashMap::new();
        let interface = self.name().to_owned();
        // A queue may be bound later, and its series are registered then.
        let mut update = move |samples: Vec<Sample>| {
            for sample in samples {
                let series = all.entry((sample.name(), sample.labels.clone()));
                series
                    .or_insert_with(|| Series::register(&sample, &interface))
                    .update(sample.metric.value);
            }
        };
        update(self.state.samples());
        let state = Arc::downgrade(&self.state);
        async move {
            while let Some(samples) = state.upgrade().map(|state| state.samples()) {
                update(samples);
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
    fn register(sample: &Sample, interface: &str) -> Self {
        let metric = sample.metric;
        let labels = [&[("interface", interface.to_owned())], &sample.labels[..]].concat();
        if metric.is_gauge {
            let name = format!("qxdp_{}", sample.name());
            describe_gauge!(name.clone(), metric.help);
            Self::Gauge(gauge!(name, &labels))
        } else {
            let name = format!("qxdp_{}_total", sample.name());
            describe_counter!(name.clone(), metric.help);
            Self::Counter(counter!(name, &labels), 0)
        }
    }

    fn update(&mut self, value: u64) {
        match self {
            Self::Counter(counter, before) => {
                // A queue that is bound again counts from 0.
                counter.increment(value.checked_sub(*before).unwrap_or(value));
                *before = value;
            }
            Self::Gauge(gauge) => gauge.set(value as f64),
        }
    }
}
