//! The timings of `qxdp get`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use quinn_xdp::{Datapath, Interface};
use serde_json::{Map, Value, json};

#[derive(Default)]
pub(super) struct Report {
    pub(super) bytes: u64,
    pub(super) connects: Vec<Duration>,
    /// The time from each request to its response's headers.
    pub(super) first_bytes: Vec<Duration>,
    /// The time from each request to its last byte.
    pub(super) runs: Vec<Duration>,
}

impl Report {
    pub(super) fn print(&self, as_json: bool, nic: &Interface) -> Result<()> {
        if as_json {
            writeln!(io::stdout(), "{}", self.to_json(nic))?;
            return Ok(());
        }
        let share = match nic.datapath() {
            Datapath::Kernel => String::new(),
            _ => format!("; {:.2}% of packets took AF_XDP", 100.0 * nic.stats().xdp_share()),
        };
        let seconds = self.time().as_secs_f64();
        let goodput = goodput_mbps(self.bytes, self.time());
        tracing::info!("{} bytes in {seconds:.3} s, {goodput:.1} Mbit/s{share}", self.bytes);
        if self.runs.len() > 1 {
            print_spread("connect", &self.connects)?;
            print_spread("first byte", &self.first_bytes)?;
            print_spread("download", &self.runs)?;
        }
        Ok(())
    }

    fn to_json(&self, nic: &Interface) -> Value {
        let connect = Spread::of(&self.connects);
        let first_byte = Spread::of(&self.first_bytes);
        let download = Spread::of(&self.runs);
        let stats = nic.stats();
        let counters: Map<_, _> =
            stats.metrics().map(|metric| (metric.name.into(), metric.value.into())).collect();
        json!({
            "bytes": self.bytes,
            "seconds": self.time().as_secs_f64(),
            "goodput_mbps": goodput_mbps(self.bytes, self.time()),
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
        })
    }

    /// The time of all fetches, without handshakes.
    fn time(&self) -> Duration {
        self.runs.iter().sum()
    }
}

pub(super) fn goodput_mbps(bytes: u64, time: Duration) -> f64 {
    bytes as f64 * 8.0 / 1e6 / time.as_secs_f64().max(1e-9)
}

/// Prints nothing for a single time, which has no deviation.
fn print_spread(name: &str, times: &[Duration]) -> io::Result<()> {
    let count = times.len();
    if count < 2 {
        return Ok(());
    }
    let Spread { mean, deviation } = Spread::of(times);
    writeln!(
        io::stdout(),
        "{name:<10}  mean {mean:.3} ms, deviation {deviation:.3} ms, over {count}"
    )
}

/// The mean and the sample standard deviation, in milliseconds.
struct Spread {
    mean: f64,
    deviation: f64,
}

impl Spread {
    fn of(times: &[Duration]) -> Self {
        let count = times.len();
        let mean = times.iter().map(milliseconds).sum::<f64>() / count.max(1) as f64;
        let squares: f64 = times.iter().map(|time| (milliseconds(time) - mean).powi(2)).sum();
        let variance = squares / (count.max(2) - 1) as f64;
        Self { mean, deviation: variance.sqrt() }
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
