//! The sending side of a shard: one transmit ring, its path cache and its scheduler.
//!
//! Frames go straight to the ring while it has room. They wait in the scheduler only under a rate
//! cap, or while the ring is the bottleneck.

pub(crate) mod limiter;
pub(crate) mod paths;
mod scheduler;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, task::Waker};

use qxdp_umem::{Frame, FrameError, Pool, Tx};

use crate::{
    Direction, MICROSECOND, MILLISECOND, Nanos, SECOND,
    stats::{Counters, FrameCount},
    tap::Tap,
};
use limiter::Limiter;
use paths::{FLOWS, PathCache};
use scheduler::Scheduler;

/// A flow with this many frames in the scheduler must wait: one transmit of quinn's.
const FLOW_LIMIT: usize = 10;
/// After this long without a completion, the kernel takes over.
const STALL: Nanos = 2 * SECOND;
/// Under a rate cap, frames leave in bursts about this far apart.
const PACING: Nanos = 200 * MICROSECOND;
/// The Ethernet header, which does not count against the rate.
const ETHERNET_HEADER: usize = 14;

/// What a [`Sender`] needs to know of the world.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) now: Nanos,
    /// The link is up.
    pub(crate) running: bool,
    pub(crate) interface: &'a str,
    pub(crate) counters: &'a Counters,
    pub(crate) limiter: Option<&'a Limiter>,
    pub(crate) tap: Option<&'a Tap>,
}

/// Frames that a flow wants to send at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(crate) flow: u32,
    pub(crate) frames: usize,
}

/// When a [`Sender`] next needs [`service`](Sender::service).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Idle,
    /// As soon as other tasks have had a turn.
    Again,
    At(Nanos),
}

pub(crate) struct Sender {
    tx: Tx,
    pub(crate) paths: PathCache,
    backlog: Scheduler<Frame>,
    waiters: VecDeque<(Demand, Waker)>,
    /// All transmits ever accepted, which shows whether a burst is still going.
    accepted: u64,
    unkicked_since: Nanos,
    moved_at: Nanos,
    stalled: bool,
}

impl Sender {
    pub(crate) fn new(tx: Tx) -> Self {
        Self {
            paths: PathCache::new(),
            backlog: Scheduler::new(FLOWS, tx.pool().total()),
            tx,
            waiters: VecDeque::new(),
            accepted: 0,
            unkicked_since: 0,
            moved_at: 0,
            stalled: false,
        }
    }

    /// Builds and queues all of the frames, or returns false and takes none.
    #[inline]
    pub(crate) fn offer(
        &mut self,
        cx: &Context<'_>,
        demand: Demand,
        mut build: impl FnMut(&Pool, &mut Frame, usize) -> Result<(), FrameError>,
    ) -> bool {
        if !self.goes_direct(cx, demand) && cx.limiter.is_none() {
            self.flush(cx);
        }
        let direct = self.goes_direct(cx, demand);
        if !direct && !self.admits(demand, self.tx.pool().available()) {
            return false;
        }
        self.accepted += 1;
        for index in 0..demand.frames {
            let Some(frame) = self.build(|pool, frame| build(pool, frame, index)) else {
                cx.counters.tx_dropped_other.add(1);
                continue;
            };
            let len = frame.len();
            if direct {
                self.submit(cx, frame);
            } else if let Err(frame) = self.backlog.push(demand.flow, frame, len) {
                self.discard(cx, frame);
            }
        }
        true
    }

    /// Says whether `demand` is worth offering now, and otherwise arranges to wake `waker`.
    pub(crate) fn is_ready(&mut self, cx: &Context<'_>, demand: Demand, waker: &Waker) -> bool {
        if self.stalled || !cx.running || self.admits(demand, self.tx.pool().available()) {
            return true;
        }
        match self.waiters.iter_mut().find(|(other, old)| *other == demand && old.will_wake(waker))
        {
            Some(_) => {}
            None => self.waiters.push_back((demand, waker.clone())),
        }
        false
    }

    /// Sends what can be sent now, and says whether anything moved.
    pub(crate) fn flush(&mut self, cx: &Context<'_>) -> bool {
        let mut reclaimed = 0;
        if !self.backlog.is_empty() {
            reclaimed += self.tx.reclaim();
            self.release(cx);
        }
        // Errors mean that the link is down or gone, which the control thread reports.
        if self.tx.unsent() > 0
            && let Ok(kick) = self.tx.kick()
        {
            cx.counters.tx_system_calls.add(kick.system_calls as usize);
            cx.counters.tx_dropped_device.add(kick.dropped as usize);
        }
        reclaimed += self.tx.reclaim();
        if reclaimed > 0 {
            self.moved_at = cx.now;
            if std::mem::take(&mut self.stalled) {
                tracing::info!(interface = cx.interface, "the transmit ring is moving again");
            }
        }
        reclaimed > 0
    }

