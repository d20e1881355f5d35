//! The way of a segment into smoltcp: judged, then rewritten where smoltcp would get it wrong.

use std::io::ErrorKind;

use smoltcp::{
    socket::tcp::State,
    wire::{TCP_HEADER_LEN, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use super::{Connection, Surroundings};
use crate::stack::{
    acceptance::{Acceptable, Verdict},
    handshake::Syn,
    link, outbox,
    time::Nanos,
};

/// What became of a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::stack) enum Outcome {
    Taken,
    /// It brought nothing new, and was answered with an ACK.
    Acknowledged,
    /// It may be forged, and was answered with an ACK.
    Challenged,
    Dropped,
}

impl Connection {
    /// Takes smoltcp through a handshake that the stack has answered at the time in `around`.
    /// Unless `is_timed`, that time is not the SYN-ACK's, and says nothing of the round trip.
    pub(in crate::stack) fn replay(
        &mut self,
        syn: &Syn,
        is_timed: bool,
        around: &mut Surroundings<'_>,
    ) {
        let port = self.path.ends.local.port();
        _ = self.socket().listen(port);
        self.take_syn(syn, None, 0, around);
        self.transmit(around);
        if !is_timed {
            self.clock.cancel_timing();
        }
    }

    /// Takes a segment whose header is whole.
    pub(in crate::stack) fn receive(
        &mut self,
        bytes: &[u8],
        around: &mut Surroundings<'_>,
    ) -> Outcome {
        let segment = TcpPacket::new_unchecked(bytes);
        let verdict = match self.state() {
            State::SynSent if segment.syn() => {
                let Some(header) = outbox::parse(bytes) else { return Outcome::Dropped };
                self.take_syn(&Syn::of(&header), header.ack_number, header.window_len, around);
                return Outcome::Taken;
            }
            // Here smoltcp demands the exact ACK of our SYN, or has no connection to harm.
            State::Closed | State::Listen | State::SynSent => Verdict::Take,
            State::SynReceived if !segment.rst() => Verdict::Take,
            _ => self.acceptable().judge(&segment),
        };
        match verdict {
            Verdict::Take => self.take_segment(bytes, around),
            Verdict::Reset => {
                self.abort(ErrorKind::ConnectionReset);
                Outcome::Taken
            }
            Verdict::Acknowledge => {
                self.send_ack(around);
                Outcome::Acknowledged
            }
            Verdict::Challenge if self.challenges.admit(around.now) => {
                self.send_ack(around);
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

    fn acceptable(&mut self) -> Acceptable {
        let capacity = self.socket().recv_capacity();
        let room = capacity - self.socket().recv_queue();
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
        around: &mut Surroundings<'_>,
    ) {
        if let Some(ack) = ack {
            self.measure(ack, around.now);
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
        let bytes = &mut [0; 32][..header.buffer_len()];
        outbox::emit(&header, bytes);
        self.numbering.incoming(&mut link::wrap(bytes, around.packet));
        self.take_packet(around);
    }

    /// Gives smoltcp a segment that has been judged acceptable.
    fn take_segment(&mut self, bytes: &[u8], around: &mut Surroundings<'_>) -> Outcome {
        let segment = TcpPacket::new_unchecked(bytes);
        let header_len = usize::from(segment.header_len());
        let end = segment.seq_number() + segment.payload().len();
        // smoltcp scales the window of its own SYN, and would take data beyond its buffer.
        let limit = self.first_window_end.filter(|_| !self.numbering.is_past_syn);
        if limit.is_some_and(|limit| end > limit) || bytes.len() > usize::from(u16::MAX) - 20 {
            return Outcome::Dropped;
        }

        if segment.ack() && !segment.rst() && self.state() != State::SynSent {
            self.measure(segment.ack_number(), around.now);
        }
        let before = self.state();
        let queued = self.socket().send_queue();
        let is_synchronised =
            !matches!(before, State::Closed | State::Listen | State::SynSent | State::SynReceived);
        // smoltcp takes a FIN even when it cuts the data before it short. Apart, they are safe.
        let is_split =
            segment.fin() && !segment.syn() && !segment.rst() && bytes.len() > header_len;
        let mut copy = link::wrap(bytes, around.packet);
        copy.set_fin(segment.fin() && !is_split);
        self.rewrite(&mut copy, is_synchronised);
        self.take_packet(around);
        if is_split {
            let mut copy = link::wrap(&bytes[..header_len], around.packet);
            copy.set_seq_number(end);
            self.rewrite(&mut copy, is_synchronised);
            self.take_packet(around);
        }

        // smoltcp does not tell whether it took an ACK, but each that advances has such an effect.
        if self.socket().send_queue() < queued || self.state() != before {
            self.numbering.acknowledge(segment.ack_number());
        }
        if segment.rst() && before == State::SynSent && self.state() == State::Closed {
            self.error.get_or_insert(ErrorKind::ConnectionRefused);
        }
        Outcome::Taken
    }

    /// This comes before smoltcp sees `ack`, so that the timers it restarts have the new speed.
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
    fn send_ack(&mut self, around: &mut Surroundings<'_>) {
        let sequence = self.receive_next() - 2;
        let ack = Some(TcpSeqNumber(0));
        let header = outbox::header(self.incoming_ports(), TcpControl::None, sequence, ack);
        let mut bytes = [0; TCP_HEADER_LEN + 1];
        outbox::emit(&TcpRepr { payload: &[0], ..header }, &mut bytes);
        let mut copy = link::wrap(&bytes, around.packet);
        self.numbering.repeat_latest_ack(&mut copy);
        self.numbering.incoming(&mut copy);
        self.take_packet(around);
    }

    /// The source and destination of the peer's segments.
    fn incoming_ports(&self) -> (u16, u16) {
        (self.path.ends.peer.port(), self.path.ends.local.port())
    }

    fn take_packet(&mut self, around: &mut Surroundings<'_>) {
        let now = self.clock.instant(around.now);
        let unread = self.socket().recv_queue();
        self.run(Some(around.packet), around.outbox, |interface, link, sockets| {
            interface.poll_ingress_single(now, link, sockets);
        });
        let arrived = self.socket().recv_queue().saturating_sub(unread);
        self.expected += arrived;
    }
}
