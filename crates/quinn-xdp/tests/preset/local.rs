//! Downloads on a local network, where the round trip is shorter than a timer's tick.

use std::time::Duration;

use quinn::TransportConfig;
use quinn_xdp::{JumboPreset, transport_preset};
use qxdp_lab::Path;

use crate::{simulation::Simulation, with_cubic};

const LOCAL: Path = Path::new(10e3, Duration::from_micros(100), Duration::from_millis(1));

fn download(transport: TransportConfig, len: usize) -> (Duration, Simulation) {
    let mut simulation = Simulation::new(LOCAL);
    let flow = simulation.connect(transport, len);
    (simulation.finish(flow), simulation)
}

/// A probe of the MTU draws an ACK at once, which would hide a wait while the probing lasts.
fn after_probing(mut transport: TransportConfig) -> TransportConfig {
    transport.initial_mtu(1452).mtu_discovery_config(None);
    transport
}

#[test]
fn a_short_download_never_waits_for_a_delayed_ack() {
    for len in [20 << 10, 64 << 10, 256 << 10] {
        let (time, preset) = download(after_probing(transport_preset()), len);
        let (default_time, _) = download(after_probing(TransportConfig::default()), len);
        assert_eq!(preset.timer_waits, 0);
        assert!(time <= default_time, "{time:?} against {default_time:?}");
        assert!(download(after_probing(with_cubic(transport_preset())), len).1.timer_waits > 0);
    }
}

#[test]
fn a_long_download_needs_few_acks() {
    let (_, simulation) = download(transport_preset(), 4 << 20);
    let acks = simulation.upstream().sent;
    let data = simulation.downstream().sent;
    assert!(acks * 25 < data, "{acks} for {data}");
}

#[test]
fn a_long_download_fills_the_link_at_either_mtu() {
    const LEN: usize = 128 << 20;
    for (mtu, payload_share) in [(1500, 0.957), (9000, 0.993)] {
        let (time, _) = download(JumboPreset::new(mtu).transport(), LEN);
        let used = 8.0 * LEN as f64 / time.as_secs_f64() / (payload_share * LOCAL.bits_per_second);
        assert!(used > 0.97, "{used} at an MTU of {mtu}");
    }
}
