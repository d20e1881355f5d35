//! Has a task run after the tasks that are ready.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, Waker},
};

use tokio::runtime::{Handle, RuntimeFlavor};

/// The cheaper of tokio's two ways to schedule a task, which depends on the runtime.
#[derive(Clone, Copy)]
pub(crate) enum Requeue {
    /// Go to the back of the one run queue.
    Wake,
    /// Run when this thread next looks for I/O: once it is idle, or after 61 other tasks. A plain
    /// wake-up would rouse another thread, and run the task beside the very ones that it waits for.
    Yield,
}

impl Requeue {
    pub(crate) fn on(runtime: &Handle) -> Self {
        if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
            Self::Wake
        } else {
            Self::Yield
        }
    }

    /// The way for the runtime that the caller is running on.
    pub(crate) fn current() -> Self {
        Handle::try_current().map_or(Self::Wake, |runtime| Self::on(&runtime))
    }

    /// Has the task of `waker` run, which may be the caller's own.
    #[inline]
    pub(crate) fn schedule(self, waker: &Waker) {
        match self {
            Self::Wake => waker.wake_by_ref(),
            Self::Yield => _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker)),
        }
    }

    /// Returns in the task's next turn.
    pub(crate) async fn wait(self) {
        let mut is_scheduled = false;
        poll_fn(|cx| {
            if std::mem::replace(&mut is_scheduled, true) {
                return Poll::Ready(());
            }
            self.schedule(cx.waker());
            Poll::Pending
        })
        .await;
    }
}
