//! Segments that belong to no connection yet: handshakes, cookies, and resets.
//!
//! A handshake holds no buffer, and at most [`MAX_HALF_OPEN`] are remembered. Beyond that, the
//! SYN-ACK's sequence number is a cookie that stands in for the record. So a flood of SYNs takes no
//! memory from any connection.

use smoltcp::{
    socket::tcp::State,
    wire::{TCP_HEADER_LEN, TcpControl, TcpRepr, TcpSeqNumber},
};

use super::{
    Stack,
    acceptance::{self, Verdict},
    connection::{Connection, Environment},
    cookies::COOKIE_PERIOD,
    handshake::Syn,
    outbox,
    table::{HalfOpen, Open, Owner, Phase, Token},
    time::{Nanos, SECOND},
};
use crate::addresses::Path;

pub(super) const MAX_HALF_OPEN: u64 = 4096;
/// A SYN-ACK is repeated after 1, 2, 4 and 8 s, and the handshake is given up 16 s after the last.
const MAX_SYN_ACKS: u32 = 5;

impl Stack {
    /// Takes a segment that has no connection. `known` is its handshake, if one is remembered.
    pub(super) fn receive_handshake(
        &mut self,
        path: Path,
        bytes: &[u8],
        known: Option<(Token, HalfOpen)>,
        now: Nanos,
    ) {
        let Some(segment) = outbox::parse(bytes) else {
            self.stats.dropped_invalid += 1;
            return;
        };
        match (segment.control, segment.ack_number, known) {
            // The peer gives its handshake up.
            (TcpControl::Rst, _, Some((token, handshake)))
                if segment.seq_number == handshake.syn.sequence + 1 =>
            {
                self.forget(token);
            }
            (TcpControl::Syn, None, _) if self.is_listening => {
                self.answer_syn(path, &segment, known, now)
            }
            (TcpControl::Syn | TcpControl::Rst, ..) | (_, None, _) => {
                self.refuse(path, &segment, now)
            }
            // The peer acknowledges our SYN-ACK, perhaps with data or a FIN.
            (_, Some(ack), Some((token, handshake))) if ack == handshake.initial + 1 => {
                self.establish(HalfOpen { path, ..handshake }, Some(token), bytes, now);
            }
            (_, Some(ack), _) => self.answer_stray_ack(path, &segment, ack, bytes, now),
        }
    }

    /// Sends a SYN-ACK and sets the timer for the next, or gives the handshake up after the last.
    pub(super) fn retry_handshake(&mut self, token: Token, mut handshake: HalfOpen, now: Nanos) {
        if handshake.tries == MAX_SYN_ACKS {
            return self.forget(token);
        }
        self.send_syn_ack(&handshake);
        self.table.arm(token, now + (SECOND << handshake.tries));
        // After a repeat, the ACK could answer either copy, so it measures no round trip.
        handshake.answered_at = (handshake.tries == 0).then_some(now);
        handshake.tries += 1;
        self.table[token] = Phase::HalfOpen(handshake);
    }

    /// Removes a handshake.
    pub(super) fn forget(&mut self, token: Token) {
        self.table.remove(token);
        self.stats.half_open -= 1;
    }

    fn answer_syn(
        &mut self,
        path: Path,
        segment: &TcpRepr<'_>,
        known: Option<(Token, HalfOpen)>,
        now: Nanos,
    ) {
        let syn = Syn::of(segment);
        // Only a SYN beyond the old connection's numbers ends TIME-WAIT (RFC 1122, 4.2.2.13).
        let waiting = self.time_wait.find(&path.tuple, now).copied();
        if waiting.is_some_and(|waiting| syn.sequence < waiting.receive_next) {
            return self.refuse(path, segment, now);
        }
        if self.is_full() {
            self.stats.dropped_full += 1;
            return;
        }
        match known {
            // The peer repeats its SYN, so it has not had our answer.
            Some((token, handshake)) if handshake.syn == syn => {
                self.table[token] = Phase::HalfOpen(HalfOpen { answered_at: None, ..handshake });
                return self.send_syn_ack(&handshake);
            }
            // The peer starts again with another SYN.
            Some((token, _)) => self.forget(token),
            None => {}
        }
        if self.stats.half_open >= MAX_HALF_OPEN {
            self.stats.cookies_sent += 1;
            self.table.directory.expect_cookies_until(now + 2 * COOKIE_PERIOD);
            let initial = self.cookies.issue(&path.tuple, &syn, now);
            return self.send_syn_ack(&HalfOpen::new(path, syn, initial));
        }
        let mut initial = self.isn_generator.next(&path.tuple, now);
        if let Some(waiting) = waiting {
            // A fast transfer outruns the clock, and its numbers must not be used again.
            initial = initial.max(waiting.send_next);
        }
        let handshake = HalfOpen::new(path, syn, initial);
        self.stats.half_open += 1;
        let token = self.table.insert(path.tuple, Phase::HalfOpen(handshake));
        self.retry_handshake(token, handshake, now);
    }

