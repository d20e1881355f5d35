//! A transmit ring, and the frames and senders that wait for it.

use std::sync::Arc;

use qxdp_umem::{Frame, FrameError, Pool, Tx};

use super::{
    limiter::Limiter,
    queue_limit::QueueLimit,
    scheduler::Scheduler,
    turns::{Demand, LEAD, Next, ROUND, Turns},
};
use crate::{
    counters::{Counters, FrameCount},
    message::NicId,
    tap::{Direction, Tap},
    time::{MICROSECOND, MILLISECOND, Nanos, SECOND},
};

/// With so many frames in the backlog, senders wait. Any more would only delay a sparse one.
const BACKLOG: usize = 16;
/// The queues of the backlog, among which shares are hashed.
const BACKLOG_QUEUES: usize = 4096;
/// After this long without a completion, the kernel takes over.
const STALL: Nanos = 2 * SECOND;
/// The bounds on the task's sleep while it waits for completions.
const SHORTEST_WAIT: Nanos = 50 * MICROSECOND;
const LONGEST_WAIT: Nanos = 100 * MILLISECOND;
/// Under a rate cap, frames leave in bursts about this far apart.
const PACING: Nanos = 200 * MICROSECOND;
/// The Ethernet header, which does not count against the rate.
const ETHERNET_HEADER: usize = 14;

pub(super) struct Ring {
    pub(super) nic: NicId,
    tx: Tx,
    queue_limit: QueueLimit,
    backlog: Scheduler<Frame>,
    /// The frames in the backlog, where a chain is one item.
    backlog_frames: usize,
    turns: Turns,
    /// All transmits ever accepted, which shows whether a burst is still going.
    accepted: u64,
    frames_queued: u64,
    unkicked_since: Nanos,
    moved_at: Nanos,
    stalled: bool,
    /// The link is up, and a bond may send by it.
    running: bool,
    interface: String,
    limiter: Option<Arc<Limiter>>,
    counters: Arc<Counters>,
    tap: Option<Tap>,
}

impl Ring {
    pub(super) fn new(
        nic: NicId,
        tx: Tx,
        interface: String,
        limiter: Option<Arc<Limiter>>,
        counters: Arc<Counters>,
        tap: Option<Tap>,
    ) -> Self {
        Self {
            backlog: Scheduler::new(BACKLOG_QUEUES, tx.pool().total()),
            backlog_frames: 0,
            nic,
            tx,
            queue_limit: QueueLimit::new(),
            turns: Turns::default(),
            accepted: 0,
            frames_queued: 0,
            unkicked_since: 0,
            moved_at: 0,
            stalled: false,
            running: false,
            interface,
            limiter,
            counters,
            tap,
        }
    }

    /// The frames for `count` packets of up to `len` bytes, unless the pool could never have them.
    #[inline]
    pub(super) fn frames_for(&self, count: usize, len: usize) -> Option<usize> {
        let pool = self.tx.pool();
        match pool.frames_for(len) {
            1 => Some(count),
            each => Some(count * each).filter(|&all| all <= pool.total()),
        }
    }

    /// Builds and queues all of the packets, or takes none and returns what to wait for.
    ///
    /// `frames` is what [`frames_for`](Self::frames_for) says of `count` and `len`.
    #[inline]
    pub(super) fn offer(
        &mut self,
        (count, len): (usize, usize),
        frames: usize,
        demand: impl FnOnce() -> Demand,
        mut build: impl FnMut(&Pool, &mut Frame, usize) -> Result<(), FrameError>,
        now: Nanos,
    ) -> Result<(), Demand> {
        let direct = self.limiter.is_none()
            && self.has_room(frames)
            && count * len <= self.queue_limit.room();
        let mut queue = 0;
        if !direct || self.turns.is_contended() {
            let demand = demand();
            if !self.admits(&demand) {
                return Err(demand);
            }
            self.turns.admit(&demand);
            queue = (demand.share % BACKLOG_QUEUES as u64) as u32;
        }
        self.accepted += 1;
        self.frames_queued += frames as u64;
        self.turns.count(frames);
        for index in 0..count {
            let Some(frame) = self.build(len, |pool, frame| build(pool, frame, index)) else {
                self.counters.tx_dropped_other.add(1);
                continue;
            };
            if direct {
                self.submit(frame, now);
                continue;
            }
            let (len, frames) = (frame.len(), frame.frames());
            match self.backlog.push(queue, frame, len) {
                Ok(()) => self.backlog_frames += frames,
                Err(frame) => self.discard(frame),
            }
        }
        Ok(())
    }

