//! How other threads reach the control thread and the watcher.

use std::{
    io, mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use qxdp_engine::{Nanos, Question};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::{host::SocketOptions, lock::lock};

const MAX_REQUESTS: usize = 4096;
/// The longest wait at a barrier. The control thread may be reading a full routing table.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(5);

/// A shard's question, with the options of the socket that it is about.
pub(super) struct RouteRequest {
    pub(super) shard: usize,
    pub(super) question: Question,
    pub(super) options: SocketOptions,
}

/// All that the control thread can be told. Only [`refresh`](Self::refresh) blocks.
pub(super) struct Channel {
    pub(super) mailbox: Mailbox,
    requests: mpsc::SyncSender<RouteRequest>,
    notices: Mutex<Notices>,
}

/// What other threads have changed since the control thread last looked.
#[derive(Default)]
pub(super) struct Notices {
    /// The binder has bound or given up a NIC, or a name has found another device.
    pub(super) nics_changed: bool,
    /// The watcher has read another policy.
    pub(super) policy_changed: bool,
    /// That policy means something else for a socket, so no route that was given out holds.
    pub(super) routes_are_void: bool,
}

impl Channel {
    pub(super) fn new() -> io::Result<(Self, mpsc::Receiver<RouteRequest>)> {
        let (requests, receiver) = mpsc::sync_channel(MAX_REQUESTS);
        Ok((Self { mailbox: Mailbox::new()?, requests, notices: Mutex::default() }, receiver))
    }

    /// Returns false if too many requests are waiting.
    pub(super) fn request(&self, request: RouteRequest) -> bool {
        let is_sent = self.requests.try_send(request).is_ok();
        if is_sent {
            self.mailbox.wake();
        }
        is_sent
    }

    /// Has the control thread take in a change of the NICs, and waits until it has.
    pub(super) fn refresh(&self) {
        lock(&self.notices).nics_changed = true;
        self.mailbox.barrier();
    }

    pub(super) fn policy_changed(&self, voids_routes: bool) {
        let mut notices = lock(&self.notices);
        notices.policy_changed = true;
        notices.routes_are_void |= voids_routes;
        drop(notices);
        self.mailbox.wake();
    }

    pub(super) fn take_notices(&self) -> Notices {
        mem::take(&mut lock(&self.notices))
    }
}

/// Wakes, waits for and stops a thread that sleeps in `poll`.
pub(super) struct Mailbox {
    eventfd: OwnedFd,
    is_stopping: AtomicBool,
    waiters: Mutex<Vec<mpsc::Sender<()>>>,
}

/// One pass through a thread's loop. Dropping it releases the threads at the barrier.
pub(super) struct Turn<const N: usize> {
    /// Whether each of the thread's sources can be read.
    pub(super) ready: [bool; N],
    waiters: Vec<mpsc::Sender<()>>,
}

impl<const N: usize> Turn<N> {
    /// Whether a thread waits at the barrier, so that no work may be put off.
    pub(super) fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }
}

impl Mailbox {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_stopping: AtomicBool::new(false),
            waiters: Mutex::default(),
        })
    }

    pub(super) fn wake(&self) {
        _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    /// Waits for the end of a turn that began after this call. Returns false if none ended in time.
    pub(super) fn barrier(&self) -> bool {
        let (waiter, released) = mpsc::channel();
        lock(&self.waiters).push(waiter);
        self.wake();
        released.recv_timeout(BARRIER_TIMEOUT) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Ordering::Release);
        self.wake();
    }

    /// Sleeps until a source can be read, the thread is woken or `timeout` has passed.
    ///
    /// Returns `None` once the thread is to stop.
    pub(super) fn next_turn<const N: usize>(
        &self,
        sources: [Option<BorrowedFd<'_>>; N],
        timeout: Nanos,
    ) -> Option<Turn<N>> {
        // The waiters are taken before the poll, so this turn sees every event that preceded them.
        let waiters = mem::take(&mut *lock(&self.waiters));
        let timeout = Duration::from_nanos(if waiters.is_empty() { timeout } else { 0 });
        let open = sources.into_iter().flatten().chain([self.eventfd.as_fd()]);
        let mut polled: Vec<_> =
            open.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        _ = poll(&mut polled, Some(&timeout.try_into().unwrap_or_default()));
        _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        if self.is_stopping.load(Ordering::Acquire) {
            return None;
        }
        let mut results = polled.iter().map(|source| !source.revents().is_empty());
        let ready = sources.map(|source| source.is_some() && results.next() == Some(true));
        Some(Turn { ready, waiters })
    }
}
