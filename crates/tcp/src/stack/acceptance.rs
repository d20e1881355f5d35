//! Which segments a synchronised connection believes (RFC 9293, 3.10.7.4, and RFC 5961).
//!
//! smoltcp obeys a reset anywhere in its window, ignores a SYN there, and drops new data whose ACK
//! is old. So each segment is judged here first.

use std::ops::RangeInclusive;

use smoltcp::wire::{TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The segment goes to smoltcp.
    Take,
    /// The peer has reset the connection.
    Reset,
    /// The segment repeats data or probes our window, so the peer is waiting for an ACK.
    Acknowledge,
    /// The segment may be forged. Only the real peer sees our ACK, and can answer it.
    Challenge,
    /// The segment gets no answer.
    Drop,
}

/// The numbers that the peer's next segment may have.
pub(super) struct Acceptable {
    /// RCV.NXT.
    pub(super) next: TcpSeqNumber,
    /// RCV.WND.
    pub(super) window: usize,
    /// The window of an empty receive buffer.
    pub(super) max_window: usize,
    pub(super) has_peer_closed: bool,
    /// SND.UNA.
    pub(super) acknowledged: TcpSeqNumber,
    /// The ACK numbers that the real peer could send.
    pub(super) acks: RangeInclusive<TcpSeqNumber>,
}

impl Acceptable {
    pub(super) fn judge(&self, segment: &TcpPacket<&[u8]>) -> Verdict {
        if segment.rst() {
            if segment.syn() || segment.fin() {
                return Verdict::Drop;
            }
            return judge_reset(segment.seq_number(), self.next, self.window);
        }
        // A peer that has restarted answers the challenge with an exact reset (RFC 5961, 4.2).
        if segment.syn() {
            return Verdict::Challenge;
        }
        if !segment.ack() {
            return Verdict::Drop;
        }
        // To inject data, an attacker must guess this number too (RFC 5961, 5.2).
        let ack = segment.ack_number();
        if distance(*self.acks.start(), ack) > distance(*self.acks.start(), *self.acks.end()) {
            return Verdict::Challenge;
        }

        let ahead = distance(self.next, segment.seq_number());
        let len = segment.segment_len();
        if len == 0 {
            // Scaling rounds our window down, so its edge can move back past bytes that are on
            // their way. An ACK that follows those bytes must still count.
            if ahead > self.max_window {
                return Verdict::Challenge;
            }
            return if ack < self.acknowledged { Verdict::Drop } else { Verdict::Take };
        }
        // A FIN takes no room in the buffer.
        let window = self.window.max(usize::from(segment.payload().is_empty()));
        // A repeat that starts before the window can still end with new bytes.
        let covers_next = distance(segment.seq_number(), self.next) < len;
        if self.has_peer_closed || window == 0 || (ahead >= window && !covers_next) {
            return Verdict::Acknowledge;
        }
        Verdict::Take
    }
}

/// Judges a segment in TIME-WAIT, where nothing is taken. `next` is the number after the peer's FIN.
pub(super) fn judge_in_time_wait(
    segment: &TcpRepr<'_>,
    next: TcpSeqNumber,
    window: usize,
) -> Verdict {
    let end = segment.seq_number + segment.segment_len();
    match segment.control {
        TcpControl::Rst => judge_reset(segment.seq_number, next, window),
        TcpControl::Syn => Verdict::Challenge,
        _ if segment.ack_number.is_none() => Verdict::Drop,
        TcpControl::Fin if end == next => Verdict::Acknowledge,
        // Two ends that are both in TIME-WAIT must not answer each other's ACKs.
        _ if segment.seq_number == next && end == next => Verdict::Drop,
        _ => Verdict::Challenge,
    }
}

/// Only the exact number resets a connection (RFC 5961, 3.2).
fn judge_reset(sequence: TcpSeqNumber, next: TcpSeqNumber, window: usize) -> Verdict {
    match distance(next, sequence) {
        0 => Verdict::Reset,
        ahead if ahead < window => Verdict::Challenge,
        _ => Verdict::Drop,
    }
}

/// How far `to` is ahead of `from`. This counts forwards, so a number just before `from` is nearly 2^32 away.
fn distance(from: TcpSeqNumber, to: TcpSeqNumber) -> usize {
    to.0.wrapping_sub(from.0) as u32 as usize
}
