//! One download on a path of its own.

use std::{sync::Arc, time::Duration};

use quinn::TransportConfig;
use quinn_xdp::{BbrConfig, transport_preset};
use qxdp_lab::{Path, PathCounts};

use crate::{
    ENDLESS, PRESETS, codel, dropped_share, ms, path, policer, simulation::Simulation, utilisation,
    with_cubic, with_usual_acks,
};

/// The utilisation over the first eight seconds of a download, and the path's counts.
fn download(path: Path, transport: TransportConfig) -> (f64, PathCounts) {
    let mut simulation = Simulation::new(path);
    simulation.connect(transport, ENDLESS);
    let goodput = simulation.run_for(ms(8000))[0];
    (utilisation(goodput, path), simulation.downstream())
}

fn time_for(len: usize, path: Path, transport: TransportConfig) -> Duration {
    let mut simulation = Simulation::new(path);
    let flow = simulation.connect(transport, len);
    simulation.finish(flow)
}

#[test]
fn random_loss_and_reordering_do_not_slow_a_download() {
    let wifi = path(30.0, 40, 100);
    for path in [
        Path { loss: 0.001, ..wifi },
        Path { loss: 0.01, ..wifi },
        Path { loss: 0.01, jitter: ms(15), ..wifi },
        Path { loss: 0.005, batching: ms(8), ..wifi },
        Path { loss: 0.01, ..codel(20.0, 40) },
        Path { reordering: 0.02, lateness: ms(3), ..path(30.0, 40, 40) },
        Path { reordering: 0.02, lateness: ms(20), ..path(30.0, 40, 40) },
    ] {
        for preset in PRESETS {
            let (used, _) = download(path, preset());
            assert!(used > 0.88, "{used} of {path:?}");
        }
    }
}

#[test]
fn the_controller_alone_copes_with_quinns_own_detection_of_losses() {
    let path = Path { reordering: 0.02, lateness: ms(3), ..path(30.0, 40, 40) };
    let mut transport = TransportConfig::default();
    transport.congestion_controller_factory(Arc::new(BbrConfig::default()));
    let (used, _) = download(path, transport);
    assert!(used > 0.88, "{used}");
}

#[test]
fn a_packet_that_is_a_little_late_is_not_sent_again() {
    let path = Path { reordering: 0.02, lateness: ms(3), ..path(30.0, 40, 200) };
    let mut simulation = Simulation::new(path);
    let flow = simulation.connect(with_usual_acks(), 4 << 20);
    simulation.finish(flow);
    assert_eq!(simulation.lost_share(flow), 0.0);
}

#[test]
fn a_long_buffer_stays_nearly_empty() {
    for preset in PRESETS {
        let (used, counts) = download(path(20.0, 40, 1000), preset());
        assert!(used > 0.95 && counts.mean_wait() < ms(25), "{used} {counts:?}");
    }
}

#[test]
fn under_three_in_a_hundred_packets_are_lost_to_overshoot() {
    for path in [path(20.0, 40, 40), path(20.0, 40, 10), codel(20.0, 40), policer(10.0, 40)] {
        for preset in PRESETS {
            let (used, counts) = download(path, preset());
            assert!(used > 0.88 && dropped_share(counts) < 0.03, "{used} {counts:?} {path:?}");
        }
    }
}

#[test]
fn ends_that_wait_for_a_core_do_about_as_well_as_with_cubic() {
    let local = Path::new(500.0, Duration::from_micros(200), ms(20));
    for (path, time) in [(local, 1000), (path(100.0, 10, 10), 3000), (path(20.0, 40, 1000), 8000)] {
        for stall in [10, 30] {
            let goodput = |transport| {
                let mut simulation = Simulation::new(path);
                simulation.stall = ms(stall);
                simulation.connect(transport, ENDLESS);
                simulation.run_for(ms(time))[0]
            };
            let ours = goodput(transport_preset());
            let cubic = goodput(with_cubic(transport_preset()));
            assert!(ours > 0.9 * cubic, "{ours} against {cubic} with {stall} ms on {path:?}");
        }
    }
}

