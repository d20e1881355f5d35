//! The engine under seeded schedules of arrivals, completions, route changes, timers and faults.
//!
//! Nothing runs unless it has been woken. So once the world is quiet, whatever is left undone
//! shows a lost wake-up.

mod actors;
mod world;

use world::{Fault, World};

#[test]
fn every_datagram_is_delivered_or_counted_and_no_frame_or_wake_up_is_lost() {
    let mut seen = [0; 5];
    let mut jumbo = [0; 2];
    for seed in 0..4000 {
        let counters =
            World::run(seed, None).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let events = [
            &counters.tx_xdp_packets,
            &counters.tx_blocked,
            &counters.tx_stalls,
            &counters.rx_dropped_no_socket,
            &counters.rx_dropped_checksum,
        ];
        for (seeds, count) in seen.iter_mut().zip(events) {
            *seeds += count.get().min(1);
        }
        jumbo[0] += u32::from(counters.rx_xdp_bytes.get() > 3840 * counters.rx_xdp_packets.get());
        jumbo[1] += u32::from(counters.tx_xdp_bytes.get() > 3840 * counters.tx_xdp_packets.get());
    }
    assert!(jumbo.iter().all(|&seeds| seeds >= 200), "chains hardly came up: {jumbo:?}");
    assert!(seen.iter().all(|&seeds| seeds >= 20), "some cases hardly came up: {seen:?}");
}

#[test]
fn a_planted_lost_wake_up_is_caught() {
    for fault in [Fault::Finish, Fault::Timer, Fault::Again, Fault::Reader, Fault::Sender] {
        let caught = (0..1000).find_map(|seed| World::run(seed, Some(fault)).err());
        assert!(
            caught.as_ref().is_some_and(|error| error.contains("wake-up")),
            "{fault:?}: {caught:?}"
        );
    }
}
