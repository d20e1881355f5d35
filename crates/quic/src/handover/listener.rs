//! Accepting on a TCP port that passes from process to process.

use std::{
    fmt,
    future::poll_fn,
    io::{self, PipeWriter},
    net::{self, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
};

use tokio::net::{TcpListener, TcpStream};

/// A TCP listener from [`Handover::tcp_listener`](crate::Handover::tcp_listener).
///
/// It has connections from when the process takes over until its [`Generation`](crate::Generation)
/// is dropped. It lives on the tokio runtime that accepts from it.
///
/// Dropping it in the newest process closes the port, so that new clients are refused.
pub struct SharedListener {
    address: SocketAddr,
    feed: Feed,
    registered: Vec<TcpListener>,
    /// Closing this tells the handover's thread that nobody accepts any more.
    _in_use: PipeWriter,
}

impl SharedListener {
    /// Waits for a connection, and returns it with the peer's address. It is safe to cancel.
    ///
    /// # Errors
    ///
    /// Fails as tokio's `TcpListener::accept` does, for example when the process is out of descriptors.
    pub async fn accept(&mut self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    /// Like [`accept`](Self::accept), by polling. Only the task that polled last is woken.
    pub fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        let mut state = self.feed.lock();
        state.waker = Some(cx.waker().clone());
        if let Some(listeners) = &state.update {
            let register =
                |listener: &Arc<net::TcpListener>| TcpListener::from_std(listener.try_clone()?);
            self.registered = listeners.iter().map(register).collect::<io::Result<_>>()?;
            state.update = None;
        }
        // The process's own listener comes last, since it may never run dry.
        for listener in self.registered.iter().rev() {
            match listener.poll_accept(cx) {
                // The listener has been shut down. If it listens again, the feed will say so.
                Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => {}
                Poll::Ready(accepted) => return Poll::Ready(accepted),
                Poll::Pending => {}
            }
        }
        Poll::Pending
    }

    /// The address that the listener is bound to.
    ///
    /// # Errors
    ///
    /// Never fails. The result has the type that other listeners return.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    pub(super) fn new(address: SocketAddr, feed: Feed, in_use: PipeWriter) -> Self {
        Self { address, feed, registered: Vec::new(), _in_use: in_use }
    }
}

impl fmt::Debug for SharedListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedListener({})", self.address)
    }
}

/// Tells a [`SharedListener`] which sockets to accept from.
#[derive(Clone, Default)]
pub(super) struct Feed(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    update: Option<Vec<Arc<net::TcpListener>>>,
    waker: Option<Waker>,
}

impl Feed {
    /// The process's own listener is the first of `listeners`.
    pub(super) fn set(&self, listeners: Vec<Arc<net::TcpListener>>) {
        let mut state = self.lock();
        state.update = Some(listeners);
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
