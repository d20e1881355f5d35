//! One connection: a smoltcp socket that is alone on an interface of its own.
//!
//! smoltcp searches all sockets of an interface for each packet, and polls them all to send. With
//! one each, neither cost grows with the number of connections.

mod receiving;

use std::{
    io::{ErrorKind, IoSlice},
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};

use smoltcp::{
    iface::{Config, Interface, PollResult, SocketSet},
    socket::tcp::{CongestionControl, Socket, State},
    time::{Duration, Instant},
    wire::{HardwareAddress, TcpSeqNumber},
};

use super::{
    challenge::ChallengeLimit,
    clock::Clock,
    link::{LOCAL, Link, PEER},
    nagle::Nagle,
    numbering::Numbering,
    outbox::Outbox,
    time::{MILLISECOND, Nanos, SECOND},
};
use crate::{addresses::Path, sys::Buffers};
pub(super) use receiving::Outcome;

const ACK_DELAY: Nanos = 10 * MILLISECOND;
/// An idle peer is probed this often.
const KEEP_ALIVE_INTERVAL: Nanos = 30 * SECOND;
/// A peer is given up once it has been silent for this long.
const SILENCE_TIMEOUT: Nanos = 120 * SECOND;
/// The most segments that one connection sends before the next has its turn.
const SEGMENTS_PER_TURN: usize = 16;

/// What a connection needs of its stack in order to run.
pub(super) struct Environment<'a> {
    pub(super) outbox: &'a mut Outbox,
    /// Room for one packet.
    pub(super) packet: &'a mut Vec<u8>,
    pub(super) now: Nanos,
}

pub(crate) struct Connection {
    buffers: Buffers,
    interface: Interface,
    clock: Clock,
    numbering: Numbering,
    nagle: Nagle,
    pub(super) path: Path,
    /// The longest segment that the path carries, with its TCP header.
    max_segment: usize,
    /// The end of the window in our SYN.
    first_window_end: Option<TcpSeqNumber>,
    /// The number of the peer's next byte.
    expected: TcpSeqNumber,
    /// The shift of the peer's windows. Without one, ours are not scaled either.
    peer_scale: Option<u8>,
    /// MAX.SND.WND of RFC 5961.
    max_peer_window: usize,
    challenges: ChallengeLimit,
    /// Nothing more may be written.
    pub(crate) is_shut_down: bool,
    /// Why the connection has ended, unless that was in good order.
    pub(crate) error: Option<ErrorKind>,
    /// smoltcp has panicked, so its state cannot be trusted.
    pub(super) is_broken: bool,
}

impl Connection {
    pub(super) fn new(
        mut buffers: Buffers,
        path: Path,
        initial: TcpSeqNumber,
        max_segment: usize,
    ) -> Self {
        // The socket may have served an earlier connection, whose state and window must not last.
        buffers.with_socket(|socket| {
            socket.abort();
            socket.set_congestion_control(CongestionControl::Reno);
        });
        let mut connection = Self {
            buffers,
            interface: interface(path, max_segment),
            clock: Clock::new(),
            numbering: Numbering::new(initial),
            nagle: Nagle::new(initial),
            path,
            max_segment,
            first_window_end: None,
            expected: TcpSeqNumber(0),
            peer_scale: None,
            max_peer_window: 0,
            challenges: ChallengeLimit::default(),
            is_shut_down: false,
            error: None,
            is_broken: false,
        };
        connection.set_durations();
        connection
    }

    /// The shift of the windows that smoltcp announces for a buffer of this size.
    pub(super) fn window_scale(receive_buffer: usize) -> u8 {
        (receive_buffer.ilog2() + 1).saturating_sub(16) as u8
    }

    /// Starts a handshake, whose SYN leaves at the next turn.
    pub(super) fn connect(&mut self) {
        let peer = (PEER, self.path.tuple.peer.port());
        let local = (LOCAL, self.path.tuple.local.port());
        let context = self.interface.context();
        if self.buffers.with_socket(|socket| socket.connect(context, peer, local)).is_err() {
            self.error = Some(ErrorKind::AddrNotAvailable);
        }
    }

    /// Sends what is due, for one turn, and returns the number of segments.
    pub(super) fn transmit(&mut self, env: &mut Environment<'_>) -> usize {
        // smoltcp was aborted in the peer's name, and must not answer one reset with another.
        if self.error == Some(ErrorKind::ConnectionReset) {
            return 0;
        }
        // A FIN that had to wait for the data to be acknowledged may be able to go now.
        if self.is_shut_down {
            self.shut_down();
        }
        let before = self.state();
        let mut instant = self.clock.instant(env.now);
        // The stack forgets a connection in TIME-WAIT, so its last ACK cannot be delayed. One of
        // smoltcp's seconds is longer than the delay at any speed.
        if before == State::TimeWait {
            instant += Duration::from_secs(1);
        }
        let mut sent = 0;
        self.apply_nagle();
        while sent < SEGMENTS_PER_TURN && self.send_segment(instant, env) {
            sent += 1;
            self.apply_nagle();
        }
        // While it only sends, smoltcp closes a connection for no reason other than its timeout.
        if self.state() == State::Closed && before != State::Closed {
            self.error.get_or_insert(ErrorKind::TimedOut);
        }
        sent
    }

    /// When the connection next has something to do, which is 0 for at once.
    pub(crate) fn due_at(&mut self) -> Option<Nanos> {
        let instant = self.interface.poll_at(Instant::ZERO, self.buffers.set())?;
        Some(self.clock.nanos(instant))
    }

