//! Time, which is always an argument, and smoltcp's view of it.

use smoltcp::time::{Duration, Instant};

/// Nanoseconds since the port was bound.
pub(crate) type Nanos = u64;
pub(super) const MILLISECOND: Nanos = 1_000_000;
pub(super) const SECOND: Nanos = 1000 * MILLISECOND;

/// smoltcp's least retransmission timeout is fixed at a second, and Linux's is 200 ms. So smoltcp's
/// clock runs five times as fast as ours. Reno, unlike Cubic, does not grow with the time.
const NANOS_FOR_EACH_MICROSECOND: Nanos = 1000 / 5;

pub(super) fn instant(time: Nanos) -> Instant {
    Instant::from_micros((time / NANOS_FOR_EACH_MICROSECOND) as i64)
}

pub(super) fn duration(time: Nanos) -> Duration {
    Duration::from_micros(time / NANOS_FOR_EACH_MICROSECOND)
}

pub(super) fn nanos(instant: Instant) -> Nanos {
    instant.total_micros() as Nanos * NANOS_FOR_EACH_MICROSECOND
}
