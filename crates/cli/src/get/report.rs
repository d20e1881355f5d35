//! The timings of `qxdp get`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use quinn_xdp::{Datapath, Interface};
use serde_json::{Map, json};

#[derive(Default)]
pub(super) struct Report {
    pub(super) bytes: u64,
    pub(super) connects: Vec<Duration>,
    /// From each request to its response's headers.
    pub(super) first_bytes: Vec<Duration>,
    /// From each request to its last byte.
    pub(super) runs: Vec<Duration>,
}

impl Report {
    pub(super) fn print(&self, as_json: bool, nic: &Interface) -> Result<()> {
        let seconds = self.runs.iter().sum::<Duration>().as_secs_f64();
        let goodput = self.bytes as f64 * 8.0 / 1e6 / seconds.max(1e-9);
        let [connect, first_byte, download] =
            [&self.connects, &self.first_bytes, &self.runs].map(|times| Spread::of(times));
        let stats = nic.stats();
        if as_json {
            let counters: Map<_, _> =
                stats.metrics().map(|metric| (metric.name.into(), metric.value.into())).collect();
            let report = json!({
                "bytes": self.bytes,
                "seconds": seconds,
                "goodput_mbps": goodput,
                "connect_ms": connect.mean,
                "connect_deviation_ms": connect.deviation,
                "first_byte_ms": first_byte.mean,
                "first_byte_deviation_ms": first_byte.deviation,
                "download_ms": download.mean,
                "download_deviation_ms": download.deviation,
                "runs_ms": self.runs.iter().map(milliseconds).collect::<Vec<_>>(),
                "connections": self.connects.len(),
                "datapath": nic.datapath().to_string(),
                "wait": nic.wait().to_string(),
                "xdp_share": stats.xdp_share(),
                "counters": counters,
            });
            return Ok(writeln!(io::stdout(), "{report}")?);
        }

        let share = match nic.datapath() {
            Datapath::Kernel => String::new(),
            _ => format!("; {:.2}% of packets took AF_XDP", 100.0 * stats.xdp_share()),
        };
        tracing::info!("{} bytes in {seconds:.3} s, {goodput:.1} Mbit/s{share}", self.bytes);
        if self.runs.len() > 1 {
            for (name, Spread { mean, deviation, count }) in
                [("connect", connect), ("first byte", first_byte), ("download", download)]
            {
                if count > 1 {
                    writeln!(
                        io::stdout(),
                        "{name:<10}  mean {mean:.3} ms, deviation {deviation:.3} ms, over {count}"
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// The mean and the sample standard deviation, in milliseconds.
struct Spread {
    mean: f64,
    deviation: f64,
    count: usize,
}

impl Spread {
    fn of(times: &[Duration]) -> Self {
        let count = times.len();
        let mean = times.iter().map(milliseconds).sum::<f64>() / count.max(1) as f64;
        let squares: f64 = times.iter().map(|time| (milliseconds(time) - mean).powi(2)).sum();
        Self { mean, deviation: (squares / (count.max(2) - 1) as f64).sqrt(), count }
    }
}

fn milliseconds(time: &Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deviation_is_the_samples() {
        let spread = Spread::of(&[1000, 3000, 5000].map(Duration::from_millis));
        assert_eq!((spread.mean, spread.deviation), (3000.0, 2000.0));
        assert_eq!(Spread::of(&[Duration::from_secs(1)]).deviation, 0.0);
    }
}
