//! Polls a shard's queues with their interrupts suspended.
//!
//! The kernel ties that to epoll. A wait that returns an event suspends the queue's interrupts. One
//! that has no event first runs the driver's poll, and resumes them if that brings none either. An
//! epoll instance polls one NAPI instance, so each queue has its own.

use std::{io, mem::MaybeUninit, os::fd::OwnedFd, sync::Arc};

use qxdp_umem::Socket;
use rustix::event::{
    Timespec,
    epoll::{self, CreateFlags, EventData, EventFlags},
};

use crate::sys;

/// Packets for one poll: the most that needs no capability.
const BUDGET_PACKETS: u16 = 64;

/// Dropping it resumes all interrupts.
pub(super) struct SuspendedQueues {
    queues: Vec<OwnedFd>,
    /// Holds each queue's epoll instance, so that one call finds the queues with an event.
    all: OwnedFd,
    /// The indexes of the queues whose latest wait had an event.
    suspended: Vec<usize>,
}

impl SuspendedQueues {
    /// No queue is suspended yet.
    pub(super) fn new(sockets: &[Arc<Socket>]) -> io::Result<Self> {
        let all = epoll::create(CreateFlags::CLOEXEC)?;
        let mut queues = Vec::new();
        for (index, socket) in (0..).zip(sockets) {
            let queue = epoll::create(CreateFlags::CLOEXEC)?;
            sys::prefer_busy_poll(&queue, BUDGET_PACKETS)?;
            // Edge-triggered, so that frames which nobody reads do not keep the task awake.
            epoll::add(&queue, socket, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
            epoll::add(&all, &queue, EventData::new_u64(index), EventFlags::IN)?;
            queues.push(queue);
        }
        Ok(Self { suspended: Vec::with_capacity(queues.len()), queues, all })
    }

    /// As `qxdp_engine::Halves::poll_suspended` describes.
    pub(super) fn poll(&mut self, signalled: bool) -> bool {
        let mut events = [MaybeUninit::uninit(); 64];
        if signalled
            && self.suspended.len() < self.queues.len()
            && let Ok((ready, _)) = epoll::wait(&self.all, &mut events, Some(&Timespec::default()))
        {
            for index in ready.iter().map(|event| event.data.u64() as usize) {
                if !self.suspended.contains(&index) {
                    self.suspended.push(index);
                }
            }
        }
        self.suspended.retain(|&index| {
            sys::wait_an_instant(&self.queues[index])
                .unwrap_or_else(|error| error.kind() == io::ErrorKind::Interrupted)
        });
        !self.suspended.is_empty()
    }
}
