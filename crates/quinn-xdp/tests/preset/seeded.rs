//! Downloads over random paths. A failure names its path, which has its seed.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use quinn::TransportConfig;
use qxdp_lab::{Path, PathCounts, Queue};

use crate::{ENDLESS, PRESETS, dropped_share, ms, simulation::Simulation, utilisation, with_cubic};

/// Draws each order of magnitude equally often.
fn draw(random: &mut Rng, range: Range<f64>) -> f64 {
    range.start * (range.end / range.start).powf(random.f64())
}

/// The paths hold few packets, which keeps the test quick and is the harder case for a model.
fn random_path(seed: u64) -> Path {
    let random = &mut Rng::with_seed(seed);
    let round_trip = Duration::from_secs_f64(draw(random, 0.005..0.4));
    let packets = draw(random, 12.0..100.0);
    let rate = packets * 1500.0 * 8e-6 / round_trip.as_secs_f64();
    let queue = round_trip.mul_f64(draw(random, 0.5..20.0)).max(Duration::from_millis(10));
    let mut path = Path { seed, ..Path::new(rate, round_trip, queue) };
    match random.u8(..6) {
        0 => path.queue = Queue::CoDel,
        1 => path.queue = Queue::Policer(64_000),
        _ => {}
    }
    if random.u8(..3) == 0 {
        path.loss = draw(random, 0.0005..0.02);
    }
    if random.u8(..4) == 0 {
        path.jitter = round_trip.mul_f64(draw(random, 0.05..0.7));
    }
    if random.u8(..4) == 0 {
        path.reordering = 0.02;
        path.lateness = round_trip.mul_f64(draw(random, 0.03..0.5));
    }
    if random.u8(..6) == 0 {
        path.batching = round_trip.mul_f64(draw(random, 0.05..0.4));
    }
    path
}

/// The utilisation and the counts over 40 round trips of a download, after its first 20.
fn measure(path: Path, transport: TransportConfig) -> (f64, PathCounts) {
    let mut simulation = Simulation::new(path);
    simulation.has_ecn = path.seed.is_multiple_of(2);
    let flow = simulation.connect(transport, 1);
    simulation.finish(flow);
    simulation.supply(flow, ENDLESS);
    simulation.run_for(20 * longest_round_trip(path));
    simulation.reset_counts();
    let goodput = simulation.run_for(40 * longest_round_trip(path))[0];
    (utilisation(goodput, path), simulation.downstream())
}

fn longest_round_trip(path: Path) -> Duration {
    path.round_trip + 2 * path.jitter + path.batching
}

/// No rule tells every random loss from congestion, so a few paths are allowed to be misjudged.
fn check(seeds: Range<u64>) {
    let mut slower_than_cubic = Vec::new();
    let mut overshot = Vec::new();
    let mut total_used = 0.0;
    for seed in seeds.clone() {
        let path = random_path(seed);
        let preset = PRESETS[seed as usize / 2 % 2];
        let (used, counts) = measure(path, preset());
        total_used += used;
        assert!(used > 0.1, "{used} of {path:?}");
        // On a short path, one delayed ACK in the first round is a large part of the model.
        let longest_wait = 2 * longest_round_trip(path) + ms(10);
        assert!(counts.mean_wait() < longest_wait, "{counts:?} on {path:?}");
        if used < 0.8 && used < 0.9 * measure(path, with_cubic(preset())).0 {
            slower_than_cubic.push((used, path));
        }
        if dropped_share(counts) > 0.03 {
            overshot.push((counts, path));
        }
    }
    let count = seeds.count();
    let mean_used = total_used / count as f64;
    println!(
        "{mean_used:.3} used, {} slower, {} overshot",
        slower_than_cubic.len(),
        overshot.len()
    );
    assert!(mean_used > 0.93);
    assert!(slower_than_cubic.len() < count * 3 / 100, "{slower_than_cubic:?}");
    assert!(overshot.len() < count * 4 / 100, "{overshot:?}");
}

#[test]
fn a_thousand_random_paths_are_filled_with_short_queues_and_few_drops() {
    check(0..1000);
}

#[test]
fn so_are_a_thousand_more() {
    check(1000..2000);
}