    /// Follows a path MTU that has fallen.
    pub(super) fn shrink(&mut self, max_segment: usize) {
        if max_segment < self.max_segment {
            self.max_segment = max_segment;
            // smoltcp reads the MTU only when an interface is made.
            self.interface = interface(self.path, max_segment);
            // Reno would go on counting in segments of the old size. A new one counts in 1 KiB.
            self.with_socket(|socket| socket.set_congestion_control(CongestionControl::Reno));
        }
    }

    /// Takes as much as the buffer has room for.
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>]) -> usize {
        let written = self.with_socket(|socket| {
            // Once one slice is cut short, the buffer is full and takes none of the rest.
            slices.iter().map(|slice| socket.send_slice(slice).unwrap_or(0)).sum()
        });
        self.nagle.expects_more = !self.socket().can_send();
        written
    }

    pub(crate) fn set_nodelay(&mut self, nodelay: bool) {
        self.nagle.nodelay = nodelay;
    }

    /// Sends a FIN after what has been written.
    pub(crate) fn shut_down(&mut self) {
        self.is_shut_down = true;
        // In LAST-ACK, smoltcp ignores window updates and duplicate ACKs, so the data goes first.
        if self.state() != State::CloseWait || self.socket().send_queue() == 0 {
            self.with_socket(|socket| socket.close());
        }
    }

    /// Resets the connection at its next turn.
    pub(crate) fn abort(&mut self, error: ErrorKind) {
        if !self.has_ended() {
            self.error.get_or_insert(error);
            self.with_socket(|socket| socket.abort());
        }
    }

    /// Nothing more will be sent or received. Data may still wait to be read.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.state(), State::Closed | State::TimeWait)
    }

    pub(crate) fn state(&self) -> State {
        self.socket().state()
    }

    #[inline]
    pub(crate) fn socket(&self) -> &Socket<'static> {
        self.buffers.socket()
    }

    /// Lends the socket to `change`. [`Buffers`] says why that takes a closure.
    #[inline]
    pub(crate) fn with_socket<T>(&mut self, change: impl FnOnce(&mut Socket<'_>) -> T) -> T {
        self.buffers.with_socket(change)
    }

    /// The buffers for another connection, unless a panic may have damaged their socket.
    pub(super) fn into_buffers(self) -> Option<Buffers> {
        (!self.is_broken).then_some(self.buffers)
    }

    /// SND.NXT.
    pub(super) fn send_next(&self) -> TcpSeqNumber {
        self.numbering.flight().end
    }

    /// Turns smoltcp's Nagle algorithm on or off for the next segment.
    fn apply_nagle(&mut self) {
        let queued = self.socket().send_queue();
        let holds_back = self.nagle.holds_back(self.numbering.flight(), queued, self.max_segment);
        self.with_socket(|socket| socket.set_nagle_enabled(holds_back));
    }

    /// Gives smoltcp our times in its own units, which change with the speed of its clock.
    fn set_durations(&mut self) {
        self.buffers.with_socket(|socket| {
            socket.set_ack_delay(Some(self.clock.duration(ACK_DELAY)));
            socket.set_keep_alive(Some(self.clock.duration(KEEP_ALIVE_INTERVAL)));
            socket.set_timeout(Some(self.clock.duration(SILENCE_TIMEOUT)));
        });
    }

    /// Has smoltcp send one segment, and times it if it is new. False if there was nothing to send.
    fn send_segment(&mut self, instant: Instant, env: &mut Environment<'_>) -> bool {
        let former_end = self.numbering.sent_end;
        let mut has_sent = false;
        self.run(None, env.outbox, |interface, link, sockets| {
            has_sent = interface.poll_egress(instant, link, sockets) != PollResult::None;
        });
        if mem::take(&mut self.numbering.has_repeated) {
            self.clock.cancel_timing();
        } else if self.numbering.sent_end != former_end {
            self.clock.start_timing(self.numbering.sent_end, env.now);
        }
        has_sent
    }

    /// Runs smoltcp, with `incoming` as the packet on its link.
    ///
    /// smoltcp asserts on sequence numbers that a peer chooses. If an assertion ever fails, the panic
    /// is caught here, so that only this connection ends.
    fn run(
        &mut self,
        incoming: Option<&[u8]>,
        outbox: &mut Outbox,
        work: impl FnOnce(&mut Interface, &mut Link<'_>, &mut SocketSet<'_>),
    ) {
        if self.is_broken {
            return;
        }
        let Self { buffers, interface, numbering, path, max_segment, .. } = self;
        let mut link = Link { incoming, outbox, numbering, path: *path, max_segment: *max_segment };
        let poll = || buffers.with_set(|sockets| work(interface, &mut link, sockets));
        if catch_unwind(AssertUnwindSafe(poll)).is_err() {
            self.is_broken = true;
            self.error = Some(ErrorKind::ConnectionAborted);
            self.with_socket(|socket| socket.abort());
        }
    }
}

/// Makes a smoltcp interface whose MTU fits `max_segment`.
fn interface(path: Path, max_segment: usize) -> Interface {
    // smoltcp only asks this link for its capabilities, and sends nothing on it.
    let outbox = &mut Outbox::default();
    let numbering = &mut Numbering::new(TcpSeqNumber(0));
    let mut link = Link { incoming: None, outbox, numbering, path, max_segment };
    let mut interface = Interface::new(Config::new(HardwareAddress::Ip), &mut link, Instant::ZERO);
    interface.set_any_ip(true);
    interface
}
