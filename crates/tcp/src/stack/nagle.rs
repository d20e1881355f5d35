//! When a short segment waits.
//!
//! smoltcp's Nagle algorithm holds a short segment back while anything is unacknowledged, so the end of a
//! response often waits for the peer's delayed ACK. Without the algorithm, every odd byte of the
//! congestion window becomes a segment. So it is switched on or off for each segment, much as Linux
//! decides.

use std::ops::Range;

use smoltcp::wire::TcpSeqNumber;

pub(super) struct Nagle {
    pub(super) nodelay: bool,
    /// The last write filled the buffer, so more is likely to follow.
    pub(super) expects_more: bool,
    /// The end of the last write that has been sent in full.
    pushed: TcpSeqNumber,
}

impl Nagle {
    pub(super) fn new(initial: TcpSeqNumber) -> Self {
        Self { nodelay: false, expects_more: false, pushed: initial }
    }

    /// Whether a short segment must wait. `queued` counts the bytes in flight and the unsent ones.
    pub(super) fn holds_back(
        &mut self,
        flight: Range<TcpSeqNumber>,
        queued: usize,
        max_segment: usize,
    ) -> bool {
        let in_flight = flight.end.0.wrapping_sub(flight.start.0) as u32 as usize;
        let unsent = queued.saturating_sub(in_flight);
        // Sequence numbers wrap, so `pushed` must keep up with the flight to stay comparable.
        self.pushed = self.pushed.max(flight.start);
        if unsent >= max_segment || self.expects_more {
            // Two segments draw an ACK at once, which makes room for a full one.
            return in_flight >= max_segment;
        }
        if unsent == 0 {
            self.pushed = flight.end;
        }
        // The end of a write waits only while the end of an earlier write is unacknowledged.
        !self.nodelay && self.pushed > flight.start
    }
}
