//! One worker's TCP on one port, as a plain value: no runtime, socket or clock.
//!
//! Segments come in by [`Stack::receive`]. That, a timer or a stream's call *schedules* a
//! connection, and [`Stack::transmit`] gives each scheduled one a turn at filling the outbox.
//!
//! An entry of the table goes through these stages:
//!
//! 1. **Half open.** The stack has answered a SYN by itself, and holds no buffer (`accepting`).
//! 2. **Open.** The last ACK has come, so the entry gets buffers and a smoltcp socket (`connection`).
//!    It waits in the accept queue, then belongs to a stream, and is an orphan once that is dropped.
//! 3. **Unlinked.** The connection has ended, so its addresses are free and no segment reaches it.
//!    A stream can still read what had arrived. A few numbers may stay behind in `time_wait`.
//! 4. **Removed**, once it is both unlinked and an orphan. Its buffers serve the next connection.

mod acceptance;
mod accepting;
mod challenge;
mod clock;
mod connection;
mod cookies;
mod handshake;
mod link;
mod nagle;
mod numbering;
mod outbox;
mod table;
#[cfg(test)]
mod tests;
mod time;
mod time_wait;

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    sync::Arc,
    task::Waker,
};

use smoltcp::{
    socket::tcp::State,
    wire::{TcpPacket, TcpSeqNumber},
};

use crate::{
    addresses::{FourTuple, Path},
    directory::Directory,
    options::Options,
    stats::Stats,
    sys::Buffers,
};
pub(crate) use connection::Connection;
use connection::{Environment, Outcome};
pub(crate) use cookies::Cookies;
use handshake::IsnGenerator;
use outbox::Outbox;
pub(crate) use table::Token;
use table::{Open, Owner, Phase, Table};
pub(crate) use time::Nanos;
use time::{MILLISECOND, SECOND};
use time_wait::TimeWait;

/// A connection whose stream has been dropped is reset after this long without progress.
const ORPHAN_TIMEOUT: Nanos = 60 * SECOND;
/// Linux's floor for a path MTU.
const MIN_MTU: usize = 552;
/// The most wakers that are kept for tasks that wait in `accept`.
const MAX_ACCEPTORS: usize = 1024;

pub(crate) struct Stack {
    options: Options,
    mtu: usize,
    table: Table,
    isn_generator: IsnGenerator,
    cookies: Cookies,
    time_wait: TimeWait,
    is_listening: bool,
    accept_queue: VecDeque<Token>,
    /// The tasks that wait for a connection.
    acceptors: Vec<Waker>,
    /// The connections that may have something to send, in the order of their turns.
    scheduled: VecDeque<Token>,
    /// Wakes the driver when a stream schedules a connection.
    pub(crate) driver: Option<Waker>,
    /// The buffers of connections that have ended. The latest are reused first, while they are cached.
    spare_buffers: Vec<Buffers>,
    pub(crate) outbox: Outbox,
    /// Takes the SYN-ACK that smoltcp makes when a handshake is replayed. The peer has had ours.
    discarded: Outbox,
    /// Room for the packet that smoltcp is given next.
    packet: Vec<u8>,
    pub(crate) stats: Stats,
}

impl Stack {
    pub(crate) fn new(
        options: Options,
        mtu: usize,
        cookies: Cookies,
        directory: Arc<Directory>,
        worker: usize,
    ) -> Self {
        Self {
            options,
            mtu: mtu.max(MIN_MTU),
            table: Table::new(directory, worker),
            isn_generator: cookies.isn_generator(),
            cookies,
            time_wait: TimeWait::new(options.max_connections),
            is_listening: false,
            accept_queue: VecDeque::new(),
            acceptors: Vec::new(),
            scheduled: VecDeque::new(),
            driver: None,
            spare_buffers: Vec::new(),
            outbox: Outbox::default(),
            discarded: Outbox::default(),
            packet: Vec::new(),
            stats: Stats::default(),
        }
    }

    /// Takes a segment whose checksum is right.
    ///
    /// If `may_hand_over`, a segment that belongs to another worker goes to that worker's mailbox.
    pub(crate) fn receive(&mut self, path: Path, bytes: &[u8], may_hand_over: bool, now: Nanos) {
        if TcpPacket::new_checked(bytes).is_err() {
            self.stats.dropped_invalid += 1;
            return;
        }
        if let Some(token) = self.table.find(&path.tuple) {
            match self.table[token] {
                Phase::HalfOpen(handshake) => {
                    self.receive_handshake(path, bytes, Some((token, handshake)), now);
                }
                Phase::Open(_) => self.receive_on_connection(token, path, bytes, now),
            }
        } else if may_hand_over
            && let Some(other) = self.table.directory.other_worker(&path.tuple, self.table.worker)
        {
            if self.table.directory.enqueue(other, path, bytes, false) {
                self.stats.handed_over += 1;
            } else {
                self.stats.dropped_mailbox_full += 1;
            }
        } else {
            self.receive_handshake(path, bytes, None, now);
        }
    }

