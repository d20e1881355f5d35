use fastrand::Rng;

use super::{entry::Course, *};
use crate::time::SECOND;

/// A table for receiving, with the XDP program's part played here.
struct Receiving {
    table: Vec<LeaseBucket>,
    timer: LeaseTimer,
}

impl Receiving {
    fn new() -> Self {
        let table = (0..BUCKETS).map(|_| LeaseBucket::default()).collect();
        Self { table, timer: LeaseTimer::default() }
    }

    /// One packet arrives. If it goes to the kernel, the firewall lets it in if it is `allowed`.
    fn arrive(&mut self, hash: u64, allowed: bool, now: Nanos) -> Course {
        let clock = Clock(self.timer.clock(now));
        let bucket = &self.table[FlowHash(hash).bucket()];
        let read = |way: usize| Entry(bucket[way].load(Relaxed));
        let fresh = || Some((entry::victim(clock, read)?, Entry::new(FlowHash(hash)).at(clock)));
        let Some((way, entry)) = entry::find(FlowHash(hash), read).or_else(fresh) else {
            return Course::Kernel;
        };
        let (course, entry) = entry::on_arrival(entry, clock);
        bucket[way].store(entry.0, Relaxed);
        if course == Course::Kernel && allowed {
            assert!(grant_asked(&self.table, &Picks::default(), 0, hash, clock.0));
        }
        course
    }
}

#[test]
fn no_packet_takes_a_ring_two_seconds_after_a_ban_nor_long_after_an_announced_one() {
    let mut leases = Receiving::new();
    let mut now = 0;
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let hash = random.u64(..);
        let longest_gap = random.choice([5, 150, 1000, 2500]).unwrap() * MILLISECOND;
        let banned_at = now + random.u64(..4 * SECOND);
        let is_announced = random.bool();
        let limit = if is_announced { 400 * MILLISECOND } else { 1900 * MILLISECOND };
        while now < banned_at {
            leases.arrive(hash, true, now);
            now = banned_at.min(now + random.u64(1..longest_gap));
        }
        if is_announced {
            leases.timer.end_all(now);
        }
        while now < banned_at + 3 * SECOND {
            let course = leases.arrive(hash, false, now);
            assert!(course == Course::Kernel || now <= banned_at + limit, "seed {seed}");
            now += random.u64(1..longest_gap);
        }
    }
}

#[test]
fn a_busy_flow_sends_one_packet_through_the_kernel_for_each_lease_and_each_change() {
    let mut leases = Receiving::new();
    let mut through_kernel = Vec::new();
    for millisecond in 0..6000 {
        let now = millisecond * MILLISECOND;
        if millisecond == 4050 {
            leases.timer.end_all(now);
        }
        if leases.arrive(7 << 30, true, now) == Course::Kernel {
            through_kernel.push(millisecond);
        }
    }
    assert_eq!(through_kernel, [0, 1700, 3400, 4050, 5700]);
}

#[test]
fn only_the_packet_after_a_pending_renewal_is_marked() {
    let mut leases = Receiving::new();
    let hash = 7 << 30;
    leases.arrive(hash, true, 0);
    let due = RENEWAL_AGE * LEASE_TICK;
    let courses = [(); 3].map(|()| leases.arrive(hash, false, due));
    assert_eq!(courses, [Course::Kernel, Course::MarkedRing, Course::Ring]);
    let renewing = |leases: &Receiving| (0..8).any(|slot| is_renewing(&leases.table, slot));
    assert!(renewing(&leases));
    grant_asked(&leases.table, &Picks::default(), 0, hash, leases.timer.clock(due));
    assert!(!renewing(&leases));
}

#[test]
fn a_datagram_that_the_program_never_saw_earns_no_lease() {
    let mut leases = Receiving::new();
    assert!(!grant_asked(&leases.table, &Picks::default(), 0, 7 << 30, leases.timer.clock(0)));
    assert_eq!(leases.arrive(7 << 30, false, 0), Course::Kernel);
    assert_eq!(leases.arrive(7 << 30, false, 1), Course::Kernel);
}

#[test]
fn a_flood_of_new_sources_pushes_no_established_flow_off_and_keeps_no_busy_one_out() {
    let mut random = Rng::with_seed(1);
    let mut receiving = Receiving::new();
    let mut sending = SendLeases::new(Arc::default());
    let flows: Vec<_> = (0..100_000).map(|_| random.u64(..)).collect();
    let mut pass = |hash, now| {
        sending.clock.store(receiving.timer.clock(now), Relaxed);
        let is_held = sending.status(FlowHash(hash)) == LeaseStatus::Held;
        if !is_held {
            sending.grant(FlowHash(hash));
        }
        receiving.arrive(hash, true, now) == Course::Ring && is_held
    };
    let established: Vec<_> =
        flows.into_iter().filter(|&flow| pass(flow, 0) || pass(flow, 0)).collect();
    assert!(established.len() > 99_700, "{}", established.len());

    for packet in 0..1_000_000 {
        pass(random.u64(..), packet * SECOND / 1_000_000);
    }
    assert!(established.iter().all(|&flow| pass(flow, SECOND)));
    let newcomers = (0..1000).map(|_| random.u64(..));
    assert!(newcomers.filter(|&flow| pass(flow, SECOND) || pass(flow, SECOND)).count() > 970);
}

#[test]
fn a_lease_for_sending_is_held_then_due_then_gone() {
    let mut timer = LeaseTimer::default();
    let mut leases = SendLeases::new(Arc::new(timer.clock(0).into()));
    let flow = FlowHash(7 << 30);
    assert_eq!(leases.status(flow), LeaseStatus::Absent);
    leases.grant(flow);
    for (millisecond, standing) in
        [(1699, LeaseStatus::Held), (1700, LeaseStatus::Due), (1800, LeaseStatus::Absent)]
    {
        leases.clock.store(timer.clock(millisecond * MILLISECOND), Relaxed);
        assert_eq!(leases.status(flow), standing);
    }
    leases.grant(flow);
    leases.revoke(flow);
    assert_eq!(leases.status(flow), LeaseStatus::Absent);
}
