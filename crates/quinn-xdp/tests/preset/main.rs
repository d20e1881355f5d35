//! The preset and its congestion controller, on real quinn-proto connections in simulated time.

mod alone;
mod local;
mod neighbours;
mod seeded;
mod simulation;

use std::{sync::Arc, time::Duration};

use quinn::{TransportConfig, congestion::CubicConfig};
use quinn_xdp::transport_preset;
use qxdp_lab::{Path, PathCounts, Queue};

/// More than any test sends.
const ENDLESS: usize = usize::MAX / 2;
/// The share of a link's rate that is left for data, after the headers of IP, UDP and QUIC.
const PAYLOAD_SHARE: f64 = 0.957;

/// The preset as it works with a quinn client, and with one that ignores its ACK frequency.
const PRESETS: [fn() -> TransportConfig; 2] = [transport_preset, with_usual_acks];

fn with_usual_acks() -> TransportConfig {
    let mut transport = transport_preset();
    transport.ack_frequency_config(None);
    transport
}

fn with_cubic(mut transport: TransportConfig) -> TransportConfig {
    transport.congestion_controller_factory(Arc::new(CubicConfig::default()));
    transport
}

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A drop-tail path, by its Mbit/s and its times in milliseconds.
fn path(rate: f64, round_trip: u64, queue: u64) -> Path {
    Path::new(rate, ms(round_trip), ms(queue))
}

fn codel(rate: f64, round_trip: u64) -> Path {
    Path { queue: Queue::CoDel, ..path(rate, round_trip, 0) }
}

fn policer(rate: f64, round_trip: u64) -> Path {
    Path { queue: Queue::Policer(64_000), ..path(rate, round_trip, 0) }
}

/// The share of the path's rate that a goodput in Mbit/s takes.
fn utilisation(goodput: f64, path: Path) -> f64 {
    goodput * 1e6 / (PAYLOAD_SHARE * path.bits_per_second)
}

fn dropped_share(counts: PathCounts) -> f64 {
    counts.queue_drops as f64 / counts.sent as f64
}
