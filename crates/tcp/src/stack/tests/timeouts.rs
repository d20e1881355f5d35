//! When the retransmission timer fires, and what it sends.

use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber};

use super::{
    handshakes::flood,
    scripted::{PORT, Peer, payload_len},
    simulation::{SERVER, Simulation, from, listening, stack},
};
use crate::{
    options::Options,
    stack::{
        Nanos, outbox,
        time::{MILLISECOND, SECOND},
    },
};

/// Has the server write 100 bytes after `acked`, which are acknowledged after `delay`. Returns how
/// many segments it sends meanwhile.
fn round(peer: &mut Peer, acked: &mut usize, delay: Nanos) -> usize {
    *acked += peer.write(100);
    let mut segments = peer.replies(peer.now).len();
    peer.now += delay;
    segments += peer.replies(peer.now).len();
    peer.send(TcpControl::None, 1, *acked, 60_000, &[]);
    segments
}

/// Runs the server's timers until it sends something, and returns the number of bytes.
fn await_timeout(peer: &mut Peer) -> usize {
    loop {
        peer.now = peer.now.max(peer.stack.due_at().unwrap());
        let replies = peer.replies(peer.now);
        if !replies.is_empty() {
            return replies.iter().map(payload_len).sum();
        }
    }
}

/// A connection whose round trip has never varied, and the bytes that it has sent.
fn steady(round_trip: Nanos) -> (Peer, usize) {
    let mut peer = Peer::unconnected(listening(Options::new()));
    peer.connect(round_trip);
    let mut acked = 0;
    for _ in 0..50 {
        assert_eq!(round(&mut peer, &mut acked, round_trip), 1);
    }
    (peer, acked)
}

#[test]
fn a_delayed_ack_causes_no_timeout_on_any_path() {
    for round_trip in [250, 1, 100, 180, 600, 950].map(|millis| millis * MILLISECOND) {
        let (mut peer, mut acked) = steady(round_trip);
        for lateness in [40, 0, 0, 40, 0, 180].map(|millis| millis * MILLISECOND) {
            assert_eq!(round(&mut peer, &mut acked, round_trip + lateness), 1, "{round_trip}");
        }
    }
}

#[test]
fn a_loss_is_repaired_200_ms_after_its_ack_was_due_and_then_with_backoff() {
    for round_trip in [0, 50, 250, 900] {
        let (mut peer, _) = steady(round_trip * MILLISECOND);
        peer.write(100);
        peer.replies(peer.now);
        for factor in [1, 2, 4] {
            let sent_at = peer.now;
            assert_eq!(await_timeout(&mut peer), 100);
            let waited = (peer.now - sent_at + MILLISECOND / 2) / MILLISECOND;
            assert_eq!(waited, factor * (round_trip + 200));
        }
    }
}

#[test]
fn the_timeout_follows_a_round_trip_that_grows() {
    let (mut peer, mut acked) = steady(MILLISECOND);
    for millis in (10..500).step_by(10).chain([500; 50]).chain([540]) {
        assert_eq!(round(&mut peer, &mut acked, millis * MILLISECOND), 1, "{millis}");
    }
}

#[test]
fn a_handshake_by_cookie_is_not_taken_for_a_short_path() {
    let mut peer = Peer::unconnected(listening(Options::new()));
    flood(&mut peer.stack, 0);
    peer.connect(250 * MILLISECOND);
    assert_eq!(round(&mut peer, &mut 0, 290 * MILLISECOND), 1);
}

#[test]
fn a_repeated_syn_ack_is_not_taken_for_a_short_path() {
    let mut peer = Peer::unconnected(listening(Options::new()));
    peer.send(TcpControl::Syn, 0, 0, 1000, &[]);
    peer.now = 240 * MILLISECOND;
    peer.connect(10 * MILLISECOND);
    assert_eq!(round(&mut peer, &mut 0, 290 * MILLISECOND), 1);
}

#[test]
fn our_syn_is_sent_once_on_a_long_path() {
    let mut simulation = Simulation::new(Options::new(), 0);
    simulation.delay = 125 * MILLISECOND;
    simulation.connect(1000);
    assert_eq!(simulation.serial, 3);
}

#[test]
fn a_silent_peer_is_given_two_minutes_on_a_long_path_too() {
    let mut simulation = Simulation::new(Options::new(), 0);
    simulation.delay = 400 * MILLISECOND;
    let [_, token] = simulation.connect(1000);
    let cut_at = simulation.now;
    simulation.loss = 1.0;
    simulation.run_until(|simulation| simulation.stacks[SERVER].connection(token).has_ended());
    assert_eq!((simulation.now - cut_at + SECOND / 2) / SECOND, 120);
}

/// The bytes that follow a timeout, when much is waiting to be sent.
fn loss_window(peer: &mut Peer) -> usize {
    peer.write(50_000);
    peer.replies(peer.now);
    await_timeout(peer)
}

#[test]
fn one_of_our_segments_follows_a_timeout_whatever_size_the_peer_takes() {
    for (max_segment, expected) in
        [(Some(8960), 1460), (Some(1200), 1200), (Some(0), 536), (None, 536)]
    {
        let mut client = Peer::unconnected(listening(Options::new()));
        client.max_segment = max_segment;
        client.connect(0);
        assert_eq!(loss_window(&mut client), expected);

        let mut server = Peer::unconnected(stack(Options::new()));
        server.token = server.stack.connect(from(PORT).tuple, 0).unwrap();
        server.start = server.replies(0)[0].seq_number() + 1;
        server.deliver(&TcpRepr {
            window_len: 60_000,
            max_seg_size: max_segment,
            ..outbox::header((PORT, 80), TcpControl::Syn, TcpSeqNumber(0), Some(server.start))
        });
        assert_eq!(loss_window(&mut server), expected);
    }
}

#[test]
fn no_more_than_a_segment_follows_a_timeout_once_the_path_mtu_has_fallen() {
    let mut peer = Peer::unconnected(listening(Options::new()));
    peer.stack.mtu = 9000;
    peer.max_segment = Some(8960);
    peer.connect(0);
    peer.stack.set_path_mtu(&from(PORT).tuple, 1500);
    assert!((1..=1460).contains(&loss_window(&mut peer)));
}
