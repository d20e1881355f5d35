//! Limits what a ring keeps with the device, so that the host's other traffic gets out.
//!
//! AF_XDP ignores the kernel's byte queue limit, and the qdisc obeys it. So the qdisc runs only at
//! a completion that leaves the device's queue nearly empty, and a queue that we keep topped up
//! shuts the host out. Where the driver does not count our frames against that limit, the host's
//! packets still wait behind all of them.
//!
//! Sending therefore goes in *cycles*. In each, the device gets the bytes that it can send in about
//! [`CYCLE`], and then nothing until its queue has *run low*: until it holds no more than one
//! interrupt completes. The kernel's limit settles at up to twice that, so the qdisc has just had
//! its turn, and the remainder keeps the wire busy while we refill.
//!
//! A device that keeps up runs low by itself, so its cycles end before anything has to wait.

use crate::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};

/// How long a cycle should last, and so about the longest that the host waits. The wire can be idle
/// briefly at the end of each, so shorter cycles would cost throughput.
const CYCLE: Nanos = 4 * MILLISECOND;
/// A cycle spans two interrupts if they are far apart, up to this length. virtio-net interrupts
/// less often the more it is given, so without a bound its cycles would keep growing.
const LONGEST_CYCLE: Nanos = 16 * MILLISECOND;
/// The bytes of a cycle before the link has been measured.
const FIRST_BUDGET: usize = 32 << 10;
/// At least this often the queue has to empty, which lets the qdisc run whatever its limit is.
const EMPTY_INTERVAL: Nanos = 100 * MILLISECOND;
/// After this long without a completion a new cycle starts, in case the driver has lost frames.
const TIMEOUT: Nanos = SECOND;
/// A timer is too coarse for a queue that will be empty within this time.
const SPIN: Nanos = 100 * MICROSECOND;

pub(super) struct QueueLimit {
    /// The bytes that a cycle may take. Its last packet may exceed them.
    budget: usize,
    /// Bytes that have been submitted and not yet kicked.
    staged: usize,
    /// `None` while there is nothing to wait for.
    cycle: Option<Cycle>,
    /// The size of the latest packet.
    packet_bytes: usize,
    packet_frames: usize,
    /// The frames that came back at the latest look that found some and left others.
    last_completed: usize,
    /// The time that a frame took in the last cycle.
    frame_time: Nanos,
    /// The frames that were with the device at the last timeout, unless fewer have been since.
    overdue: usize,
    /// Frames that stayed with the device while later ones completed. They are not waited for.
    lost: usize,
    emptied_at: Nanos,
}

struct Cycle {
    started_at: Nanos,
    bytes: usize,
    completed_frames: usize,
    /// The latest look that found completions, or the start.
    moved_at: Nanos,
    /// The latest look, none of which has found the queue low.
    looked_at: Nanos,
    /// The longest that completions are known to have paused.
    longest_pause: Nanos,
}

impl QueueLimit {
    pub(super) fn new() -> Self {
        Self {
            budget: FIRST_BUDGET,
            staged: 0,
            cycle: None,
            packet_bytes: 0,
            packet_frames: 1,
            last_completed: 0,
            frame_time: 0,
            overdue: 0,
            lost: 0,
            emptied_at: 0,
        }
    }

    /// The bytes that this cycle can still take. At 0, frames wait for the queue to run low.
    #[inline]
    pub(super) fn room(&self) -> usize {
        match &self.cycle {
            None => self.budget.saturating_sub(self.staged),
            // The link has become slower than the budget assumes.
            Some(cycle) if cycle.busy_time() >= cycle.target() => 0,
            Some(cycle) => self.budget.saturating_sub(cycle.bytes + self.staged),
        }
    }

    /// Counts a packet that has been put on the ring.
    #[inline]
    pub(super) fn submitted(&mut self, bytes: usize, frames: usize) {
        self.staged += bytes;
        self.packet_bytes = bytes;
        self.packet_frames = frames;
    }

    /// Notes that the device has been told of all that was submitted.
    #[inline]
    pub(super) fn kicked(&mut self, now: Nanos) {
        if self.cycle.is_none() {
            self.emptied_at = now;
        }
        self.cycle.get_or_insert(Cycle::new(now)).bytes += std::mem::take(&mut self.staged);
    }

