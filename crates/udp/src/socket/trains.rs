//! Holds a QUIC socket's [`Train`]s, and sends them through its companion.
//!
//! A train leaves when it is full, when a short datagram ends it, or when its flow has stopped
//! adding to it. Nothing marks the end of quinn's bursts, so a task of the socket, the *dispatcher*,
//! sends each train that has not grown while the other ready tasks had their turns. It also sends
//! the socket's `remainders`, once the kernel has room.
//!
//! Each train has a lock of its own, which is held during its system call. That keeps a flow in
//! order, and no sender waits for another flow's call.

use std::{
    future::poll_fn,
    hash::BuildHasher,
    io::ErrorKind,
    net::SocketAddr,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::Poll,
};

use foldhash::fast::RandomState;
use qxdp_engine::{Blocked, HOLD_TIME, Nanos, Train, Transmit};
use tokio::{runtime::Handle, sync::Notify, task::AbortHandle};

use super::{burst::SendError, state::SocketState};
use crate::{
    lock::{lock, try_lock},
    task::Requeue,
};

/// The trains that a socket can hold for each thread of its runtime.
const SLOTS_PER_THREAD: usize = 8;

pub(super) struct Trains {
    /// A peer's hash picks its slot. A peer that finds its slot taken sends that train off.
    slots: Box<[Slot]>,
    hasher: RandomState,
    /// The slots that hold datagrams. While there are none, no transmit looks further.
    occupied: AtomicUsize,
    /// When a sender next looks for trains that have stopped growing.
    sweep_at: AtomicU64,
    /// Wakes the dispatcher when a train starts, or a remainder is kept.
    started: Arc<Notify>,
    dispatcher: OnceLock<AbortHandle>,
}

#[derive(Default)]
struct Slot {
    /// The hash of the peer whose datagrams wait or are in their system call, and otherwise 0.
    peer: AtomicU64,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    train: Train,
    grew_at: Nanos,
    is_chosen: bool,
}

/// What is left after a look at all trains.
enum Left {
    Nothing,
    Growing,
    /// The companion's buffer is full, and had signalled room this many times before.
    Blocked(u64),
}

impl Trains {
    /// A socket that is not QUIC's has no slots, since it must report each call's own error.
    pub(super) fn new(is_quic: bool, runtime: &Handle) -> Self {
        let slots = if is_quic {
            SLOTS_PER_THREAD * runtime.metrics().num_workers().next_power_of_two()
        } else {
            0
        };
        Self {
            slots: (0..slots).map(|_| Slot::default()).collect(),
            hasher: RandomState::default(),
            occupied: AtomicUsize::new(0),
            sweep_at: AtomicU64::new(0),
            started: Arc::default(),
            dispatcher: OnceLock::new(),
        }
    }

    pub(super) fn start_dispatcher(socket: &Arc<SocketState>, runtime: &Handle) {
        let trains = &socket.trains;
        let task = dispatch(Arc::downgrade(socket), trains.started.clone(), Requeue::on(runtime));
        _ = trains.dispatcher.set(runtime.spawn(task).abort_handle());
    }

    pub(super) fn wake_dispatcher(&self) {
        self.started.notify_one();
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.occupied.load(Ordering::Acquire) == 0
    }

    /// A peer's slot, and its hash, which is never 0.
    #[inline]
    fn slot(&self, peer: SocketAddr) -> (&Slot, u64) {
        let hash = self.hasher.hash_one((peer.ip(), peer.port()));
        (&self.slots[hash as usize & (self.slots.len() - 1)], hash | 1 << 63)
    }
}

impl Drop for Trains {
    fn drop(&mut self) {
        if let Some(dispatcher) = self.dispatcher.get() {
            dispatcher.abort();
        }
    }
}

impl SocketState {
    /// Whether a train holds datagrams for `peer`. Every transmit asks this first.
    ///
    /// Behind a long run queue the dispatcher's turn is too far off, so senders also send the
    /// trains that have not grown for [`HOLD_TIME`].
    #[inline]
    pub(super) fn has_train(&self, peer: SocketAddr, now: Nanos) -> bool {
        let trains = &self.trains;
        if trains.is_empty() {
            return false;
        }
        if now >= trains.sweep_at.load(Ordering::Relaxed) {
            trains.sweep_at.store(now + HOLD_TIME / 2, Ordering::Relaxed);
            self.send_trains_idle_since(now.saturating_sub(HOLD_TIME));
        }
        let (slot, hash) = trains.slot(peer);
        slot.peer.load(Ordering::Acquire) == hash
    }

    /// Sends a transmit at once, behind any train for its peer.
    pub(super) fn send_behind_train(&self, transmit: &Transmit<'_>) -> Result<(), SendError> {
        if !self.trains.is_empty() {
            let (slot, hash) = self.trains.slot(transmit.destination);
            if slot.peer.load(Ordering::Acquire) == hash {
                self.send_train(slot, &mut lock(&slot.waiting), Train::all)?;
            }
        }
        self.send_through_companion(transmit, false)
    }

