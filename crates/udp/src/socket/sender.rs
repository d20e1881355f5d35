//! Sending by polling, with back-pressure for each connection.

use std::{
    fmt, io,
    sync::Arc,
    task::{Context, Poll, ready},
};

use qxdp_engine::{Blocked, KickTiming, Transmit};
use tokio::task::coop;

use super::{burst::SendError, state::SocketState};

/// Sends on a [`UdpSocket`](crate::UdpSocket) for one connection, and waits for its own turn.
///
/// When the ring, the rate cap or the core is the bottleneck, each task gets an equal share of the bytes for
/// each of its peers, and one that sends little goes first. The socket stays open while any of its
/// senders exists.
///
/// The first transmit after a pause leaves at once. Later ones may wait up to 300 µs for others to
/// share their system call, for as long as more keep coming. On a [QUIC](crate::SocketBuilder::quic)
/// socket, long transmits through the kernel are joined in the same way, and their errors are only counted.
///
/// ```no_run
/// # async fn run(socket: qxdp_udp::UdpSocket, peer: std::net::SocketAddr) -> std::io::Result<()> {
/// let mut sender = socket.sender();
/// let transmit = qxdp_udp::Transmit::new(peer, b"hello");
/// std::future::poll_fn(|cx| sender.poll_send(cx, &transmit)).await
/// # }
/// ```
pub struct Sender {
    socket: Arc<SocketState>,
    /// What its last transmit must wait for.
    blocked: Option<Blocked>,
}

impl Sender {
    /// Sends all of a transmit, or none of it and waits. An error concerns only this transmit.
    ///
    /// # Errors
    ///
    /// As for [`UdpSocket::send_batch`](crate::UdpSocket::send_batch).
    #[inline]
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        transmit: &Transmit<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(coop::poll_proceed(cx)).made_progress();
        loop {
            ready!(self.poll_unblocked(cx))?;
            match self.socket.send_one(KickTiming::Lazy, transmit) {
                Ok(()) => return Poll::Ready(Ok(())),
                Err(SendError::Failed(error)) => return Poll::Ready(Err(error)),
                Err(SendError::Blocked(blocked)) => self.blocked = Some(blocked),
            }
        }
    }

    /// Waits until the transmit that [`UdpSocket::try_send`](crate::UdpSocket::try_send) last
    /// refused to this task is worth trying again. Without one, it is ready at once.
    ///
    /// # Errors
    ///
    /// If it must wait, and the runtime that the socket was bound on has shut down.
    #[inline]
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let member = &self.socket.member;
        self.blocked = member.shard().blocked_tasks.claim(member.id).or(self.blocked);
        self.poll_unblocked(cx)
    }

    pub(super) fn new(socket: Arc<SocketState>) -> Self {
        Self { socket, blocked: None }
    }

    #[inline]
    fn poll_unblocked(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(blocked) = self.blocked {
            ready!(self.socket.poll_unblocked(cx, blocked))?;
            self.blocked = None;
        }
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sender({})", self.socket.claim().local)
    }
}
