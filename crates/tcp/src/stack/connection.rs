//! One connection: a smoltcp socket that is alone on an interface of its own.
//!
//! smoltcp searches all sockets of an interface for each packet, and polls them all to send. With
//! one each, neither cost grows with the number of connections.

use std::{
    io::{ErrorKind, IoSlice},
    panic::{AssertUnwindSafe, catch_unwind},
};

use smoltcp::{
    iface::{Config, Interface, PollResult, SocketSet},
    socket::tcp::{CongestionControl, Socket, State},
    time::Instant,
    wire::{HardwareAddress, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use super::{
    handshake::Syn,
    link::{self, LOCAL, Link, PEER},
    nagle::Nagle,
    numbering::Numbering,
    outbox::{self, Outbox},
    time::{self, MILLISECOND, Nanos, SECOND},
};
use crate::{ends::Path, sys::Buffers};

const ACK_DELAY: Nanos = 10 * MILLISECOND;
/// An idle peer is probed this often, and given up after so long without a word.
const KEEP_ALIVE: Nanos = 30 * SECOND;
const TIMEOUT: Nanos = 120 * SECOND;
/// Segments that one connection sends before the next has its turn.
const TURN: usize = 16;

/// What a connection needs of its stack in order to run.
pub(super) struct Surroundings<'a> {
    pub(super) outbox: &'a mut Outbox,
    /// Room for one packet.
    pub(super) packet: &'a mut Vec<u8>,
    pub(super) now: Nanos,
}

pub(crate) struct Connection {
    buffers: Buffers,
    interface: Interface,
    numbering: Numbering,
    nagle: Nagle,
    pub(super) path: Path,
    max_segment: usize,
    /// The end of the window in our SYN.
    first_window_end: Option<TcpSeqNumber>,
    /// The number of the peer's next byte.
    expected: TcpSeqNumber,
    /// Nothing more may be written.
    pub(crate) is_shut_down: bool,
    /// Why it has ended, unless that was in good order.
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
        let socket: &mut Socket<'_> = buffers.sockets.get_mut(buffers.handle);
        socket.abort();
        socket.set_congestion_control(CongestionControl::Reno);
        socket.set_ack_delay(Some(time::duration(ACK_DELAY)));
        socket.set_keep_alive(Some(time::duration(KEEP_ALIVE)));
        socket.set_timeout(Some(time::duration(TIMEOUT)));
        Self {
            buffers,
            interface: interface(path, max_segment),
            numbering: Numbering::new(initial),
            nagle: Nagle::new(initial),
            path,
            max_segment,
            first_window_end: None,
            expected: TcpSeqNumber(0),
            is_shut_down: false,
            error: None,
            is_broken: false,
        }
    }

    /// The shift of the windows that smoltcp announces for a buffer of this size.
    pub(super) fn window_scale(receive_buffer: usize) -> u8 {
        (receive_buffer.ilog2() + 1).saturating_sub(16) as u8
    }

    /// Takes smoltcp through a handshake that the stack has answered at the time in `around`.
    pub(super) fn replay(&mut self, syn: &Syn, around: &mut Surroundings<'_>) {
        let ends = self.path.ends;
        _ = self.socket().listen(ends.local.port());
        let ports = (ends.peer.port(), ends.local.port());
        let segment = TcpRepr {
            max_seg_size: Some(syn.max_segment),
            window_scale: syn.window_scale,
            sack_permitted: syn.sack_permitted,
            ..outbox::header(ports, TcpControl::Syn, syn.sequence, None)
        };
        let bytes = &mut [0; 32][..segment.buffer_len()];
        outbox::emit(&segment, bytes);
        self.receive(bytes, around);
        self.transmit(around);
    }

    pub(super) fn connect(&mut self) {
        let Self { buffers, interface, path: Path { ends, .. }, .. } = self;
        let socket: &mut Socket<'_> = buffers.sockets.get_mut(buffers.handle);
        let (peer, local) = ((PEER, ends.peer.port()), (LOCAL, ends.local.port()));
        if socket.connect(interface.context(), peer, local).is_err() {
            self.error = Some(ErrorKind::AddrNotAvailable);
        }
    }

    /// Takes a segment whose header is whole. False if it was dropped here.
    pub(super) fn receive(&mut self, bytes: &[u8], around: &mut Surroundings<'_>) -> bool {
        let (segment, before) = (TcpPacket::new_unchecked(bytes), self.state());
        let (header_len, end) =
            (usize::from(segment.header_len()), segment.seq_number() + segment.payload().len());
        if segment.syn() && matches!(before, State::Listen | State::SynSent) {
            let window = self.socket().recv_capacity().min(u16::MAX.into());
            self.expected = segment.seq_number() + 1;
            self.first_window_end = Some(self.expected + window);
        }
        // smoltcp scales the window of its own SYN, and would take data beyond its buffer.
        let limit = self.first_window_end.filter(|_| !self.numbering.is_past_syn);
        if limit.is_some_and(|limit| end > limit) || bytes.len() > usize::from(u16::MAX) - 20 {
            return false;
        }

        let mut copy = link::wrap(bytes, around.packet);
        if !self.numbering.incoming(&mut copy) {
            return false;
        }
        // smoltcp ignores an acknowledgement that is numbered at the end of our window, or past an
        // end that scaling has rounded down. Two ends with full buffers would then wait for good.
        let is_bare = segment.segment_len() == 0 && !segment.rst();
        let is_receiving = matches!(before, State::Established | State::FinWait1 | State::FinWait2);
        let ahead = end.0.wrapping_sub(self.expected.0) as u32 as usize;
        if is_bare && is_receiving && ahead <= self.socket().recv_capacity() {
            copy.set_seq_number(self.expected);
        }
        // smoltcp takes a FIN even when it cuts the data before it short. Apart, they are safe.
        let is_split =
            segment.fin() && !segment.syn() && !segment.rst() && bytes.len() > header_len;
        copy.set_fin(segment.fin() && !is_split);
        self.take_packet(around);
        if is_split {
            let mut copy = link::wrap(&bytes[..header_len], around.packet);
            self.numbering.incoming(&mut copy);
            copy.set_seq_number(end);
            self.take_packet(around);
        }
        if segment.rst() && self.state() == State::Closed && before != State::Closed {
            self.error.get_or_insert(match before {
                State::SynSent => ErrorKind::ConnectionRefused,
                _ => ErrorKind::ConnectionReset,
            });
        }
        true
    }

    /// Sends what is due, for one turn, and returns the number of segments.
    pub(super) fn transmit(&mut self, around: &mut Surroundings<'_>) -> usize {
        if self.is_shut_down {
            self.shut_down();
        }
        let before = self.state();
        // The stack forgets a connection in TIME-WAIT, so its last ACK cannot be delayed.
        let now = time::instant(around.now + if before == State::TimeWait { ACK_DELAY } else { 0 });
        let mut sent = 0;
        self.apply_nagle();
        while sent < TURN && self.send_segment(now, around.outbox) {
            sent += 1;
            self.apply_nagle();
        }
        if self.state() == State::Closed && before != State::Closed {
            self.error.get_or_insert(ErrorKind::TimedOut);
        }
        sent
    }

    /// When it next has something to do, which is 0 for at once.
    pub(crate) fn due_at(&mut self) -> Option<Nanos> {
        self.interface.poll_at(time::instant(0), &self.buffers.sockets).map(time::nanos)
    }

    /// Follows a path MTU that has fallen.
    pub(super) fn shrink(&mut self, max_segment: usize) {
        if max_segment < self.max_segment {
            self.max_segment = max_segment;
            self.interface = interface(self.path, max_segment);
        }
    }

    /// Takes as much as the buffer has room for.
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>]) -> usize {
        let socket = self.socket();
        // Once one slice is cut short, the buffer is full and takes none of the rest.
        let written = slices.iter().map(|slice| socket.send_slice(slice).unwrap_or(0)).sum();
        self.nagle.expects_more = !socket.can_send();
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
            self.socket().close();
        }
    }

    /// Resets the connection at its next turn.
    pub(crate) fn abort(&mut self, error: ErrorKind) {
        if !self.has_ended() {
            self.error.get_or_insert(error);
            self.socket().abort();
        }
    }

    /// Nothing more will be sent or received. Data may still wait to be read.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.state(), State::Closed | State::TimeWait)
    }

    pub(crate) fn state(&self) -> State {
        self.buffers.sockets.get::<Socket<'_>>(self.buffers.handle).state()
    }

    pub(crate) fn socket(&mut self) -> &mut Socket<'static> {
        self.buffers.sockets.get_mut(self.buffers.handle)
    }

    pub(super) fn into_buffers(self) -> Option<Buffers> {
        (!self.is_broken).then_some(self.buffers)
    }

    fn apply_nagle(&mut self) {
        let queued = self.socket().send_queue();
        let holds_back = self.nagle.holds_back(self.numbering.flight(), queued, self.max_segment);
        self.socket().set_nagle_enabled(holds_back);
    }

    fn send_segment(&mut self, now: Instant, outbox: &mut Outbox) -> bool {
        let mut has_sent = false;
        self.run(None, outbox, |interface, link, sockets| {
            has_sent = interface.poll_egress(now, link, sockets) != PollResult::None;
        });
        has_sent
    }

    fn take_packet(&mut self, around: &mut Surroundings<'_>) {
        let (now, unread) = (time::instant(around.now), self.socket().recv_queue());
        self.run(Some(around.packet), around.outbox, |interface, link, sockets| {
            interface.poll_ingress_single(now, link, sockets);
        });
        let arrived = self.socket().recv_queue().saturating_sub(unread);
        self.expected += arrived;
    }

    /// smoltcp asserts on sequence numbers that a peer chooses. If that ever fails, only this
    /// connection ends.
    fn run(
        &mut self,
        incoming: Option<&[u8]>,
        outbox: &mut Outbox,
        work: impl FnOnce(&mut Interface, &mut Link<'_>, &mut SocketSet<'static>),
    ) {
        if self.is_broken {
            return;
        }
        let Self { buffers, interface, numbering, path, max_segment, .. } = self;
        let mut link = Link { incoming, outbox, numbering, path: *path, max_segment: *max_segment };
        if catch_unwind(AssertUnwindSafe(|| work(interface, &mut link, &mut buffers.sockets)))
            .is_err()
        {
            self.is_broken = true;
            self.error = Some(ErrorKind::ConnectionAborted);
            self.socket().abort();
        }
    }
}

fn interface(path: Path, max_segment: usize) -> Interface {
    let (outbox, numbering) = (&mut Outbox::default(), &mut Numbering::new(TcpSeqNumber(0)));
    let mut link = Link { incoming: None, outbox, numbering, path, max_segment };
    let mut interface =
        Interface::new(Config::new(HardwareAddress::Ip), &mut link, time::instant(0));
    interface.set_any_ip(true);
    interface
}
