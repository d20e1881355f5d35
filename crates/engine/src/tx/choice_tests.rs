//! The choice between a ring and trains.

use std::{cell::Cell, sync::Arc};

use qxdp_umem::{Layout, SimulatedDevice};

use super::*;
use crate::{
    Counters,
    testing::{self, FRESH, GATEWAY, Wakes, address, route},
    time::{MICROSECOND, MILLISECOND, SECOND},
};

const CHOSEN: Verdict = Verdict::Train { is_chosen: true };

struct Rig {
    egress: Egress,
    device: SimulatedDevice,
    counters: Arc<Counters>,
    has_train: bool,
    is_kernel_drained: Cell<bool>,
    now: Nanos,
}

impl Rig {
    fn new(break_even: Option<usize>, rate_cap: Option<Arc<RateCap>>) -> Self {
        let config = ShardConfig { rate_cap, ..ShardConfig::default() };
        let (shard, device, counters) = testing::shard(Layout::default(), config);
        let mut rig = Self {
            egress: shard.egress,
            device,
            counters,
            has_train: false,
            is_kernel_drained: true.into(),
            now: 0,
        };
        rig.egress.tell(&Message::Exits(vec![vec![0]]), 0);
        rig.egress.tell(&Message::BreakEven(0, break_even), 0);
        rig.egress.tell(&Message::Neighbours(vec![(GATEWAY, FRESH)]), 0);
        for port in [2, 3] {
            let question = rig.offer(port, 1).1.flow.unwrap();
            rig.egress.tell(&Message::Answer(question, Some(route(64))), 0);
        }
        rig
    }

    fn offer(&mut self, port: u16, count: usize) -> (Verdict, Followup) {
        let claim = Claim::new(address("192.0.2.1:1"));
        let contents = vec![0; count * 100];
        let mut transmit = Transmit::new(address("192.0.2.2:2"), &contents);
        transmit.destination.set_port(port);
        transmit.segment_size = Some(100);
        let socket = SendingSocket {
            is_quic: true,
            has_train: self.has_train,
            is_kernel_drained: &|| self.is_kernel_drained.get(),
            ..SendingSocket::new(0, &claim)
        };
        let mut followup = Followup::default();
        (self.egress.send(socket, &transmit, None, &mut followup, || 0, self.now), followup)
    }

    /// Sends after a pause, in which the device has sent all that it had.
    fn send_after(&mut self, pause: Nanos, count: usize) -> Verdict {
        self.now += pause;
        self.drain();
        self.offer(2, count).0
    }

    fn drain(&mut self) {
        self.egress.service(self.now);
        self.device.transmit(usize::MAX);
        self.device.complete(usize::MAX);
        self.egress.service(self.now);
    }

    /// How many of 1,000 transmits take trains, if they have these lengths in turn.
    fn trains_among(&mut self, lengths: &[usize], pause: Nanos) -> usize {
        let lengths = lengths.iter().cycle().take(1000);
        lengths.filter(|&&count| self.send_after(pause, count) == CHOSEN).count()
    }

    fn switches(&self) -> u64 {
        self.counters.tx_path_switches.get()
    }
}

#[test]
fn a_flow_takes_trains_only_if_they_would_be_longer_than_the_break_even() {
    let back_to_back = 20 * MICROSECOND;
    let takes_trains = |break_even, lengths: &[usize], pause| {
        let mut rig = Rig::new(break_even, None);
        let trains = rig.trains_among(lengths, pause);
        assert!(trains == 0 || trains > 900 && rig.switches() == 1, "{trains}");
        trains > 0
    };
    assert!(takes_trains(Some(20), &[10], back_to_back));
    assert!(takes_trains(Some(4), &[10], MILLISECOND));
    assert!(takes_trains(Some(4), &[10, 10, 1, 10, 3], MILLISECOND));
    assert!(!takes_trains(Some(20), &[10], MILLISECOND));
    assert!(!takes_trains(Some(4), &[2], back_to_back));
    assert!(!takes_trains(Some(4), &[10, 1, 1, 2], MILLISECOND));
    assert!(!takes_trains(None, &[10], back_to_back));

    let mut capped = Rig::new(Some(4), Some(Arc::new(RateCap::new(1 << 40))));
    assert_eq!(capped.trains_among(&[10], back_to_back), 0);
}

