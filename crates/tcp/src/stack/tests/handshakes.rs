//! Segments that belong to no connection, and floods of them.

use std::task::Waker;

use qxdp_lab::random_bytes;
use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber};

use super::{
    simulation::{SERVER, Simulation, from, listening, reverse, sent, stack, workers},
    transfers::exchange,
};
use crate::{
    options::Options,
    stack::{
        Connection, Nanos, Stack, accepting::MAX_HALF_OPEN, cookies::COOKIE_PERIOD, outbox,
        time::SECOND,
    },
};

const FIRST: TcpSeqNumber = TcpSeqNumber(-1);

fn segment(port: u16, control: TcpControl, ack: Option<TcpSeqNumber>) -> Vec<u8> {
    let sequence = FIRST + usize::from(control != TcpControl::Syn);
    let header = outbox::header((port, 80), control, sequence, ack);
    let mut bytes = vec![0; 20];
    outbox::emit(&header, &mut bytes);
    bytes
}

/// The flags and the sequence number of the reply, if there is one.
fn ask(
    stack: &mut Stack,
    port: u16,
    control: TcpControl,
    ack: Option<TcpSeqNumber>,
    now: Nanos,
) -> Option<(TcpControl, TcpSeqNumber)> {
    stack.receive(from(port), &segment(port, control, ack), true, now);
    let (_, reply) = sent(stack, now).into_iter().find(|(path, _)| *path == from(port))?;
    Some((parse(&reply).control, parse(&reply).seq_number))
}

fn parse(bytes: &[u8]) -> TcpRepr<'_> {
    outbox::parse(bytes).unwrap()
}

pub(super) fn flood(stack: &mut Stack, now: Nanos) {
    // Each worker gets ports of its own, or it would hand the SYNs over.
    let first = 2000 + 20_000 * stack.table.worker as u16;
    for port in first..first + 3 * MAX_HALF_OPEN as u16 {
        assert_eq!(ask(stack, port, TcpControl::Syn, None, now).unwrap().0, TcpControl::Syn);
    }
}

#[test]
fn a_flood_of_syns_takes_no_buffer_and_shuts_nobody_out() {
    let mut simulation = Simulation::new(Options::new().max_connections(2), 0);
    let earlier = simulation.connect(1000);
    flood(&mut simulation.stacks[SERVER], simulation.now);
    let stats = simulation.stacks[SERVER].stats;
    assert_eq!((stats.connections, stats.half_open), (1, MAX_HALF_OPEN));
    assert_eq!(stats.cookies_sent, 2 * MAX_HALF_OPEN);

    let by_cookie = simulation.connect(1001);
    assert_eq!(simulation.stacks[SERVER].stats.cookies_sent, stats.cookies_sent + 1);
    for tokens in [earlier, by_cookie] {
        let [up, down] = [0, 1].map(|seed| random_bytes(500_000, seed));
        assert!(exchange(&mut simulation, tokens, [&up, &down]) == [down, up]);
    }
}

#[test]
fn a_cookie_holds_only_for_its_own_flow_and_not_for_long() {
    let mut stack = listening(Options::new());
    flood(&mut stack, 0);
    let [first, second] =
        [1, 2].map(|port| ask(&mut stack, port, TcpControl::Syn, None, 0).unwrap().1);
    for (port, cookie, now, connections) in [
        (3, first, 0, 0),
        (1, first + 256, 0, 0),
        (1, first + 1, 0, 0),
        (1, first, COOKIE_PERIOD, 1),
        (2, second, 2 * COOKIE_PERIOD, 1),
    ] {
        ask(&mut stack, port, TcpControl::None, Some(cookie + 1), now);
        assert_eq!(stack.stats.connections, connections, "port {port} at {now}");
    }
}

#[test]
fn an_unfinished_handshake_is_repeated_four_times_and_then_forgotten() {
    let mut stack = listening(Options::new());
    ask(&mut stack, 1, TcpControl::Syn, None, 0).unwrap();
    let mut timers = Vec::new();
    while let Some(now) = stack.due_at() {
        timers.push((now / SECOND, sent(&mut stack, now).len()));
    }
    assert_eq!(timers, [(1, 1), (3, 1), (7, 1), (15, 1), (31, 0)]);
    assert_eq!(stack.stats.half_open, 0);
}

#[test]
fn a_stranger_is_reset_but_a_reset_is_not_answered() {
    let mut stack = listening(Options::new());
    let ack = TcpSeqNumber(5);
    assert_eq!(ask(&mut stack, 1, TcpControl::None, Some(ack), 0), Some((TcpControl::Rst, ack)));
    assert_eq!(ask(&mut stack, 1, TcpControl::Rst, Some(ack), 0), None);
    stack.stop_listening();
    assert_eq!(ask(&mut stack, 1, TcpControl::Syn, None, 0).unwrap().0, TcpControl::Rst);
}

#[test]
fn at_the_limit_a_handshake_waits_for_a_connection_to_end() {
    let mut stack = listening(Options::new().max_connections(1));
    let initials = [1, 2].map(|port| ask(&mut stack, port, TcpControl::Syn, None, 0).unwrap().1);
    for (port, initial) in (1..).zip(initials) {
        ask(&mut stack, port, TcpControl::None, Some(initial + 1), 0);
    }
    assert_eq!(ask(&mut stack, 3, TcpControl::Syn, None, 0), None);
    assert_eq!((stack.stats.connections, stack.stats.dropped_full), (1, 2));

    let (token, _) = stack.accept(Waker::noop()).unwrap().unwrap();
    stack.release(token);
    ask(&mut stack, 1, TcpControl::Rst, None, 0);
    ask(&mut stack, 2, TcpControl::None, Some(initials[1] + 1), 0);
    assert_eq!(stack.accept(Waker::noop()).unwrap().unwrap().1, from(2).tuple);
}

#[test]
fn our_syn_ack_announces_the_window_scale_that_smoltcp_goes_on_to_use() {
    for size in [4096, 65_535, 65_536, 100_000, 131_071, 131_072, 64 << 20] {
        let mut stack = stack(Options::new().receive_buffer(size));
        stack.connect(reverse(from(1)).tuple, 0).unwrap();
        let syn = sent(&mut stack, 0).remove(0).1;
        assert_eq!(parse(&syn).window_scale, Some(Connection::window_scale(size)), "{size}");
    }
}

#[test]
fn a_segment_that_reaches_another_worker_is_handed_to_its_own() {
    let [mut owner, mut other] = workers();
    let directory = owner.table.directory.clone();
    let (_, initial) = ask(&mut owner, 1, TcpControl::Syn, None, 0).unwrap();
    assert_eq!(ask(&mut other, 1, TcpControl::None, Some(initial + 1), 0), None);
    let segment = directory.dequeue(0, Waker::noop()).unwrap();
    owner.receive(segment.path, &segment.bytes, segment.may_hand_over, 0);
    assert_eq!((owner.stats.established, other.stats.handed_over), (1, 1));

    for _ in 0..5000 {
        ask(&mut other, 1, TcpControl::None, Some(initial + 1), 0);
    }
    assert_eq!(other.stats.dropped_mailbox_full, 5000 - 4096);
}
