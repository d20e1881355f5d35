//! Segments that belong to no connection yet: handshakes, cookies, and resets.
//!
//! A handshake holds no buffer, and only so many are remembered. Beyond that, the SYN-ACK's
//! sequence number remembers it. So a flood of SYNs takes no memory from any connection.

use smoltcp::{
    phy::ChecksumCapabilities,
    socket::tcp::State,
    wire::{TCP_HEADER_LEN, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use super::{
    Stack,
    connection::{Connection, Surroundings},
    handshake::{COOKIE_PERIOD, Syn},
    outbox::{self, ANY},
    table::{HalfOpen, Holder, Open, Phase, Token},
    time::{Nanos, SECOND},
};
use crate::ends::Path;

pub(super) const MAX_HALF_OPEN: u64 = 4096;
/// A SYN-ACK is repeated after 1, 2, 4 and 8 s, and then given 16 more.
const TRIES: u32 = 5;

impl Stack {
    /// `known` is the handshake of these ends, if one is remembered.
    pub(super) fn receive_handshake(
        &mut self,
        path: Path,
        bytes: &[u8],
        known: Option<(Token, HalfOpen)>,
        now: Nanos,
    ) {
        let packet = TcpPacket::new_unchecked(bytes);
        let Ok(segment) = TcpRepr::parse(&packet, &ANY, &ANY, &ChecksumCapabilities::ignored())
        else {
            self.stats.dropped_invalid += 1;
            return;
        };
        match (segment.control, segment.ack_number, known) {
            (TcpControl::Rst, _, Some((token, it)))
                if segment.seq_number == it.syn.sequence + 1 =>
            {
                self.forget(token);
            }
            (TcpControl::Syn, None, _) if self.is_listening => {
                self.answer_syn(path, &segment, known, now)
            }
            (TcpControl::Syn, ..) => self.reset(path, &segment),
            (TcpControl::Rst, ..) | (_, None, _) => self.stats.dropped_invalid += 1,
            (_, Some(ack), Some((token, it))) if ack == it.initial + 1 => {
                self.establish(HalfOpen { path, ..it }, Some(token), bytes, now);
            }
            (_, Some(ack), _) => self.answer_stranger(path, &segment, ack, bytes, now),
        }
    }

    /// Repeats a SYN-ACK, or gives the handshake up.
    pub(super) fn retry_handshake(&mut self, token: Token, mut handshake: HalfOpen, now: Nanos) {
        if handshake.tries == TRIES {
            return self.forget(token);
        }
        self.send_syn_ack(&handshake);
        self.table.arm(token, now + (SECOND << handshake.tries));
        handshake.tries += 1;
        handshake.answered_at = now;
        self.table[token] = Phase::HalfOpen(handshake);
    }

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
        if self.is_full() {
            self.stats.dropped_full += 1;
            return;
        }
        let syn = Syn::of(segment);
        match known {
            Some((token, handshake)) if handshake.syn == syn => {
                self.table[token] = Phase::HalfOpen(HalfOpen { answered_at: now, ..handshake });
                return self.send_syn_ack(&handshake);
            }
            Some((token, _)) => self.forget(token),
            None => {}
        }
        let initial = self.cookies.issue(&path.ends, &syn, now);
        let handshake = HalfOpen { path, syn, initial, answered_at: now, tries: 0 };
        if self.stats.half_open >= MAX_HALF_OPEN {
            self.stats.cookies_sent += 1;
            self.table.directory.expect_cookies_until(now + 2 * COOKIE_PERIOD);
            return self.send_syn_ack(&handshake);
        }
        self.stats.half_open += 1;
        let token = self.table.insert(path.ends, Phase::HalfOpen(handshake));
        self.retry_handshake(token, handshake, now);
    }

    fn answer_stranger(
        &mut self,
        path: Path,
        segment: &TcpRepr<'_>,
        ack: TcpSeqNumber,
        bytes: &[u8],
        now: Nanos,
    ) {
        // Otherwise nobody may guess at cookies.
        let expects_cookies = self.is_listening && self.table.directory.expects_cookies(now);
        let redeem = || self.cookies.redeem(&path.ends, segment.seq_number - 1, ack - 1, now);
        if let Some(syn) = expects_cookies.then(redeem).flatten() {
            if let Some(token) = self.table.find(&path.ends) {
                self.forget(token);
            }
            let handshake = HalfOpen { path, syn, initial: ack - 1, answered_at: now, tries: 0 };
            return self.establish(handshake, None, bytes, now);
        }
        let is_waiting = self.time_wait.contains(&path.ends, now);
        if is_waiting && segment.control == TcpControl::Fin {
            let end = Some(segment.seq_number + segment.segment_len());
            self.outbox.add_header(path, &outbox::header(ports(path), TcpControl::None, ack, end));
        } else if is_waiting || expects_cookies {
            // It may have overtaken the segment that redeems its cookie.
            self.stats.dropped_invalid += 1;
        } else {
            self.reset(path, segment);
        }
    }

    /// `bytes` is the segment that acknowledges the SYN-ACK.
    fn establish(&mut self, handshake: HalfOpen, token: Option<Token>, bytes: &[u8], now: Nanos) {
        let HalfOpen { path, syn, initial, answered_at, .. } = handshake;
        let Some(Ok(mut connection)) =
            (!self.is_full()).then(|| self.new_connection(path, initial))
        else {
            self.stats.dropped_full += 1;
            return;
        };
        let (outbox, packet) = (&mut self.discarded, &mut self.packet);
        connection.replay(&syn, &mut Surroundings { outbox, packet, now: answered_at });
        outbox.consume(outbox.iter().count());
        connection.receive(bytes, &mut Surroundings { outbox: &mut self.outbox, packet, now });
        if !matches!(connection.state(), State::Established | State::CloseWait) {
            self.stats.dropped_invalid += 1;
            return self.spare.extend(connection.into_buffers());
        }
        let open = Phase::Open(Open::new(connection, Holder::Listener));
        let token = match token {
            Some(token) => {
                self.stats.half_open -= 1;
                self.table[token] = open;
                token
            }
            None => self.table.insert(path.ends, open),
        };
        self.stats.connections += 1;
        self.stats.established += 1;
        self.schedule(token);
        self.unaccepted.push_back(token);
        self.acceptors.drain(..).for_each(std::task::Waker::wake);
    }

    fn send_syn_ack(&mut self, &HalfOpen { path, syn, initial, .. }: &HalfOpen) {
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

    /// As in RFC 9293, 3.10.7.1.
    fn reset(&mut self, path: Path, segment: &TcpRepr<'_>) {
        let end = segment.ack_number.is_none().then(|| segment.seq_number + segment.segment_len());
        let sequence = segment.ack_number.unwrap_or_default();
        self.outbox.add_header(path, &outbox::header(ports(path), TcpControl::Rst, sequence, end));
        self.stats.resets_sent += 1;
    }

    fn is_full(&self) -> bool {
        self.stats.connections >= self.options.max_connections as u64
    }
}

fn ports(path: Path) -> (u16, u16) {
    (path.ends.local.port(), path.ends.peer.port())
}