    /// Runs the timers that are due, and fills the outbox.
    pub(crate) fn transmit(&mut self, now: Nanos) {
        while !self.outbox.is_full()
            && let Some(token) = self.table.pop_expired(now)
        {
            match self.table[token] {
                Phase::HalfOpen(handshake) => self.retry_handshake(token, handshake, now),
                Phase::Open(_) => _ = self.schedule(token),
            }
        }
        while !self.outbox.is_full()
            && let Some(token) = self.scheduled.pop_front()
        {
            self.give_turn(token, now);
        }
    }

    /// When [`transmit`](Self::transmit) next has something to do, which is 0 for at once.
    pub(crate) fn due_at(&self) -> Option<Nanos> {
        if self.scheduled.is_empty() { self.table.next_timer() } else { Some(0) }
    }

    /// No segment will ever come or go again.
    pub(crate) fn is_finished(&self) -> bool {
        !self.is_listening && !self.table.has_peers() && self.outbox.is_empty()
    }

    /// Shortens a connection's segments to fit an MTU that the kernel has learnt.
    pub(crate) fn set_path_mtu(&mut self, tuple: &FourTuple, mtu: usize) {
        if let Some(token) = self.table.find(tuple)
            && let Phase::Open(open) = &mut self.table[token]
        {
            open.connection.shrink(mtu.max(MIN_MTU) - tuple.ip_header_len());
        }
    }

    pub(crate) fn listen(&mut self) {
        self.is_listening = true;
        self.table.directory.set_listening(self.table.worker, true);
    }

    /// Refuses further connections, and resets those that have not been accepted.
    pub(crate) fn stop_listening(&mut self) {
        self.is_listening = false;
        self.table.directory.set_listening(self.table.worker, false);
        for token in self.table.tokens() {
            if matches!(self.table[token], Phase::HalfOpen(_)) {
                self.forget(token);
            }
        }
        while let Some(token) = self.accept_queue.pop_front() {
            self.connection(token).abort(ErrorKind::ConnectionAborted);
            self.release(token);
        }
        self.wake_acceptors();
        // The driver must see whether the stack has now finished.
        if let Some(driver) = &self.driver {
            driver.wake_by_ref();
        }
    }

    /// Resets every connection.
    pub(crate) fn shut_down(&mut self) {
        self.stop_listening();
        for token in self.table.tokens() {
            self.connection(token).abort(ErrorKind::ConnectionAborted);
            self.schedule(token);
        }
    }

    /// Takes the next connection, which the caller must [`release`](Self::release).
    ///
    /// If there is none, `waker` is woken for the next. This fails if the stack has stopped listening.
    pub(crate) fn accept(
        &mut self,
        waker: &Waker,
    ) -> Result<Option<(Token, FourTuple)>, ErrorKind> {
        let Some(token) = self.accept_queue.pop_front() else {
            if !self.is_listening {
                return Err(ErrorKind::NotConnected);
            }
            self.add_acceptor(waker);
            return Ok(None);
        };
        let open = self.open(token);
        open.owner = Owner::Stream;
        Ok(Some((token, open.connection.path.tuple)))
    }

    /// Starts a connection, which the caller must [`release`](Self::release).
    pub(crate) fn connect(&mut self, tuple: FourTuple, now: Nanos) -> io::Result<Token> {
        let path = Path { tuple, through_kernel: false };
        let initial = self.isn_generator.next(&tuple, now);
        let mut connection = self.new_connection(path, initial)?;
        connection.connect();
        let token = self.table.insert(tuple, Phase::Open(Open::new(connection, Owner::Stream)));
        self.stats.connections += 1;
        self.schedule(token);
        Ok(token)
    }

    pub(crate) fn connection(&mut self, token: Token) -> &mut Connection {
        &mut self.open(token).connection
    }

    /// Has the driver give a connection a turn, after a stream has changed it.
    pub(crate) fn notify(&mut self, token: Token) {
        // If other connections are scheduled, the driver is already due to run.
        if self.schedule(token)
            && self.scheduled.len() == 1
            && let Some(driver) = &self.driver
        {
            driver.wake_by_ref();
        }
    }

    /// Closes a connection as `close` does a kernel socket. What has been written is still sent.
    pub(crate) fn release(&mut self, token: Token) {
        let open = self.open(token);
        // Any real count is below this one, so the orphan's first turn sets its deadline.
        open.owner = Owner::Orphan { unacknowledged: usize::MAX, deadline: 0 };
        // With data unread, that turn resets the connection, and no FIN may go first.
        if !open.connection.socket().can_recv() {
            open.connection.shut_down();
        }
        self.notify(token);
    }