#[test]
fn a_flow_leaves_its_ring_only_behind_its_frames_and_holds_up_no_other_flow() {
    let mut rig = Rig::new(Some(4), None);
    let fence = loop {
        rig.drain();
        assert_eq!(rig.offer(2, 10).0, Verdict::Queued);
        match rig.offer(2, 10).0 {
            Verdict::Queued => assert!(rig.counters.tx_path_switches.get() == 0),
            Verdict::Blocked(fence @ Blocked::Fence(_)) => break fence,
            verdict => panic!("{verdict:?} has overtaken ten frames"),
        }
    };
    // Another connection to the same peer must wait too.
    assert_eq!(rig.offer(2, 1).0, Verdict::Blocked(fence));
    assert_eq!(rig.offer(3, 1).0, Verdict::Queued);

    let (wakes, waker) = Wakes::new();
    assert_ne!(rig.egress.poll_unblocked(fence, &waker, 0, rig.now), Readiness::Ready);
    rig.drain();
    assert_eq!(wakes.take(), 1);
    assert_eq!([rig.offer(2, 10).0, rig.offer(2, 1).0], [CHOSEN; 2]);
    assert_eq!(rig.offer(3, 1).0, Verdict::Queued);
}

#[test]
fn a_flow_that_fails_over_while_it_leaves_its_ring_is_not_refused_for_ever() {
    let mut rig = Rig::new(Some(4), None);
    let fence = loop {
        if let Verdict::Blocked(blocked) = rig.offer(2, 10).0 {
            break blocked;
        }
    };
    assert!(matches!(fence, Blocked::Fence(_)), "{fence:?}");
    let (queue, _device) = qxdp_umem::Queue::simulated(Layout::default()).unwrap();
    rig.egress.add_ring(1, String::new(), queue.tx);
    rig.egress.tell(&Message::BreakEven(1, Some(4)), rig.now);
    rig.egress.tell(&Message::Exits(vec![vec![1]]), rig.now);
    rig.egress.remove_ring(0);

    // quinn tries again at once for as long as it is told that it may, and yields to nobody.
    assert_eq!(rig.egress.poll_unblocked(fence, Waker::noop(), 0, rig.now), Readiness::Ready);
    assert_eq!(rig.offer(2, 10).0, CHOSEN);
}

#[test]
fn a_flow_returns_to_its_ring_only_once_the_kernel_has_sent_its_trains() {
    let mut rig = Rig::new(Some(4), None);
    rig.trains_among(&[10], MICROSECOND);
    rig.is_kernel_drained.set(false);
    assert_eq!(rig.trains_among(&[1], MICROSECOND), 1000);
    rig.is_kernel_drained.set(true);
    rig.has_train = true;
    assert_eq!(rig.trains_among(&[1], MICROSECOND), 1000);
    rig.has_train = false;
    assert!(rig.trains_among(&[1], MICROSECOND) < 12);
    assert_eq!(rig.switches(), 2);
}

#[test]
fn a_flow_returns_after_a_pause_and_when_trains_stop_paying() {
    let mut rig = Rig::new(Some(4), None);
    rig.trains_among(&[10], MICROSECOND);
    assert_eq!(
        [rig.send_after(SECOND / 2, 1), rig.send_after(SECOND, 1)],
        [CHOSEN, Verdict::Queued]
    );

    rig.trains_among(&[10], MICROSECOND);
    rig.egress.tell(&Message::BreakEven(0, None), rig.now);
    assert_eq!(rig.send_after(0, 10), Verdict::Queued);
}

#[test]
fn a_flow_that_gets_its_path_does_not_overtake_its_train() {
    let mut rig = Rig::new(None, None);
    // The first transmit asks for the route, and must report what the kernel made of it.
    assert_eq!(rig.offer(4, 10).0, Verdict::Kernel);
    assert_eq!(rig.offer(4, 10).0, Verdict::Train { is_chosen: false });
    rig.has_train = true;
    assert_eq!(rig.offer(2, 10).0, Verdict::Kernel);
}
