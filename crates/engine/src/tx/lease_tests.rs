//! Sending under leases.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use qxdp_umem::{Layout, SimulatedDevice};

use super::*;
use crate::{
    LeaseTimer, Route,
    testing::{self, FRESH, GATEWAY, Wakes, address, route},
    time::MILLISECOND,
};

struct Rig {
    egress: Egress,
    device: SimulatedDevice,
    clock: Arc<AtomicU64>,
    now: Nanos,
}

impl Rig {
    fn new() -> Self {
        let config = ShardConfig::default();
        let clock = config.lease_clock.clone();
        let (shard, device, _) = testing::shard(Layout::default(), config);
        let mut rig = Self { egress: shard.egress, device, clock, now: 0 };
        rig.advance_to(0);
        rig.egress.tell(&Message::Exits(vec![vec![0]]), 0);
        rig.egress.tell(&Message::Neighbours(vec![(GATEWAY, FRESH)]), 0);
        let question = rig.offer(1).1.flow.unwrap();
        let route = Route { needs_lease: true, ..route(64) };
        rig.egress.tell(&Message::Answer(question, Some(route)), 0);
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
        let verdict = self.egress.send(
            SendingSocket { is_quic: true, ..SendingSocket::new(0, &claim) },
            &Transmit::in_place(destination, count, 9),
            Some(&mut |_, _| {}),
            &mut followup,
            || 0,
            self.now,
        );
        (verdict, followup)
    }

    /// Sends a datagram that the kernel lets out.
    fn send_through_kernel(&mut self) {
        let (verdict, followup) = self.offer(1);
        assert_eq!(verdict, Verdict::Kernel);
        self.egress.left_through_kernel(&followup);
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
    let Verdict::Blocked(fence @ Blocked::Fence(_)) = rig.offer(5).0 else {
        panic!("it has overtaken five frames")
    };
    let (wakes, waker) = Wakes::new();
    assert_ne!(rig.egress.poll_unblocked(fence, &waker, 0, rig.now), Readiness::Ready);
    assert_ne!(rig.egress.service(rig.now), Next::Idle);
    assert_eq!(wakes.take(), 0);

    assert_eq!(rig.device.transmit(usize::MAX).len(), 5);
    rig.device.complete(usize::MAX);
    rig.egress.service(rig.now);
    assert_eq!(wakes.take(), 1);
    assert_eq!(rig.offer(5).0, Verdict::Split);
    rig.send_through_kernel();
    assert_eq!(rig.offer(4).0, Verdict::Queued);
}
