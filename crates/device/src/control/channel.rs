//! What the packet path and the control thread share.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
};

use qxdp_engine::Question;
use rustix::event::{EventfdFlags, eventfd};

use super::routes::SocketOptions;

const MAX_REQUESTS: usize = 4096;

/// A shard's question, with the options of the socket that it is about.
pub(crate) struct RouteRequest {
    pub(crate) shard: usize,
    pub(crate) question: Question,
    pub(crate) options: SocketOptions,
}

pub(crate) struct Channel {
    requests: mpsc::SyncSender<RouteRequest>,
    pub(super) eventfd: OwnedFd,
    pub(crate) running: AtomicBool,
    pub(super) stopping: AtomicBool,
}

impl Channel {
    pub(super) fn new() -> io::Result<(Self, mpsc::Receiver<RouteRequest>)> {
        let (requests, receiver) = mpsc::sync_channel(MAX_REQUESTS);
        let channel = Self {
            requests,
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            running: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        };
        Ok((channel, receiver))
    }

    /// Returns false if too many requests are waiting.
    pub(crate) fn request(&self, request: RouteRequest) -> bool {
        let sent = self.requests.try_send(request).is_ok();
        if sent {
            self.wake();
        }
        sent
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake();
    }

    pub(super) fn wake(&self) {
        _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}
