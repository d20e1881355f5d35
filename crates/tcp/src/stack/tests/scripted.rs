//! A client whose every segment is chosen by the test.

use std::{io::IoSlice, task::Waker};

use smoltcp::{
    socket::tcp::State,
    wire::{TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use super::simulation::{from, listening, sent};
use crate::{
    options::Options,
    stack::{Nanos, Stack, Token, outbox},
};

pub(super) const PORT: u16 = 9;

/// A connection to a client whose first byte has the number 1.
pub(super) struct Peer {
    pub(super) stack: Stack,
    pub(super) token: Token,
    /// The number of the server's first byte.
    pub(super) start: TcpSeqNumber,
    /// When the client's segments arrive.
    pub(super) now: Nanos,
    /// The segment size in the client's SYN.
    pub(super) max_segment: Option<u16>,
    /// Every segment that the client has sent.
    pub(super) history: Vec<Vec<u8>>,
}

impl Peer {
    pub(super) fn new() -> Self {
        let mut peer = Self::unconnected(listening(Options::new()));
        peer.connect(0);
        peer
    }

    pub(super) fn unconnected(stack: Stack) -> Self {
        Self {
            stack,
            token: 0,
            start: TcpSeqNumber(0),
            now: 0,
            max_segment: Some(1460),
            history: Vec::new(),
        }
    }

    pub(super) fn connect(&mut self, round_trip: Nanos) {
        self.send(TcpControl::Syn, 0, 0, 1000, &[]);
        self.start = self.replies(self.now)[0].seq_number() + 1;
        self.now += round_trip;
        self.send(TcpControl::None, 1, 0, 60_000, &[]);
        self.token = self.stack.accept(Waker::noop()).unwrap().unwrap().0;
    }

    /// Sends a segment numbered `at`, which acknowledges `acked` bytes unless it is a SYN.
    pub(super) fn send(
        &mut self,
        control: TcpControl,
        at: i32,
        acked: usize,
        window_len: u16,
        payload: &[u8],
    ) {
        let is_syn = control == TcpControl::Syn;
        let ack = (!is_syn).then_some(TcpSeqNumber(self.start.0.wrapping_add(acked as i32)));
        self.deliver(&TcpRepr {
            window_len,
            payload,
            window_scale: is_syn.then_some(0),
            max_seg_size: self.max_segment.filter(|_| is_syn),
            ..outbox::header((PORT, 80), control, TcpSeqNumber(at), ack)
        });
    }

    pub(super) fn deliver(&mut self, segment: &TcpRepr<'_>) {
        let mut bytes = vec![0; segment.buffer_len()];
        outbox::emit(segment, &mut bytes);
        self.stack.receive(from(PORT), &bytes, true, self.now);
        self.history.push(bytes);
    }

    pub(super) fn state(&mut self) -> State {
        self.stack.connection(self.token).state()
    }

    /// Reads as the server's application.
    pub(super) fn read(&mut self) -> Vec<u8> {
        let connection = self.stack.connection(self.token);
        let mut bytes = vec![0; connection.socket().recv_queue()];
        _ = connection.with_socket(|socket| socket.recv_slice(&mut bytes));
        bytes
    }

    /// Writes as the server's application.
    pub(super) fn write(&mut self, len: usize) -> usize {
        self.stack.notify(self.token);
        self.stack.connection(self.token).write(&[IoSlice::new(&vec![1; len])])
    }

    /// Has the server's application close its half.
    pub(super) fn shut_down(&mut self) {
        self.stack.connection(self.token).shut_down();
        self.stack.notify(self.token);
        self.replies(self.now);
    }

    /// Takes `len` bytes, acknowledging only every second segment, and returns their lengths. No
    /// time passes, so it ends early if the server waits for a delayed ACK.
    pub(super) fn download(&mut self, len: usize) -> Vec<usize> {
        let mut unwritten = len - self.write(len);
        let mut lens = Vec::new();
        let mut acked = 0;
        for count in (2..).step_by(2) {
            lens.extend(self.replies(0).iter().map(payload_len));
            let Some(pair) = lens.get(count - 2..count) else { break };
            acked += pair[0] + pair[1];
            self.send(TcpControl::None, 1, acked, 60_000, &[]);
            unwritten -= self.write(unwritten.min(10_000));
        }
        lens
    }

    /// What the server sends to this client at `now`.
    pub(super) fn replies(&mut self, now: Nanos) -> Vec<TcpPacket<Vec<u8>>> {
        let segments = sent(&mut self.stack, now).into_iter();
        let ours = segments.filter(|(path, _)| *path == from(PORT));
        ours.map(|(_, bytes)| TcpPacket::new_unchecked(bytes)).collect()
    }
}

pub(super) fn payload_len(segment: &TcpPacket<Vec<u8>>) -> usize {
    TcpPacket::new_unchecked(segment.as_ref()).payload().len()
}
