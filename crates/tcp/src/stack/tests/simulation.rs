//! Two stacks and the path between them, in simulated time.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, task::Waker};

use smoltcp::wire::TcpPacket;

use crate::{
    addresses::{FourTuple, Path},
    directory::Directory,
    options::Options,
    stack::{Cookies, Nanos, Stack, Token, time::MILLISECOND},
};

pub(super) const CLIENT: usize = 0;
pub(super) const SERVER: usize = 1;

pub(super) struct Simulation {
    pub(super) stacks: [Stack; 2],
    pub(super) now: Nanos,
    pub(super) random: fastrand::Rng,
    /// The shares of segments that are lost, and that are delayed and repeated.
    pub(super) loss: f64,
    pub(super) disorder: f64,
    /// The time that a segment takes one way.
    pub(super) delay: Nanos,
    /// By their time of arrival and a serial number, with the stack that they go to.
    in_flight: BTreeMap<(Nanos, u64), (usize, Path, Vec<u8>)>,
    /// Counts the segments that have been sent.
    pub(super) serial: u64,
}

impl Simulation {
    pub(super) fn new(options: Options, seed: u64) -> Self {
        Self {
            stacks: [stack(options), listening(options)],
            now: 0,
            random: fastrand::Rng::with_seed(seed),
            loss: 0.0,
            disorder: 0.0,
            delay: 5 * MILLISECOND,
            in_flight: BTreeMap::new(),
            serial: 0,
        }
    }

    /// The client's end of a new connection, and the server's.
    pub(super) fn connect(&mut self, port: u16) -> [Token; 2] {
        let client = self.stacks[CLIENT].connect(reverse(from(port)).tuple, self.now).unwrap();
        let mut server = None;
        self.run_until(|simulation| {
            server = simulation.stacks[SERVER].accept(Waker::noop()).unwrap();
            server.is_some()
        });
        [client, server.unwrap().0]
    }

    /// `is_done` plays the streams' part, after each event.
    pub(super) fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now + 3_600_000 * MILLISECOND;
        while !is_done(self) {
            let timers = self.stacks.iter().filter_map(Stack::due_at);
            let next = timers.chain(self.in_flight.keys().next().map(|key| key.0)).min();
            self.now = self.now.max(next.expect("both stacks wait for each other"));
            assert!(self.now < deadline && self.serial < 100_000, "the stacks never come to rest");
            while let Some(entry) =
                self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now)
            {
                let (to, path, bytes) = entry.remove();
                self.stacks[to].receive(path, &bytes, true, self.now);
            }
            self.transmit(CLIENT);
            self.transmit(SERVER);
        }
    }

    fn transmit(&mut self, end: usize) {
        for (path, bytes) in sent(&mut self.stacks[end], self.now) {
            let is_disordered = self.random.f64() < self.disorder;
            for _ in 0..if is_disordered { 2 } else { 1 } {
                let detour = if is_disordered { self.random.u64(0..15) } else { 0 };
                let delay = self.delay + detour * MILLISECOND;
                self.serial += 1;
                if self.random.f64() >= self.loss {
                    let segment = (1 - end, reverse(path), bytes.clone());
                    self.in_flight.insert((self.now + delay, self.serial), segment);
                }
            }
        }
    }
}

pub(super) fn stack(options: Options) -> Stack {
    Stack::new(options, 1500, Cookies::default(), Arc::new(Directory::new(1)), 0)
}

pub(super) fn listening(options: Options) -> Stack {
    let mut stack = stack(options);
    stack.listen();
    stack
}

/// Two listening stacks of one port.
pub(super) fn workers() -> [Stack; 2] {
    let directory = Arc::new(Directory::new(2));
    let cookies = Cookies::default();
    [0, 1].map(|worker| {
        let mut stack =
            Stack::new(Options::new(), 1500, cookies.clone(), directory.clone(), worker);
        stack.listen();
        stack
    })
}

/// The server's path to one of the client's ports.
pub(super) fn from(port: u16) -> Path {
    let tuple =
        FourTuple::new(([192, 0, 2, 1], 80).into(), SocketAddr::from(([192, 0, 2, 2], port)));
    Path { tuple, through_kernel: false }
}

pub(super) fn reverse(path: Path) -> Path {
    Path { tuple: FourTuple { local: path.tuple.peer, peer: path.tuple.local }, ..path }
}

/// Runs a stack once, and takes what it sends.
pub(super) fn sent(stack: &mut Stack, now: Nanos) -> Vec<(Path, Vec<u8>)> {
    stack.transmit(now);
    let segments: Vec<_> =
        stack.outbox.iter().map(|(path, bytes)| (*path, bytes.to_vec())).collect();
    stack.outbox.consume(segments.len());
    assert!(segments.iter().all(|(_, bytes)| TcpPacket::new_checked(bytes).is_ok()));
    segments
}
