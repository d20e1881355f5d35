//! When CoDel (RFC 8289) drops or marks.

use std::time::{Duration, Instant};

/// A datagram that would wait this long finds the buffer full.
pub(super) const LIMIT: Duration = Duration::from_secs(1);
const TARGET: Duration = Duration::from_millis(5);
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct CoDel {
    /// When the next signal is due, for as long as every wait is above the target.
    next_signal: Option<Instant>,
    /// The signals since the wait was last below the target.
    signals: u32,
    last_signal: Option<Instant>,
    /// The square of how many signals there are in an interval.
    count: u32,
    /// The signals of the last spell that had any.
    earlier_signals: u32,
}

impl CoDel {
    /// Whether to signal congestion with a datagram that reaches the head of the queue at `now`.
    pub(super) fn signals(&mut self, now: Instant, wait: Duration, time_to_send: Duration) -> bool {
        // On a slow link, the wait behind a single datagram is no standing queue.
        if wait < TARGET.max(time_to_send) {
            self.next_signal = None;
            if self.signals > 0 {
                self.earlier_signals = std::mem::take(&mut self.signals);
            }
            return false;
        }
        let due = *self.next_signal.get_or_insert(now + INTERVAL);
        if now < due {
            return false;
        }
        self.count += 1;
        if self.signals == 0 {
            // A queue that soon comes back is met at the pace that last cleared it.
            let is_recent = self.last_signal.is_some_and(|last| now - last < 16 * INTERVAL);
            self.count = if is_recent { self.earlier_signals.saturating_sub(1).max(1) } else { 1 };
        }
        self.signals += 1;
        self.last_signal = Some(now);
        self.next_signal = Some(due + INTERVAL.div_f64(f64::from(self.count).sqrt()));
        true
    }
}