    /// Adds a transmit to its peer's train, starts a train with it, or sends it at once.
    pub(super) fn send_by_train(
        &self,
        transmit: &Transmit<'_>,
        is_chosen: bool,
        now: Nanos,
    ) -> Result<(), SendError> {
        let can_start = Train::can_start_with(transmit);
        let (slot, hash) = self.trains.slot(transmit.destination);
        let waiting = if slot.peer.load(Ordering::Acquire) == hash {
            Some(lock(&slot.waiting))
        } else if can_start {
            try_lock(&slot.waiting)
        } else {
            None
        };
        let Some(mut waiting) = waiting else {
            return self.send_through_companion(transmit, is_chosen);
        };

        if !waiting.train.can_take(transmit) {
            self.send_train(slot, &mut waiting, Train::all)?;
            if !can_start {
                drop(waiting);
                return self.send_through_companion(transmit, is_chosen);
            }
            slot.peer.store(hash, Ordering::Release);
            self.trains.occupied.fetch_add(1, Ordering::AcqRel);
            self.trains.wake_dispatcher();
        }
        waiting.train.push(transmit);
        waiting.grew_at = now;
        waiting.is_chosen = is_chosen;
        // The transmit has been taken. If the kernel has no room, the dispatcher waits for some.
        _ = self.send_train(slot, &mut waiting, Train::due);
        Ok(())
    }

    /// Sends what the trains hold as the socket closes, and counts what finds no room.
    pub(super) fn send_last_trains(&self) {
        self.send_trains_idle_since(Nanos::MAX);
        let in_trains = self.trains.slots.iter().map(|slot| lock(&slot.waiting).train.datagrams());
        let unsent = self.remainders.datagrams() + in_trains.sum::<usize>();
        self.member.counters().tx_dropped_other.add(unsent);
    }

    fn send_trains_idle_since(&self, time: Nanos) -> Left {
        if let Err(SendError::Blocked(Blocked::KernelBuffer(seen))) = self.send_remainders() {
            return Left::Blocked(seen);
        }
        let mut left = Left::Nothing;
        for slot in &self.trains.slots {
            if slot.peer.load(Ordering::Acquire) == 0 {
                continue;
            }
            let Some(mut waiting) = try_lock(&slot.waiting).filter(|held| held.grew_at <= time)
            else {
                left = Left::Growing;
                continue;
            };
            if let Err(SendError::Blocked(Blocked::KernelBuffer(seen))) =
                self.send_train(slot, &mut waiting, Train::all)
            {
                return Left::Blocked(seen);
            }
        }
        left
    }

    /// Sends `part` of a slot's train, and frees the slot if that was all.
    fn send_train(
        &self,
        slot: &Slot,
        waiting: &mut Waiting,
        part: fn(&Train) -> Option<Transmit<'_>>,
    ) -> Result<(), SendError> {
        let was_occupied = !waiting.train.is_empty();
        let outcome = self.send_part(&mut waiting.train, part, waiting.is_chosen);
        if was_occupied && waiting.train.is_empty() {
            slot.peer.store(0, Ordering::Release);
            self.trains.occupied.fetch_sub(1, Ordering::AcqRel);
        }
        outcome
    }

    /// Sends `part` of a train. It fails only for want of room, and then keeps what was not sent.
    pub(super) fn send_part(
        &self,
        train: &mut Train,
        part: fn(&Train) -> Option<Transmit<'_>>,
        is_chosen: bool,
    ) -> Result<(), SendError> {
        let Some(transmit) = part(train) else {
            return Ok(());
        };
        let counters = self.member.counters();
        let (count, _) = transmit.segments();
        let room_signals = self.companion.writers.signals();
        let (sent, outcome) = self.send_and_count(&transmit, is_chosen);
        counters.tx_trains.add((sent > 0).into());
        match outcome {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                counters.tx_blocked.add(1);
                train.remove(sent);
                return Err(SendError::Blocked(Blocked::KernelBuffer(room_signals)));
            }
            // The senders of these datagrams have gone on, and QUIC will see a loss.
            Err(error) => _ = SendError::count_failure(counters, error, count - sent),
        }
        train.remove(count);
        Ok(())
    }
}

/// The dispatcher. It keeps the socket alive only within a turn, and the socket aborts it.
async fn dispatch(socket: Weak<SocketState>, started: Arc<Notify>, requeue: Requeue) -> Option<()> {
    let mut last_turn = 0;
    loop {
        let state = socket.upgrade()?;
        let now = state.member.shards.now();
        let left = state.send_trains_idle_since(std::mem::replace(&mut last_turn, now));
        match left {
            Left::Nothing => {
                drop(state);
                started.notified().await;
            }
            Left::Growing => {
                drop(state);
                requeue.wait().await;
            }
            Left::Blocked(seen) => {
                let writers = state.companion.writers.clone();
                drop(state);
                poll_fn(|cx| {
                    if writers.poll_since(seen, cx.waker()) {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                })
                .await;
            }
        }
    }
}
