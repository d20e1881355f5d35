//! The part of a driver that its socket reaches.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Waker,
};

use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{lock, sys};

pub(crate) struct Handle {
    pub(super) rings: Vec<AsyncFd<OwnedFd>>,
    /// Finer than tokio's millisecond timers, and independent of them.
    pub(super) timer: AsyncFd<OwnedFd>,
    pub(super) waker: Mutex<Option<Waker>>,
    /// The driver will look at the sender soon. Changed only under the sender's lock.
    pub(super) sending: AtomicBool,
    pub(super) traffic: AtomicBool,
    /// The driver needs waking in order to start spinning.
    pub(super) dozing: AtomicBool,
    pub(super) kernel_blocked: AtomicBool,
    /// Moves on whenever the kernel path is worth trying again.
    pub(crate) kernel_turn: AtomicU64,
    kernel_waiters: Mutex<Vec<Waker>>,
    pub(super) orphaned: AtomicBool,
}

impl Handle {
    pub(crate) fn new(rings: impl Iterator<Item = io::Result<OwnedFd>>) -> io::Result<Self> {
        let register = |fd| sys::register(fd, Interest::READABLE);
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        Ok(Self {
            rings: rings.map(|fd| register(fd?)).collect::<io::Result<_>>()?,
            timer: register(timer)?,
            waker: Mutex::new(None),
            sending: AtomicBool::new(false),
            traffic: AtomicBool::new(false),
            dozing: AtomicBool::new(false),
            kernel_blocked: AtomicBool::new(false),
            kernel_turn: AtomicU64::new(0),
            kernel_waiters: Mutex::default(),
            orphaned: AtomicBool::new(false),
        })
    }

    /// Has the driver look at the sender, and says whether it was not already going to.
    #[inline]
    pub(crate) fn start_sending(&self) -> bool {
        let idle = !self.sending.load(Ordering::Relaxed);
        if idle {
            self.sending.store(true, Ordering::Relaxed);
            self.wake();
        }
        idle
    }

    /// Restarts the adaptive spin. A race here costs only that spin.
    #[inline]
    pub(crate) fn note_traffic(&self) {
        self.traffic.store(true, Ordering::Relaxed);
        if self.dozing.load(Ordering::Relaxed) {
            self.dozing.store(false, Ordering::Relaxed);
            self.wake();
        }
    }

    pub(crate) fn await_kernel(&self) {
        if !self.kernel_blocked.swap(true, Ordering::SeqCst) {
            self.wake();
        }
    }

    /// Says whether `turn` is over, and otherwise arranges to wake `waker` when it is.
    pub(crate) fn kernel_turn_passed(&self, turn: u64, waker: &Waker) -> bool {
        let mut waiters = lock(&self.kernel_waiters);
        let passed = self.kernel_turn.load(Ordering::Acquire) != turn;
        if !passed && !waiters.iter().any(|other| other.will_wake(waker)) {
            waiters.push(waker.clone());
        }
        passed
    }

    /// Fails once nobody is left to wake the socket's users.
    pub(crate) fn check(&self) -> io::Result<()> {
        match self.orphaned.load(Ordering::SeqCst) {
            false => Ok(()),
            true => Err(io::Error::other(
                "the tokio runtime that this socket was bound on has shut down",
            )),
        }
    }

    fn wake(&self) {
        if let Some(waker) = &*lock(&self.waker) {
            waker.wake_by_ref();
        }
    }

    pub(super) fn pass_kernel_turn(&self) {
        self.kernel_blocked.store(false, Ordering::SeqCst);
        self.kernel_turn.fetch_add(1, Ordering::Release);
        lock(&self.kernel_waiters).drain(..).for_each(Waker::wake);
    }
}

impl Drop for Handle {
    /// The driver then finds its socket gone, and ends.
    fn drop(&mut self) {
        self.wake();
    }
}
