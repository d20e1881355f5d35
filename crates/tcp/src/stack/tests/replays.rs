//! Copies of the segments of a connection that has ended.

use std::task::Waker;

use smoltcp::wire::TcpControl;

use super::{
    handshakes::flood,
    scripted::{PORT, Peer},
    simulation::{from, listening, sent, workers},
};
use crate::{
    options::Options,
    stack::{
        Nanos, Stack,
        time::{MILLISECOND, SECOND},
        time_wait::TimeWait,
    },
};

#[derive(Clone, Copy, Debug)]
enum Close {
    ClientFirst,
    ServerFirst,
    /// The server closes first, and another connection takes its slot in TIME-WAIT.
    Evicted,
    ClientResets,
    ServerResets,
}

const CLOSES: [Close; 5] = [
    Close::ClientFirst,
    Close::ServerFirst,
    Close::Evicted,
    Close::ClientResets,
    Close::ServerResets,
];

/// Serves one request, and ends its connection.
fn serve(stack: Stack, close: Close) -> Peer {
    let mut peer = Peer::unconnected(stack);
    peer.connect(0);
    peer.send(TcpControl::Psh, 1, 0, 60_000, b"pay");
    if !matches!(close, Close::ServerResets) {
        assert_eq!(peer.read(), b"pay");
    }
    match close {
        Close::ClientFirst => {
            peer.send(TcpControl::Fin, 4, 0, 60_000, &[]);
            peer.shut_down();
            peer.send(TcpControl::None, 5, 1, 60_000, &[]);
        }
        Close::ServerFirst | Close::Evicted => {
            peer.shut_down();
            peer.send(TcpControl::Fin, 4, 1, 60_000, &[]);
        }
        Close::ClientResets => peer.send(TcpControl::Rst, 4, 0, 0, &[]),
        Close::ServerResets => {}
    }
    peer.stack.release(peer.token);
    peer.replies(0);
    assert_eq!(peer.stack.stats.connections, 0);
    if matches!(close, Close::Evicted) {
        peer.stack.time_wait = TimeWait::new(1);
    }
    peer
}

/// Whether the copies start a connection.
fn is_fooled(stack: &mut Stack, copies: &[Vec<u8>], now: Nanos) -> bool {
    for bytes in copies {
        stack.receive(from(PORT), bytes, false, now);
        sent(stack, now);
    }
    stack.accept(Waker::noop()).unwrap().is_some()
}

/// Replays each kind of close, with and without its SYN, to its own worker and to another.
fn assert_no_replay(is_flooded_before: bool, is_flooded_after: bool) {
    for close in CLOSES {
        for now in [MILLISECOND, 33 * SECOND] {
            let [mut own, mut other] = workers();
            if is_flooded_before {
                flood(&mut own, 0);
            }
            let Peer { stack: mut own, history, .. } = serve(own, close);
            for stack in [&mut other, &mut own] {
                if is_flooded_after && stack.stats.cookies_sent == 0 {
                    flood(stack, 0);
                }
                assert!(!is_fooled(stack, &history[1..], now), "{close:?} at {now}, without SYN");
                assert!(!is_fooled(stack, &history, now), "{close:?} at {now}");
            }
        }
    }
}

#[test]
fn copies_of_an_ended_connection_start_no_other() {
    assert_no_replay(false, false);
}

#[test]
fn a_flood_makes_no_cookie_of_an_earlier_handshake() {
    assert_no_replay(false, true);
}

#[test]
fn a_cookie_is_redeemed_only_once_on_any_worker() {
    assert_no_replay(true, false);
    assert_no_replay(true, true);
}

#[test]
fn copies_are_refused_though_a_coarse_clock_has_not_moved() {
    let mut peer = serve(listening(Options::new()), Close::ClientFirst);
    assert!(!is_fooled(&mut peer.stack, &peer.history, 0));
}

#[test]
fn initial_sequence_numbers_rise_with_the_clock() {
    let mut peer = Peer::unconnected(listening(Options::new()));
    let [first, second] = [SECOND, 2 * SECOND].map(|now| {
        peer.now = now;
        peer.send(TcpControl::Syn, 0, 0, 1000, &[]);
        let initial = peer.replies(now)[0].seq_number();
        peer.send(TcpControl::Rst, 1, 0, 0, &[]);
        initial
    });
    assert_eq!(second.0.wrapping_sub(first.0) as u64, SECOND / 64);
}

#[test]
fn a_new_syn_ends_time_wait_and_is_answered_above_the_old_numbers() {
    let mut peer = Peer::new();
    peer.download(100_000);
    peer.shut_down();
    peer.send(TcpControl::Fin, 1, 100_001, 60_000, &[]);
    peer.replies(0);
    let old_end = peer.start + 100_001;

    peer.send(TcpControl::Syn, 5000, 0, 1000, &[]);
    let reply = peer.replies(0).remove(0);
    assert!(reply.syn() && reply.seq_number() >= old_end);
    peer.start = reply.seq_number() + 1;
    peer.send(TcpControl::None, 5001, 0, 60_000, &[]);
    assert_eq!(peer.stack.stats.established, 2);
}
