//! Our sequence numbers on the wire, which differ from smoltcp's.
//!
//! smoltcp picks its initial sequence number with a generator that is easy to predict, and cannot
//! take a cookie's. So they are shifted on their way out, and back on their way in. It also forgets
//! how far it has sent when it starts to retransmit, so that is kept here.

use std::ops::Range;

use smoltcp::wire::{TcpPacket, TcpSeqNumber};

#[derive(Clone, Copy)]
pub(super) struct Numbering {
    initial: TcpSeqNumber,
    shift: i32,
    acknowledged: TcpSeqNumber,
    /// The number after all that has been sent, apart from a window probe.
    highest: TcpSeqNumber,
    has_sent_fin: bool,
    peer_window_is_closed: bool,
    /// smoltcp has sent a segment that is neither a SYN nor a reset.
    pub(super) is_past_syn: bool,
}

impl Numbering {
    pub(super) fn new(initial: TcpSeqNumber) -> Self {
        Self {
            initial,
            shift: 0,
            acknowledged: initial,
            highest: initial,
            has_sent_fin: false,
            peer_window_is_closed: false,
            is_past_syn: false,
        }
    }

    /// What has been sent and not acknowledged.
    pub(super) fn flight(&self) -> Range<TcpSeqNumber> {
        self.acknowledged..self.highest
    }

    /// Rewrites a segment for smoltcp. False if it acknowledges what was never sent.
    pub(super) fn incoming(&mut self, segment: &mut TcpPacket<&mut [u8]>) -> bool {
        let ack = segment.ack_number();
        if self.is_past_syn && segment.ack() && !segment.rst() {
            if ack > self.highest + 1 {
                return false;
            }
            self.peer_window_is_closed = segment.window_len() == 0;
            // smoltcp would go on probing a closed window without pause once our FIN has arrived.
            if self.has_sent_fin && ack >= self.highest {
                segment.set_window_len(segment.window_len().max(1));
            }
        }
        if segment.ack() && ack > self.acknowledged {
            self.acknowledged = ack.min(self.highest);
        }
        segment.set_ack_number(TcpSeqNumber(ack.0.wrapping_sub(self.shift)));
        true
    }

    /// Rewrites a segment from smoltcp.
    pub(super) fn outgoing(&mut self, mut segment: TcpPacket<&mut [u8]>) {
        if segment.syn() {
            self.shift = self.initial.0.wrapping_sub(segment.seq_number().0);
        }
        self.is_past_syn |= !segment.syn() && !segment.rst();
        self.has_sent_fin |= segment.fin();
        let (mut start, len) =
            (TcpSeqNumber(segment.seq_number().0.wrapping_add(self.shift)), segment.segment_len());
        if segment.ack() || segment.syn() {
            let is_probe = self.peer_window_is_closed && len == 1 && !segment.fin();
            self.highest = self.highest.max(start + if is_probe { 0 } else { len });
            // The peer would ignore an acknowledgement or a reset that has an old number.
            if len == 0 && !self.peer_window_is_closed {
                start = self.highest;
            }
        }
        segment.set_seq_number(start);
    }
}
