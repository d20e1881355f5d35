//! Senders that wait until a ring has sent what was queued before them.
//!
//! A datagram goes through the kernel when it renews a lease, or when its flow moves to trains. It
//! must not overtake the frames that its flow still has on the ring, or QUIC would take those for lost.

use std::task::Waker;

use super::{fair_queue::Next, ring::Ring, rings::Rings};
use crate::{
    message::NicId,
    time::{MICROSECOND, MILLISECOND, Nanos},
};

/// A ring that takes longer than this has trouble that a datagram out of order cannot worsen.
const LONGEST_WAIT: Nanos = 250 * MILLISECOND;
/// Completions wake nobody, so they are looked for this often.
const POLL_PERIOD: Nanos = 100 * MICROSECOND;

/// A point in the sequence of a ring's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    nic: NicId,
    frames: u64,
    deadline: Nanos,
}

impl Fence {
    /// The point behind all that `ring` holds now.
    pub(super) fn behind(ring: &Ring, now: Nanos) -> Self {
        Self { nic: ring.nic, frames: ring.frames_queued(), deadline: now + LONGEST_WAIT }
    }

    pub(super) fn is_passed(&self, rings: &Rings, now: Nanos) -> bool {
        let holds_up = |ring: &Ring| ring.nic == self.nic && ring.frames_done() < self.frames;
        now >= self.deadline || !rings.iter().any(holds_up)
    }
}

#[derive(Default)]
pub(super) struct Fences(Vec<(Fence, Waker)>);

impl Fences {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn wait(&mut self, fence: Fence, waker: &Waker) {
        if !self.0.iter().any(|(other, waiter)| *other == fence && waiter.will_wake(waker)) {
            self.0.push((fence, waker.clone()));
        }
    }

    /// Wakes the senders whose fence has been passed, and says when to look again.
    pub(super) fn wake(&mut self, rings: &Rings, now: Nanos) -> Next {
        for (_, waker) in self.0.extract_if(.., |(fence, _)| fence.is_passed(rings, now)) {
            waker.wake();
        }
        if self.is_empty() { Next::Idle } else { Next::At(now + POLL_PERIOD) }
    }

    pub(super) fn wake_all(&mut self) {
        for (_, waker) in self.0.drain(..) {
            waker.wake();
        }
    }
}
