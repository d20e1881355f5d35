//! Downloads that share a bottleneck.

use std::time::Duration;

use quinn::TransportConfig;
use qxdp_lab::Path;

use crate::{
    ENDLESS, PRESETS, codel, ms, path, policer, simulation::Simulation, with_cubic, with_usual_acks,
};

/// The goodputs of flows that start a second apart, over 30 seconds after `settling`.
fn goodputs<const N: usize>(
    simulation: &mut Simulation,
    transports: [TransportConfig; N],
    settling: Duration,
) -> [f64; N] {
    for transport in transports {
        simulation.connect(transport, ENDLESS);
        simulation.run_for(ms(1000));
    }
    simulation.run_for(settling);
    simulation.run_for(ms(30_000)).try_into().unwrap()
}

/// A little jitter keeps two flows from locking into a phase that no real path would hold.
fn unsteady(path: Path, seed: u64) -> Path {
    Path { jitter: Duration::from_micros(100), seed, ..path }
}

/// Checks our share against Cubic's, with either flow first and with either kind of ACKs.
fn shares_with_cubic(path: Path, has_ecn: bool, settling: Duration) {
    for (seed, preset) in (0..).zip(PRESETS) {
        for is_first in [true, false] {
            let mut simulation = Simulation::new(unsteady(path, seed));
            simulation.has_ecn = has_ecn;
            let mut transports = [preset(), with_cubic(preset())];
            if !is_first {
                transports.reverse();
            }
            let [first, second] = goodputs(&mut simulation, transports, settling);
            let ratio = if is_first { first / second } else { second / first };
            assert!((1.0 / 3.0..2.0).contains(&ratio), "{ratio}, {is_first}, {path:?}");
        }
    }
}

#[test]
fn cubic_gets_its_share_behind_a_shallow_queue() {
    for queue in [2, 10] {
        shares_with_cubic(path(20.0, 40, queue), false, ms(2000));
    }
}

#[test]
fn cubic_gets_its_share_and_no_more_behind_a_deep_queue() {
    shares_with_cubic(path(10.0, 40, 40), false, ms(2000));
    // Behind so long a queue, a second Cubic flow needs as long to gain its share.
    shares_with_cubic(path(10.0, 40, 300), false, ms(30_000));
}

#[test]
fn cubic_gets_its_share_behind_a_policer_and_codel() {
    shares_with_cubic(policer(10.0, 40), false, ms(2000));
    for has_ecn in [false, true] {
        shares_with_cubic(codel(10.0, 40), has_ecn, ms(2000));
    }
}

#[test]
fn a_share_is_won_back_from_a_flow_that_fills_a_buffer_of_a_second() {
    let mut simulation = Simulation::new(unsteady(path(10.0, 40, 1000), 0));
    let transports = [with_usual_acks(), with_cubic(with_usual_acks())];
    let [ours, cubic] = goodputs(&mut simulation, transports, ms(15_000));
    assert!((1.0 / 3.0..2.0).contains(&(ours / cubic)), "{ours} against {cubic}");
}

#[test]
fn two_of_our_flows_share_evenly() {
    for path in [path(10.0, 40, 1000), path(10.0, 40, 40), codel(10.0, 40), policer(10.0, 40)] {
        for (seed, preset) in (0..).zip(PRESETS) {
            let mut simulation = Simulation::new(unsteady(path, seed));
            let [first, second] = goodputs(&mut simulation, [preset(), preset()], ms(5000));
            assert!((0.7..1.0 / 0.7).contains(&(first / second)), "{first} {second} {path:?}");
        }
    }
}

#[test]
fn several_of_our_flows_do_not_fill_a_long_buffer() {
    let mut simulation = Simulation::new(unsteady(path(20.0, 40, 1000), 0));
    let goodputs = goodputs(&mut simulation, [(); 5].map(|()| with_usual_acks()), ms(10_000));
    let wait = simulation.downstream().mean_wait();
    assert!(wait < ms(80) && goodputs.iter().all(|&share| share > 2.0), "{wait:?} {goodputs:?}");
}
