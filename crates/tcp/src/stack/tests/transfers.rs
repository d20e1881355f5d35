//! Established connections.

use std::io::ErrorKind;

use qxdp_lab::random_bytes;
use smoltcp::{
    socket::tcp::RecvError,
    wire::{TcpPacket, TcpSeqNumber},
};

use super::simulation::{CLIENT, SERVER, Simulation, from, reverse, sent};
use crate::{
    options::Options,
    stack::{
        Token,
        time::{MILLISECOND, SECOND},
    },
};

/// Each end sends its contents, closes its half, and returns what it has read.
pub(super) fn exchange(
    simulation: &mut Simulation,
    tokens: [Token; 2],
    contents: [&[u8]; 2],
) -> [Vec<u8>; 2] {
    let mut unsent = contents;
    let mut read = [Vec::new(), Vec::new()];
    simulation.run_until(|simulation| {
        let mut has_ended = |end: usize| {
            let connection = simulation.stacks[end].connection(tokens[end]);
            assert_eq!(connection.error, None);
            let written =
                connection.with_socket(|socket| socket.send_slice(unsent[end])).unwrap_or(0);
            unsent[end] = &unsent[end][written..];
            let closes = unsent[end].is_empty() && connection.socket().may_send();
            if closes {
                connection.with_socket(|socket| socket.close());
            }
            let taken = connection.with_socket(|socket| {
                socket.recv(|data| {
                    read[end].extend_from_slice(data);
                    (data.len(), data.len())
                })
            });
            if written > 0 || closes || taken.is_ok_and(|len| len > 0) {
                simulation.stacks[end].notify(tokens[end]);
            }
            taken == Err(RecvError::Finished)
        };
        has_ended(CLIENT) & has_ended(SERVER)
    });
    read
}

#[test]
fn data_arrives_whole_both_ways_whatever_the_path_does() {
    for seed in 0..60 {
        let buffer = [4 << 10, 5000, 64 << 10, 128 << 10, 1 << 20][seed as usize % 5];
        let mut simulation =
            Simulation::new(Options::new().receive_buffer(buffer).send_buffer(buffer), seed);
        simulation.loss = [0.0, 0.01, 0.1][seed as usize % 3];
        simulation.disorder = [0.0, 0.05][seed as usize % 2];
        if simulation.loss < 0.1 {
            simulation.delay = [5, 125, 600][simulation.random.usize(..3)] * MILLISECOND;
        }
        let tokens = simulation.connect(1000);
        let [up, down] = [0, 1].map(|end| random_bytes(simulation.random.usize(..400_000), end));
        assert!(exchange(&mut simulation, tokens, [&up, &down]) == [down, up], "seed {seed}");

        for (stack, token) in simulation.stacks.iter_mut().zip(tokens) {
            stack.release(token);
        }
        simulation.run_until(|simulation| {
            simulation.stacks.iter().all(|stack| stack.stats.connections == 0)
        });
        assert!(simulation.stacks[CLIENT].is_finished());
        assert_eq!(simulation.stacks.each_ref().map(|stack| stack.stats.panics), [0, 0]);
    }
}

#[test]
fn an_idle_connection_lives_until_its_peer_has_been_silent_for_two_minutes() {
    let mut simulation = Simulation::new(Options::new(), 0);
    let [_, token] = simulation.connect(1000);
    simulation.run_until(|simulation| simulation.now > 1000 * SECOND);
    assert!(!simulation.stacks[SERVER].connection(token).has_ended());

    let cut_at = simulation.now;
    simulation.loss = 1.0;
    simulation.run_until(|simulation| simulation.stacks[SERVER].connection(token).has_ended());
    assert_eq!(simulation.stacks[SERVER].connection(token).error, Some(ErrorKind::TimedOut));
    assert!((89..=121).contains(&((simulation.now - cut_at) / SECOND)));
}

#[test]
fn a_peer_that_never_reads_or_never_closes_holds_a_dropped_stream_for_a_minute() {
    for unsent in [0, 100_000] {
        let mut simulation = Simulation::new(Options::new().receive_buffer(4096), 0);
        let [_, token] = simulation.connect(1000);
        let server = &mut simulation.stacks[SERVER];
        server.connection(token).with_socket(|socket| socket.send_slice(&vec![0; unsent])).unwrap();
        server.release(token);
        simulation.run_until(|simulation| simulation.stacks[SERVER].stats.connections == 0);
        assert_eq!(simulation.now / SECOND, 60);
    }
}

