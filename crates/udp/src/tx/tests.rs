//! Back-pressure, pacing and stalls, on the in-memory rings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::Wake,
};

use qxdp_umem::{Layout, Queue, Rx};

use super::*;
use crate::Stats;

fn link() -> (Sender, Rx) {
    let mut layout = Layout::default();
    (layout.rx_ring, layout.tx_ring, layout.tx_frames) = (16, 16, 128);
    let (near, far) = Queue::pair(layout).unwrap();
    (Sender::new(near.tx), far.rx)
}

fn at(now: Nanos, counters: &Counters) -> Context<'_> {
    Context { now, running: true, interface: "twin", counters, limiter: None, tap: None }
}

fn demand(flow: u32) -> Demand {
    Demand { flow, frames: 4 }
}

/// Offers frames of 1,250 IP bytes, each filled with its flow's number.
fn offer(sender: &mut Sender, cx: &Context<'_>, flow: u32) -> bool {
    sender.offer(cx, demand(flow), |pool, frame, _| pool.copy(frame, &[flow as u8; 1264]))
}

fn fill(sender: &mut Sender, cx: &Context<'_>, flow: u32) {
    while offer(sender, cx, flow) {}
}

fn flows(rx: &mut Rx) -> Vec<u8> {
    rx.receive(16).iter().map(|frame| frame[0]).collect()
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn a_full_queue_holds_back_its_own_sender_and_wakes_it_later() {
    let ((mut sender, mut rx), counters) = (link(), Counters::default());
    let (cx, wakes) = (at(0, &counters), Arc::<Wakes>::default());
    fill(&mut sender, &cx, 0);
    assert!(!sender.is_ready(&cx, demand(0), &wakes.clone().into()));
    assert!(offer(&mut sender, &cx, 1), "another flow still has room");
    assert_eq!(sender.service(&cx), Next::At(50 * MICROSECOND));
    assert_eq!(wakes.0.load(Ordering::Relaxed), 0);

    let mut received = flows(&mut rx);
    while sender.service(&cx) != Next::Idle {
        received.extend(flows(&mut rx));
    }
    received.extend(flows(&mut rx));
    assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    assert_eq!(received.iter().filter(|&&flow| flow == 1).count(), 4);
    assert_eq!(received.last(), Some(&0), "the later flow did not wait for the whole backlog");
}

#[test]
fn a_ring_that_stops_is_reported_and_releases_its_senders() {
    let ((mut sender, mut rx), counters) = (link(), Counters::default());
    let wakes = Arc::<Wakes>::default();
    fill(&mut sender, &at(0, &counters), 0);
    assert!(!sender.is_ready(&at(0, &counters), demand(0), &wakes.clone().into()));

    let (mut now, mut looks) = (0, 0);
    while !sender.is_stalled() {
        let Next::At(next) = sender.service(&at(now, &counters)) else {
            panic!("no timer was asked for");
        };
        (now, looks) = (next, looks + 1);
    }
    assert!(now < 3 * SECOND && looks < 50, "{looks} looks in {now} ns");
    let mut stats = Stats::default();
    counters.add_to(&mut stats);
    assert_eq!((stats.tx_stalls, wakes.0.load(Ordering::Relaxed)), (1, 1));

    flows(&mut rx);
    sender.service(&at(now, &counters));
    assert!(!sender.is_stalled());
}

#[test]
fn a_rate_cap_is_met_and_shared_equally() {
    let ((mut sender, mut rx), counters) = (link(), Counters::default());
    let limiter = Limiter::new(100_000_000);
    let (mut now, mut received) = (0, [0usize; 4]);
    while now < SECOND {
        let cx = Context { limiter: Some(&limiter), ..at(now, &counters) };
        (0..4).for_each(|flow| fill(&mut sender, &cx, flow));
        match sender.service(&cx) {
            Next::At(next) => now = next,
            next => assert_eq!(next, Next::Again),
        }
        flows(&mut rx).into_iter().for_each(|flow| received[usize::from(flow)] += 1);
    }
    assert!(received.iter().all(|count| count.abs_diff(2500) <= 2), "{received:?}");
}

#[test]
fn a_panic_while_building_loses_no_frame() {
    let ((mut sender, _rx), counters) = (link(), Counters::default());
    let offer = || sender.offer(&at(0, &counters), demand(0), |_, _, _| panic!("a caller's bug"));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(offer)).unwrap_err();
    let mut stats = Stats::default();
    sender.count_frames().add_to(&mut stats);
    assert_eq!((stats.frames, stats.frames_lost), (128, 0));
}
