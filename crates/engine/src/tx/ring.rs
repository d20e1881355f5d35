//! A transmit ring, and the frames and senders that wait for it.

use std::{collections::VecDeque, sync::Arc};

use qxdp_umem::{Frame, FrameError, Pool, Tx};
use qxdp_wire::Template;

use super::{
    fair_queue::{Demand, FairQueue, LEAD_BYTES, Next, ROUND_FRAMES},
    queue_limit::QueueLimit,
    rate_cap::RateCap,
};
use crate::{
    message::NicId,
    shard::ShardConfig,
    stats::{Counters, FrameCount},
    tap::{Direction, Tap},
    time::{MICROSECOND, MILLISECOND, Nanos, SECOND},
    transmit::{Fill, Transmit},
};

/// Once the backlog holds this many frames, senders wait. That is enough to refill the ring while
/// the next sender is woken.
const BACKLOG_FRAMES: usize = 16;
/// After this long without a completion, the kernel takes over.
const STALL_TIME: Nanos = 2 * SECOND;
/// The bounds on the task's sleep while it waits for completions.
const SHORTEST_SLEEP: Nanos = 50 * MICROSECOND;
const LONGEST_SLEEP: Nanos = 100 * MILLISECOND;
/// Under a rate cap, frames leave in bursts about this far apart.
const PACING_INTERVAL: Nanos = 200 * MICROSECOND;
/// The Ethernet header does not count against the rate.
const ETHERNET_HEADER_BYTES: usize = 14;

pub(super) struct Ring {
    pub(super) nic: NicId,
    /// As in [`Message::BreakEven`](crate::Message::BreakEven).
    pub(super) break_even: Option<usize>,
    /// The NIC's name, for the log.
    name: String,
    tx: Tx,
    queue_limit: QueueLimit,
    fair_queue: FairQueue,
    /// Packets that are built and wait for the ring, in order of their fair queue's tags. It has
    /// room for the whole pool, so it never allocates.
    backlog: VecDeque<(u64, Frame)>,
    /// The frames of those packets, of which a jumbo packet has several.
    backlog_frames: usize,
    /// All transmits ever accepted, which shows whether a burst is still going.
    transmits: u64,
    /// All frames ever accepted.
    frames_queued: u64,
    unkicked_since: Nanos,
    /// The last time that frames completed, or that the ring had no reason to move.
    moved_at: Nanos,
    is_stalled: bool,
    /// The link is up, and a bond may send by it.
    is_running: bool,
    rate_cap: Option<Arc<RateCap>>,
    counters: Arc<Counters>,
    tap: Option<Tap>,
}

