//! The task that looks after one socket: its readiness, its spinning, late kicks and retries.
//!
//! It moves no packets for a lone socket. It only wakes the tasks that do.

mod handle;
mod spin;

use std::{
    os::fd::AsRawFd,
    pin::{Pin, pin},
    sync::{Arc, Mutex, atomic::Ordering},
    task::{Context, Poll},
    time::Duration,
};

use rustix::time::{Itimerspec, TimerfdTimerFlags, timerfd_settime};
use tokio::io::unix::AsyncFd;

use super::Shared;
use crate::{MICROSECOND, Nanos, Wait, interface::Attached, lock, tx::Next};
pub(super) use handle::Handle;
use spin::Spin;

/// The longest that a frame waits for others to share its system call, while more keep coming.
/// It is about what quinn takes to fill a batch on a slow core.
const HOLD: Nanos = 300 * MICROSECOND;
/// How soon a sender that the rate cap holds back tries the kernel again.
const RETRY: Nanos = 100 * MICROSECOND;
/// Looks at the rings in one turn of spinning, before other tasks and timers get theirs.
const LOOKS: usize = 32;

/// The driver's hold on its socket. Closing waits for the current turn and takes it away, so that
/// the port is free at once.
pub(super) type Lease = Arc<Mutex<Option<Arc<Shared>>>>;

pub(super) struct Driver {
    lease: Lease,
    state: State,
}

struct State {
    started: bool,
    /// The sender's count of transmits at the last look.
    accepted: u64,
    timer_at: Option<Nanos>,
    spin: Spin,
    /// Frames arrived on a shared ring, and their readers have had a turn to take them.
    leftovers: bool,
    busy_poll_checked: bool,
}

impl Driver {
    pub(super) fn new(lease: Lease, spin_time: Nanos) -> Self {
        let state = State {
            started: false,
            accepted: 0,
            timer_at: None,
            spin: Spin::new(spin_time),
            leftovers: false,
            busy_poll_checked: false,
        };
        Self { lease, state }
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
                    return self.set_timer(socket, now + RETRY, now);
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

        let traffic = handle.traffic.load(Ordering::Relaxed);
        if traffic {
            handle.traffic.store(false, Ordering::Relaxed);
        }
        let wait = attached.wait();
        let spinning = attached.control.is_running()
            && match wait {
                Wait::Block => false,
                Wait::Adaptive => self.spin.goes_on(traffic, now),
                Wait::Spin | Wait::BusyPoll => true,
            };
        let would_spin = match wait {
            Wait::Block => false,
            Wait::Adaptive => self.spin.would_start(now),
            Wait::Spin | Wait::BusyPoll => true,
        };
        handle.dozing.store(!spinning && would_spin, Ordering::Relaxed);

        let mut arrived = signals > 0;
        if spinning {
            if wait == Wait::BusyPoll {
                socket.shards.clone().for_each(|shard| attached.busy_poll(shard));
            }
            let looks = if busy || wait == Wait::BusyPoll { 1 } else { LOOKS };
            arrived =
                arrived || (0..looks).any(|_| receivers.iter().any(|receiver| receiver.is_ready()));
            if !busy || arrived {
                self.spin.looked(arrived);
            }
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
