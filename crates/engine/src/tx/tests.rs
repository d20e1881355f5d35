//! Back-pressure, shares, kicks and stalls.

use std::sync::Arc;

use qxdp_umem::{Layout, SimulatedDevice};

use super::*;
use crate::{
    Counters,
    testing::{self, FRESH, GATEWAY, Wakes, address, route},
    time::{MICROSECOND, MILLISECOND, SECOND},
};

/// The payload of an IP packet of 1,250 bytes.
const PAYLOAD: usize = 1222;

struct Rig {
    egress: Egress,
    device: SimulatedDevice,
    counters: Arc<Counters>,
    now: Nanos,
}

impl Rig {
    /// Without a `fast` path, the link is down.
    fn new(rate: Option<u64>, fast: bool) -> Self {
        let mut layout = Layout::default();
        layout.tx_ring = 16;
        layout.tx_frames = 128;
        Self::with_layout(layout, rate, fast)
    }

    fn with_layout(layout: Layout, rate: Option<u64>, fast: bool) -> Self {
        let rate_cap = rate.map(|rate| Arc::new(RateCap::new(rate)));
        let (shard, device, counters) =
            testing::shard(layout, ShardConfig { rate_cap, ..ShardConfig::default() });
        let mut rig = Self { egress: shard.egress, device, counters, now: 0 };
        rig.egress.tell(&Message::Exits(vec![vec![0]]), 0);
        rig.egress.tell(&Message::Neighbours(vec![(GATEWAY, FRESH)]), 0);
        let question = rig.send_with(0, 0, |_| {}).1.flow.unwrap();
        rig.egress.tell(&Message::Answer(question, Some(route(64))), 0);
        rig.egress.tell(&Message::Exits(vec![Vec::from_iter(fast.then_some(0))]), 0);
        rig
    }

    /// Each payload starts with its owner.
    fn send(&mut self, owner: u16, count: usize) -> Verdict {
        self.send_with(owner, count, |payload| payload[..2].copy_from_slice(&owner.to_be_bytes())).0
    }

    fn send_with(
        &mut self,
        owner: u16,
        count: usize,
        fill: impl Fn(&mut [u8]),
    ) -> (Verdict, Followup) {
        let claim = Claim::new(address("192.0.2.1:1"));
        let mut followup = Followup::default();
        let verdict = self.egress.send(
            SendingSocket::new(0, &claim),
            &Transmit::in_place(address("192.0.2.2:2"), count, PAYLOAD),
            Some(&mut |_, payload| fill(payload)),
            &mut followup,
            || owner.into(),
            self.now,
        );
        (verdict, followup)
    }

    /// Sends until it must wait, and returns the datagrams that the kernel was to send.
    fn fill(&mut self, owner: u16, count: usize, waker: &Waker) -> usize {
        let mut by_kernel = 0;
        loop {
            match self.send(owner, count) {
                Verdict::Queued => {}
                Verdict::Kernel => by_kernel += count,
                Verdict::Split | Verdict::Train { .. } => panic!("no socket here is QUIC's"),
                Verdict::Blocked(blocked) => {
                    let readiness = self.egress.poll_unblocked(blocked, waker, 0, self.now);
                    assert_ne!(readiness, Readiness::Ready);
                    return by_kernel;
                }
            }
        }
    }

    /// Sends in bulk for `millis`, over a wire that takes `frames` each millisecond and never
    /// completes the last `lost`. Returns the frames sent, and the most that the device held.
    fn saturate(&mut self, millis: usize, frames: usize, lost: usize) -> (usize, usize) {
        let mut sent = 0;
        let mut most_held = 0;
        for _ in 0..millis {
            self.egress.service(self.now);
            while self.send(0, 4) == Verdict::Queued {}
            self.device.transmit(if frames == 0 { 0 } else { usize::MAX });
            let held = self.device.pending().1;
            most_held = most_held.max(held);
            sent += self.device.complete(frames.min(held.saturating_sub(lost)));
            self.now += MILLISECOND;
        }
        (sent, most_held)
    }

    /// The owners of the frames that the device sends, if it may send so many.
    fn wire(&self, max: usize) -> Vec<u16> {
        let frames = self.device.transmit(max);
        self.device.complete(usize::MAX);
        frames.iter().map(|frame| u16::from_be_bytes([frame[42], frame[43]])).collect()
    }
}