    /// Flushes, wakes the senders that have room, and says when to come back.
    pub(crate) fn service(&mut self, cx: &Context<'_>) -> Next {
        let moved = self.flush(cx);
        let held_up = self.tx.unsent() > 0
            || self.tx.room() == 0
            || self.backlog.is_empty() && self.tx.in_flight() > 0 && !self.waiters.is_empty();
        if !held_up || !cx.running {
            self.moved_at = cx.now;
        }
        let waited = cx.now.saturating_sub(self.moved_at);
        if waited >= STALL && !std::mem::replace(&mut self.stalled, true) {
            cx.counters.tx_stalls.add(1);
            tracing::warn!(
                interface = cx.interface,
                "the driver has sent nothing for 2 s, so sending goes through the kernel until \
                 it does: run `qxdp doctor`, or try another XDP mode"
            );
        }
        self.wake_waiters(cx);

        match cx.limiter {
            // The control thread calls when the link is back.
            _ if !cx.running || !held_up && !self.has_work() => Next::Idle,
            Some(limiter) if !held_up => Next::At(limiter.ready_at().max(cx.now) + PACING),
            _ if moved => Next::Again,
            // Completions wake nobody, so look again, ever more rarely.
            _ => Next::At(cx.now + (waited / 2).clamp(50 * MICROSECOND, 100 * MILLISECOND)),
        }
    }

    /// Whether frames or senders are waiting.
    #[inline]
    pub(crate) fn has_work(&mut self) -> bool {
        !self.backlog.is_empty() || !self.waiters.is_empty() || self.tx.unsent() > 0
    }

    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.stalled
    }

    #[inline]
    pub(crate) fn accepted(&self) -> u64 {
        self.accepted
    }

    /// The frames that wait only for a kick.
    #[inline]
    pub(crate) fn unkicked(&self) -> usize {
        self.tx.unkicked()
    }

    /// When the oldest frame that waits only for a kick was queued.
    #[inline]
    pub(crate) fn unkicked_since(&self) -> Option<Nanos> {
        (self.tx.unkicked() > 0).then_some(self.unkicked_since)
    }

    pub(crate) fn count_frames(&self) -> FrameCount {
        let (pool, sending) = (self.tx.pool(), self.tx.in_flight() + self.backlog.len());
        let lost = pool.total().abs_diff(pool.available() + sending);
        FrameCount { total: pool.total(), sending, lost }
    }

    #[inline]
    fn goes_direct(&self, cx: &Context<'_>, demand: Demand) -> bool {
        cx.limiter.is_none() && self.backlog.is_empty() && self.tx.room() >= demand.frames
    }

    /// A flow that is already queueing leaves a quarter of the frames for those that are not.
    fn admits(&self, demand: Demand, available: usize) -> bool {
        match self.backlog.queued(demand.flow) {
            0 => available >= demand.frames,
            queued => {
                queued < FLOW_LIMIT && available >= demand.frames + self.tx.pool().total() / 4
            }
        }
    }

    #[inline]
    fn build(
        &mut self,
        build: impl FnOnce(&Pool, &mut Frame) -> Result<(), FrameError>,
    ) -> Option<Frame> {
        /// Puts the frame back if building fails, or the caller's closure panics.
        struct Draft<'a>(&'a mut Tx, Option<Frame>);

        impl Drop for Draft<'_> {
            #[inline]
            fn drop(&mut self) {
                if let Some(frame) = self.1.take() {
                    _ = self.0.put(frame);
                }
            }
        }

        let frame = self.tx.take();
        let mut draft = Draft(&mut self.tx, frame);
        build(draft.0.pool(), draft.1.as_mut()?).ok()?;
        draft.1.take()
    }

    /// Moves frames from the scheduler to the ring, as room and the rate allow.
    fn release(&mut self, cx: &Context<'_>) {
        while self.tx.room() > 0
            && cx.limiter.is_none_or(|limiter| limiter.ready_at() <= cx.now)
            && let Some(frame) = self.backlog.pop()
        {
            if let Some(limiter) = cx.limiter {
                limiter.charge(frame.len().saturating_sub(ETHERNET_HEADER), cx.now);
            }
            self.submit(cx, frame);
        }
    }

    #[inline]
    fn submit(&mut self, cx: &Context<'_>, frame: Frame) {
        if self.tx.unkicked() == 0 {
            self.unkicked_since = cx.now;
            if self.tx.in_flight() == 0 {
                self.moved_at = cx.now;
            }
        }
        if let Some(tap) = cx.tap {
            tap.frame(Direction::Sent, self.tx.pool().bytes(&frame).unwrap_or_default());
        }
        if let Err(rejected) = self.tx.submit(frame) {
            self.discard(cx, rejected.frame);
        }
    }

    #[cold]
    fn discard(&mut self, cx: &Context<'_>, frame: Frame) {
        cx.counters.tx_dropped_other.add(1);
        _ = self.tx.put(frame);
    }

    /// Wakes senders in turn, and no more of them than there are frames for.
    fn wake_waiters(&mut self, cx: &Context<'_>) {
        let mut available = self.tx.pool().available();
        let mut waiters = std::mem::take(&mut self.waiters);
        waiters.retain(|(demand, waker)| {
            let ready = self.stalled || !cx.running || self.admits(*demand, available);
            if ready {
                available = available.saturating_sub(demand.frames);
                waker.wake_by_ref();
            }
            !ready
        });
        self.waiters = waiters;
    }
}
