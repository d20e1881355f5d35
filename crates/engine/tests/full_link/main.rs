//! Bulk senders on a link that pushes back, beside a host whose qdisc obeys a byte queue limit.

mod byte_limit;
mod link;
mod nic;
mod worker;

use fastrand::Rng;
use qxdp_engine::{MICROSECOND, MILLISECOND, Nanos, SECOND};

use link::{Link, Outcome, Scenario};
use nic::Interrupts;
use worker::Load;

const MEGABIT: u64 = 1_000_000;
const SLOW: [u64; 5] = [3, 12, 40, 100, 300];
const FAST: [u64; 5] = [1000, 2500, 10_000, 25_000, 100_000];
/// Interrupt coalescing, in microseconds.
const DELAYS: [u64; 6] = [0, 20, 50, 125, 250, 1000];

/// Senders that could fill the wire twice over.
fn scenario(megabits: u64, random: &mut Rng) -> Scenario {
    let bits_per_second = megabits * MEGABIT;
    let packet_bytes = random.choice([1242, 1514, 1514, 9014]).unwrap();
    let packet_time = packet_bytes as u64 * 8 * SECOND / bits_per_second;
    let delay = random.choice(DELAYS).unwrap() * MICROSECOND;
    let delay = if megabits > 10_000 { delay.min(125 * MICROSECOND) } else { delay };
    let segments = random.choice([10, 10, 64]).unwrap();
    Scenario {
        bits_per_second,
        interrupts: Interrupts::After(delay),
        zero_copy: random.bool(),
        workers: random.choice([1, 1, 2, 4]).unwrap(),
        tx_ring: ring_for(bits_per_second, delay),
        load: Load {
            packet_bytes,
            segments,
            packet_cost: (packet_time / 2).min(MICROSECOND),
            turn_cost: packet_time.min(2 * MICROSECOND),
            window: usize::MAX,
        },
    }
}

/// The default ring, or a larger one where that could not keep the wire busy between interrupts.
fn ring_for(bits_per_second: u64, delay: Nanos) -> u32 {
    let bytes = bits_per_second / 8 * (2 * delay + 200 * MICROSECOND) / SECOND;
    ((bytes / 1200) as u32).next_power_of_two().max(256)
}

/// Measures once the start is over. Fast links run for less time, to keep the tests quick.
fn measure(scenario: Scenario, random: Rng) -> Outcome {
    let duration = (5000 * scenario.packet_time()).max(60 * MILLISECOND);
    let mut link = Link::new(scenario, (duration / 4).min(SECOND), random);
    link.run(duration / 4);
    link.run(duration)
}

/// Beside a kernel socket, a ping waits for about two interrupts and two packets of each queue.
/// Beside us it may also wait for one cycle of the queue limit.
#[track_caller]
fn assert_host_is_served(scenario: &Scenario, outcome: &Outcome) {
    let packets = scenario.workers as u64 * scenario.packet_time();
    let between_interrupts = match scenario.interrupts {
        Interrupts::After(delay) => delay + packets,
        Interrupts::ThreeQuarters => 8 * MILLISECOND + packets,
        Interrupts::Never => packets,
    };
    let usual = 3 * between_interrupts + 5 * MILLISECOND;
    assert!(outcome.median_ping <= usual, "{outcome:?} in {scenario:?}");
    assert!(outcome.slowest_ping <= 3 * usual, "{outcome:?} in {scenario:?}");
}

#[test]
fn a_slow_link_is_shared_and_kept_full_without_spinning() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let scenario = scenario(SLOW[seed as usize % SLOW.len()], &mut random);
        let outcome = measure(scenario, random);
        assert_host_is_served(&scenario, &outcome);
        assert!(outcome.utilisation > 0.97, "{outcome:?} in {scenario:?}");
        assert!(outcome.task_load < 0.06, "{outcome:?} in {scenario:?}");
    }
}

#[test]
fn a_fast_link_is_shared_and_kept_full() {
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let scenario = scenario(FAST[seed as usize % FAST.len()], &mut random);
        let outcome = measure(scenario, random);
        assert_host_is_served(&scenario, &outcome);
        assert!(outcome.utilisation > 0.98, "{outcome:?} in {scenario:?}");
    }
}

#[test]
fn a_sender_that_is_slower_than_the_link_is_not_held_back_by_late_interrupts() {
    for seed in 0..24 {
        let mut random = Rng::with_seed(seed);
        let mut scenario = scenario(10_000, &mut random);
        scenario.workers = 1;
        scenario.load.segments = 10;
        scenario.load.packet_cost = 2 * scenario.packet_time();
        let outcome = measure(scenario, random);
        assert_host_is_served(&scenario, &outcome);
        let core = 2.0 * outcome.utilisation / (1.0 - outcome.task_load);
        assert!(core > 0.99, "{core} of the core sends: {outcome:?} in {scenario:?}");
    }
}

#[test]
fn a_window_that_never_fills_the_ring_does_not_starve_the_host() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let mut scenario = scenario(random.choice([100, 1000]).unwrap(), &mut random);
        scenario.load = Load { packet_bytes: 1514, segments: 10, window: 60, ..scenario.load };
        let outcome = measure(scenario, random);
        assert_host_is_served(&scenario, &outcome);
        assert!(outcome.utilisation > 0.97, "{outcome:?} in {scenario:?}");
    }
}

#[test]
fn drivers_that_complete_late_in_lumps_or_only_when_kicked_keep_the_link_full() {
    let late = Interrupts::After(5 * MILLISECOND);
    for (seed, interrupts) in (0..).zip([late, Interrupts::ThreeQuarters, Interrupts::Never]) {
        for megabits in [3, 12, 100, 1000] {
            let mut random = Rng::with_seed(seed + megabits);
            let mut scenario = scenario(megabits, &mut random);
            scenario.interrupts = interrupts;
            scenario.tx_ring = 2048;
            let outcome = measure(scenario, random);
            assert_host_is_served(&scenario, &outcome);
            assert!(outcome.utilisation > 0.95, "{outcome:?} in {scenario:?}");
        }
    }
}

#[test]
fn the_limit_follows_a_link_whose_speed_changes() {
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        let mut scenario = Scenario { tx_ring: 256, ..scenario(10_000, &mut random) };
        let mut link = Link::new(scenario, SECOND, random);
        link.run(50 * MILLISECOND);

        scenario.bits_per_second = 12 * MEGABIT;
        link.set_speed(scenario.bits_per_second);
        // What the rings already hold has to leave first.
        link.run(2 * SECOND);
        assert_host_is_served(&scenario, &link.run(2 * SECOND));

        link.set_speed(1000 * MEGABIT);
        link.run(30 * MILLISECOND);
        let outcome = link.run(50 * MILLISECOND);
        assert!(outcome.utilisation > 0.98, "{outcome:?} in {scenario:?}");
    }
}
