//! Sharing rings between sockets, on the in-memory rings.

use std::{pin::pin, task};

use qxdp_umem::{Layout, Queue, Tx};
use qxdp_wire::{Ecn, Flow, Template};

use super::*;

fn link() -> (Tx, Receiver) {
    let (near, far) = Queue::pair(Layout::default()).unwrap();
    (near.tx, Receiver::new(vec![far.rx], 7, None))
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
