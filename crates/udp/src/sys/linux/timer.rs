//! Descriptors that wake a task: its timer, and its receive rings.

use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll},
    time::Duration,
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

/// A descriptor that is never read. Only its edges matter, which tokio reports.
pub(crate) struct Signal(AsyncFd<OwnedFd>);

impl Signal {
    /// Registers a descriptor with the current tokio runtime.
    pub(crate) fn register(fd: OwnedFd) -> io::Result<Self> {
        // tokio 1.52 lacks the replacement. This call is sound because `fd` owns its descriptor.
        #[allow(deprecated)]
        AsyncFd::with_interest(fd, Interest::READABLE).map(Self)
    }

    /// Whether it has signalled since the last call. Registers for its next signal.
    ///
    /// This fails only if the runtime is shutting down.
    pub(crate) fn has_fired(&self, cx: &mut Context<'_>) -> io::Result<bool> {
        let mut has_fired = false;
        while let Poll::Ready(guard) = self.0.poll_read_ready(cx) {
            let mut guard = guard?;
            // tokio never clears this state, so the loop would not end.
            if guard.ready().is_read_closed() {
                break;
            }
            guard.clear_ready();
            has_fired = true;
        }
        Ok(has_fired)
    }
}

/// Finer than tokio's timers, which count in milliseconds, and independent of them.
pub(crate) struct Timer(Signal);

impl Timer {
    /// A timer on the current tokio runtime.
    pub(crate) fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Signal::register(timerfd_create(TimerfdClockId::Monotonic, flags)?).map(Self)
    }

    /// Has the timer fire once, in place of any earlier setting.
    pub(crate) fn set(&mut self, delay: Duration, _: &mut Context<'_>) -> io::Result<()> {
        // A delay of zero would disarm it.
        let it_value = delay.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        timerfd_settime(&self.0.0, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }

    pub(crate) fn has_fired(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        self.0.has_fired(cx)
    }
}
