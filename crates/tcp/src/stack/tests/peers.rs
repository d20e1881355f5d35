//! What real peers do that smoltcp alone gets wrong.

use smoltcp::{socket::tcp::State, wire::TcpControl};

use super::{
    scripted::{Peer, payload_len},
    simulation::{Simulation, sent},
    transfers::exchange,
};
use crate::{options::Options, stack::time::SECOND};

#[test]
fn a_closed_window_that_acknowledges_our_fin_draws_no_probes() {
    let mut peer = Peer::new();
    peer.write(100);
    peer.stack.release(peer.token);
    peer.replies(0);
    peer.send(TcpControl::None, 1, 50, 0, &[]);
    peer.send(TcpControl::None, 1, 101, 0, &[]);
    assert_eq!(peer.stack.connection(peer.token).state(), State::FinWait2);
    assert_eq!(peer.replies(SECOND).len(), 0);
}

#[test]
fn what_has_not_been_sent_cannot_be_acknowledged() {
    let mut peer = Peer::new();
    peer.write(100_000);
    peer.replies(0);
    peer.send(TcpControl::None, 1, 100_000, 60_000, &[]);
    assert_eq!(peer.stack.connection(peer.token).socket().send_queue(), 100_000);
}

/// Scaling rounds our window down, so its edge can move back past bytes that are on their way.
#[test]
fn an_acknowledgement_counts_though_it_is_numbered_just_past_our_window() {
    let mut peer = Peer::new();
    let mut at = 1;
    for len in [1001].into_iter().chain([1000; 131]) {
        peer.send(TcpControl::None, at, 0, 60_000, &vec![0; len]);
        peer.replies(SECOND);
        at += len as i32;
    }
    peer.write(100);
    let reply = peer.replies(SECOND).remove(0);
    assert_eq!(reply.window_len(), 0);
    peer.send(TcpControl::None, reply.ack_number().0 + 3, 100, 60_000, &[]);
    assert_eq!(peer.stack.connection(peer.token).socket().send_queue(), 0);
}

#[test]
fn a_download_waits_for_no_delayed_ack_and_fills_its_segments() {
    let mut random = fastrand::Rng::with_seed(1);
    let edges = [1461, 2048, 2049, 128 << 10, (128 << 10) + 81, (1 << 20) + 81];
    for len in edges.into_iter().chain((0..40).map(|_| random.usize(1..400_000))) {
        for nodelay in [false, true] {
            let mut peer = Peer::new();
            peer.stack.connection(peer.token).set_nodelay(nodelay);
            let lens = peer.download(len);
            assert_eq!(lens.iter().sum::<usize>(), len, "nodelay: {nodelay}");
            assert!(lens.len() <= len / 1400 + 3, "{len} bytes in {} segments", lens.len());
        }
    }
}

#[test]
fn short_writes_are_joined_while_one_is_unacknowledged_unless_nodelay_is_set() {
    for (nodelay, expected) in [(false, [10, 0, 0, 20]), (true, [10, 10, 10, 0])] {
        let mut peer = Peer::new();
        peer.stack.connection(peer.token).set_nodelay(nodelay);
        let sent = [0, 1, 2, 3].map(|step| {
            match step {
                3 => peer.send(TcpControl::None, 1, 10, 60_000, &[]),
                _ => _ = peer.write(10),
            }
            peer.replies(0).iter().map(payload_len).sum::<usize>()
        });
        assert_eq!(sent, expected);
    }
}

#[test]
fn a_reply_leaves_before_the_reset_for_unread_data() {
    let mut peer = Peer::new();
    peer.send(TcpControl::None, 1, 0, 60_000, b"unread");
    peer.write(100);
    peer.stack.release(peer.token);
    let replies = peer.replies(0);
    let replies: Vec<_> =
        replies.iter().map(|reply| (payload_len(reply), reply.fin(), reply.rst())).collect();
    assert_eq!(replies, [(100, false, false), (0, false, true)]);
}

#[test]
fn a_peer_that_has_closed_its_half_can_still_open_its_window() {
    let mut peer = Peer::new();
    peer.send(TcpControl::Fin, 1, 0, 0, &[]);
    peer.write(100);
    peer.stack.release(peer.token);
    peer.replies(0);
    peer.send(TcpControl::None, 2, 0, 60_000, &[]);
    assert_eq!(peer.replies(0).iter().map(payload_len).sum::<usize>(), 100);
    peer.send(TcpControl::None, 2, 100, 60_000, &[]);
    assert!(peer.replies(0)[0].fin());
}

#[test]
fn a_syn_that_follows_the_end_of_a_connection_at_once_starts_another() {
    let mut peer = Peer::new();
    peer.send(TcpControl::Rst, 1, 0, 0, &[]);
    peer.send(TcpControl::Syn, 5000, 0, 1000, &[]);
    let replies = peer.replies(0);
    assert!(replies.len() == 1 && replies[0].syn());
}

#[test]
fn data_and_a_fin_are_taken_with_an_old_ack_but_their_window_is_not() {
    let mut peer = Peer::new();
    peer.write(100);
    peer.replies(0);
    peer.send(TcpControl::None, 1, 100, 60_000, &[]);
    peer.send(TcpControl::None, 1, 50, 0, b"late");
    assert_eq!(peer.read(), b"late");
    peer.send(TcpControl::Fin, 5, 0, 0, b"last");
    assert_eq!(peer.read(), b"last");
    assert_eq!(peer.state(), State::CloseWait);

    peer.write(1000);
    assert_eq!(peer.replies(0).iter().map(payload_len).sum::<usize>(), 1000);
}

#[test]
fn two_stacks_recover_when_all_acknowledgements_were_lost_both_ways() {
    let mut simulation = Simulation::new(Options::new(), 0);
    let tokens = simulation.connect(1000);
    let flights = [0, 1].map(|end| {
        let stack = &mut simulation.stacks[end];
        stack.connection(tokens[end]).set_nodelay(true);
        stack.connection(tokens[end]).with_socket(|socket| socket.send_slice(&[7; 2000])).unwrap();
        stack.notify(tokens[end]);
        sent(stack, simulation.now)
    });
    for (end, flight) in flights.into_iter().enumerate() {
        for (path, bytes) in flight {
            let path = super::simulation::reverse(path);
            simulation.stacks[1 - end].receive(path, &bytes, true, simulation.now);
        }
    }
    simulation.loss = 1.0;
    simulation.run_until(|simulation| simulation.now > SECOND);
    simulation.loss = 0.0;
    assert!(exchange(&mut simulation, tokens, [&[], &[]]) == [[7; 2000]; 2]);
}
