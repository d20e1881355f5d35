//! Whose turn it is to send, by start-time fair queueing.
//!
//! Each share has a *tag*: the bytes that it has sent, on a clock that follows the shares that are
//! being served. The lowest tag goes next. A share that was idle starts a little behind the clock,
//! so a handshake or a small reply passes every download.

use std::{collections::VecDeque, task::Waker};

use crate::{
    message::NicId,
    time::{MILLISECOND, Nanos},
};

/// Shares whose hashes fall on one of so many slots count as one.
const SLOTS: usize = 1 << 16;
/// The bytes by which an idle share starts behind the clock: one flight of a handshake.
const CREDIT: u64 = 4500;
/// Without a cap, a sender may get this many bytes ahead of a waiter, so that it keeps its batches.
pub(super) const LEAD: u64 = 16 << 10;
/// Transmits of at least [`BULK`] frames get so many in one round of the run queue, and then take
/// turns. Where the core is the bottleneck, the largest windows would otherwise take most of it.
pub(super) const ROUND: usize = 128;
const BULK: usize = 3;
/// Marks a tag whose share is waiting, and so keeps its place however far the clock moves.
const WAITING: u64 = 1 << 63;
/// How long room is kept for senders that have been woken. They may have been cancelled.
const PROMISE: Nanos = MILLISECOND;

/// A transmit that waits for its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub(super) share: u64,
    pub(super) frames: usize,
    /// Of IP packets.
    pub(super) bytes: usize,
    /// The NIC whose ring it needs, or `None` for the kernel.
    pub(super) nic: Option<NicId>,
}

/// When a sender next needs service. The earlier is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    /// As soon as other tasks have had a turn.
    Again,
    /// At this time.
    At(Nanos),
    /// Not until something is sent.
    Idle,
}

#[derive(Default)]
pub(super) struct Turns {
    /// By slot. Empty until senders first have to take turns.
    tags: Vec<u64>,
    clock: u64,
    /// In order of their tags.
    waiters: VecDeque<Waiter>,
    /// Frames of the senders that have been woken and have yet to send.
    promised: usize,
    promised_until: Nanos,
    /// How often in a row the woken have not come. Each time, twice as many are woken.
    absences: u32,
    /// The frames that count against [`ROUND`].
    in_round: usize,
}

struct Waiter {
    tag: u64,
    demand: Demand,
    waker: Waker,
}

