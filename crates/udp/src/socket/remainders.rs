//! Keeps what is left of a transmit when the kernel's buffer fills between two of its calls.
//!
//! The caller cannot try again, since that would send the first datagrams twice. So the socket takes
//! the whole transmit, and takes no other until the remainder has left. That keeps the datagrams in
//! order, and leaves at most one remainder for each thread that was sending.

use std::{
    collections::VecDeque,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use qxdp_engine::{Train, Transmit};

use super::{burst::SendError, state::SocketState};
use crate::lock::lock;

#[derive(Default)]
pub(super) struct Remainders {
    has_any: AtomicBool,
    /// Each remainder, and whether it takes the kernel by choice.
    queue: Mutex<VecDeque<(Train, bool)>>,
}

impl Remainders {
    pub(super) fn datagrams(&self) -> usize {
        lock(&self.queue).iter().map(|(train, _)| train.datagrams()).sum()
    }
}

impl SocketState {
    /// Keeps all but the first `sent` datagrams of `transmit`.
    #[cold]
    pub(super) fn keep_remainder(&self, transmit: &Transmit<'_>, sent: usize, is_chosen: bool) {
        let mut train = Train::default();
        train.push(transmit);
        train.remove(sent);
        let mut queue = lock(&self.remainders.queue);
        queue.push_back((train, is_chosen));
        self.remainders.has_any.store(true, Ordering::Release);
        self.trains.wake_dispatcher();
    }

    /// Fails if any remainder is left for want of room.
    #[inline]
    pub(super) fn send_remainders(&self) -> Result<(), SendError> {
        if !self.remainders.has_any.load(Ordering::Acquire) {
            return Ok(());
        }
        let mut queue = lock(&self.remainders.queue);
        while let Some((train, is_chosen)) = queue.front_mut() {
            self.send_part(train, Train::all, *is_chosen)?;
            queue.pop_front();
        }
        self.remainders.has_any.store(false, Ordering::Release);
        Ok(())
    }
}
