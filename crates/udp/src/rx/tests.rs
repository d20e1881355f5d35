//! Sharing rings between sockets, on the in-memory rings.

use std::{pin::pin, sync::atomic::AtomicUsize, task};

use qxdp_umem::{Layout, Queue, Tx};
use qxdp_wire::{Ecn, Flow, Template};

use super::*;
use crate::{
    Builder, Stats,
    budget::Limits,
    device::{Device, Offers},
    program::Gate,
};

fn link() -> (Tx, Receiver) {
    let (near, far) = Queue::pair(Layout::default()).unwrap();
    (near.tx, Receiver::new(vec![GatedRx::new(far.rx, Gate::detached(), 512)], 7, None))
}

fn join(receiver: &Receiver, local: &str) -> Arc<Mailbox> {
    let mailbox = Arc::new(Mailbox::new(Claim {
        local: local.parse().unwrap(),
        dual_stack: true,
        device: None,
        verify: Verify::All,
    }));
    receiver.join(mailbox.clone(), &Counters::default());
    mailbox
}

fn send(tx: &mut Tx, port: u16, payload: &[u8]) {
    let flow = Flow::new(([192, 0, 2, 2], 9).into(), ([192, 0, 2, 1], port).into());
    let mut frame = tx.take().unwrap();
    tx.pool().build(&mut frame, &Template::new(&flow).unwrap(), payload, Ecn::NotEct).unwrap();
    tx.submit(frame).unwrap();
    tx.kick().unwrap();
    tx.reclaim();
}

#[test]
fn an_unread_socket_fills_only_its_own_inbox() {
    let ((mut tx, receiver), counters) = (link(), Counters::default());
    let (read, unread) = (join(&receiver, "0.0.0.0:1"), join(&receiver, "0.0.0.0:2"));
    for _ in 0..5000 {
        send(&mut tx, 2, &[0; 1024]);
        send(&mut tx, 1, b"wanted");
        let check = &mut |datagram: &Datagram<'_>| assert_eq!(datagram.payload, b"wanted");
        assert_eq!(receiver.drain(Some(&read), 32, &counters, check).delivered, 1);
    }
    let mut stats = Stats::default();
    counters.add_to(&mut stats);
    assert_eq!(unread.collect(usize::MAX, &mut |_| {}), 2048);
    assert_eq!(stats.rx_dropped_inbox_full, 5000 - 2048);
}

#[test]
fn mail_wakes_its_reader_and_comes_before_the_ring() {
    let ((mut tx, receiver), counters) = (link(), Counters::default());
    let mailbox = join(&receiver, "[::]:1");
    let mut woken = pin!(mailbox.readers.notified());
    send(&mut tx, 1, b"first");
    receiver.distribute(32, &counters);
    assert!(woken.as_mut().poll(&mut task::Context::from_waker(task::Waker::noop())).is_ready());
    send(&mut tx, 1, b"second");

    let mut seen = Vec::new();
    let each = &mut |datagram: &Datagram<'_>| {
        assert_eq!(datagram.source, "[::ffff:192.0.2.2]:9".parse().unwrap());
        seen.push(datagram.payload.to_vec());
    };
    assert_eq!(
        receiver.drain(Some(&mailbox), 32, &counters, each),
        Drained { delivered: 0, more: true }
    );
    mailbox.collect(32, each);
    receiver.drain(Some(&mailbox), 32, &counters, each);
    assert_eq!(seen, [&b"first"[..], b"second"]);
}

#[test]
fn a_new_socket_does_not_get_its_predecessors_datagrams() {
    let ((mut tx, receiver), counters) = (link(), Counters::default());
    receiver.leave(&join(&receiver, "0.0.0.0:1"), &counters);
    send(&mut tx, 1, b"late");
    let mailbox = join(&receiver, "0.0.0.0:1");
    assert_eq!(receiver.drain(Some(&mailbox), 32, &counters, &mut |_| {}), Drained::default());
    assert!(!mailbox.has_mail());
}

/// A queue of an mlx5 with a ring of 1,024, which gets our port 1 and passes the rest on.
struct Mlx5 {
    tx: Tx,
    receiver: Receiver,
    mailbox: Arc<Mailbox>,
    passed: Arc<AtomicUsize>,
}

impl Mlx5 {
    fn new(layout: Layout) -> Self {
        let (gate, passed) = (Gate::detached(), Arc::new(AtomicUsize::new(0)));
        let (shared, count) = (gate.clone(), passed.clone());
        let program = move |frame: &[u8]| {
            let ours = Datagram::parse(frame, Verify::All).unwrap().destination.port() == 1;
            count.fetch_add((!ours).into(), Ordering::Relaxed);
            ours && shared.pass()
        };
        let (near, far) = Queue::pair_through_mlx5(layout, 1024, program).unwrap();
        let receiver = Receiver::new(vec![GatedRx::new(far.rx, gate, layout.rx_ring)], 7, None);
        Self { tx: near.tx, mailbox: join(&receiver, "0.0.0.0:1"), receiver, passed }
    }

    /// Reads all that waits, and returns how much that was.
    fn read(&self) -> usize {
        self.receiver
            .drain(Some(&self.mailbox), usize::MAX, &Counters::default(), &mut |_| {})
            .delivered
    }
}

#[test]
fn mlx5_never_stops_receiving_whatever_the_queue_count_the_mix_and_the_reader() {
    let mut random = fastrand::Rng::with_seed(5);
    for (queues, budget) in [(1, None), (16, None), (64, None), (16, Some(73 << 20))] {
        let device = Device {
            driver: Some("mlx5_core".into()),
            mtu: 1500,
            rx_queues: queues,
            tx_queues: queues,
            rx_descriptors: Some(1024),
            offers: Some(Offers { native: true, zero_copy: true, frags: true }),
            ..Device::default()
        };
        let options = budget.into_iter().fold(Builder::new("eth0"), Builder::memory_budget);
        let layout = device.zero_copy_plan(&options, Limits::default()).unwrap().layout(0);
        let (mut nic, mut others) = (Mlx5::new(layout), 0);
        for _ in 0..40 {
            let (our_share, reads) =
                (*random.choice(&[0.0, 0.05, 0.5, 1.0]).unwrap(), random.bool());
            nic.read();
            for _ in 0..random.usize(1..3000) {
                let ours = random.f64() < our_share;
                send(&mut nic.tx, if ours { 1 } else { 2 }, b"x");
                others += usize::from(!ours);
                assert!(!reads || nic.read() == usize::from(ours), "ours was lost: {layout:?}");
            }
            assert_eq!(
                nic.passed.load(Ordering::Relaxed),
                others,
                "the host's was lost: {layout:?}"
            );
        }
    }
}

#[test]
fn mlx5_stops_for_good_with_fewer_frames_than_its_ring() {
    let mut nic = Mlx5::new(Layout::default());
    for _ in 0..5000 {
        send(&mut nic.tx, 2, b"x");
        nic.read();
    }
    assert_eq!(nic.passed.load(Ordering::Relaxed), 512);
}
