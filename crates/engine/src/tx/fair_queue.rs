//! The scheduler for sending: start-time fair queueing (Goyal, Vin and Cheng, 1996).
//!
//! A *share* is one owner's traffic to one peer, which under quinn is one connection. Each share
//! has a *tag*: the bytes that it has sent, counted on a virtual clock that follows the shares in
//! service. The lowest tag goes next. A share that was idle starts at the clock, which is kept a
//! little behind the busy shares, so a handshake or a small reply passes every download.
//!
//! The queue holds senders and not packets. A sender whose turn has not come keeps its transmit,
//! and is woken later, so waiting costs no frames. The few frames that do wait for a ring carry
//! their share's tag, and leave in the same order.
//!
//! Being woken is only an offer: the sender's task may have been cancelled. So room is *promised*
//! to the woken for a short time, and more are woken each time that a promise goes unused.

use std::{collections::VecDeque, task::Waker};

use crate::{
    message::NicId,
    time::{MILLISECOND, Nanos},
};

/// Tags are kept in a table of this size, so shares whose hashes collide there count as one.
const SLOTS: usize = 1 << 16;
/// How far the clock stays behind the busy shares: one flight of a handshake.
const CREDIT_BYTES: u64 = 4500;
/// Without a rate cap, a sender may get this far ahead of a waiter, so that it keeps its batches.
pub(super) const LEAD_BYTES: u64 = 16 << 10;
/// Bulk transmits get this many frames in one round of tokio's run queue, and then take turns.
///
/// Where the core is the bottleneck the ring never fills, and the connections with the largest
/// windows would otherwise take most of the core.
pub(super) const ROUND_FRAMES: usize = 128;
/// A transmit of at least this many frames is bulk.
pub(super) const BULK_FRAMES: usize = 3;
/// Marks a tag whose share is waiting, and so keeps its place however far the clock moves.
const WAITING: u64 = 1 << 63;
/// How long room is kept for the senders that have been woken.
const PROMISE_TIME: Nanos = MILLISECOND;
/// The number of senders that are woken at once doubles at most this often.
const MAX_DOUBLINGS: u32 = 12;

/// What a transmit asks of a fair queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// A hash of the owner and the peer.
    pub(super) share: u64,
    pub(super) frames: usize,
    /// The bytes of its IP packets.
    pub(super) bytes: usize,
    /// The NIC whose ring it needs, or `None` for the kernel.
    pub(super) nic: Option<NicId>,
}

/// When an egress next needs service. The earlier is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    /// As soon as other tasks have had a turn.
    Again,
    /// At this time.
    At(Nanos),
    /// Not until something is sent.
    Idle,
}

pub(super) struct FairQueue {
    /// Each slot's tag. The table is allocated when senders first compete.
    tags: Vec<u64>,
    /// The tag that an idle share starts with.
    clock: u64,
    /// In order of their tags.
    waiters: VecDeque<Waiter>,
    /// The frames of the senders that have been woken and have yet to send.
    promised_frames: usize,
    promised_until: Nanos,
    /// Rises with each promise that goes unused, and falls with each transmit.
    doublings: u32,
    /// The frames that count against [`ROUND_FRAMES`].
    round_frames: usize,
}

struct Waiter {
    tag: u64,
    demand: Demand,
    waker: Waker,
}

impl Default for FairQueue {
    fn default() -> Self {
        Self {
            tags: Vec::new(),
            // A slot that was never used holds 0, and must count as behind the clock.
            clock: 1,
            waiters: VecDeque::new(),
            promised_frames: 0,
            promised_until: 0,
            doublings: 0,
            round_frames: 0,
        }
    }
}

