//! The clock that one connection's smoltcp sees, whose speed sets its retransmission timeout.
//!
//! smoltcp's timeout is a second, or else the round trip with next to no margin for a delayed
//! ACK. Linux's is the round trip plus at least 200 ms. So the round trip is measured
//! here as in RFC 6298, and smoltcp's clock runs at the speed that makes its second last as long as
//! Linux's timeout. smoltcp still backs off, and still waits longer if its own estimate is higher.
//! Reno, unlike Cubic, does not grow with the time, so the speed does not disturb it.

use smoltcp::{
    time::{Duration, Instant},
    wire::TcpSeqNumber,
};

use super::time::{MILLISECOND, Nanos, SECOND};

/// The timeout until a round trip has been measured (RFC 6298, 2.1).
const FIRST_TIMEOUT: Nanos = SECOND;
/// The least time by which an ACK may be late, which covers a peer that delays it.
const MIN_MARGIN: Nanos = 200 * MILLISECOND;
/// smoltcp's window probes back off to 60 of its seconds, and must still come before we give up a
/// silent peer. On longer paths, smoltcp's own estimate sets the timeout.
const LONGEST_SECOND: Nanos = 1500 * MILLISECOND;
const MICROSECONDS_PER_SECOND: u64 = 1_000_000;

pub(super) struct Clock {
    /// When the speed last changed, by our clock and by smoltcp's.
    changed_at: Nanos,
    changed_at_instant: Instant,
    /// How long one of smoltcp's microseconds lasts.
    microsecond: Nanos,
    round_trip: Option<RoundTrip>,
    /// The end of the segment that is being timed, and when it was sent.
    timed: Option<(TcpSeqNumber, Nanos)>,
}

/// SRTT and RTTVAR.
#[derive(Clone, Copy)]
struct RoundTrip {
    smoothed: Nanos,
    variation: Nanos,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self {
            changed_at: 0,
            changed_at_instant: Instant::ZERO,
            microsecond: FIRST_TIMEOUT / MICROSECONDS_PER_SECOND,
            round_trip: None,
            timed: None,
        }
    }

    /// What smoltcp's clock shows at `now`.
    pub(super) fn instant(&self, now: Nanos) -> Instant {
        self.changed_at_instant + self.duration(now.saturating_sub(self.changed_at))
    }

    /// Converts a time to smoltcp's units. The result holds until the speed changes.
    pub(super) fn duration(&self, time: Nanos) -> Duration {
        Duration::from_micros(time / self.microsecond)
    }

    /// When smoltcp's clock reaches `instant`, or 0 if it did so before the speed last changed.
    pub(super) fn nanos(&self, instant: Instant) -> Nanos {
        if instant <= self.changed_at_instant {
            return 0;
        }
        self.changed_at + (instant - self.changed_at_instant).total_micros() * self.microsecond
    }

    /// Times a segment that is sent for the first time, unless another is being timed.
    pub(super) fn start_timing(&mut self, end: TcpSeqNumber, now: Nanos) {
        self.timed.get_or_insert((end, now));
    }

    /// After a retransmission, an ACK does not say which copy it answers (RFC 6298, section 3).
    pub(super) fn cancel_timing(&mut self) {
        self.timed = None;
    }

    /// Measures the round trip if `ack` covers the timed segment. True if the speed changes.
    pub(super) fn acknowledge(&mut self, ack: TcpSeqNumber, now: Nanos) -> bool {
        let Some((_, sent_at)) = self.timed.take_if(|(end, _)| ack >= *end) else {
            return false;
        };
        let sample = now.saturating_sub(sent_at);
        // RFC 6298, 2.2 and 2.3.
        let round_trip = match self.round_trip {
            None => RoundTrip { smoothed: sample, variation: sample / 2 },
            Some(RoundTrip { smoothed, variation }) => RoundTrip {
                smoothed: (7 * smoothed + sample) / 8,
                variation: (3 * variation + smoothed.abs_diff(sample)) / 4,
            },
        };
        self.round_trip = Some(round_trip);

        let timeout = round_trip.smoothed + MIN_MARGIN.max(4 * round_trip.variation);
        let microsecond = timeout.min(LONGEST_SECOND) / MICROSECONDS_PER_SECOND;
        if microsecond == self.microsecond {
            return false;
        }
        // The clock goes on from the time that it shows, so smoltcp never sees it jump.
        self.changed_at_instant = self.instant(now);
        self.changed_at = now;
        self.microsecond = microsecond;
        true
    }
}
