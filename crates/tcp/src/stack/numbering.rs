//! Our sequence numbers on the wire, which differ from smoltcp's.
//!
//! smoltcp picks its initial sequence number with a generator that is easy to predict, and cannot
//! take a cookie's. So its numbers are shifted on their way out, and the peer's ACKs are shifted back
//! on their way in. smoltcp also forgets how far it has sent when it starts to retransmit, so that is
//! kept here. Every number in this file is one on the wire.

use std::ops::{Range, RangeInclusive};

use smoltcp::wire::{TcpPacket, TcpSeqNumber};

#[derive(Clone, Copy)]
pub(super) struct Numbering {
    /// The number of our SYN.
    initial: TcpSeqNumber,
    /// What is added to smoltcp's numbers. It is known once smoltcp has made its SYN.
    shift: i32,
    /// SND.UNA, as smoltcp has it once the handshake is over.
    acknowledged: TcpSeqNumber,
    /// How far `acknowledged` has moved since the handshake.
    acknowledged_len: usize,
    /// The number after all that has been sent, apart from a window probe.
    highest: TcpSeqNumber,
    /// The number after all that has been sent.
    pub(super) sent_end: TcpSeqNumber,
    /// A number has been sent again since this was last cleared.
    pub(super) has_repeated: bool,
    has_sent_fin: bool,
    /// The window field of the peer's latest segment.
    peer_window: u16,
    /// smoltcp has sent a segment that is neither a SYN nor a reset.
    pub(super) is_past_syn: bool,
}

impl Numbering {
    pub(super) fn new(initial: TcpSeqNumber) -> Self {
        Self {
            initial,
            shift: 0,
            acknowledged: initial + 1,
            acknowledged_len: 0,
            highest: initial + 1,
            sent_end: initial,
            has_repeated: false,
            has_sent_fin: false,
            peer_window: u16::MAX,
            is_past_syn: false,
        }
    }

    /// What has been sent after the SYN, and not acknowledged.
    pub(super) fn flight(&self) -> Range<TcpSeqNumber> {
        self.acknowledged..self.highest
    }

    /// The ACKs that a real peer can send, if its largest window was `max_window` (RFC 5961, 5.2).
    /// As in Linux, none of them lies before our first byte.
    pub(super) fn plausible_acks(&self, max_window: usize) -> RangeInclusive<TcpSeqNumber> {
        self.acknowledged - max_window.min(self.acknowledged_len)..=self.sent_end
    }

    /// Notes an ACK that smoltcp has acted on.
    pub(super) fn acknowledge(&mut self, ack: TcpSeqNumber) {
        if ack > self.acknowledged && ack <= self.sent_end {
            self.acknowledged_len = self.acknowledged_len.saturating_add(ack - self.acknowledged);
            self.acknowledged = ack;
            self.highest = self.highest.max(ack);
        }
    }

    /// Gives a segment the ACK and the window that the peer last sent, so that it changes neither.
    pub(super) fn repeat_latest_ack(&self, segment: &mut TcpPacket<&mut [u8]>) {
        segment.set_ack_number(self.acknowledged);
        segment.set_window_len(self.peer_window);
    }

    /// Rewrites a segment for smoltcp.
    pub(super) fn incoming(&mut self, segment: &mut TcpPacket<&mut [u8]>) {
        let ack = segment.ack_number();
        if segment.ack() && !segment.rst() {
            self.peer_window = segment.window_len();
            // smoltcp would go on probing a closed window without pause once our FIN has arrived.
            if self.has_sent_fin && ack >= self.highest {
                segment.set_window_len(segment.window_len().max(1));
            }
        }
        segment.set_ack_number(TcpSeqNumber(ack.0.wrapping_sub(self.shift)));
    }

    /// Rewrites a segment from smoltcp.
    pub(super) fn outgoing(&mut self, mut segment: TcpPacket<&mut [u8]>) {
        if segment.syn() {
            self.shift = self.initial.0.wrapping_sub(segment.seq_number().0);
        }
        self.is_past_syn |= !segment.syn() && !segment.rst();
        self.has_sent_fin |= segment.fin();
        let mut start = TcpSeqNumber(segment.seq_number().0.wrapping_add(self.shift));
        let len = segment.segment_len();
        if segment.ack() || segment.syn() {
            // A peer whose window is closed drops the byte of a probe, so that byte is not in flight.
            let is_probe = self.peer_window == 0 && len == 1 && !segment.fin();
            let end = if is_probe { start } else { start + len };
            self.highest = self.highest.max(end);
            self.has_repeated |= len > 0 && start < self.sent_end;
            self.sent_end = self.sent_end.max(start + len);
            // The peer would ignore an acknowledgement or a reset that has an old number.
            if len == 0 && self.peer_window != 0 {
                start = self.highest;
            }
        }
        segment.set_seq_number(start);
    }
}
