//! What the packet path and the control thread share.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use qxdp_engine::Question;
use rustix::event::{EventfdFlags, eventfd};

use super::routes::SocketOptions;
use crate::lock::lock;

const MAX_REQUESTS: usize = 4096;
/// The thread may be reading a full routing table.
const REFRESH_TIME: Duration = Duration::from_secs(5);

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
    pub(crate) can_suspend: AtomicBool,
    stopping: AtomicBool,
    /// Becomes readable for good once the threads are to stop.
    pub(crate) stopped: OwnedFd,
    /// Set when the host's policy has changed, to whether that voids the routes.
    pub(super) policy_change: Mutex<Option<bool>>,
    /// Set when the NICs have changed. The thread drops it once it has taken that in.
    pub(super) refresh: Mutex<Option<mpsc::Sender<()>>>,
}

impl Channel {
    pub(crate) fn new() -> io::Result<(Self, mpsc::Receiver<RouteRequest>)> {
        let (requests, receiver) = mpsc::sync_channel(MAX_REQUESTS);
        let channel = Self {
            requests,
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            running: AtomicBool::new(false),
            can_suspend: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            stopped: eventfd(0, EventfdFlags::CLOEXEC)?,
            policy_change: Mutex::new(None),
            refresh: Mutex::new(None),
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

    /// Has the thread take in a change of the NICs, and waits until it has.
    pub(crate) fn refresh(&self) {
        let (done, is_done) = mpsc::channel();
        *lock(&self.refresh) = Some(done);
        self.wake();
        _ = is_done.recv_timeout(REFRESH_TIME);
    }

    pub(crate) fn policy_changed(&self, voids_routes: bool) {
        *lock(&self.policy_change).get_or_insert(false) |= voids_routes;
        self.wake();
    }

    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        _ = rustix::io::write(&self.stopped, &1u64.to_ne_bytes());
        self.wake();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    pub(super) fn wake(&self) {
        _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}