#[test]
fn jitter_is_not_taken_for_a_queue() {
    let total = |transport: fn() -> TransportConfig| -> Duration {
        let jittery = |seed| Path { jitter: ms(30), seed, ..path(30.0, 40, 40) };
        (0..6).map(|seed| time_for(8 << 20, jittery(seed), transport())).sum()
    };
    let ours = total(with_usual_acks);
    let cubic = total(TransportConfig::default);
    assert!(ours <= cubic, "{ours:?} against {cubic:?}");
}

#[test]
fn a_short_download_takes_no_longer_than_by_default() {
    for path in [path(20.0, 40, 1000), path(100.0, 50, 50), path(100.0, 300, 300)] {
        for len in [20 << 10, 256 << 10, 1 << 20] {
            let default = time_for(len, path, TransportConfig::default());
            let ours = time_for(len, path, with_usual_acks());
            assert!(ours <= default, "{len} bytes: {ours:?} against {default:?} on {path:?}");
        }
    }
}

#[test]
fn ecn_marks_keep_the_queue_as_short_as_cubic_does() {
    let run = |transport| {
        let mut simulation = Simulation::new(codel(10.0, 100));
        simulation.has_ecn = true;
        simulation.connect(transport, ENDLESS);
        simulation.run_for(ms(20_000));
        simulation.downstream()
    };
    let ours = run(transport_preset());
    let cubic = run(with_cubic(transport_preset()));
    assert!(ours.marks > 0 && ours.queue_drops == 0, "{ours:?}");
    assert!(
        ours.mean_wait() < ms(10) && ours.mean_wait() <= cubic.mean_wait(),
        "{ours:?} {cubic:?}"
    );
}

#[test]
fn a_change_of_path_is_followed_within_seconds() {
    let outage = Path { loss: 1.0, ..path(20.0, 40, 100) };
    for [before, meanwhile, after] in [
        [path(5.0, 40, 200), path(30.0, 40, 200), path(30.0, 40, 200)],
        [path(5.0, 40, 10), path(30.0, 40, 10), path(30.0, 40, 10)],
        [path(30.0, 40, 1000), path(5.0, 40, 1000), path(5.0, 40, 1000)],
        [path(20.0, 20, 500), path(20.0, 120, 500), path(20.0, 120, 500)],
        [path(20.0, 40, 100), outage, path(20.0, 40, 100)],
    ] {
        let mut simulation = Simulation::new(before);
        simulation.connect(with_usual_acks(), ENDLESS);
        for path in [meanwhile, after] {
            simulation.run_for(ms(2000));
            simulation.change_path(path);
        }
        simulation.run_for(ms(2000));
        simulation.reset_counts();
        let used = utilisation(simulation.run_for(ms(4000))[0], after);
        let wait = simulation.downstream().mean_wait();
        assert!(used > 0.88 && wait < after.round_trip, "{used} and {wait:?} on {after:?}");
    }
}

/// Like a video call, and like a player that fetches a segment every two seconds.
#[test]
fn a_sender_with_little_to_send_is_never_held_back() {
    for (len, gap) in [(1200, 20), (20_000, 33), (300_000, 2000)] {
        let slowest = |transport| {
            let mut simulation = Simulation::new(path(20.0, 40, 200));
            let flow = simulation.connect(transport, 1 << 20);
            simulation.finish(flow);
            let times = (0..12_000 / gap).map(|_| {
                simulation.supply(flow, len);
                let time = simulation.finish(flow);
                simulation.run_for(ms(gap).saturating_sub(time).max(ms(1)));
                time
            });
            times.max().unwrap()
        };
        let ours = slowest(with_usual_acks());
        let cubic = slowest(TransportConfig::default());
        assert!(ours <= cubic + ms(2), "{len} bytes: {ours:?} against {cubic:?}");
    }
}

/// A receiver gives up on a stream with a thousand gaps, which a large overshoot can leave.
#[test]
fn starting_on_a_long_fat_path_does_not_end_the_connection() {
    for queue in [100, 300] {
        let path = path(100.0, 300, queue);
        let time = time_for(40 << 20, path, with_usual_acks());
        assert!(time < ms(7500), "{time:?} on {path:?}");
    }
}
