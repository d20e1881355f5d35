//! The tasks that wait to read from a socket, or to write to its companion.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Wake, Waker},
};

use tokio::sync::Notify;

use crate::lock::lock;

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
    /// The poller is kept after a wake-up, so that a task which polls again need not be cloned again.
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
    signals: AtomicU64,
    /// That count as of the last read that emptied the companion.
    emptied_at: AtomicU64,
    readers: Arc<Readers>,
}

impl Readable {
    /// It starts with a signal, since an adopted socket may already hold datagrams.
    pub(super) fn new(readers: Arc<Readers>) -> Self {
        Self { signals: 1.into(), emptied_at: 0.into(), readers }
    }

    pub(super) fn signals(&self) -> u64 {
        self.signals.load(Ordering::SeqCst)
    }

    pub(super) fn signal(&self) {
        self.signals.fetch_add(1, Ordering::SeqCst);
    }

    /// Whether there has been a signal since the companion was last found empty.
    #[inline]
    pub(super) fn has_signalled(&self) -> bool {
        self.signals() != self.emptied_at.load(Ordering::SeqCst)
    }

    pub(super) fn set_emptied_at(&self, signals: u64) {
        self.emptied_at.store(signals, Ordering::SeqCst);
    }
}

impl Wake for Readable {
    fn wake(self: Arc<Self>) {
        self.signal();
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
        for waker in lock(&self.wakers).drain(..) {
            waker.wake();
        }
    }
}