    /// Whether so many frames fit without a kick.
    #[inline]
    pub(super) fn has_room(&self, frames: usize) -> bool {
        match self.limiter {
            None => self.backlog.is_empty() && self.tx.room() >= frames && !self.is_at_limit(),
            Some(_) => self.backlog_frames < BACKLOG && self.tx.pool().available() >= frames,
        }
    }

    /// The turns to wait in, unless `demand` is worth offering now.
    pub(super) fn turns_unless_ready(&mut self, demand: &Demand) -> Option<&mut Turns> {
        (self.is_usable() && !self.admits(demand)).then_some(&mut self.turns)
    }

    /// Sends what can be sent now, and says whether frames have completed.
    pub(super) fn flush(&mut self, now: Nanos) -> bool {
        let mut reclaimed = self.reclaim(now);
        loop {
            self.release(now);
            if self.tx.unsent() == 0 {
                break;
            }
            let was_at_limit = self.is_at_limit();
            self.kick();
            self.queue_limit.kicked(now);
            reclaimed += self.reclaim(now);
            // Where frames complete within the kick, the limit must not leave any behind.
            if !was_at_limit || self.is_at_limit() {
                break;
            }
        }
        if reclaimed > 0 {
            self.moved_at = now;
            if std::mem::take(&mut self.stalled) {
                tracing::info!(interface = self.interface, "the transmit ring is moving again");
            }
        }
        reclaimed > 0
    }

    /// After a flush: notices a stall, wakes the senders that have room, and says when to return.
    pub(super) fn follow_up(&mut self, moved: bool, now: Nanos) -> Next {
        let (room, available) = (self.tx.room(), self.tx.pool().available());
        let is_direct = self.limiter.is_none() && !self.is_at_limit();
        let ring_room = if is_direct { room.min(ROUND) } else { 0 };
        self.start_round();
        let wanted = (BACKLOG + ring_room).saturating_sub(self.backlog_frames);
        let promise = self.turns.wake(wanted, available, now);
        // The first waiter then needs frames that are still with the device.
        let short_of_frames =
            !self.turns.is_empty() && promise == Next::Idle && self.backlog.is_empty();
        let needs_kick = self.tx.unsent() > 0;
        let limited = self.is_at_limit() && !self.backlog.is_empty();
        let held_up = needs_kick || limited || !self.fits_any_packet() || short_of_frames;
        if !held_up || !self.running {
            self.moved_at = now;
        }
        let waited = now.saturating_sub(self.moved_at);
        if waited >= STALL && !std::mem::replace(&mut self.stalled, true) {
            self.counters.tx_stalls.add(1);
            tracing::warn!(
                interface = self.interface,
                "the driver has sent nothing for 2 s, so sending goes through the kernel until \
                 it does: run `qxdp doctor`, or try another XDP mode"
            );
        }
        if !self.is_usable() {
            self.turns.wake_all();
        }
        // In zero-copy a driver may collect completions only when it is woken to send.
        if limited && !needs_kick && self.running && waited >= SHORTEST_WAIT {
            self.kick();
        }

        let look_after = |sleep: Nanos| Next::At(now + sleep.clamp(SHORTEST_WAIT, LONGEST_WAIT));
        promise.min(match &self.limiter {
            // Whoever says that the link is back also services the ring.
            _ if !self.running || !held_up && self.backlog.is_empty() => Next::Idle,
            Some(limiter) if !held_up => Next::At(limiter.ready_at().max(now) + PACING),
            _ if limited && !needs_kick => {
                let sleep = self.queue_limit.time_to_next_look(self.tx.in_flight(), waited);
                sleep.map_or(Next::Again, look_after)
            }
            _ if moved || !held_up => Next::Again,
            // Completions wake nobody, so look again, ever more rarely.
            _ => look_after(waited / 2),
        })
    }