impl Turns {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Whether transmits must be judged and charged even if there is room for them.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        !self.is_empty() || self.in_round + self.promised >= ROUND
    }

    /// Counts a transmit against the round.
    #[inline]
    pub(super) fn count(&mut self, frames: usize) {
        self.in_round += if frames >= BULK { frames } else { 0 };
    }

    /// Room is kept for those that have been woken, or those that run before them could take it all.
    pub(super) fn fits_round(&self, demand: &Demand) -> bool {
        let has_waited =
            self.tags.get(demand.share as usize % SLOTS).is_some_and(|tag| tag & WAITING != 0);
        self.in_round + self.promised < ROUND || demand.frames < BULK || has_waited
    }

    /// Whether the task should be asked to end the round, before a lone sender reaches its limit.
    #[inline]
    pub(super) fn is_round_half_over(&self) -> bool {
        self.in_round >= ROUND / 2
    }

    #[inline]
    pub(super) fn start_round(&mut self) {
        self.in_round = 0;
    }

    /// Whether no waiter is more than `lead` bytes behind this share.
    pub(super) fn is_next(&self, demand: &Demand, lead: u64) -> bool {
        self.waiters.front().is_none_or(|first| self.tag(demand) <= first.tag + lead)
    }

    /// Whether the share has left enough of its due unused to pay for this transmit.
    pub(super) fn has_credit(&self, demand: &Demand) -> bool {
        self.tag(demand) + demand.bytes as u64 <= self.clock + CREDIT
    }

    /// Charges a transmit to its share.
    pub(super) fn admit(&mut self, demand: &Demand) {
        let (tag, bytes) = (self.tag(demand), demand.bytes as u64);
        if *self.slot(demand) <= self.clock {
            // Otherwise a stream of new shares would stop the clock, and starve the waiters.
            self.clock += bytes.div_ceil(self.waiters.len() as u64 + 1);
        }
        *self.slot(demand) = tag + bytes;
        // Staying one transmit behind spares a share that missed only this round.
        let lowest = self.waiters.front().map_or(tag, |first| first.tag.min(tag));
        self.clock = self.clock.max(lowest.saturating_sub(bytes + CREDIT));
        self.promised = self.promised.saturating_sub(demand.frames);
        self.absences = self.absences.saturating_sub(1);
    }

    pub(super) fn wait(&mut self, demand: Demand, waker: &Waker) {
        let tag = self.tag(&demand);
        let has_waited = std::mem::replace(self.slot(&demand), tag | WAITING) & WAITING != 0;
        let start = self.waiters.partition_point(|waiter| waiter.tag < tag);
        let end = self.waiters.partition_point(|waiter| waiter.tag <= tag);
        let is_same = |waiter: &&mut Waiter| {
            waiter.demand.share == demand.share && waiter.waker.will_wake(waker)
        };
        match self.waiters.range_mut(start..end).find(is_same) {
            Some(waiter) => waiter.demand = demand,
            None => {
                // It was woken, and others came first after all. One of them may share its slot,
                // and would do so every time if it stayed ahead.
                if has_waited {
                    self.promised = self.promised.saturating_sub(demand.frames);
                }
                let place = if has_waited { start } else { end };
                self.waiters.insert(place, Waiter { tag, demand, waker: waker.clone() });
            }
        }
    }

    /// Wakes waiters in turn until `wanted` frames are promised, out of those `available`.
    ///
    /// Says when to call again, unless room or frames come sooner.
    pub(super) fn wake(&mut self, wanted: usize, available: usize, now: Nanos) -> Next {
        if now >= self.promised_until {
            let absent = std::mem::take(&mut self.promised) > 0;
            self.absences = (self.absences + u32::from(absent)).min(12);
        }
        while self.promised < wanted << self.absences
            && self.waiters.front().is_some_and(|it| self.promised + it.demand.frames <= available)
            && let Some(waiter) = self.waiters.pop_front()
        {
            self.promised += waiter.demand.frames.max(1);
            self.promised_until = now + PROMISE;
            waiter.waker.wake();
        }
        match self.promised > 0 && !self.is_empty() {
            true => Next::At(self.promised_until),
            false => Next::Idle,
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.waiters.drain(..).for_each(|waiter| waiter.waker.wake());
    }

    /// `clock` is kept [`CREDIT`] behind, so it is the tag that an idle share starts with.
    fn tag(&self, demand: &Demand) -> u64 {
        match self.tags.get(demand.share as usize % SLOTS) {
            Some(tag) if tag & WAITING != 0 => tag & !WAITING,
            tag => tag.map_or(self.clock, |&tag| tag.max(self.clock)),
        }
    }

    fn slot(&mut self, demand: &Demand) -> &mut u64 {
        if self.tags.is_empty() {
            self.tags = vec![0; SLOTS];
        }
        &mut self.tags[demand.share as usize % SLOTS]
    }
}

#[test]
fn two_shares_in_one_slot_take_turns() {
    use crate::testing::Wakes;

    let (mut turns, mut sent) = (Turns::default(), [0; 3]);
    let demands =
        [1, 1 + SLOTS as u64, 2].map(|share| Demand { share, frames: 1, bytes: 1000, nic: None });
    let wakes = [(); 3].map(|()| Wakes::new());
    demands.iter().zip(&wakes).for_each(|(&demand, (_, waker))| turns.wait(demand, waker));
    for round in 0..400 {
        turns.wake(1, usize::MAX, round * PROMISE);
        for (index, (_, waker)) in wakes.iter().enumerate().filter(|(_, it)| it.0.take() > 0) {
            if turns.is_next(&demands[index], 0) {
                turns.admit(&demands[index]);
                sent[index] += 1;
            }
            turns.wait(demands[index], waker);
        }
    }
    assert!(sent.iter().all(|&count| count > 50), "{sent:?}");
}
