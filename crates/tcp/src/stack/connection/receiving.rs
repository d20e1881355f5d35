//! The way of a segment into smoltcp: judged, then rewritten where smoltcp would get it wrong.

use std::io::ErrorKind;

use smoltcp::{
    socket::tcp::State,
    wire::{IPV4_HEADER_LEN, TCP_HEADER_LEN, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use super::{Connection, Environment};
use crate::stack::{
    acceptance::{Acceptable, Verdict},
    handshake::Syn,
    link, outbox,
    time::Nanos,
};

/// A SYN's header with the options that are passed on: segment size, window scale and SACK.
const MAX_SYN_BYTES: usize = 32;
/// The longest segment that fits in the IPv4 packet that smoltcp is shown.
const MAX_SEGMENT_BYTES: usize = u16::MAX as usize - IPV4_HEADER_LEN;

/// What became of a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::stack) enum Outcome {
    Taken,
    /// The segment brought nothing new, and was answered with an ACK.
    Acknowledged,
    /// The segment may be forged, and was answered with an ACK.
    Challenged,
    Dropped,
}

impl Connection {
    /// Takes smoltcp through a handshake that the stack has answered at the time in `env`.
    ///
    /// Unless `is_timed`, that time is not the SYN-ACK's, and says nothing of the round trip.
    pub(in crate::stack) fn replay(
        &mut self,
        syn: &Syn,
        is_timed: bool,
        env: &mut Environment<'_>,
    ) {
        let port = self.path.tuple.local.port();
        _ = self.with_socket(|socket| socket.listen(port));
        self.take_syn(syn, None, 0, env);
        self.transmit(env);
        if !is_timed {
            self.clock.cancel_timing();
        }
    }

    /// Takes a segment whose header is whole.
    pub(in crate::stack) fn receive(&mut self, bytes: &[u8], env: &mut Environment<'_>) -> Outcome {
        let segment = TcpPacket::new_unchecked(bytes);
        let verdict = match self.state() {
            State::SynSent if segment.syn() => {
                let Some(header) = outbox::parse(bytes) else { return Outcome::Dropped };
                self.take_syn(&Syn::of(&header), header.ack_number, header.window_len, env);
                return Outcome::Taken;
            }
            // Here smoltcp demands the exact ACK of our SYN, or has no connection to harm.
            State::Closed | State::Listen | State::SynSent => Verdict::Take,
            State::SynReceived if !segment.rst() => Verdict::Take,
            _ => self.acceptable().judge(&segment),
        };
        match verdict {
            Verdict::Take => self.take_segment(bytes, env),
            Verdict::Reset => {
                self.abort(ErrorKind::ConnectionReset);
                Outcome::Taken
            }
            Verdict::Acknowledge => {
                self.send_ack(env);
                Outcome::Acknowledged
            }
            Verdict::Challenge if self.challenges.admit(env.now) => {
                self.send_ack(env);
                Outcome::Challenged
            }
            Verdict::Challenge | Verdict::Drop => Outcome::Dropped,
        }
    }

    /// RCV.NXT.
    pub(in crate::stack) fn receive_next(&self) -> TcpSeqNumber {
        self.expected + usize::from(self.has_peer_closed())
    }

    fn has_peer_closed(&self) -> bool {
        matches!(self.state(), State::CloseWait | State::Closing | State::LastAck | State::TimeWait)
    }

    /// The numbers that the peer's next segment may have.
    fn acceptable(&self) -> Acceptable {
        let capacity = self.socket().recv_capacity();
        let room = capacity - self.socket().recv_queue();
        // The window in a SYN is never scaled, so the peer knows of no larger one until we send again.
        let is_scaled = self.peer_scale.is_some() && self.numbering.is_past_syn;
        let max_window = if is_scaled { capacity } else { capacity.min(u16::MAX.into()) };
        Acceptable {
            next: self.receive_next(),
            window: room.min(max_window),
            max_window,
            has_peer_closed: self.has_peer_closed(),
            acknowledged: self.numbering.flight().start,
            acks: self.numbering.plausible_acks(self.max_peer_window),
        }
    }

    /// Gives smoltcp the peer's SYN, or its SYN-ACK.
    fn take_syn(
        &mut self,
        syn: &Syn,
        ack: Option<TcpSeqNumber>,
        window_len: u16,
        env: &mut Environment<'_>,
    ) {
        if let Some(ack) = ack {
            self.measure(ack, env.now);
        }
        self.expected = syn.sequence + 1;
        let window = self.socket().recv_capacity().min(u16::MAX.into());
        self.first_window_end = Some(self.expected + window);
        self.peer_scale = syn.window_scale;
        self.max_peer_window = window_len.into();
        // smoltcp's Reno counts in segments of the size that the SYN names. They must be the size
        // that we send, or several would follow a timeout (RFC 5681, 3.1).
        let own_size = u16::try_from(self.max_segment - TCP_HEADER_LEN).unwrap_or(u16::MAX);
        let header = TcpRepr {
            window_len,
            max_seg_size: Some(syn.max_segment.min(own_size)),
            window_scale: syn.window_scale,
            sack_permitted: syn.sack_permitted,
            ..outbox::header(self.incoming_ports(), TcpControl::Syn, syn.sequence, ack)
        };
        let bytes = &mut [0; MAX_SYN_BYTES][..header.buffer_len()];
        outbox::emit(&header, bytes);
        self.numbering.incoming(&mut link::wrap(bytes, env.packet));
        self.take_packet(env);
    }

    /// Gives smoltcp a segment that has been judged acceptable.
    fn take_segment(&mut self, bytes: &[u8], env: &mut Environment<'_>) -> Outcome {
        let segment = TcpPacket::new_unchecked(bytes);
        let header_len = usize::from(segment.header_len());
        let end = segment.seq_number() + segment.payload().len();
        // smoltcp scales the window of its own SYN, and would take data beyond its buffer.
        let limit = self.first_window_end.filter(|_| !self.numbering.is_past_syn);
        if limit.is_some_and(|limit| end > limit) || bytes.len() > MAX_SEGMENT_BYTES {
            return Outcome::Dropped;
        }

        if segment.ack() && !segment.rst() && self.state() != State::SynSent {
            self.measure(segment.ack_number(), env.now);
        }
        let before = self.state();
        let queued = self.socket().send_queue();
        let is_synchronised =
            !matches!(before, State::Closed | State::Listen | State::SynSent | State::SynReceived);
        // smoltcp takes a FIN even if it had no room for all of the data before it, which would cut
        // the stream short. So the data and the FIN are given to it as two segments.
        let is_split =
            segment.fin() && !segment.syn() && !segment.rst() && bytes.len() > header_len;
        let mut copy = link::wrap(bytes, env.packet);
        copy.set_fin(segment.fin() && !is_split);
        self.rewrite(&mut copy, is_synchronised);
        self.take_packet(env);
        if is_split {
            let mut copy = link::wrap(&bytes[..header_len], env.packet);
            copy.set_seq_number(end);
            self.rewrite(&mut copy, is_synchronised);
            self.take_packet(env);
        }

        // smoltcp does not say whether it took an ACK. But an ACK that advances either frees bytes
        // of the send buffer, or changes the state.
        if self.socket().send_queue() < queued || self.state() != before {
            self.numbering.acknowledge(segment.ack_number());
        }
        if segment.rst() && before == State::SynSent && self.state() == State::Closed {
            self.error.get_or_insert(ErrorKind::ConnectionRefused);
        }
        Outcome::Taken
    }

    /// Measures the round trip by `ack`.
    ///
    /// This comes before smoltcp sees the ACK, so that the timers that it restarts have the new speed.
    fn measure(&mut self, ack: TcpSeqNumber, now: Nanos) {
        if ack <= self.numbering.sent_end && self.clock.acknowledge(ack, now) {
            self.set_durations();
        }
    }

    /// Changes a segment so that smoltcp takes all of it that is acceptable.
    fn rewrite(&mut self, segment: &mut TcpPacket<&mut [u8]>, is_synchronised: bool) {
        // smoltcp ignores an acknowledgement that is numbered at the end of our window, or past an
        // end that scaling has rounded down. Two ends with full buffers would then wait for good.
        if is_synchronised && segment.segment_len() == 0 {
            segment.set_seq_number(self.receive_next());
        }
        // An old ACK and its window are ignored, but its data is not (RFC 9293, 3.10.7.4).
        if is_synchronised && segment.ack_number() < self.numbering.flight().start {
            self.numbering.repeat_latest_ack(segment);
        }
        let window = usize::from(segment.window_len()) << self.peer_scale.unwrap_or(0);
        self.max_peer_window = self.max_peer_window.max(window);
        self.numbering.incoming(segment);
    }

    /// Has smoltcp send an ACK at once, by showing it a byte that it already has. The ACK is then
    /// smoltcp's own, so smoltcp knows which window the peer has seen.
    fn send_ack(&mut self, env: &mut Environment<'_>) {
        // The byte ends before RCV.NXT, so it lies wholly outside the window.
        let sequence = self.receive_next() - 2;
        let ack = Some(TcpSeqNumber(0));
        let header = outbox::header(self.incoming_ports(), TcpControl::None, sequence, ack);
        let mut bytes = [0; TCP_HEADER_LEN + 1];
        outbox::emit(&TcpRepr { payload: &[0], ..header }, &mut bytes);
        let mut copy = link::wrap(&bytes, env.packet);
        self.numbering.repeat_latest_ack(&mut copy);
        self.numbering.incoming(&mut copy);
        self.take_packet(env);
    }

    /// The source and destination of the peer's segments.
    fn incoming_ports(&self) -> (u16, u16) {
        (self.path.tuple.peer.port(), self.path.tuple.local.port())
    }

    /// Gives smoltcp the packet in `env`, and follows how far that has moved RCV.NXT.
    fn take_packet(&mut self, env: &mut Environment<'_>) {
        let now = self.clock.instant(env.now);
        let unread = self.socket().recv_queue();
        self.run(Some(env.packet), env.outbox, |interface, link, sockets| {
            interface.poll_ingress_single(now, link, sockets);
        });
        let arrived = self.socket().recv_queue().saturating_sub(unread);
        self.expected += arrived;
    }
}
