//! The calls of a stream whose connection is in one of our stacks.

use std::{
    io::{self, ErrorKind, IoSlice},
    task::{Context, Poll, ready},
};

use qxdp_udp::internal::lock;
use smoltcp::socket::tcp::{RecvError, State};
use tokio::{io::ReadBuf, task::coop};

use crate::{
    addresses::FourTuple,
    driver::SharedStack,
    stack::{Connection, Token},
};

pub(super) struct UserStream {
    pub(super) stack: SharedStack,
    pub(super) token: Token,
    /// The addresses as the user sees them, which may have IPv4 mapped into IPv6.
    pub(super) tuple: FourTuple,
}

impl UserStream {
    pub(super) fn poll_connected(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_until(cx, |connection| {
            !matches!(connection.state(), State::SynSent | State::SynReceived)
        })
    }

    pub(super) fn poll_drained(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_until(cx, |connection| {
            if connection.is_shut_down {
                // These are the states in which the peer has acknowledged our FIN.
                connection.has_ended() || connection.state() == State::FinWait2
            } else {
                connection.socket().send_queue() == 0
            }
        })
    }

    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut stack = lock(&self.stack);
        let connection = stack.connection(self.token);
        if !connection.socket().can_recv() && buffer.remaining() > 0 {
            // A read of no bytes tells whether more can come.
            return match connection.with_socket(|socket| socket.recv_slice(&mut [])) {
                Ok(_) => {
                    connection.with_socket(|socket| socket.register_recv_waker(cx.waker()));
                    Poll::Pending
                }
                Err(RecvError::Finished) => Poll::Ready(Ok(())),
                Err(RecvError::InvalidState) => {
                    Poll::Ready(Err(connection.error.unwrap_or(ErrorKind::NotConnected).into()))
                }
            };
        }
        connection.with_socket(|socket| {
            // The data may wrap round the end of the socket's buffer, and then comes in two parts.
            while socket.can_recv() && buffer.remaining() > 0 {
                _ = socket.recv(|data| {
                    let len = data.len().min(buffer.remaining());
                    buffer.put_slice(&data[..len]);
                    (len, ())
                });
            }
        });
        // The read may have opened the window far enough that smoltcp wants to tell the peer.
        if !connection.has_ended() && connection.due_at() == Some(0) {
            stack.notify(self.token);
        }
        budget.made_progress();
        Poll::Ready(Ok(()))
    }

    pub(super) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut stack = lock(&self.stack);
        let connection = stack.connection(self.token);
        if connection.is_shut_down || !connection.socket().may_send() {
            return Poll::Ready(Err(connection.error.unwrap_or(ErrorKind::BrokenPipe).into()));
        }
        if !connection.socket().can_send() && slices.iter().any(|slice| !slice.is_empty()) {
            connection.with_socket(|socket| socket.register_send_waker(cx.waker()));
            return Poll::Pending;
        }
        let written = connection.write(slices);
        stack.notify(self.token);
        budget.made_progress();
        Poll::Ready(Ok(written))
    }

    pub(super) fn shutdown(&self) -> io::Result<()> {
        let mut stack = lock(&self.stack);
        let connection = stack.connection(self.token);
        connection.shut_down();
        let has_failed = connection.error.is_some();
        stack.notify(self.token);
        if has_failed {
            return Err(ErrorKind::NotConnected.into());
        }
        Ok(())
    }

    pub(super) fn set_nodelay(&self, nodelay: bool) {
        let mut stack = lock(&self.stack);
        stack.connection(self.token).set_nodelay(nodelay);
        stack.notify(self.token);
    }

    /// The stream is dropped next, which schedules the connection to send its reset.
    pub(super) fn abort(&self) {
        lock(&self.stack).connection(self.token).abort(ErrorKind::ConnectionAborted);
    }

    /// Waits on smoltcp's waker for sending, which every ACK of data and change of state wakes.
    fn poll_until(
        &self,
        cx: &mut Context<'_>,
        is_done: impl Fn(&Connection) -> bool,
    ) -> Poll<io::Result<()>> {
        let mut stack = lock(&self.stack);
        let connection = stack.connection(self.token);
        if let Some(error) = connection.error {
            return Poll::Ready(Err(error.into()));
        }
        if is_done(connection) {
            return Poll::Ready(Ok(()));
        }
        connection.with_socket(|socket| socket.register_send_waker(cx.waker()));
        Poll::Pending
    }
}

impl Drop for UserStream {
    fn drop(&mut self) {
        lock(&self.stack).release(self.token);
    }
}
