//! Segments from someone who knows a connection's addresses, and guesses its numbers (RFC 5961).

use std::io::ErrorKind;

use smoltcp::{
    socket::tcp::State,
    wire::{TcpControl, TcpSeqNumber},
};

use super::{
    scripted::{PORT, Peer, payload_len},
    simulation::{CLIENT, SERVER, Simulation, from, reverse, sent},
};
use crate::{
    addresses::Path,
    options::Options,
    stack::{
        outbox,
        time::{MILLISECOND, SECOND},
    },
};

const SYNCHRONISED: [State; 7] = [
    State::Established,
    State::FinWait1,
    State::FinWait2,
    State::CloseWait,
    State::Closing,
    State::LastAck,
    State::TimeWait,
];

/// A connection with nothing left to send, and the numbers that come next each way.
struct Target {
    peer: Peer,
    send_next: TcpSeqNumber,
    receive_next: i32,
}

impl Target {
    fn new(state: State) -> Self {
        let mut peer = Peer::new();
        if matches!(state, State::CloseWait | State::LastAck) {
            peer.send(TcpControl::Fin, 1, 0, 60_000, &[]);
        }
        let has_sent_fin = !matches!(state, State::Established | State::CloseWait);
        if has_sent_fin {
            peer.shut_down();
        }
        match state {
            State::FinWait2 => peer.send(TcpControl::None, 1, 1, 60_000, &[]),
            State::Closing => peer.send(TcpControl::Fin, 1, 0, 60_000, &[]),
            State::TimeWait => peer.send(TcpControl::Fin, 1, 1, 60_000, &[]),
            _ => {}
        }
        peer.now = 20 * MILLISECOND;
        peer.replies(peer.now);
        assert_eq!(peer.state(), state);
        let is_receiving = matches!(state, State::Established | State::FinWait1 | State::FinWait2);
        Self {
            send_next: peer.start + usize::from(has_sent_fin),
            receive_next: if is_receiving { 1 } else { 2 },
            peer,
        }
    }

    /// Sends a segment that is `ahead` of the next number, and counts the challenge ACKs.
    fn challenges(&mut self, control: TcpControl, ahead: i32) -> usize {
        self.peer.send(control, self.receive_next.wrapping_add(ahead), 0, 60_000, &[]);
        let replies = self.peer.replies(self.peer.now);
        for reply in &replies {
            assert!(reply.ack() && !reply.rst() && reply.segment_len() == 0);
            assert_eq!(reply.seq_number(), self.send_next);
            assert_eq!(reply.ack_number().0, self.receive_next);
        }
        replies.len()
    }
}

#[test]
fn only_a_reset_with_the_exact_number_ends_a_connection() {
    for state in SYNCHRONISED {
        let mut target = Target::new(state);
        for (ahead, challenges) in [(20_000, 1), (1, 1), (-1, 0), (1 << 20, 0), (i32::MIN, 0)] {
            assert_eq!(target.challenges(TcpControl::Rst, ahead), challenges, "{state} {ahead}");
            assert_eq!(target.peer.state(), state);
        }
        assert_eq!(target.challenges(TcpControl::Rst, 0), 0);
        if state != State::TimeWait {
            let error = target.peer.stack.connection(target.peer.token).error;
            assert_eq!(error, Some(ErrorKind::ConnectionReset), "{state}");
        }
        target.peer.send(TcpControl::Syn, -5000, 0, 1000, &[]);
        assert!(target.peer.replies(target.peer.now)[0].syn(), "{state}");
    }
}

#[test]
fn a_syn_on_a_connection_draws_a_challenge() {
    for state in SYNCHRONISED {
        let mut target = Target::new(state);
        // In TIME-WAIT, a SYN with a later number starts a new connection.
        let later: &[i32] = if state == State::TimeWait { &[] } else { &[0, 20_000] };
        for &ahead in [-2, -1 << 30].iter().chain(later) {
            assert_eq!(target.challenges(TcpControl::Syn, ahead), 1, "{state} {ahead}");
            assert_eq!(target.peer.state(), state);
        }
    }
}

#[test]
fn challenges_are_limited_and_the_allowance_comes_back() {
    for state in SYNCHRONISED {
        let mut target = Target::new(state);
        let mut challenges = 0;
        for _ in 0..100 {
            challenges += target.challenges(TcpControl::Rst, 100);
            challenges += target.challenges(TcpControl::Syn, -100);
        }
        assert_eq!(challenges, 5, "{state}");
        target.peer.now += SECOND / 2;
        target.peer.replies(target.peer.now);
        assert_eq!(target.challenges(TcpControl::Rst, 100), 1, "{state}");
        assert_eq!(target.challenges(TcpControl::Rst, 100), 0, "{state}");
    }
}

