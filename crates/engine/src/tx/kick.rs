//! Decides when to kick: to make the system call that sends what is on the ring.
//!
//! A lone packet must leave at once, and a burst should share one call.

use super::{ring::Ring, rings::Rings};
use crate::time::{MICROSECOND, Nanos};

/// The longest that a frame waits for others to share its system call, or a train for its flow's
/// next transmit. It is about what quinn takes to fill a batch on a slow core.
pub const HOLD_TIME: Nanos = 300 * MICROSECOND;

/// Transmits that are closer together than this are a burst, whose later frames wait for a kick.
pub(super) const BURST_GAP: Nanos = 50 * MICROSECOND;

/// How soon a caller needs its datagrams to leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KickTiming {
    /// Before the call returns.
    Now,
    /// At once after a pause, and otherwise with a full batch or when the sender pauses.
    Lazy,
}

/// The moments at which a kick is considered.
#[derive(Clone, Copy)]
pub(super) enum Moment {
    /// A transmit does not fit, and completions may make room.
    RingFull,
    /// A transmit has been queued.
    Queued { batch_size: usize },
    /// The caller is about to return. A task that is awake will soon look at the ring.
    Finished { timing: KickTiming, is_task_awake: bool },
    /// No more is coming, or a timer has fired.
    Service,
}

/// Kicks if this is the moment for it, and says whether frames have completed.
#[inline]
pub(super) fn consider(ring: &mut Ring, moment: Moment, now: Nanos) -> bool {
    let is_due = match moment {
        Moment::RingFull | Moment::Service => true,
        Moment::Queued { batch_size } => ring.unkicked() >= batch_size,
        // A sleeping task means that no burst is under way. One that is awake may be far back in a queue.
        Moment::Finished { timing, is_task_awake } => {
            let is_overdue = ring.unkicked_since().is_some_and(|since| now >= since + HOLD_TIME);
            timing == KickTiming::Now || !is_task_awake || is_overdue
        }
    };
    is_due && ring.flush(now)
}

/// Whether the task should leave frames for a fuller batch, given that more keep coming.
pub(super) fn is_worth_holding(rings: &Rings, now: Nanos) -> bool {
    let oldest = rings.iter().filter_map(Ring::unkicked_since).min();
    !rings.iter().any(Ring::has_waiters) && oldest.is_some_and(|since| now < since + HOLD_TIME)
}