#[test]
fn a_full_ring_holds_back_its_own_sender_and_wakes_it_later() {
    let mut rig = Rig::new(None, true);
    let (wakes, waker) = Wakes::new();
    rig.fill(0, 4, &waker);
    assert_eq!(rig.send(1, 2), Verdict::Queued, "a sparse sender still has room");
    assert_eq!((rig.egress.service(0), wakes.take()), (Next::At(50 * MICROSECOND), 0));

    let mut owners = rig.wire(99);
    while rig.egress.service(0) != Next::Idle {
        owners.extend(rig.wire(99));
    }
    owners.extend(rig.wire(99));
    assert_eq!((wakes.take(), owners.iter().filter(|&&owner| owner == 1).count()), (1, 2));
    assert_eq!(owners.last(), Some(&0), "the later sender did not wait for the whole backlog");
}

#[test]
fn under_a_cap_a_sparse_sender_passes_the_backlog_and_each_flow_keeps_its_order() {
    let mut rig = Rig::new(Some(10_000_000), true);
    let mut sent = [0u8; 4];
    let mut received = [0u8; 4];
    let mut sparse_sent_at = 0;
    for millisecond in 0..240 {
        // Owners 0 to 2 send in bulk, and owner 3 sends one datagram now and then.
        let is_sparse_due = millisecond % 40 == 39;
        for (owner, count) in [(0, 10), (1, 4), (2, 1), (3, usize::from(is_sparse_due))] {
            let next = std::cell::Cell::new(sent[owner]);
            let fill = |payload: &mut [u8]| {
                payload[..2].copy_from_slice(&[owner as u8, next.replace(next.get() + 1)]);
            };
            if count > 0 {
                let (verdict, _) = rig.send_with(owner as u16, count, fill);
                match verdict {
                    Verdict::Blocked(blocked) if owner < 3 => {
                        _ = rig.egress.poll_unblocked(blocked, Waker::noop(), 0, rig.now);
                    }
                    _ => assert_eq!(verdict, Verdict::Queued),
                }
                sent[owner] = next.get();
            }
        }
        if is_sparse_due {
            sparse_sent_at = millisecond;
        }
        rig.egress.service(rig.now);
        for [owner, serial] in rig.wire(99).into_iter().map(u16::to_be_bytes) {
            assert_eq!(serial, received[usize::from(owner)], "owner {owner} is out of order");
            received[usize::from(owner)] += 1;
            // The cap lets one packet out each millisecond, and the backlog holds at least 16.
            assert!(owner != 3 || millisecond <= sparse_sent_at + 2, "at {millisecond} ms");
        }
        rig.now += MILLISECOND;
    }
    assert!(received[3] >= 5 && received[..3].iter().all(|&count| count > 50), "{received:?}");
}

#[test]
fn a_flow_keeps_to_one_port_of_a_bond_and_moves_when_that_port_goes() {
    let (mut shard, first, counters) = testing::shard(Layout::default(), ShardConfig::default());
    let second = testing::add_nic(&mut shard, 1, Layout::default());
    let mut rig = Rig { egress: shard.egress, device: first, counters, now: 0 };
    rig.egress.tell(&Message::Exits(vec![vec![0, 1]]), 0);
    rig.egress.tell(&Message::Neighbours(vec![(GATEWAY, FRESH)]), 0);
    let question = rig.send_with(0, 0, |_| {}).1.flow.unwrap();
    rig.egress.tell(&Message::Answer(question, Some(route(64))), 0);
    let ports = |rig: &mut Rig| {
        let verdicts = [1, 2, 3].map(|owner| rig.send(owner, 1));
        _ = rig.egress.finish(0, KickTiming::Now, 0);
        (verdicts[2], [rig.wire(99).len(), second.transmit(99).len()])
    };

    let (_, sent) = ports(&mut rig);
    let used = sent.iter().position(|&frames| frames == 3).expect("the flow was split");
    rig.egress.drain_ring(used as NicId, 0);
    assert_eq!(ports(&mut rig), (Verdict::Queued, [sent[1], sent[0]]));
    rig.egress.remove_ring(1 - used as NicId);
    assert_eq!(ports(&mut rig), (Verdict::Kernel, [0, 0]));
}