    /// Takes a look at the completion ring: `completed` frames came back, and `remaining` did not.
    #[inline]
    pub(super) fn looked(&mut self, completed: usize, remaining: usize, now: Nanos) {
        if remaining < self.overdue {
            self.overdue = 0;
        }
        self.lost = self.lost.min(remaining);
        let Some(cycle) = &mut self.cycle else {
            return;
        };
        // Callers read the clock before they take the lock, so their times can be out of order.
        let now = now.max(cycle.looked_at);
        cycle.completed_frames += completed;
        if completed == 0 && now - cycle.moved_at >= TIMEOUT {
            // A link may pause, so frames count as lost only if others completed between timeouts.
            if remaining == self.overdue && cycle.completed_frames > 0 {
                self.lost = remaining;
            }
            self.overdue = remaining;
            return self.end_cycle(None);
        }
        let remaining = remaining - self.lost;
        if remaining == 0 {
            return self.end_cycle(None);
        }

        // Interrupts are at least as far apart as the pause that was seen. If the time since the
        // last look is much longer, the frames may have come with many interrupts of one packet.
        let pause = cycle.looked_at - cycle.moved_at;
        let is_one_interrupt = pause > 0 && pause + pause / 2 >= now - cycle.looked_at;
        // The kernel's limit follows the size of the interrupts only where that is steady.
        let is_steady =
            completed.abs_diff(self.last_completed) <= completed / 4 + self.packet_frames;
        let low = if is_one_interrupt && is_steady { completed } else { self.packet_frames };
        if completed > 0 {
            self.last_completed = completed;
        }
        if completed > 0 && remaining <= low && now < self.emptied_at + EMPTY_INTERVAL {
            self.end_cycle(Some(Cycle::new(now)));
        } else {
            cycle.looked_at = now;
            if completed > 0 {
                cycle.moved_at = now;
            }
            cycle.longest_pause = cycle.longest_pause.max(now - cycle.moved_at);
        }
    }

    /// How long to sleep before the next look, given that the queue last moved `waited` ago.
    ///
    /// `None` means that the queue is about to be empty, and sleeping would leave the wire idle.
    pub(super) fn time_to_next_look(&self, remaining: usize, waited: Nanos) -> Option<Nanos> {
        let time_left = remaining.saturating_sub(self.lost) as u64 * self.frame_time;
        // Looks come closer together as the expected time nears, and further apart once it is past.
        (time_left.max(waited) >= SPIN).then_some(time_left.abs_diff(waited) / 8)
    }

    /// Sets the budget to what the device would send in a cycle of the right length.
    ///
    /// Only the time for which the queue was seen to be busy counts. So neither an idle sender nor
    /// a late look lowers the budget, and a cycle that was over quickly allows twice its bytes.
    #[inline]
    fn end_cycle(&mut self, next: Option<Cycle>) {
        let Some(cycle) = std::mem::replace(&mut self.cycle, next) else {
            return;
        };
        let bytes = cycle.bytes + self.staged;
        let busy_time = cycle.busy_time();
        if busy_time == 0 {
            self.budget = self.budget.max(2 * bytes);
            self.frame_time = 0;
            return;
        }
        let target = cycle.target();
        let fitting = (bytes as u64 * target / busy_time.max(target / 2)) as usize;
        // An empty queue gets two packets, so that one keeps the wire busy when the other completes.
        let least = if self.cycle.is_none() { self.packet_bytes + 1 } else { 1 };
        self.budget =
            if busy_time > target { fitting } else { fitting.max(self.budget) }.max(least);
        self.frame_time = busy_time / cycle.completed_frames.max(1) as u64;
    }
}

impl Cycle {
    #[inline]
    fn new(now: Nanos) -> Self {
        Self {
            started_at: now,
            bytes: 0,
            completed_frames: 0,
            moved_at: now,
            looked_at: now,
            longest_pause: 0,
        }
    }

    /// For how long the queue has been seen not to be low.
    #[inline]
    fn busy_time(&self) -> Nanos {
        self.looked_at - self.started_at
    }

    /// How long this cycle should last.
    #[inline]
    fn target(&self) -> Nanos {
        (2 * self.longest_pause).clamp(CYCLE, LONGEST_CYCLE)
    }
}
