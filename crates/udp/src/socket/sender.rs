//! Sending by polling, with back-pressure for each connection.

use std::{
    fmt, io,
    sync::Arc,
    task::{Context, Poll},
};

use crate::{
    backend::{SocketState, Turn},
    transmit::Transmit,
};

/// Sends on a [`UdpSocket`](crate::UdpSocket) for one connection, and waits for its own turn.
///
/// When the ring, the rate cap or the core is the bottleneck, each task gets an equal share of the bytes for
/// each of its peers, and one that sends little goes first. The socket stays open while any of its
/// senders exists.
///
/// The first datagram after a pause leaves at once. Later ones may wait up to 300 µs for others to
/// share their system call, for as long as more keep coming.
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
    turn: Turn,
}

impl Sender {
    /// Sends all of a transmit, or none of it and waits. An error concerns only this transmit.
    #[inline]
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        transmit: &Transmit<'_>,
    ) -> Poll<io::Result<()>> {
        self.turn.poll_send(&self.socket, cx, transmit)
    }

    /// Waits until the transmit that [`UdpSocket::try_send`](crate::UdpSocket::try_send) last
    /// refused to this task is worth trying again. Without one, it is ready at once.
    #[inline]
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.turn.poll_ready(&self.socket, cx)
    }

    pub(super) fn new(socket: Arc<SocketState>) -> Self {
        Self { socket, turn: Turn::default() }
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sender({})", self.socket.local_addr())
    }
}