#[test]
fn a_sender_that_waits_for_a_ring_is_woken_when_the_ring_goes() {
    let mut rig = Rig::new(None, true);
    let (wakes, waker) = Wakes::new();
    rig.fill(0, 4, &waker);
    assert!(!rig.egress.drain_ring(0, 0));
    rig.egress.remove_ring(0);
    assert!(wakes.take() > 0 && rig.counters.tx_dropped_device.get() > 0);
    assert_eq!(rig.send(0, 4), Verdict::Kernel);
}

#[test]
fn a_ring_that_stops_is_reported_and_releases_its_senders() {
    let mut rig = Rig::new(None, true);
    let (wakes, waker) = Wakes::new();
    rig.fill(0, 4, &waker);
    let mut looks = 0;
    while rig.counters.tx_stalls.get() == 0 {
        let Next::At(next) = rig.egress.service(rig.now) else { panic!("no timer was asked for") };
        rig.now = next;
        looks += 1;
    }
    assert!(rig.now < 3 * SECOND && looks < 50, "{looks} looks in {} ns", rig.now);
    assert_eq!((wakes.take(), rig.send(0, 1)), (1, Verdict::Kernel));

    rig.wire(99);
    rig.egress.service(rig.now);
    assert_eq!(rig.send(1, 1), Verdict::Queued);
}

#[test]
fn a_thousand_senders_get_equal_bytes_on_each_path_whatever_their_transmits() {
    for (rate, fast) in [(Some(400_000_000), true), (Some(400_000_000), false), (None, true)] {
        let mut rig = Rig::new(rate, fast);
        let wakes: Vec<_> = (0..1000).map(|_| Wakes::new()).collect();
        for (_, waker) in &wakes {
            waker.wake_by_ref();
        }
        let mut sent = [0.0; 1000];
        while rig.now < 3 * SECOND {
            for (owner, (_, waker)) in
                wakes.iter().enumerate().filter(|(_, (wakes, _))| wakes.take() > 0)
            {
                sent[owner] += rig.fill(owner as u16, 1 + owner % 10, waker) as f64;
            }
            let next = rig.egress.service(rig.now);
            for owner in rig.wire(16) {
                sent[usize::from(owner)] += 1.0;
            }
            assert_ne!(next, Next::Idle);
            rig.now += if rate.is_some() { 50 } else { 400 } * MICROSECOND;
        }
        let total: f64 = sent.iter().sum();
        let jain = total * total / 1000.0 / sent.iter().map(|count| count * count).sum::<f64>();
        assert!(
            jain > 0.98 && (total / 120_000.0 - 1.0).abs() < 0.01,
            "{jain} of {total}, {rate:?}, {fast}"
        );
    }
}

#[test]
fn a_stream_of_new_senders_does_not_starve_an_old_one() {
    let mut rig = Rig::new(Some(10_000_000), true);
    let (wakes, waker) = Wakes::new();
    rig.fill(0, 10, &waker);
    let mut old = 0;
    for owner in 1..2000 {
        rig.send(owner, 2);
        rig.egress.service(rig.now);
        if wakes.take() > 0 {
            rig.fill(0, 10, &waker);
        }
        old += rig.wire(16).iter().filter(|&&owner| owner == 0).count();
        rig.now += MILLISECOND;
    }
    assert!(old > 200, "{old} of 2,000");
}

#[test]
fn where_only_the_core_is_short_a_large_window_gets_no_more_than_a_small_one() {
    for fast in [true, false] {
        let mut rig = Rig::new(None, fast);
        rig.device.set_synchronous(true);
        let (wakes, mut sent): (Vec<_>, _) = ((0..100).map(|_| Wakes::new()).collect(), [0; 100]);
        for (_, waker) in &wakes {
            waker.wake_by_ref();
        }
        for _ in 0..1000 {
            for (owner, (_, waker)) in
                wakes.iter().enumerate().filter(|(_, (wakes, _))| wakes.take() > 0)
            {
                let count = 4 + owner % 2 * 6;
                match rig.send(owner as u16, count) {
                    Verdict::Blocked(blocked) => {
                        _ = rig.egress.poll_unblocked(blocked, waker, 0, rig.now);
                    }
                    _ => {
                        sent[owner] += count;
                        waker.wake_by_ref();
                    }
                }
            }
            rig.egress.service(rig.now);
            rig.wire(usize::MAX);
            rig.now += MILLISECOND;
        }
        let least = sent.iter().min().unwrap();
        let most = sent.iter().max().unwrap();
        assert!(most * 10 < least * 11, "{least} to {most}, {fast}");
    }
}

