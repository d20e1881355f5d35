//! What the preset gains and costs against quinn's defaults. All times are simulated.

mod simulation;

use std::{sync::Arc, time::Duration};

use quinn::{TransportConfig, congestion::CubicConfig};
use quinn_xdp::transport_preset;
use qxdp_lab::Path;

use simulation::{Outcome, simulate};

const LOCAL: Path = Path::new(10e3, Duration::from_micros(100), Duration::from_millis(1));
const DISTANT: Path = Path::new(10.0, Duration::from_millis(50), Duration::from_millis(50));

fn download(path: Path, transport: fn() -> TransportConfig, len: usize) -> Outcome {
    let outcome = simulate(path, &[transport], len, Duration::from_secs(60));
    assert_eq!(outcome.bytes, [len]);
    outcome
}

/// The preset with quinn's own controller, and the same initial window.
fn with_plain_cubic() -> TransportConfig {
    let mut transport = transport_preset();
    let mut cubic = CubicConfig::default();
    cubic.initial_window(14_720);
    transport.congestion_controller_factory(Arc::new(cubic));
    transport
}

/// A probe of the MTU draws an ACK at once, which would hide a wait while the probing lasts.
fn after_probing(mut transport: TransportConfig) -> TransportConfig {
    transport.initial_mtu(1452).mtu_discovery_config(None);
    transport
}

#[test]
fn a_short_local_download_never_waits_for_a_delayed_ack() {
    for len in [20 << 10, 64 << 10, 256 << 10] {
        let preset = download(LOCAL, || after_probing(transport_preset()), len);
        let default = download(LOCAL, || after_probing(TransportConfig::default()), len);
        assert_eq!(preset.timer_waits, 0);
        assert!(preset.time <= default.time, "{preset:?} against {default:?}");
        assert!(download(LOCAL, || after_probing(with_plain_cubic()), len).timer_waits > 0);
    }
}

#[test]
fn a_long_local_download_needs_few_acks() {
    let [acks, data] = download(LOCAL, transport_preset, 4 << 20).datagrams;
    assert!(acks * 25 < data, "{acks} for {data}");
}

#[test]
fn a_short_distant_download_takes_no_longer_than_by_default() {
    let path = Path { bits_per_second: 100e6, ..DISTANT };
    let [preset, default] = [transport_preset, TransportConfig::default]
        .map(|transport| download(path, transport, 256 << 10).time);
    assert!(preset <= default, "{preset:?} against {default:?}");
}

#[test]
fn slow_start_loses_fewer_packets_and_no_time() {
    let path = Path { bits_per_second: 100e6, ..DISTANT };
    let [preset, cubic] =
        [transport_preset, with_plain_cubic].map(|transport| download(path, transport, 16 << 20));
    assert!(3 * preset.queue_drops < 2 * cubic.queue_drops, "{preset:?} against {cubic:?}");
    assert!(preset.time < cubic.time.mul_f64(1.01), "{preset:?} against {cubic:?}");
}

#[test]
fn no_drop_from_a_visible_queue_is_excused() {
    // The window stays too small for slow start to ease off, so nothing else differs from Cubic.
    let path = Path { bits_per_second: 4e6, ..DISTANT };
    let [preset, cubic] =
        [transport_preset, with_plain_cubic].map(|transport| download(path, transport, 4 << 20));
    assert!(preset.queue_drops > 0);
    assert_eq!(preset, cubic);
}

#[test]
fn random_loss_costs_less_than_with_plain_cubic() {
    let path = Path { loss: 0.01, bits_per_second: 100e6, ..DISTANT };
    let [preset, cubic] = [transport_preset, with_plain_cubic]
        .map(|transport| download(path, transport, 8 << 20).time);
    assert!(preset.mul_f64(1.4) < cubic, "{preset:?} against {cubic:?}");
}

#[test]
fn plain_cubic_is_not_starved_behind_a_queue_too_short_to_see() {
    let path = Path::new(30.0, DISTANT.round_trip, Duration::from_millis(2));
    let rivals = [transport_preset, with_plain_cubic];
    let bytes = simulate(path, &rivals, usize::MAX, Duration::from_secs(10)).bytes;
    assert!(bytes[0] < 4 * bytes[1], "{bytes:?}");
}