    #[inline]
    pub(super) fn start_round(&mut self) {
        self.turns.start_round();
    }

    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        !self.turns.is_empty()
    }

    pub(super) fn wake_all(&mut self) {
        self.turns.wake_all();
    }

    pub(super) fn set_running(&mut self, running: bool) {
        self.running = running;
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        self.running && !self.stalled
    }

    /// Whether frames or senders are waiting.
    #[inline]
    pub(super) fn has_work(&mut self) -> bool {
        !self.backlog.is_empty() || !self.turns.is_empty() || self.tx.unsent() > 0
    }

    #[inline]
    pub(super) fn accepted(&self) -> u64 {
        self.accepted
    }

    /// All frames ever accepted, including those that are still in the backlog.
    #[inline]
    pub(super) fn frames_queued(&self) -> u64 {
        self.frames_queued
    }

    /// How many of [`frames_queued`](Self::frames_queued) have completed or been discarded.
    ///
    /// The backlog interleaves shares, so a frame can be done before another share's older one.
    #[inline]
    pub(super) fn frames_done(&self) -> u64 {
        self.frames_queued - (self.backlog_frames + self.tx.in_flight()) as u64
    }

    /// The frames that wait only for a kick.
    #[inline]
    pub(super) fn unkicked(&self) -> usize {
        self.tx.unkicked()
    }

    /// When the oldest frame that waits only for a kick was queued.
    #[inline]
    pub(super) fn unkicked_since(&self) -> Option<Nanos> {
        (self.tx.unkicked() > 0).then_some(self.unkicked_since)
    }

    /// Whether the device has sent all that it was given.
    pub(super) fn is_drained(&self) -> bool {
        self.backlog.is_empty() && self.tx.in_flight() == 0
    }

    /// Counts the packets that will now never leave.
    pub(super) fn close(mut self) -> Tx {
        self.turns.wake_all();
        let backlog = std::iter::from_fn(|| self.backlog.pop()).count();
        self.counters.tx_dropped_device.add(backlog + self.tx.unsent());
        self.tx
    }

    pub(super) fn count_frames(&self) -> FrameCount {
        let (pool, sending) = (self.tx.pool(), self.tx.in_flight() + self.backlog_frames);
        let lost = pool.total().abs_diff(pool.available() + sending);
        FrameCount { total: pool.total(), sending, lost }
    }

    /// A sparse sender may pass a full backlog, where the scheduler then puts it first.
    fn admits(&self, demand: &Demand) -> bool {
        let lead = if self.limiter.is_none() { LEAD } else { 0 };
        self.tx.pool().available() >= demand.frames
            && self.turns.fits_round(demand)
            && self.turns.is_next(demand, lead)
            && (self.backlog_frames < BACKLOG
                || self.backlog_frames < self.tx.pool().total() / 2
                    && self.turns.has_credit(demand))
    }

    #[inline]
    fn build(
        &mut self,
        len: usize,
        build: impl FnOnce(&Pool, &mut Frame) -> Result<(), FrameError>,
    ) -> Option<Frame> {
        /// Puts the frame back if building fails, or the caller's closure panics.
        struct Draft<'a> {
            tx: &'a mut Tx,
            frame: Option<Frame>,
        }

        impl Drop for Draft<'_> {
            #[inline]
            fn drop(&mut self) {
                if let Some(frame) = self.frame.take() {
                    _ = self.tx.put(frame);
                }
            }
        }

        let mut draft = Draft { frame: self.tx.take_for(len), tx: &mut self.tx };
        build(draft.tx.pool(), draft.frame.as_mut()?).ok()?;
        draft.frame.take()
    }

    #[inline]
    fn fits_any_packet(&self) -> bool {
        self.tx.room() >= self.tx.pool().longest_chain()
    }

    #[inline]
    fn is_at_limit(&self) -> bool {
        self.queue_limit.room() == 0
    }

    #[inline]
    fn kick(&mut self) {
        // Errors mean that the link is down or gone, which a message will say.
        if let Ok(kick) = self.tx.kick() {
            self.counters.tx_system_calls.add(kick.system_calls as usize);
            self.counters.tx_dropped_device.add(kick.dropped as usize);
        }
    }

    #[inline]
    fn reclaim(&mut self, now: Nanos) -> usize {
        let completed = self.tx.reclaim();
        self.queue_limit.looked(completed, self.tx.in_flight() - self.tx.unkicked(), now);
        completed
    }

    /// Moves frames from the backlog to the ring, as room, the queue limit and the rate allow.
    fn release(&mut self, now: Nanos) {
        while !self.backlog.is_empty()
            && self.fits_any_packet()
            && !self.is_at_limit()
            && self.limiter.as_ref().is_none_or(|limiter| limiter.ready_at() <= now)
            && let Some(frame) = self.backlog.pop()
        {
            self.backlog_frames -= frame.frames();
            if let Some(limiter) = &self.limiter {
                limiter.charge(frame.len().saturating_sub(ETHERNET_HEADER), now);
            }
            self.submit(frame, now);
        }
    }

    #[inline(always)]
    fn submit(&mut self, frame: Frame, now: Nanos) {
        if self.tx.unkicked() == 0 {
            self.unkicked_since = now;
            if self.tx.in_flight() == 0 {
                self.moved_at = now;
            }
        }
        if let Some(tap) = &self.tap {
            _ = self.tx.pool().read(&frame, |bytes| tap(Direction::Sent, bytes));
        }
        let bytes = frame.len();
        let frames = frame.frames();
        match self.tx.submit(frame) {
            Ok(()) => self.queue_limit.submitted(bytes, frames),
            Err(rejected) => self.discard(rejected.frame),
        }
    }

    #[cold]
    fn discard(&mut self, frame: Frame) {
        self.counters.tx_dropped_other.add(1);
        _ = self.tx.put(frame);
    }
}