impl FairQueue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Whether transmits must be judged and charged even if there is room for them.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        !self.is_empty() || self.is_round_full()
    }

    #[inline]
    pub(super) fn count_in_round(&mut self, frames: usize) {
        if frames >= BULK_FRAMES {
            self.round_frames += frames;
        }
    }

    /// Whether the round has room for a transmit. A sender that has waited has room of its own.
    pub(super) fn fits_round(&self, demand: &Demand) -> bool {
        !self.is_round_full() || demand.frames < BULK_FRAMES || self.slot(demand) & WAITING != 0
    }

    /// Whether the task should be asked to end the round, before a lone sender reaches its limit.
    #[inline]
    pub(super) fn is_round_half_over(&self) -> bool {
        self.round_frames >= ROUND_FRAMES / 2
    }

    #[inline]
    pub(super) fn start_round(&mut self) {
        self.round_frames = 0;
    }

    /// Whether no waiter is more than `lead_bytes` behind this share.
    pub(super) fn is_next(&self, demand: &Demand, lead_bytes: u64) -> bool {
        self.waiters.front().is_none_or(|first| self.tag(demand) <= first.tag + lead_bytes)
    }

    /// Whether the share is sparse: even after this transmit, it is not ahead of the busy shares.
    pub(super) fn is_sparse(&self, demand: &Demand) -> bool {
        self.tag(demand) + demand.bytes as u64 <= self.clock + CREDIT_BYTES
    }

    /// Charges a transmit to its share, and returns the tag at which it starts.
    pub(super) fn admit(&mut self, demand: &Demand) -> u64 {
        let tag = self.tag(demand);
        let bytes = demand.bytes as u64;
        if self.slot(demand) < self.clock {
            // The share was idle. If such shares did not move the clock, a stream of new ones would
            // all start ahead of the waiters, and starve them.
            self.clock += bytes.div_ceil(self.waiters.len() as u64 + 1);
        }
        self.set_slot(demand, tag + bytes);

        // The clock stays a further transmit behind, so that a share which missed only this round
        // does not count as idle and lose its place.
        let lowest_tag = self.waiters.front().map_or(tag, |first| first.tag.min(tag));
        self.clock = self.clock.max(lowest_tag.saturating_sub(bytes + CREDIT_BYTES));
        self.promised_frames = self.promised_frames.saturating_sub(demand.frames);
        self.doublings = self.doublings.saturating_sub(1);
        tag
    }

    /// Queues a sender, or updates its demand if it is queued.
    pub(super) fn wait(&mut self, demand: Demand, waker: &Waker) {
        let tag = self.tag(&demand);
        let has_waited = self.slot(&demand) & WAITING != 0;
        self.set_slot(&demand, tag | WAITING);

        let start = self.waiters.partition_point(|waiter| waiter.tag < tag);
        let end = self.waiters.partition_point(|waiter| waiter.tag <= tag);
        for waiter in self.waiters.range_mut(start..end) {
            if waiter.demand.share == demand.share && waiter.waker.will_wake(waker) {
                waiter.demand = demand;
                return;
            }
        }
        let waiter = Waiter { tag, demand, waker: waker.clone() };
        if has_waited {
            // This sender was woken but lost its turn. Queue it before the others with the same
            // tag, or a sender whose hash collides with its own could starve it.
            self.promised_frames = self.promised_frames.saturating_sub(demand.frames);
            self.waiters.insert(start, waiter);
        } else {
            self.waiters.insert(end, waiter);
        }
    }

    /// Wakes waiters in turn until `wanted` frames are promised, out of those `available`.
    ///
    /// Returns when to call again, unless room or frames come sooner.
    pub(super) fn wake(&mut self, wanted: usize, available: usize, now: Nanos) -> Next {
        if now >= self.promised_until && self.promised_frames > 0 {
            // The woken senders did not come. Thousands may have been cancelled together, and
            // waking them a few at a time would hold up the live ones behind them.
            self.promised_frames = 0;
            self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        }
        while self.promised_frames < wanted << self.doublings
            && let Some(first) = self.waiters.front()
            && self.promised_frames + first.demand.frames <= available
            && let Some(waiter) = self.waiters.pop_front()
        {
            self.promised_frames += waiter.demand.frames.max(1);
            self.promised_until = now + PROMISE_TIME;
            waiter.waker.wake();
        }
        if self.promised_frames > 0 && !self.is_empty() {
            Next::At(self.promised_until)
        } else {
            Next::Idle
        }
    }

    pub(super) fn wake_all(&mut self) {
        for waiter in self.waiters.drain(..) {
            waiter.waker.wake();
        }
    }

    /// Promised frames count too, or the tasks that run before the woken could take the round.
    #[inline]
    fn is_round_full(&self) -> bool {
        self.round_frames + self.promised_frames >= ROUND_FRAMES
    }

    /// The tag at which the share's next transmit starts.
    fn tag(&self, demand: &Demand) -> u64 {
        let slot = self.slot(demand);
        if slot & WAITING != 0 { slot & !WAITING } else { slot.max(self.clock) }
    }

    fn slot(&self, demand: &Demand) -> u64 {
        self.tags.get(demand.share as usize % SLOTS).copied().unwrap_or(0)
    }

    fn set_slot(&mut self, demand: &Demand, value: u64) {
        if self.tags.is_empty() {
            self.tags = vec![0; SLOTS];
        }
        self.tags[demand.share as usize % SLOTS] = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Wakes;

    #[test]
    fn two_shares_in_one_slot_take_turns() {
        let mut queue = FairQueue::default();
        let senders = [1, 1 + SLOTS as u64, 2]
            .map(|share| (Demand { share, frames: 1, bytes: 1000, nic: None }, Wakes::new()));
        for (demand, (_, waker)) in &senders {
            queue.wait(*demand, waker);
        }
        let mut sent = [0; 3];
        for round in 0..400 {
            queue.wake(1, usize::MAX, round * PROMISE_TIME);
            for ((demand, (wakes, waker)), sent) in senders.iter().zip(&mut sent) {
                if wakes.take() == 0 {
                    continue;
                }
                if queue.is_next(demand, 0) {
                    queue.admit(demand);
                    *sent += 1;
                }
                queue.wait(*demand, waker);
            }
        }
        assert!(sent.iter().all(|&count| count > 50), "{sent:?}");
    }
}