/// A shared limit would tell an attacker whether its guess had drawn a challenge (CVE-2016-5696).
#[test]
fn one_connections_challenges_use_up_none_of_anothers() {
    let mut simulation = Simulation::new(Options::new(), 0);
    let ports = [1000, 1001];
    for port in ports {
        simulation.connect(port);
    }
    let server = &mut simulation.stacks[SERVER];
    for port in ports {
        let mut syn = [0; 20];
        outbox::emit(&outbox::header((port, 80), TcpControl::Syn, TcpSeqNumber(7), None), &mut syn);
        for _ in 0..100 {
            server.receive(from(port), &syn, true, simulation.now);
        }
        assert_eq!(sent(server, simulation.now).len(), 5);
    }
}

#[test]
fn data_is_refused_unless_its_ack_is_within_a_window_of_ours() {
    // The peer's largest window is 60,000 bytes, and no ACK may lie before our first byte.
    for (len, oldest) in [(100, 0), (100_000, 40_000)] {
        let mut peer = Peer::new();
        peer.download(len);
        peer.send(TcpControl::None, 1, len, 60_000, &[]);
        for acked in [usize::wrapping_sub(oldest, 1), len + 1, len + (1 << 30), len + (1 << 31)] {
            peer.send(TcpControl::Fin, 1, acked, 60_000, b"forged");
            assert_eq!(peer.read(), b"", "{acked} of {len}");
            assert_eq!(peer.state(), State::Established);
            let replies = peer.replies(0);
            assert_eq!(replies.len(), 1, "{acked} of {len}");
            assert_eq!(replies[0].ack_number().0, 1);
        }
        peer.send(TcpControl::None, 1, oldest, 60_000, b"real");
        assert_eq!(peer.read(), b"real");
    }
}

#[test]
fn an_ack_from_outside_the_window_changes_nothing() {
    let mut peer = Peer::new();
    peer.write(10);
    peer.replies(0);
    peer.send(TcpControl::None, 1 << 30, 10, 0, &[]);
    // Nagle's algorithm holds this write back only if the first still counts as unacknowledged.
    peer.write(10);
    assert_eq!(peer.replies(0).iter().map(payload_len).sum::<usize>(), 0);
    assert_eq!(peer.stack.connection(peer.token).socket().send_queue(), 20);
}

#[test]
fn a_repeated_fin_is_always_acknowledged() {
    for state in [State::CloseWait, State::Closing, State::LastAck, State::TimeWait] {
        let mut target = Target::new(state);
        for _ in 0..20 {
            assert_eq!(target.challenges(TcpControl::Fin, -1), 1, "{state}");
        }
    }
}

#[test]
fn a_forged_segment_does_not_change_the_way_of_later_ones() {
    let mut peer = Peer::new();
    let mut reset = [0; 20];
    outbox::emit(&outbox::header((PORT, 80), TcpControl::Rst, TcpSeqNumber(99), None), &mut reset);
    peer.stack.receive(Path { through_kernel: true, ..from(PORT) }, &reset, true, 0);
    assert_eq!(peer.stack.stats.challenges_sent, 1);
    peer.write(10);
    assert_eq!(peer.replies(0).iter().map(payload_len).sum::<usize>(), 10);
}

#[test]
fn data_after_the_peers_fin_is_not_read() {
    let mut peer = Target::new(State::CloseWait).peer;
    peer.send(TcpControl::None, 2, 0, 60_000, b"forged");
    assert_eq!(peer.read(), b"");
}

#[test]
fn a_reset_that_follows_lost_data_takes_effect_through_the_challenge() {
    let mut simulation = Simulation::new(Options::new(), 0);
    let [client, server] = simulation.connect(1000);
    let now = simulation.now;
    let stack = &mut simulation.stacks[SERVER];
    stack.connection(server).with_socket(|socket| socket.send_slice(b"lost")).unwrap();
    stack.notify(server);
    sent(stack, now);
    stack.connection(server).abort(ErrorKind::ConnectionAborted);
    stack.release(server);
    let (path, reset) = sent(stack, now).remove(0);

    simulation.stacks[CLIENT].receive(reverse(path), &reset, true, now);
    assert!(!simulation.stacks[CLIENT].connection(client).has_ended());
    simulation.run_until(|simulation| simulation.stacks[CLIENT].connection(client).has_ended());
    assert_eq!(simulation.now - now, 2 * simulation.delay);
}
