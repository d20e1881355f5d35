//! The socket that callers hold.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
};

use qxdp_wire::Datagram;

use super::sender::Sender;
use crate::{
    backend::SocketState,
    transmit::{RecvMeta, Transmit},
};

/// A UDP socket whose traffic takes AF_XDP where it can, and the kernel where it cannot.
///
/// Made by [`Interface::bind`](crate::Interface::bind). Any number of tasks may use it at once, and every future is safe
/// to cancel. It needs the tokio runtime that it was bound on to keep running.
///
/// Datagrams keep their order on each of the two paths, but not between them.
pub struct UdpSocket {
    state: Arc<SocketState>,
}

impl UdpSocket {
    /// The address and port that the socket is bound to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.state.local_addr())
    }

    /// Sets the peer for [`send`](Self::send), and receives from no other. Both stay on AF_XDP.
    ///
    /// As on a kernel socket, the local address becomes that of the route. An error that ICMP
    /// reports comes from the next receive.
    pub fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.state.connect(peer)
    }

    /// The peer that the socket is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.state.peer_addr()
    }

    /// Sends one datagram to the connected peer, and returns its length.
    pub async fn send(&self, payload: &[u8]) -> io::Result<usize> {
        self.send_to(payload, self.state.default_destination()?).await
    }

    /// Receives one datagram, and returns its length. What does not fit is lost.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).await.map(|(len, _)| len)
    }

    /// Sends one datagram, and returns its length.
    pub async fn send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.send_batch(&[Transmit::new(target, payload)]).await?;
        Ok(payload.len())
    }

    /// Like [`send_to`](Self::send_to), but fails with `WouldBlock` rather than wait.
    pub fn try_send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.state.try_send_now(&Transmit::new(target, payload)).map(|()| payload.len())
    }

    /// Sends the first of `transmits`, as many as there is room for, and returns how many.
    ///
    /// Like `sendmmsg`, it waits or fails only if it cannot send the first.
    pub async fn send_batch(&self, transmits: &[Transmit<'_>]) -> io::Result<usize> {
        self.state.send_batch(transmits).await
    }

    /// Sends `count` datagrams of `len` bytes, which `fill` writes straight into their frames.
    ///
    /// `fill` gets each datagram's index and a zeroed payload, and may be called again for an
    /// index if the kernel path is full. It must not use the interface or its sockets. `count` is
    /// at most [`Transmit::MAX_SEGMENTS`]. A datagram that needs several frames is written to a
    /// buffer, and then copied.
    pub async fn send_in_place(
        &self,
        target: SocketAddr,
        count: usize,
        len: usize,
        fill: impl FnMut(usize, &mut [u8]),
    ) -> io::Result<()> {
        self.state.send_in_place(target, count, len, fill).await
    }

    /// Receives one datagram, and returns its length and sender. What does not fit is lost.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let mut meta = RecvMeta::default();
        self.recv_in_place(1, |datagram| meta = RecvMeta::copy(datagram, buffer)).await?;
        Ok((meta.len, meta.source))
    }

    /// Like [`recv_from`](Self::recv_from), but fails with `WouldBlock` rather than wait.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let mut meta = None;
        self.state.try_receive_one(|datagram| meta = Some(RecvMeta::copy(datagram, buffer)))?;
        meta.map(|meta| (meta.len, meta.source)).ok_or(io::ErrorKind::WouldBlock.into())
    }

    /// Waits for a datagram, receives as many as have come and fit, and returns how many.
    pub async fn recv_batch(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let mut slots = buffers.iter_mut().zip(meta);
        self.recv_in_place(slots.len(), |datagram| {
            if let Some((buffer, meta)) = slots.next() {
                *meta = RecvMeta::copy(datagram, buffer);
            }
        })
        .await
    }

    /// Waits for a datagram, lends up to `max` of them to `each` uncopied, and returns how many.
    ///
    /// A jumbo datagram that arrived in several frames is first copied into one buffer.
    ///
    /// `each` runs under the receive lock. It may call [`try_send_to`](Self::try_send_to) and
    /// [`Interface::stats`](crate::Interface::stats), but must not otherwise use the interface or its sockets.
    pub async fn recv_in_place(
        &self,
        max: usize,
        each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<usize> {
        if max == 0 {
            return Ok(0);
        }
        self.state.recv_in_place(max, each).await
    }

    /// Like [`recv_in_place`](Self::recv_in_place), by polling. Only the task that polled last is
    /// woken.
    #[inline]
    pub fn poll_recv_in_place(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        each: impl FnMut(&Datagram<'_>),
    ) -> Poll<io::Result<usize>> {
        if max == 0 {
            return Poll::Ready(Ok(0));
        }
        self.state.poll_recv_in_place(cx, max, each)
    }

    /// Fills at least one buffer and returns how many. Only the task that polled last is woken.
    ///
    /// As with GRO, a run of datagrams from one peer shares a buffer, [`RecvMeta::stride`] apart.
    /// If each buffer holds 65,535 bytes, the kernel path writes to them without a further copy.
    #[inline]
    pub fn poll_recv_merged(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        if buffers.is_empty() || meta.is_empty() {
            return Poll::Ready(Ok(0));
        }
        self.state.poll_recv_merged(cx, buffers, meta)
    }

    /// Makes a [`Sender`], which has back-pressure of its own.
    pub fn sender(&self) -> Sender {
        Sender::new(self.state.clone())
    }

    /// Sends all of a transmit as a [`Sender`] does, or fails with `WouldBlock` and sends none.
    ///
    /// After `WouldBlock`, the same task calls [`Sender::poll_ready`] on any of the socket's
    /// senders. If it does not, the datagrams count as `tx_dropped_blocked`.
    #[inline]
    pub fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.state.try_send(transmit)
    }

    /// The most datagrams for one transmit, up to [`Transmit::MAX_SEGMENTS`].
    ///
    /// More would take the kernel several calls, and the rest are lost if its buffer fills between.
    pub fn max_transmit_segments(&self) -> usize {
        self.state.max_transmit_segments()
    }

    /// Whether a datagram that is too large for the path may leave in fragments.
    pub fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    /// Leaves the socket's traffic to the kernel from now on. The socket keeps working.
    ///
    /// Call it before a copy of an adopted socket takes over, which otherwise receives nothing.
    pub fn release(&self) {
        self.state.release();
    }

    pub(super) fn new(state: Arc<SocketState>) -> Self {
        Self { state }
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UdpSocket({} on {:?})", self.state.local_addr(), self.state.interface.name)
    }
}