impl Ring {
    pub(super) fn new(nic: NicId, name: String, tx: Tx, config: &ShardConfig) -> Self {
        Self {
            nic,
            break_even: None,
            name,
            backlog: VecDeque::with_capacity(tx.pool().total()),
            backlog_frames: 0,
            tx,
            queue_limit: QueueLimit::new(),
            fair_queue: FairQueue::default(),
            transmits: 0,
            frames_queued: 0,
            unkicked_since: 0,
            moved_at: 0,
            is_stalled: false,
            is_running: false,
            rate_cap: config.rate_cap.clone(),
            counters: config.counters.clone(),
            tap: config.tap.clone(),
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
    /// `frames` is what [`frames_for`](Self::frames_for) says of the transmit.
    #[inline]
    pub(super) fn offer(
        &mut self,
        transmit: &Transmit<'_>,
        mut fill: Option<&mut Fill<'_>>,
        template: &Template,
        frames: usize,
        demand: impl FnOnce() -> Demand,
        now: Nanos,
    ) -> Result<(), Demand> {
        let (count, size) = transmit.segments();
        let packet_len = template.header_len() + size;
        let skips_backlog = self.rate_cap.is_none()
            && self.has_room(frames)
            && count * packet_len <= self.queue_limit.room();

        let mut tag = 0;
        if !skips_backlog || self.fair_queue.is_contended() {
            let demand = demand();
            if !self.admits(&demand) {
                return Err(demand);
            }
            tag = self.fair_queue.admit(&demand);
        }
        self.transmits += 1;
        self.frames_queued += frames as u64;
        self.fair_queue.count_in_round(frames);

        for index in 0..count {
            let built = self.build(packet_len, |pool, frame| match &mut fill {
                None => {
                    pool.build(frame, template, transmit.payloads(index, 1, size), transmit.ecn)
                }
                Some(fill) => {
                    pool.build_with(frame, template, size, transmit.ecn, |bytes| fill(index, bytes))
                }
            });
            match built {
                Some(frame) if skips_backlog => self.submit(frame, now),
                // Each packet has a tag of its own, so that long transmits are interleaved. The
                // share's next transmit starts above all of these, so its flow keeps its order.
                Some(frame) => self.add_to_backlog(tag + (index * size) as u64, frame),
                None => self.counters.tx_dropped_other.add(1),
            }
        }
        Ok(())
    }

    /// Whether `frames` fit without a kick.
    #[inline]
    pub(super) fn has_room(&self, frames: usize) -> bool {
        match self.rate_cap {
            None => self.backlog.is_empty() && self.tx.room() >= frames && !self.is_at_limit(),
            Some(_) => self.backlog_frames < BACKLOG_FRAMES && self.tx.pool().available() >= frames,
        }
    }

    /// The queue to wait in, unless `demand` is worth offering now.
    pub(super) fn queue_to_wait_in(&mut self, demand: &Demand) -> Option<&mut FairQueue> {
        (self.is_usable() && !self.admits(demand)).then_some(&mut self.fair_queue)
    }

    /// Sends what can be sent now, and says whether frames have completed.
    pub(super) fn flush(&mut self, now: Nanos) -> bool {
        let mut completed = self.reclaim(now);
        loop {
            self.submit_backlog(now);
            if self.tx.unsent() == 0 {
                break;
            }
            let was_at_limit = self.is_at_limit();
            self.kick();
            self.queue_limit.kicked(now);
            completed += self.reclaim(now);
            // Where frames complete within the kick, as on veth, the kick itself lifts the queue
            // limit. The frames that the limit held back must then go too.
            if !was_at_limit || self.is_at_limit() {
                break;
            }
        }
        if completed > 0 {
            self.moved_at = now;
            if std::mem::take(&mut self.is_stalled) {
                tracing::info!(interface = self.name, "the transmit ring is moving again");
            }
        }
        completed > 0
    }

    /// After a flush: wakes the senders that have room, notices a stall, and says when to return.
    pub(super) fn follow_up(&mut self, has_moved: bool, now: Nanos) -> Next {
        let promise = self.wake_senders(now);

        // Nobody could be woken and nothing is left to submit, so the first waiter needs frames
        // that are still with the device.
        let is_short_of_frames =
            !self.fair_queue.is_empty() && promise == Next::Idle && self.backlog.is_empty();
        let needs_kick = self.tx.unsent() > 0;
        let is_limited = self.is_at_limit() && !self.backlog.is_empty();
        let waits_for_device =
            needs_kick || is_limited || !self.fits_any_packet() || is_short_of_frames;
        if !waits_for_device || !self.is_running {
            self.moved_at = now;
        }
        let waited = now.saturating_sub(self.moved_at);
        if waited >= STALL_TIME {
            self.report_stall();
        }
        if !self.is_usable() {
            // They will take the kernel.
            self.fair_queue.wake_all();
        }
        if !self.is_running {
            // Whoever says that the link is back also services the ring.
            return promise;
        }

        let look_after = |sleep: Nanos| Next::At(now + sleep.clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
        let next = if !waits_for_device {
            match &self.rate_cap {
                _ if self.backlog.is_empty() => Next::Idle,
                Some(cap) => Next::At(cap.ready_at().max(now) + PACING_INTERVAL),
                None => Next::Again,
            }
        } else if is_limited && !needs_kick {
            // In zero-copy a driver may collect completions only when it is woken to send.
            if waited >= SHORTEST_SLEEP {
                self.kick();
            }
            let sleep = self.queue_limit.time_to_next_look(self.tx.in_flight(), waited);
            sleep.map_or(Next::Again, look_after)
        } else if has_moved {
            Next::Again
        } else {
            // Completions wake nobody, so the task looks again, ever more rarely.
            look_after(waited / 2)
        };
        promise.min(next)
    }

    #[inline]
    pub(super) fn start_round(&mut self) {
        self.fair_queue.start_round();
    }

    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        !self.fair_queue.is_empty()
    }

    pub(super) fn wake_all(&mut self) {
        self.fair_queue.wake_all();
    }

    pub(super) fn set_running(&mut self, is_running: bool) {
        self.is_running = is_running;
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        self.is_running && !self.is_stalled
    }

    /// Whether frames or senders are waiting.
    #[inline]
    pub(super) fn has_work(&mut self) -> bool {
        !self.backlog.is_empty() || self.has_waiters() || self.tx.unsent() > 0
    }

    #[inline]
    pub(super) fn transmits(&self) -> u64 {
        self.transmits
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

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether the device has sent all that it was given.
    pub(super) fn is_drained(&self) -> bool {
        self.backlog.is_empty() && self.tx.in_flight() == 0
    }

    /// Counts the packets that will now never leave.
    pub(super) fn close(mut self) -> Tx {
        self.fair_queue.wake_all();
        self.counters.tx_dropped_device.add(self.backlog.len() + self.tx.unsent());
        self.tx
    }

    pub(super) fn count_frames(&self) -> FrameCount {
        let pool = self.tx.pool();
        let sending = self.tx.in_flight() + self.backlog_frames;
        let lost = pool.total().abs_diff(pool.available() + sending);
        FrameCount { total: pool.total(), sending, lost }
    }

    fn admits(&self, demand: &Demand) -> bool {
        let pool = self.tx.pool();
        let lead_bytes = if self.rate_cap.is_none() { LEAD_BYTES } else { 0 };
        // A sparse sender may join a full backlog, where its low tag puts it near the front.
        let backlog_has_room = self.backlog_frames < BACKLOG_FRAMES
            || self.backlog_frames < pool.total() / 2 && self.fair_queue.is_sparse(demand);
        pool.available() >= demand.frames
            && backlog_has_room
            && self.fair_queue.fits_round(demand)
            && self.fair_queue.is_next(demand, lead_bytes)
    }

    /// Wakes enough senders to fill the backlog, and the ring too if frames can go straight there.
    fn wake_senders(&mut self, now: Nanos) -> Next {
        let can_skip_backlog = self.rate_cap.is_none() && !self.is_at_limit();
        let ring_room = if can_skip_backlog { self.tx.room().min(ROUND_FRAMES) } else { 0 };
        let wanted = (BACKLOG_FRAMES + ring_room).saturating_sub(self.backlog_frames);
        self.start_round();
        self.fair_queue.wake(wanted, self.tx.pool().available(), now)
    }

    #[cold]
    fn report_stall(&mut self) {
        if std::mem::replace(&mut self.is_stalled, true) {
            return;
        }
        self.counters.tx_stalls.add(1);
        tracing::warn!(
            interface = self.name,
            "the driver has sent nothing for 2 s, so sending goes through the kernel until it \
             does: run `qxdp doctor`, or try another XDP mode"
        );
    }

    /// Takes the frames for a packet of up to `len` bytes, and has `write` fill them.
    #[inline]
    fn build(
        &mut self,
        len: usize,
        write: impl FnOnce(&Pool, &mut Frame) -> Result<(), FrameError>,
    ) -> Option<Frame> {
        /// Puts the frame back if writing fails, or if the caller's [`Fill`] panics.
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

        let mut draft = Draft { frame: self.tx.take(len), tx: &mut self.tx };
        write(draft.tx.pool(), draft.frame.as_mut()?).ok()?;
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
        // An error means that the link is down or gone, which the control thread will report.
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

    fn add_to_backlog(&mut self, tag: u64, frame: Frame) {
        self.backlog_frames += frame.frames();
        let index = self.backlog.partition_point(|&(other, _)| other <= tag);
        self.backlog.insert(index, (tag, frame));
    }

    /// Moves frames from the backlog to the ring, as room, the queue limit and the rate allow.
    fn submit_backlog(&mut self, now: Nanos) {
        while !self.backlog.is_empty()
            && self.fits_any_packet()
            && !self.is_at_limit()
            && self.rate_cap.as_ref().is_none_or(|cap| cap.ready_at() <= now)
            && let Some((_, frame)) = self.backlog.pop_front()
        {
            self.backlog_frames -= frame.frames();
            if let Some(cap) = &self.rate_cap {
                cap.charge(frame.len().saturating_sub(ETHERNET_HEADER_BYTES), now);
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
        if let Some(tap) = &self.tap
            && let Ok(packet) = self.tx.pool().bytes(&frame)
        {
            tap(Direction::Sent, &packet);
        }
        let bytes = frame.len();
        let frames = frame.frames();
        match self.tx.submit(frame) {
            Ok(()) => self.queue_limit.submitted(bytes, frames),
            Err(rejected) => {
                self.counters.tx_dropped_other.add(1);
                _ = self.tx.put(rejected.frame);
            }
        }
    }
}