#[test]
fn senders_that_gave_up_waiting_hardly_delay_the_next() {
    for fast in [true, false] {
        let mut rig = Rig::new(Some(1_000_000), fast);
        let (wakes, waker) = Wakes::new();
        for owner in 0..5000 {
            rig.fill(owner, 1, Waker::noop());
        }
        rig.now = 2 * SECOND;
        while rig.egress.count_frames().sending > 0 {
            assert!(!rig.egress.finish(0, KickTiming::Now, rig.now));
            rig.wire(99);
            rig.now += MILLISECOND;
        }
        rig.fill(5000, 1, &waker);
        let started = rig.now;
        while wakes.take() == 0 {
            rig.egress.service(rig.now);
            rig.now += MILLISECOND;
        }
        assert!(rig.now - started < 100 * MILLISECOND, "{} ns", rig.now - started);
    }
}

#[test]
fn a_lone_packet_is_kicked_at_once_and_a_burst_shares_a_kick() {
    let mut rig = Rig::new(None, true);
    let mut accepted = 0;
    rig.device.set_synchronous(true);
    let mut send = |kick| {
        rig.send(0, 1);
        (rig.egress.finish(0, kick, 0), rig.device.transmit(99).len())
    };
    assert_eq!(send(KickTiming::Now), (false, 1));
    assert_eq!(send(KickTiming::Lazy), (false, 1), "a lone packet needs no task");
    assert_eq!([KickTiming::Lazy; 3].map(&mut send), [(true, 1), (false, 0), (false, 0)]);
    assert_eq!(rig.egress.turn(0, &mut accepted, 0), Next::Again, "more may be coming");
    assert_eq!(rig.wire(99).len(), 0);
    assert_eq!((rig.egress.turn(0, &mut accepted, 0), rig.wire(99).len()), (Next::Idle, 2));
    assert_eq!(rig.counters.tx_system_calls.get(), 4);
}

#[test]
fn senders_kick_for_a_task_that_is_slow_to_get_its_turn() {
    let mut rig = Rig::new(None, true);
    rig.device.set_synchronous(true);
    let mut send_at = |now| {
        rig.now = now;
        rig.send(0, 3);
        _ = rig.egress.finish(0, KickTiming::Lazy, now);
        rig.device.transmit(99).len()
    };
    assert_eq!([0, 1, HOLD_TIME, HOLD_TIME + 1].map(&mut send_at), [3, 0, 0, 9]);
}

#[test]
fn the_queue_limit_holds_nothing_back_where_frames_complete_at_once() {
    let mut rig = Rig::with_layout(Layout::default(), None, true);
    rig.device.set_synchronous(true);
    for burst in 0..100 {
        let calls = rig.counters.tx_system_calls.get();
        assert_eq!(rig.send(0, 64), Verdict::Queued);
        _ = rig.egress.finish(0, KickTiming::Now, rig.now);
        assert_eq!(rig.wire(99).len(), 64);
        assert_eq!(rig.egress.service(rig.now), Next::Idle);
        // The first burst is larger than the budget of a link that has not been measured.
        assert_eq!(rig.counters.tx_system_calls.get() - calls, if burst == 0 { 2 } else { 1 });
        rig.now += burst * MILLISECOND;
    }
}

#[test]
fn frames_that_the_driver_lost_do_not_stop_the_ring() {
    let mut rig = Rig::with_layout(Layout::default(), None, true);
    rig.saturate(3000, 2, 5);
    let (sent, _) = rig.saturate(1000, 2, 5);
    assert!(sent > 1900 && rig.counters.tx_stalls.get() == 0, "{sent}");
}

#[test]
fn the_queue_empties_again_after_the_link_has_paused() {
    let mut rig = Rig::with_layout(Layout::default(), None, true);
    for pause in [1500, 1500, 20_000] {
        rig.saturate(pause, 0, 0);
        rig.saturate(200, 2, 0);
        let (sent, most_held) = rig.saturate(1000, 2, 0);
        assert!(sent > 1900 && most_held <= 14, "{sent} sent, {most_held} held");
    }
}

#[test]
fn a_panic_while_building_loses_no_frame() {
    let mut rig = Rig::new(None, true);
    let send = || rig.send_with(0, 4, |_| panic!("a caller's bug"));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(send)).unwrap_err();
    assert_eq!(rig.egress.count_frames(), FrameCount { total: 128, sending: 0, lost: 0 });
}
