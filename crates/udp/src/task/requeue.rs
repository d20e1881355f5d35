//! Has a task run again after the tasks that are ready.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
};

use tokio::runtime::{Handle, RuntimeFlavor};

/// The cheaper of tokio's two ways to come back, which depends on the runtime.
#[derive(Clone, Copy)]
pub(crate) enum Requeue {
    /// Go to the back of the one run queue.
    Wake,
    /// Come back when this thread has nothing else to run. A plain wake-up would rouse another
    /// thread, which would then spin on this task beside the very tasks that it waits for.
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

    /// Has the task that is being polled run again.
    #[inline]
    pub(crate) fn schedule(self, cx: &mut Context<'_>) {
        match self {
            Self::Wake => cx.waker().wake_by_ref(),
            Self::Yield => _ = pin!(tokio::task::yield_now()).poll(cx),
        }
    }

    /// Returns in the task's next turn.
    pub(crate) async fn wait(self) {
        let mut is_scheduled = false;
        poll_fn(|cx| {
            if std::mem::replace(&mut is_scheduled, true) {
                return Poll::Ready(());
            }
            self.schedule(cx);
            Poll::Pending
        })
        .await;
    }
}
