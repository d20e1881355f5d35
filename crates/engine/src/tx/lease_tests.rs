//! Sending under leases.

use std::sync::atomic::Ordering;

use qxdp_umem::{Layout, SimulatedDevice};
use qxdp_wire::Ecn;

use super::*;
use crate::{
    LeaseTimer, Route, Setup,
    testing::{self, FRESH, GATEWAY, Wakes, address, route},
    time::MILLISECOND,
};

struct Rig {
    sender: Sender,
    device: SimulatedDevice,
    clock: Arc<AtomicU64>,
    now: Nanos,
}

impl Rig {
    fn new() -> Self {
        let setup = Setup::default();
        let clock = setup.lease_clock.clone();
        let (shard, device, _) = testing::shard(Layout::default(), setup);
        let mut rig = Self { sender: shard.sender, device, clock, now: 0 };
        rig.advance_to(0);
        rig.sender.tell(&Message::Exits(vec![vec![0]]), 0);
        rig.sender.tell(&Message::Neighbours(vec![(GATEWAY, FRESH)]), 0);
        let question = rig.offer(1).1.flow.unwrap();
        let route = Route { needs_lease: true, ..route(64) };
        rig.sender.tell(&Message::Answer(question, Some(route)), 0);
        rig
    }

    fn advance_to(&mut self, milliseconds: u64) {
        self.now = milliseconds * MILLISECOND;
        self.clock.store(LeaseTimer::default().clock(self.now), Ordering::Relaxed);
    }

    fn offer(&mut self, count: usize) -> (Verdict, Followup) {
        let claim = Claim::new(address("192.0.2.1:1"));
        let destination = address("192.0.2.2:2");
        let mut followup = Followup::default();
        let verdict = self.sender.send(
            Origin {
                socket: 0,
                claim: &claim,
                released: false,
                kernel_arrival: 0,
                keeps_order: true,
            },
            &Envelope { destination, source: None, count, longest: 9, bytes: 9 * count },
            &mut followup,
            || 0,
            |pool, frame, template, _| pool.build(frame, template, &[0; 9], Ecn::NotEct),
            self.now,
        );
        (verdict, followup)
    }

    /// Sends a datagram that the kernel lets out.
    fn send_through_kernel(&mut self) {
        let (verdict, followup) = self.offer(1);
        assert_eq!(verdict, Verdict::Kernel);
        self.sender.left_through_kernel(&followup);
    }
}

#[test]
fn only_a_datagram_that_the_kernel_let_out_earns_a_lease() {
    let mut rig = Rig::new();
    assert_eq!([rig.offer(5).0, rig.offer(5).0], [Verdict::Kernel; 2]);
    rig.send_through_kernel();
    assert_eq!(rig.offer(5).0, Verdict::Queued);
    rig.advance_to(2000);
    assert_eq!([rig.offer(1).0, rig.offer(1).0], [Verdict::Kernel; 2]);
}

#[test]
fn a_renewal_waits_for_the_frames_before_it_and_leaves_alone() {
    let mut rig = Rig::new();
    rig.send_through_kernel();
    assert_eq!(rig.offer(5).0, Verdict::Queued);
    rig.advance_to(1700);
    let Verdict::Fenced(fence) = rig.offer(5).0 else { panic!("it has overtaken five frames") };
    let (wakes, waker) = Wakes::new();
    assert!(!rig.sender.poll_fence(fence, &waker, 0, rig.now).0);
    assert_ne!(rig.sender.service(rig.now), Next::Idle);
    assert_eq!(wakes.take(), 0);

    assert_eq!(rig.device.transmit(usize::MAX).len(), 5);
    rig.device.complete(usize::MAX);
    rig.sender.service(rig.now);
    assert_eq!(wakes.take(), 1);
    assert_eq!(rig.offer(5).0, Verdict::Split);
    rig.send_through_kernel();
    assert_eq!(rig.offer(4).0, Verdict::Queued);
}
