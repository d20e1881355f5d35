//! The task that looks after one socket: its readiness, its spinning, late kicks and retries.
//!
//! It moves no packets for a lone socket. It only wakes the tasks that do.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

use super::Shared;
use crate::{MICROSECOND, Nanos, Wait, interface::Attached, lock, sys, tx::Next};

/// The longest that a frame waits for others to share its system call.
const HOLD: Nanos = 100 * MICROSECOND;
/// Looks at the rings in one turn of spinning, before other tasks and timers get theirs.
const LOOKS: usize = 32;

/// The part of a driver that its socket reaches.
pub(super) struct Handle {
    rings: Vec<AsyncFd<OwnedFd>>,
    /// Finer than tokio's millisecond timers, and independent of them.
    timer: AsyncFd<OwnedFd>,
    waker: Mutex<Option<Waker>>,
    /// The driver will look at the sender soon. Changed only under the sender's lock.
    sending: AtomicBool,
    traffic: AtomicBool,
    /// The driver needs waking in order to start spinning.
    dozing: AtomicBool,
    kernel_blocked: AtomicBool,
    /// Moves on whenever the kernel path is worth trying again.
    pub(super) kernel_turn: AtomicU64,
    kernel_waiters: Mutex<Vec<Waker>>,
    orphaned: AtomicBool,
}