    fn receive_on_connection(&mut self, token: Token, path: Path, bytes: &[u8], now: Nanos) {
        let connection = &mut self.table[token].expect_open().connection;
        let mut env = Environment { outbox: &mut self.outbox, packet: &mut self.packet, now };
        // Replies go back the way that this segment came.
        let former_path = std::mem::replace(&mut connection.path, path);
        if connection.has_ended() && TcpPacket::new_unchecked(bytes).syn() {
            // The peer reuses its port before the old connection's last turn, so that ends here.
            connection.transmit(&mut env);
            self.unlink(token, now);
            self.receive_handshake(path, bytes, None, now);
        } else {
            let outcome = connection.receive(bytes, &mut env);
            self.stats.challenges_sent += u64::from(outcome == Outcome::Challenged);
            self.stats.dropped_invalid += u64::from(outcome == Outcome::Dropped);
            // A segment that may be forged must not choose the way of later ones.
            if outcome != Outcome::Taken {
                connection.path = former_path;
            }
        }
        self.schedule(token);
    }

    fn add_acceptor(&mut self, waker: &Waker) {
        if self.acceptors.iter().any(|other| other.will_wake(waker)) {
            return;
        }
        // The wakers of tasks that have given up would pile up. Tasks that still wait will be back.
        if self.acceptors.len() >= MAX_ACCEPTORS {
            self.wake_acceptors();
        }
        self.acceptors.push(waker.clone());
    }

    fn wake_acceptors(&mut self) {
        for acceptor in self.acceptors.drain(..) {
            acceptor.wake();
        }
    }

    /// Queues a connection for a turn, and returns false if it was queued already.
    #[inline]
    fn schedule(&mut self, token: Token) -> bool {
        let open = self.open(token);
        if open.is_scheduled {
            return false;
        }
        open.is_scheduled = true;
        self.scheduled.push_back(token);
        true
    }

    /// Lets a connection send, and then arranges its next turn or its end.
    ///
    /// This is the only place where a connection is removed, so no token in `scheduled` is ever stale.
    fn give_turn(&mut self, token: Token, now: Nanos) {
        let is_linked = self.table.is_linked(token);
        let Phase::Open(open) = &mut self.table[token] else { return };
        let Open { connection, owner, is_scheduled } = &mut **open;
        *is_scheduled = false;
        let mut env = Environment { outbox: &mut self.outbox, packet: &mut self.packet, now };

        let mut give_up_at = Nanos::MAX;
        if let Owner::Orphan { unacknowledged, deadline } = owner {
            let queued = connection.socket().send_queue();
            if queued < *unacknowledged {
                *deadline = now + ORPHAN_TIMEOUT;
            }
            *unacknowledged = queued;
            // As in the kernel, a reset tells the peer that its data was never read. A reply that
            // has been written goes out first.
            let has_unread_data = connection.socket().can_recv();
            if (has_unread_data || now >= *deadline) && !connection.has_ended() {
                connection.transmit(&mut env);
                connection.abort(ErrorKind::ConnectionAborted);
            }
            give_up_at = *deadline;
        }

        // smoltcp would empty the receive buffer at the end of TIME-WAIT, so an unlinked connection
        // is not run again.
        let sent = if is_linked { connection.transmit(&mut env) } else { 0 };
        if !connection.has_ended() {
            let due_at = connection.due_at().unwrap_or(Nanos::MAX).min(give_up_at);
            if due_at > now {
                self.table.arm(token, due_at);
            } else if sent > 0 {
                // The connection has more to send, after the others have had their turns.
                self.schedule(token);
            } else {
                // smoltcp says that it is due and yet sends nothing, so another turn now would spin.
                self.table.arm(token, now + MILLISECOND);
            }
            return;
        }

        let is_orphan = matches!(owner, Owner::Orphan { .. });
        self.unlink(token, now);
        if is_orphan && let Phase::Open(open) = self.table.remove(token) {
            self.stats.connections -= 1;
            self.spare_buffers.extend(open.connection.into_buffers());
        }
    }

    /// Frees the addresses of a connection that has ended.
    fn unlink(&mut self, token: Token, now: Nanos) {
        let connection = self.connection(token);
        let state = connection.state();
        let is_broken = connection.is_broken;
        let send_next = connection.send_next();
        let receive_next = connection.receive_next();
        if let Some(tuple) = self.table.unlink(token) {
            self.stats.panics += u64::from(is_broken);
            if state == State::TimeWait {
                self.time_wait.insert(&tuple, send_next, receive_next, now);
            }
        }
    }

    fn new_connection(&mut self, path: Path, initial: TcpSeqNumber) -> io::Result<Connection> {
        let buffers = match self.spare_buffers.pop() {
            Some(buffers) => buffers,
            None => Buffers::new(self.options.receive_buffer, self.options.send_buffer)?,
        };
        Ok(Connection::new(buffers, path, initial, self.max_segment(path)))
    }

    /// The longest segment that the interface carries, with its TCP header.
    fn max_segment(&self, path: Path) -> usize {
        self.mtu - path.tuple.ip_header_len()
    }

    #[inline]
    fn open(&mut self, token: Token) -> &mut Open {
        self.table[token].expect_open()
    }
}
