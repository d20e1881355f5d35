//! The counters of handovers in the caller's registry, in the way that the interface exports its own.

#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "prometheus-client")]
mod prometheus;

use crate::HandoverStats;

/// One field of [`HandoverStats`].
struct Metric {
    name: &'static str,
    help: &'static str,
    is_gauge: bool,
    value: u64,
}

fn metrics_of(stats: HandoverStats) -> [Metric; 5] {
    let gauge = |name, help, value| Metric { name, help, is_gauge: true, value };
    let counter = |name, help, value| Metric { name, help, is_gauge: false, value };
    [
        gauge(
            "generation",
            "The number in this process's connection IDs.",
            stats.generation.into(),
        ),
        gauge(
            "older_processes",
            "Older processes that still have connections.",
            stats.older_processes as u64,
        ),
        counter("forwarded", "Datagrams that were passed to older processes.", stats.forwarded),
        counter("dropped", "Datagrams that could not be passed to their owner.", stats.dropped),
        counter("failures", "New processes that were refused, failed or died.", stats.failures),
    ]
}
