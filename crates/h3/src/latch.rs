//! Polls a source only after it has woken the task.
//!
//! A connection's task runs several times for each request. Each time it would poll every source
//! that seldom fires, such as the shutdown signal, and most of those polls take a lock.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use crate::lock;

/// Stands between one source and its task. The source must keep its waker between polls.
struct Latch {
    signal: Arc<Signal>,
    /// The waker that the source is given. It wakes `signal`.
    waker: Waker,
    /// A copy of the signal's task, which can be compared without a lock.
    task: Waker,
}

struct Signal {
    woken: AtomicBool,
    task: Mutex<Waker>,
}

impl Latch {
    fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        source: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if !self.task.will_wake(cx.waker()) {
            self.task.clone_from(cx.waker());
            lock(&self.signal.task).clone_from(cx.waker());
        }
        // The plain load spares the usual poll, which finds no wake-up, an atomic write.
        if !self.signal.woken.load(Ordering::Acquire)
            || !self.signal.woken.swap(false, Ordering::AcqRel)
        {
            return Poll::Pending;
        }
        let polled = source(&mut Context::from_waker(&self.waker));
        // A source that was ready has registered no waker, so the next poll must reach it.
        if polled.is_ready() {
            self.signal.woken.store(true, Ordering::Release);
        }
        polled
    }
}

impl Default for Latch {
    fn default() -> Self {
        let task = Waker::noop().clone();
        let signal = Arc::new(Signal { woken: AtomicBool::new(true), task: task.clone().into() });
        Self { waker: signal.clone().into(), signal, task }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        lock(&self.task).wake_by_ref();
    }
}

/// Awaits `future`, and polls it only when it has asked for that.
pub(crate) async fn latched<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let mut latch = Latch::default();
    poll_fn(|cx| latch.poll(cx, |cx| future.as_mut().poll(cx))).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_source_is_polled_once_for_each_wake_up_and_wakes_the_latest_task() {
        let (sender, mut receiver) = tokio::sync::oneshot::channel();
        let mut latch = Latch::default();
        let mut polls = 0;
        let mut poll = |cx: &mut Context<'_>| {
            latch.poll(cx, |cx| {
                polls += 1;
                pin!(&mut receiver).poll(cx)
            })
        };
        assert!((0..9).all(|_| poll(&mut Context::from_waker(Waker::noop())).is_pending()));
        tokio::spawn(async move { sender.send(7) });
        assert_eq!(poll_fn(poll).await, Ok(7));
        assert_eq!(polls, 2);
    }
}
