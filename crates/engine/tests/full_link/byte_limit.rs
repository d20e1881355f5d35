//! A byte queue limit that behaves as Linux's does. Only the qdisc obeys it.

use qxdp_engine::Nanos;

/// It rises when the queue may have run dry, and falls by the least excess seen in a hold time.
#[derive(Default)]
pub(crate) struct ByteLimit {
    hold_time: Nanos,
    limit: usize,
    in_flight: usize,
    /// The bytes that the previous completion left in flight.
    left: usize,
    /// By how much the queue was over the limit just before the previous completion.
    was_over: usize,
    least_excess: Option<usize>,
    held_since: Nanos,
}

impl ByteLimit {
    pub(crate) fn new(hold_time: Nanos) -> Self {
        Self { hold_time, ..Self::default() }
    }

    pub(crate) fn lets_qdisc_run(&self) -> bool {
        self.in_flight <= self.limit
    }

    pub(crate) fn queued(&mut self, bytes: usize) {
        self.in_flight += bytes;
    }

    pub(crate) fn completed(&mut self, bytes: usize, now: Nanos) {
        let old_limit = self.limit;
        let over = self.in_flight.saturating_sub(self.limit);
        self.in_flight -= bytes;
        let ran_dry = over > 0 && self.in_flight == 0;
        let may_have_run_dry = self.was_over > 0 && bytes >= self.left;
        if ran_dry || may_have_run_dry {
            self.limit += bytes.saturating_sub(self.left) + self.was_over;
            self.start_hold(now);
        } else if self.in_flight > 0 && bytes < self.left {
            let excess = (self.limit + self.was_over).saturating_sub(2 * bytes);
            let least = self.least_excess.map_or(excess, |least| least.min(excess));
            self.least_excess = Some(least);
            if now > self.held_since + self.hold_time {
                self.limit = self.limit.saturating_sub(least);
                self.start_hold(now);
            }
        }
        self.was_over = if self.limit == old_limit { over } else { 0 };
        self.left = self.in_flight;
    }

    fn start_hold(&mut self, now: Nanos) {
        self.held_since = now;
        self.least_excess = None;
    }
}