#[test]
fn a_reader_that_pauses_for_long_loses_nothing() {
    let mut simulation = Simulation::new(Options::new().receive_buffer(4096), 0);
    let tokens = simulation.connect(1000);
    let contents = random_bytes(100_000, 1);
    let server = &mut simulation.stacks[SERVER];
    server.connection(tokens[SERVER]).with_socket(|socket| socket.send_slice(&contents)).unwrap();
    server.notify(tokens[SERVER]);
    simulation.run_until(|simulation| simulation.now > 1000 * SECOND);
    assert!(exchange(&mut simulation, tokens, [&[], &[]])[CLIENT] == contents);
}

#[test]
fn dropping_a_stream_with_unread_data_resets_its_peer() {
    let mut simulation = Simulation::new(Options::new(), 0);
    let [client, server] = simulation.connect(1000);
    simulation.stacks[CLIENT]
        .connection(client)
        .with_socket(|socket| socket.send_slice(b"unread"))
        .unwrap();
    simulation.stacks[CLIENT].notify(client);
    simulation
        .run_until(|simulation| simulation.stacks[SERVER].connection(server).socket().can_recv());
    simulation.stacks[SERVER].release(server);
    simulation.run_until(|simulation| simulation.stacks[CLIENT].connection(client).has_ended());
    let error = simulation.stacks[CLIENT].connection(client).error;
    assert_eq!(error, Some(ErrorKind::ConnectionReset));
}

/// The segments are those of a real client with fields changed, so most fall in the window.
#[test]
fn no_segment_makes_smoltcp_panic_or_keeps_a_connection_for_good() {
    for seed in 0..1500 {
        let buffer = [4096, 70_000][seed as usize % 2];
        let mut simulation = Simulation::new(Options::new().receive_buffer(buffer), seed);
        let Simulation { stacks, random, .. } = &mut simulation;
        let mut tokens = [stacks[CLIENT].connect(reverse(from(9)).tuple, 0).ok(), None];
        let mut now = 0;
        for end in (0..2).cycle().take(60) {
            now += [0, 1000, SECOND / 50, SECOND][random.usize(..4)];
            if let Ok(Some((token, _))) = stacks[end].accept(std::task::Waker::noop())
                && let Some(former) = tokens[end].replace(token)
            {
                stacks[end].release(former);
            }
            if let Some(token) = tokens[end] {
                stacks[end].connection(token).with_socket(|socket| {
                    _ = socket.send_slice(&[7; 3000][..random.usize(..3000)]);
                    _ = socket.recv_slice(&mut [0; 3000][..random.usize(..3000)]);
                    if random.usize(..30) == 0 {
                        socket.close();
                    }
                });
                stacks[end].notify(token);
            }
            for (path, bytes) in sent(&mut stacks[end], now) {
                if random.usize(..4) == 0 {
                    stacks[1 - end].receive(reverse(path), &damage(&bytes, random), true, now);
                }
                stacks[1 - end].receive(reverse(path), &bytes, true, now);
            }
        }
        for (stack, token) in stacks.iter_mut().zip(tokens) {
            if let Some(token) = token {
                stack.release(token);
            }
            stack.stop_listening();
        }
        simulation.now = now;
        simulation.loss = 1.0;
        simulation.run_until(|simulation| {
            simulation.stacks.iter().all(|stack| stack.stats.connections == 0)
        });
        let panics = simulation.stacks.each_ref().map(|stack| stack.stats.panics);
        assert_eq!(panics, [0, 0], "seed {seed}");
    }
}

fn damage(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let reach = [2, 2000, 100_000, i32::MAX][random.usize(..4)];
        let mut shift =
            |number: TcpSeqNumber| TcpSeqNumber(number.0.wrapping_add(random.i32(-reach..=reach)));
        let mut segment = TcpPacket::new_unchecked(&mut bytes[..]);
        let sequence = shift(segment.seq_number());
        let ack = shift(segment.ack_number());
        match random.usize(..7) {
            0 => segment.set_seq_number(sequence),
            1 => segment.set_ack_number(ack),
            2 => segment.set_window_len([0, 1, u16::MAX][random.usize(..3)]),
            3 => segment.set_fin(true),
            4 => bytes[13] ^= 1 << random.usize(..6),
            5 => bytes.resize(random.usize(20..9000), 1),
            _ => *random.choice(bytes.iter_mut().take(32)).unwrap() = random.u8(..),
        }
    }
    bytes
}
