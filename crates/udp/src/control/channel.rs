//! What the packet path and the control thread share.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        atomic::{AtomicBool, AtomicU32, Ordering},
        mpsc,
    },
};

use rustix::event::{EventfdFlags, eventfd};

use super::routes::SocketOptions;
use crate::{
    Nanos,
    tx::paths::{FlowKey, Generation},
};

const MAX_REQUESTS: usize = 4096;

/// A request for the route of one flow.
pub(crate) struct RouteRequest {
    pub(crate) shard: usize,
    pub(crate) key: FlowKey,
    pub(crate) options: SocketOptions,
    pub(crate) kernel: KernelSend,
}

/// What became of the flow's latest datagram through the kernel, which netfilter has judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelSend {
    Unknown,
    Sent(Nanos),
    Refused,
}

pub(crate) struct Channel {
    requests: mpsc::SyncSender<RouteRequest>,
    pub(super) eventfd: OwnedFd,
    devices: AtomicU32,
    routes: AtomicU32,
    pub(super) running: AtomicBool,
    pub(super) stopping: AtomicBool,
}

impl Channel {
    pub(crate) fn new() -> io::Result<(Self, mpsc::Receiver<RouteRequest>)> {
        let (requests, receiver) = mpsc::sync_channel(MAX_REQUESTS);
        let channel = Self {
            requests,
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            devices: AtomicU32::new(0),
            routes: AtomicU32::new(0),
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

    #[inline]
    pub(crate) fn generation(&self) -> Generation {
        Generation {
            devices: self.devices.load(Ordering::Acquire),
            routes: self.routes.load(Ordering::Acquire),
        }
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.running.load(Ordering::Relaxed)
    }

    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake();
    }

    /// Every flow takes the kernel until it has a new route.
    pub(super) fn void_routes(&self) {
        self.devices.fetch_add(1, Ordering::Release);
    }

    /// Every flow asks again, and a busy one keeps its route meanwhile.
    pub(super) fn age_routes(&self) {
        self.routes.fetch_add(1, Ordering::Release);
    }

    pub(super) fn wake(&self) {
        _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}
