//! One worker's TCP on one port, as a plain value: no runtime, socket or clock.
//!
//! Segments come in by [`Stack::receive`]. That, a timer or a stream's call *schedules* a
//! connection, and [`Stack::transmit`] gives each scheduled one a turn at filling the outbox.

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
    directory::Directory,
    ends::{Ends, Path},
    options::Options,
    stats::Stats,
    sys::Buffers,
};
pub(crate) use connection::Connection;
use connection::{Outcome, Surroundings};
pub(crate) use cookies::Cookies;
use handshake::InitialNumbers;
use outbox::Outbox;
pub(crate) use table::Token;
use table::{Holder, Open, Phase, Table};
pub(crate) use time::Nanos;
use time::{MILLISECOND, SECOND};
use time_wait::TimeWait;

/// A connection whose stream has been dropped is reset after so long without progress.
const LINGER: Nanos = 60 * SECOND;
/// Linux's floor for a path MTU.
const LEAST_MTU: usize = 552;

pub(crate) struct Stack {
    options: Options,
    mtu: usize,
    table: Table,
    initial_numbers: InitialNumbers,
    cookies: Cookies,
    time_wait: TimeWait,
    is_listening: bool,
    unaccepted: VecDeque<Token>,
    acceptors: Vec<Waker>,
    scheduled: VecDeque<Token>,
    /// Woken when a connection is scheduled from outside.
    pub(crate) driver: Option<Waker>,
    /// The latest come first, while they are cached.
    spare: Vec<Buffers>,
    pub(crate) outbox: Outbox,
    /// For the SYN-ACKs that smoltcp makes, which have already been sent.
    discarded: Outbox,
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
            mtu: mtu.max(LEAST_MTU),
            table: Table::new(directory, worker),
            initial_numbers: cookies.initial_numbers(),
            cookies,
            time_wait: TimeWait::new(options.max_connections),
            is_listening: false,
            unaccepted: VecDeque::new(),
            acceptors: Vec::new(),
            scheduled: VecDeque::new(),
            driver: None,
            spare: Vec::new(),
            outbox: Outbox::default(),
            discarded: Outbox::default(),
            packet: Vec::new(),
            stats: Stats::default(),
        }
    }

    /// Takes a segment whose checksum is right. If `may_hand_over`, it may give it to another worker.
    pub(crate) fn receive(&mut self, path: Path, bytes: &[u8], may_hand_over: bool, now: Nanos) {
        if TcpPacket::new_checked(bytes).is_err() {
            self.stats.dropped_invalid += 1;
            return;
        }
        let Some(token) = self.table.find(&path.ends) else {
            let Table { directory, worker, .. } = &self.table;
            match may_hand_over.then(|| directory.other_worker(&path.ends, *worker)).flatten() {
                Some(other) if directory.post(other, path, bytes, false) => {
                    self.stats.handed_over += 1
                }
                Some(_) => self.stats.dropped_mailbox_full += 1,
                None => self.receive_handshake(path, bytes, None, now),
            }
            return;
        };
        match &mut self.table[token] {
            &mut Phase::HalfOpen(handshake) => {
                self.receive_handshake(path, bytes, Some((token, handshake)), now)
            }
            Phase::Open(open) => {
                let former_path = std::mem::replace(&mut open.connection.path, path);
                let mut around =
                    Surroundings { outbox: &mut self.outbox, packet: &mut self.packet, now };
                if open.connection.has_ended() && TcpPacket::new_unchecked(bytes).syn() {
                    open.connection.transmit(&mut around);
                    self.unlink(token, now);
                    self.receive_handshake(path, bytes, None, now);
                } else {
                    let outcome = open.connection.receive(bytes, &mut around);
                    self.stats.challenges_sent += u64::from(outcome == Outcome::Challenged);
                    self.stats.dropped_invalid += u64::from(outcome == Outcome::Dropped);
                    // A segment that may be forged must not choose the way of later ones.
                    if outcome != Outcome::Taken {
                        open.connection.path = former_path;
                    }
                }
                self.schedule(token);
            }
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

    pub(crate) fn set_path_mtu(&mut self, ends: &Ends, mtu: usize) {
        if let Some(Phase::Open(open)) = self.table.find(ends).map(|token| &mut self.table[token]) {
            open.connection.shrink(mtu.max(LEAST_MTU) - ends.ip_header_len());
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
        while let Some(token) = self.unaccepted.pop_front() {
            self.connection(token).abort(ErrorKind::ConnectionAborted);
            self.release(token);
        }
        self.acceptors.drain(..).chain(self.driver.clone()).for_each(Waker::wake);
    }

    /// Resets every connection.
    pub(crate) fn shut_down(&mut self) {
        self.stop_listening();
        for token in self.table.tokens() {
            self.connection(token).abort(ErrorKind::ConnectionAborted);
            self.schedule(token);
        }
    }

    /// The next connection, which the caller must [`release`](Self::release). It fails if the stack
    /// has stopped listening, and otherwise keeps `waker`.
    pub(crate) fn accept(&mut self, waker: &Waker) -> Result<Option<(Token, Ends)>, ErrorKind> {
        let Some(token) = self.unaccepted.pop_front() else {
            if !self.acceptors.iter().any(|other| other.will_wake(waker)) {
                // Tasks that have given up waiting would otherwise pile up.
                if self.acceptors.len() >= 1024 {
                    self.acceptors.drain(..).for_each(Waker::wake);
                }
                self.acceptors.push(waker.clone());
            }
            return if self.is_listening { Ok(None) } else { Err(ErrorKind::NotConnected) };
        };
        let open = self.open(token);
        open.holder = Holder::Stream;
        Ok(Some((token, open.connection.path.ends)))
    }

    /// Starts a connection, which the caller must [`release`](Self::release).
    pub(crate) fn connect(&mut self, ends: Ends, now: Nanos) -> io::Result<Token> {
        let path = Path { ends, through_kernel: false };
        let initial = self.initial_numbers.next(&ends, now);
        let mut connection = self.new_connection(path, initial)?;
        connection.connect();
        let token = self.table.insert(ends, Phase::Open(Open::new(connection, Holder::Stream)));
        self.stats.connections += 1;
        self.schedule(token);
        Ok(token)
    }

    pub(crate) fn connection(&mut self, token: Token) -> &mut Connection {
        &mut self.open(token).connection
    }

    /// Has the driver give a connection a turn, after a stream has changed it.
    pub(crate) fn notify(&mut self, token: Token) {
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
        open.holder = Holder::Nobody { unacknowledged: usize::MAX, deadline: 0 };
        if !open.connection.socket().can_recv() {
            open.connection.shut_down();
        }
        self.notify(token);
    }

    /// Returns whether it was not scheduled yet.
    #[inline]
    fn schedule(&mut self, token: Token) -> bool {
        let is_new = !std::mem::replace(&mut self.open(token).is_scheduled, true);
        if is_new {
            self.scheduled.push_back(token);
        }
        is_new
    }

    fn give_turn(&mut self, token: Token, now: Nanos) {
        let is_linked = self.table.is_linked(token);
        let Phase::Open(open) = &mut self.table[token] else { return };
        let Open { connection, holder, is_scheduled } = &mut **open;
        *is_scheduled = false;
        let mut around = Surroundings { outbox: &mut self.outbox, packet: &mut self.packet, now };
        let mut give_up_at = Nanos::MAX;
        if let Holder::Nobody { unacknowledged, deadline } = holder {
            let socket = connection.socket();
            if socket.send_queue() < std::mem::replace(unacknowledged, socket.send_queue()) {
                *deadline = now + LINGER;
            }
            // As in the kernel, a reset tells the peer that its data was never read.
            if (socket.can_recv() || now >= *deadline) && !connection.has_ended() {
                connection.transmit(&mut around);
                connection.abort(ErrorKind::ConnectionAborted);
            }
            give_up_at = *deadline;
        }
        // smoltcp would empty the receive buffer at the end of TIME-WAIT, so it runs no more.
        let sent = if is_linked { connection.transmit(&mut around) } else { 0 };
        if !connection.has_ended() {
            match connection.due_at().unwrap_or(Nanos::MAX).min(give_up_at) {
                due if due > now => self.table.arm(token, due),
                _ if sent > 0 => _ = self.schedule(token),
                _ => self.table.arm(token, now + MILLISECOND),
            }
            return;
        }

        let is_held = !matches!(holder, Holder::Nobody { .. });
        self.unlink(token, now);
        if !is_held && let Phase::Open(open) = self.table.remove(token) {
            self.stats.connections -= 1;
            self.spare.extend(open.connection.into_buffers());
        }
    }

    /// Frees the addresses of a connection that has ended.
    fn unlink(&mut self, token: Token, now: Nanos) {
        let connection = self.connection(token);
        let state = connection.state();
        let is_broken = connection.is_broken;
        let send_next = connection.send_next();
        let receive_next = connection.receive_next();
        if let Some(ends) = self.table.unlink(token) {
            self.stats.panics += u64::from(is_broken);
            if state == State::TimeWait {
                self.time_wait.insert(&ends, send_next, receive_next, now);
            }
        }
    }

    fn new_connection(&mut self, path: Path, initial: TcpSeqNumber) -> io::Result<Connection> {
        let Options { receive_buffer, send_buffer, .. } = self.options;
        let buffers =
            self.spare.pop().map_or_else(|| Buffers::new(receive_buffer, send_buffer), Ok)?;
        Ok(Connection::new(buffers, path, initial, self.max_segment(path)))
    }

    /// With its TCP header.
    fn max_segment(&self, path: Path) -> usize {
        self.mtu - path.ends.ip_header_len()
    }

    #[inline]
    fn open(&mut self, token: Token) -> &mut Open {
        match &mut self.table[token] {
            Phase::Open(open) => open,
            Phase::HalfOpen(_) => {
                unreachable!("only connections are scheduled or given to streams")
            }
        }
    }
}
