//! The calls of a stream whose connection is in one of our stacks.

use std::{
    io::{self, ErrorKind, IoSlice},
    task::{Context, Poll, ready},
};

use qxdp_udp::internal::lock;
use smoltcp::socket::tcp::{RecvError, State};
use tokio::{io::ReadBuf, task::coop};

use crate::{
    driver::SharedStack,
    ends::Ends,
    stack::{Connection, Token},
};

pub(super) struct UserStream {
    pub(super) stack: SharedStack,
    pub(super) token: Token,
    /// As they are reported.
    pub(super) ends: Ends,
}

impl UserStream {
    pub(super) fn poll_connected(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_until(cx, |it| !matches!(it.state(), State::SynSent | State::SynReceived))
    }

    pub(super) fn poll_drained(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_until(cx, |it| match it.is_shut_down {
            true => it.has_ended() || it.state() == State::FinWait2,
            false => it.socket().send_queue() == 0,
        })
    }

    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (budget, mut stack) = (ready!(coop::poll_proceed(cx)), lock(&self.stack));
        let connection = stack.connection(self.token);
        let (error, socket) = (connection.error, connection.socket());
        if !socket.can_recv() && buffer.remaining() > 0 {
            return match socket.recv_slice(&mut []) {
                Ok(_) => {
                    socket.register_recv_waker(cx.waker());
                    Poll::Pending
                }
                Err(RecvError::Finished) => Poll::Ready(Ok(())),
                Err(RecvError::InvalidState) => {
                    Poll::Ready(Err(error.unwrap_or(ErrorKind::NotConnected).into()))
                }
            };
        }
        // The data may wrap round the end of the buffer.
        while socket.can_recv() && buffer.remaining() > 0 {
            _ = socket.recv(|data| {
                let len = data.len().min(buffer.remaining());
                (len, buffer.put_slice(&data[..len]))
            });
        }
        // The window may have opened.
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
        let (budget, mut stack) = (ready!(coop::poll_proceed(cx)), lock(&self.stack));
        let connection = stack.connection(self.token);
        let (error, is_shut_down, socket) =
            (connection.error, connection.is_shut_down, connection.socket());
        if is_shut_down || !socket.may_send() {
            return Poll::Ready(Err(error.unwrap_or(ErrorKind::BrokenPipe).into()));
        }
        if !socket.can_send() && slices.iter().any(|slice| !slice.is_empty()) {
            socket.register_send_waker(cx.waker());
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
        let error = connection.error;
        stack.notify(self.token);
        error.map_or(Ok(()), |_| Err(ErrorKind::NotConnected.into()))
    }

    pub(super) fn set_nodelay(&self, nodelay: bool) {
        let mut stack = lock(&self.stack);
        stack.connection(self.token).set_nodelay(nodelay);
        stack.notify(self.token);
    }

    pub(super) fn abort(&self) {
        lock(&self.stack).connection(self.token).abort(ErrorKind::ConnectionAborted);
    }

    fn poll_until(
        &self,
        cx: &mut Context<'_>,
        is_done: impl Fn(&mut Connection) -> bool,
    ) -> Poll<io::Result<()>> {
        let mut stack = lock(&self.stack);
        let connection = stack.connection(self.token);
        if let Some(error) = connection.error {
            return Poll::Ready(Err(error.into()));
        }
        if is_done(connection) {
            return Poll::Ready(Ok(()));
        }
        connection.socket().register_send_waker(cx.waker());
        Poll::Pending
    }
}

impl Drop for UserStream {
    fn drop(&mut self) {
        lock(&self.stack).release(self.token);
    }
}
