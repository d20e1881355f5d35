//! The tasks that wait to read from a socket, or to write to its companion.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Wake, Waker},
};

use qxdp_base::lock;
use tokio::sync::Notify;

/// Woken by the shard when the socket has something to read.
#[derive(Default)]
pub(crate) struct Readers {
    /// For the socket's futures.
    pub(super) arrival: Notify,
    /// The task that last polled the socket.
    poller: Mutex<Option<Waker>>,
    /// Set by each wake-up, so a socket whose shard has no rings knows when to look at its inbox.
    pub(super) woken: AtomicBool,
}

impl Readers {
    /// The poller stays after a wake-up.
    #[inline]
    pub(crate) fn set_poller(&self, waker: &Waker) {
        match &mut *lock(&self.poller) {
            Some(poller) => poller.clone_from(waker),
            poller => *poller = Some(waker.clone()),
        }
    }

    pub(super) fn notify(&self) {
        if let Some(poller) = &*lock(&self.poller) {
            poller.wake_by_ref();
        }
        self.arrival.notify_waiters();
    }
}

impl Wake for Readers {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Ordering::SeqCst);
        self.notify();
    }
}

/// Woken by tokio when the companion may have something to read.
pub(super) struct Readable {
    /// The signals so far, and that count as of the last read that emptied the companion. While
    /// they are equal, looking at it costs no system call.
    pub(super) signals: AtomicU64,
    pub(super) emptied: AtomicU64,
    pub(super) readers: Arc<Readers>,
}

impl Wake for Readable {
    fn wake(self: Arc<Self>) {
        self.signals.fetch_add(1, Ordering::SeqCst);
        self.readers.notify();
    }
}

/// Woken by tokio when the companion has room again.
#[derive(Default)]
pub(super) struct Writers {
    signals: AtomicU64,
    wakers: Mutex<Vec<Waker>>,
}

impl Writers {
    pub(super) fn signals(&self) -> u64 {
        self.signals.load(Ordering::SeqCst)
    }

    /// Says whether there has been a signal since `seen`, and otherwise keeps `waker`.
    pub(super) fn poll_since(&self, seen: u64, waker: &Waker) -> bool {
        let mut wakers = lock(&self.wakers);
        let signalled = self.signals() != seen;
        if !signalled && !wakers.iter().any(|other| other.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        signalled
    }
}

impl Wake for Writers {
    fn wake(self: Arc<Self>) {
        self.signals.fetch_add(1, Ordering::SeqCst);
        lock(&self.wakers).drain(..).for_each(Waker::wake);
    }
}