    /// Takes an ACK that fits no remembered handshake. It may redeem a cookie.
    fn answer_stray_ack(
        &mut self,
        path: Path,
        segment: &TcpRepr<'_>,
        ack: TcpSeqNumber,
        bytes: &[u8],
        now: Nanos,
    ) {
        // Without a flood no cookie has been issued, so nobody may guess at one.
        if self.expects_cookies(now)
            && let Some(cookie) =
                self.cookies.verify(&path.tuple, segment.seq_number - 1, ack - 1, now)
        {
            // The cookie stays unspent, so that the peer can try again.
            if self.is_full() {
                self.stats.dropped_full += 1;
                return;
            }
            if self.cookies.spend(&cookie, now) {
                if let Some(token) = self.table.find(&path.tuple) {
                    self.forget(token);
                }
                let handshake = HalfOpen::new(path, cookie.syn, ack - 1);
                return self.establish(handshake, None, bytes, now);
            }
        }
        self.refuse(path, segment, now);
    }

    /// Answers a segment that neither starts nor completes a handshake.
    fn refuse(&mut self, path: Path, segment: &TcpRepr<'_>, now: Nanos) {
        let Some(waiting) = self.time_wait.find(&path.tuple, now) else {
            let deserves_reset = match segment.control {
                TcpControl::Syn => true,
                TcpControl::Rst => false,
                // During a flood, the segment may have overtaken the one that redeems its cookie.
                _ => segment.ack_number.is_some() && !self.expects_cookies(now),
            };
            if deserves_reset {
                self.reset(path, segment);
            } else {
                self.stats.dropped_invalid += 1;
            }
            return;
        };

        let next = waiting.receive_next;
        let ack = outbox::header(ports(path), TcpControl::None, waiting.send_next, Some(next));
        match acceptance::judge_in_time_wait(segment, next, self.options.receive_buffer) {
            Verdict::Reset => waiting.end(),
            Verdict::Acknowledge => self.outbox.add_header(path, &ack),
            Verdict::Challenge if waiting.challenges.admit(now) => {
                self.outbox.add_header(path, &ack);
                self.stats.challenges_sent += 1;
            }
            _ => self.stats.dropped_invalid += 1,
        }
    }

    /// Turns a handshake into a connection. `bytes` is the segment that acknowledges the SYN-ACK.
    ///
    /// `token` is the handshake's entry, which a handshake by cookie lacks. If the connection cannot
    /// be made, the entry stays, so that the peer's next segment can try again.
    fn establish(&mut self, handshake: HalfOpen, token: Option<Token>, bytes: &[u8], now: Nanos) {
        let HalfOpen { path, syn, initial, answered_at, .. } = handshake;
        if self.is_full() {
            self.stats.dropped_full += 1;
            return;
        }
        let Ok(mut connection) = self.new_connection(path, initial) else {
            self.stats.dropped_full += 1;
            return;
        };

        // smoltcp has seen nothing of the handshake, so it is shown the SYN as of the time of our
        // answer, and its own SYN-ACK is thrown away.
        let outbox = &mut self.discarded;
        let packet = &mut self.packet;
        let mut earlier = Environment { outbox, packet, now: answered_at.unwrap_or(now) };
        connection.replay(&syn, answered_at.is_some(), &mut earlier);
        outbox.clear();
        connection.receive(bytes, &mut Environment { outbox: &mut self.outbox, packet, now });
        if !matches!(connection.state(), State::Established | State::CloseWait) {
            self.stats.dropped_invalid += 1;
            self.spare_buffers.extend(connection.into_buffers());
            return;
        }

        let open = Phase::Open(Open::new(connection, Owner::Listener));
        let token = match token {
            Some(token) => {
                self.stats.half_open -= 1;
                self.table[token] = open;
                token
            }
            None => self.table.insert(path.tuple, open),
        };
        if let Some(waiting) = self.time_wait.find(&path.tuple, now) {
            waiting.end();
        }
        self.stats.connections += 1;
        self.stats.established += 1;
        self.schedule(token);
        self.accept_queue.push_back(token);
        self.wake_acceptors();
    }

    /// The options must be those that smoltcp would send, since it takes them as agreed.
    fn send_syn_ack(&mut self, handshake: &HalfOpen) {
        let HalfOpen { path, syn, initial, .. } = *handshake;
        let buffer = self.options.receive_buffer;
        let header = TcpRepr {
            window_len: buffer.try_into().unwrap_or(u16::MAX),
            window_scale: syn.window_scale.map(|_| Connection::window_scale(buffer)),
            max_seg_size: Some((self.max_segment(path) - TCP_HEADER_LEN) as u16),
            sack_permitted: syn.sack_permitted,
            ..outbox::header(ports(path), TcpControl::Syn, initial, Some(syn.sequence + 1))
        };
        self.outbox.add_header(path, &header);
    }

    /// Answers a segment with a reset whose numbers its sender will believe (RFC 9293, 3.10.7.1).
    fn reset(&mut self, path: Path, segment: &TcpRepr<'_>) {
        let end = segment.ack_number.is_none().then(|| segment.seq_number + segment.segment_len());
        let sequence = segment.ack_number.unwrap_or_default();
        self.outbox.add_header(path, &outbox::header(ports(path), TcpControl::Rst, sequence, end));
        self.stats.resets_sent += 1;
    }

    fn expects_cookies(&self, now: Nanos) -> bool {
        self.is_listening && self.table.directory.expects_cookies(now)
    }

    fn is_full(&self) -> bool {
        self.stats.connections >= self.options.max_connections as u64
    }
}

/// The source and destination of our segments.
fn ports(path: Path) -> (u16, u16) {
    (path.tuple.local.port(), path.tuple.peer.port())
}