impl Handle {
    pub(super) fn new(rings: impl Iterator<Item = io::Result<OwnedFd>>) -> io::Result<Self> {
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
    pub(super) fn start_sending(&self) -> bool {
        let idle = !self.sending.load(Ordering::Relaxed);
        if idle {
            self.sending.store(true, Ordering::Relaxed);
            self.wake();
        }
        idle
    }

    /// Restarts the adaptive spin. A race here costs only that spin.
    #[inline]
    pub(super) fn note_traffic(&self) {
        self.traffic.store(true, Ordering::Relaxed);
        if self.dozing.load(Ordering::Relaxed) {
            self.dozing.store(false, Ordering::Relaxed);
            self.wake();
        }
    }

    pub(super) fn await_kernel(&self) {
        if !self.kernel_blocked.swap(true, Ordering::SeqCst) {
            self.wake();
        }
    }

    /// Says whether `turn` is over, and otherwise arranges to wake `waker` when it is.
    pub(super) fn kernel_turn_passed(&self, turn: u64, waker: &Waker) -> bool {
        let mut waiters = lock(&self.kernel_waiters);
        let passed = self.kernel_turn.load(Ordering::Acquire) != turn;
        if !passed && !waiters.iter().any(|other| other.will_wake(waker)) {
            waiters.push(waker.clone());
        }
        passed
    }

    /// Fails once nobody is left to wake the socket's users.
    pub(super) fn check(&self) -> io::Result<()> {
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

    fn pass_kernel_turn(&self) {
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

/// The driver's hold on its socket. Closing waits for the current turn and takes it away, so that
/// the port is free at once.
pub(super) type Lease = Arc<Mutex<Option<Arc<Shared>>>>;

pub(super) struct Driver {
    lease: Lease,
    state: State,
}

#[derive(Default)]
struct State {
    started: bool,
    /// The sender's count of transmits at the last look.
    accepted: u64,
    timer_at: Option<Nanos>,
    spin_until: Nanos,
    /// Frames arrived on a shared ring, and their readers have had a turn to take them.
    leftovers: bool,
    busy_poll_checked: bool,
}

impl Driver {
    pub(super) fn new(lease: Lease) -> Self {
        Self { lease, state: State::default() }
    }
}

impl State {
    fn turn(&mut self, socket: &Shared, cx: &mut Context<'_>) {
        let handle = &socket.driver;
        if !std::mem::replace(&mut self.started, true) {
            *lock(&handle.waker) = Some(cx.waker().clone());
        }
        let now = socket.interface.common().now();
        let timer_due = fired(&handle.timer, cx);
        if timer_due {
            self.timer_at = None;
        }
        if fired(&socket.companion.socket, cx) {
            socket.companion.signal();
            socket.mailbox.wake();
        }
        if handle.kernel_blocked.load(Ordering::SeqCst) {
            self.watch_kernel(socket, timer_due, now, cx);
        }
        let Some(attached) = socket.attached() else {
            return;
        };
        let sending = (timer_due || handle.sending.load(Ordering::Relaxed))
            && self.send(socket, attached, now);
        let receiving = self.receive(socket, attached, sending, now, cx);
        if sending || receiving {
            cx.waker().wake_by_ref();
        }
    }

    fn watch_kernel(&mut self, socket: &Shared, timer_due: bool, now: Nanos, cx: &mut Context<'_>) {
        let limiter = socket.interface.common().limiter.as_ref();
        match limiter.map(|limiter| limiter.kernel_ready_at()) {
            _ if timer_due => {}
            Some(at) if at > now => return self.set_timer(socket, at, now),
            // A socket that has room stays ready, so a sender held by the rate alone goes on too.
            _ => match socket.companion.socket.poll_write_ready(cx) {
                Poll::Ready(Ok(mut ready)) => ready.clear_ready(),
                Poll::Ready(Err(_)) => {}
                Poll::Pending if limiter.is_some() => {
                    return self.set_timer(socket, now + HOLD, now);
                }
                Poll::Pending => return,
            },
        }
        socket.driver.pass_kernel_turn();
    }

    /// Returns whether to come back after the other tasks.
    fn send(&mut self, socket: &Shared, attached: &Attached, now: Nanos) -> bool {
        let mut sender = lock(&attached.senders[socket.sender]);
        let growing = std::mem::replace(&mut self.accepted, sender.accepted()) != sender.accepted();
        if growing {
            socket.driver.traffic.store(true, Ordering::Relaxed);
            if sender.unkicked_since().is_some_and(|since| now < since + HOLD) {
                socket.driver.sending.store(true, Ordering::Relaxed);
                return true;
            }
        }
        let next = sender.service(&attached.context(socket.counters(), now));
        let again = growing || next == Next::Again;
        socket.driver.sending.store(again, Ordering::Relaxed);
        if let (Next::At(at), false) = (next, again) {
            self.set_timer(socket, at, now);
        }
        again
    }

    /// Returns whether to come back after the other tasks.
    fn receive(
        &mut self,
        socket: &Shared,
        attached: &Attached,
        busy: bool,
        now: Nanos,
        cx: &mut Context<'_>,
    ) -> bool {
        let (handle, receivers) = (&socket.driver, &attached.receivers[socket.shards.clone()]);
        let shared = || receivers.iter().filter(|receiver| receiver.is_shared());
        if std::mem::take(&mut self.leftovers) {
            for receiver in shared() {
                self.leftovers |= receiver.distribute(256, socket.counters());
            }
        }
        let signals = handle.rings.iter().filter(|ring| fired(ring, cx)).count();
        socket.counters().rx_wakeups.add(signals);

        if handle.traffic.load(Ordering::Relaxed) {
            handle.traffic.store(false, Ordering::Relaxed);
            self.spin_until = now + attached.spin_time;
        }
        let wait = attached.wait();
        let spinning = attached.control.is_running()
            && match wait {
                Wait::Block => false,
                Wait::Adaptive => now < self.spin_until,
                Wait::Spin | Wait::BusyPoll => true,
            };
        handle.dozing.store(!spinning && wait != Wait::Block, Ordering::Relaxed);

        let mut arrived = signals > 0;
        if spinning {
            if wait == Wait::BusyPoll {
                socket.shards.clone().for_each(|shard| attached.busy_poll(shard));
            }
            let looks = if busy || wait == Wait::BusyPoll { 1 } else { LOOKS };
            arrived =
                arrived || (0..looks).any(|_| receivers.iter().any(|receiver| receiver.is_ready()));
            // Unlike a plain wake-up, this lets tokio run everything else first, I/O included.
            _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        if arrived {
            socket.mailbox.wake();
            self.leftovers |= shared().next().is_some();
            if wait == Wait::BusyPoll && !std::mem::replace(&mut self.busy_poll_checked, true) {
                attached.check_busy_poll();
            }
        }
        self.leftovers
    }

    /// Only ever moves the timer forward, since an early look does no harm.
    fn set_timer(&mut self, socket: &Shared, at: Nanos, now: Nanos) {
        if self.timer_at.is_some_and(|set| set <= at) {
            return;
        }
        let timer = Itimerspec {
            it_interval: Default::default(),
            it_value: Duration::from_nanos(at.saturating_sub(now).max(1))
                .try_into()
                .unwrap_or_default(),
        };
        self.timer_at = timerfd_settime(&socket.driver.timer, TimerfdTimerFlags::empty(), &timer)
            .ok()
            .map(|_| at);
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { lease, state } = &mut *self;
        let Some(socket) = &*lock(lease) else {
            return Poll::Ready(());
        };
        state.turn(socket, cx);
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(socket) = &*lock(&self.lease) {
            socket.driver.orphaned.store(true, Ordering::SeqCst);
            socket.driver.pass_kernel_turn();
            socket.mailbox.wake();
        }
    }
}

/// Whether the descriptor has signalled since the last call. Registers for its next signal.
fn fired(fd: &AsyncFd<impl AsRawFd>, cx: &mut Context<'_>) -> bool {
    let mut fired = false;
    while let Poll::Ready(Ok(mut ready)) = fd.poll_read_ready(cx) {
        // This state never clears.
        if ready.ready().is_read_closed() {
            break;
        }
        ready.clear_ready();
        fired = true;
    }
    fired
}
