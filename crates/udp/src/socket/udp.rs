//! The socket that callers hold.

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSliceMut},
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
};

use qxdp_engine::{Drained, Envelope, Kick};
use qxdp_umem::Layout;
use qxdp_wire::{Datagram, Ecn};
use tokio::task::coop;

use super::{
    payloads::Generated,
    send::{Burst, Refusal},
    sender::Sender,
    state::SocketState,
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
        Ok(self.state.claim().local)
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
        self.state.claim().peer.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOTCONN))
    }

    /// Sends one datagram to the connected peer, and returns its length.
    pub async fn send(&self, payload: &[u8]) -> io::Result<usize> {
        let peer = self.state.claim().peer;
        self.send_to(payload, peer.ok_or_else(|| io::Error::from_raw_os_error(libc::EDESTADDRREQ))?)
            .await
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
        match self.state.burst(Kick::Now, |burst| burst.transmit(&Transmit::new(target, payload))) {
            Ok(()) => Ok(payload.len()),
            Err(Refusal::Blocked(_)) => Err(io::ErrorKind::WouldBlock.into()),
            Err(Refusal::Failed(error)) => Err(error),
        }
    }

    /// Sends the first of `transmits`, as many as there is room for, and returns how many.
    ///
    /// Like `sendmmsg`, it waits or fails only if it cannot send the first.
    pub async fn send_batch(&self, transmits: &[Transmit<'_>]) -> io::Result<usize> {
        self.send_with(|burst| {
            for (index, transmit) in transmits.iter().enumerate() {
                match burst.transmit(transmit) {
                    Ok(()) => {}
                    Err(refusal) if index == 0 => return Err(refusal),
                    Err(_) => return Ok(index),
                }
            }
            Ok(transmits.len())
        })
        .await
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
        let envelope = Envelope {
            destination: target,
            source: None,
            count,
            longest: len,
            bytes: count.saturating_mul(len),
        };
        let mut payloads = Generated { fill, count, len, spare: Vec::new() };
        self.send_with(|burst| burst.send(&envelope, Ecn::NotEct, &mut payloads)).await
    }

    /// Receives one datagram, and returns its length and sender. What does not fit is lost.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let mut meta = RecvMeta::default();
        self.recv_in_place(1, |datagram| meta = RecvMeta::copy(datagram, buffer)).await?;
        Ok((meta.len, meta.source))
    }

    /// Like [`recv_from`](Self::recv_from), but fails with `WouldBlock` rather than wait.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (mut meta, shards) = (None, &self.state.shards);
        // The tasks that sort other workers' queues may not have had a turn.
        for shard in (0..shards.all.len()).filter(|&shard| shard != self.state.home) {
            if shards.has_frames(shard) {
                shards.with_receiver(shard, |receiver| receiver.sort(256));
            }
        }
        // Frames for other sockets may be ahead of ours, but no more than a ring holds.
        for _ in 0..=Layout::MAX_RING {
            let drained = self
                .state
                .receive(1, &mut |datagram| meta = Some(RecvMeta::copy(datagram, buffer)))?;
            if drained.delivered > 0 || !drained.more {
                break;
            }
        }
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
        mut each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<usize> {
        if max == 0 {
            return Ok(0);
        }
        loop {
            coop::consume_budget().await;
            // Made before looking, so that an arrival in between is not missed.
            let arrival = self.state.readers.arrival.notified();
            match self.state.receive(max, &mut each)? {
                Drained { delivered: 0, more: true } => {}
                Drained { delivered: 0, .. } => {
                    self.state.task.check()?;
                    arrival.await;
                }
                Drained { delivered, .. } => return Ok(delivered),
            }
        }
    }

    /// Like [`recv_in_place`](Self::recv_in_place), by polling. Only the task that polled last is
    /// woken.
    #[inline]
    pub fn poll_recv_in_place(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> Poll<io::Result<usize>> {
        if max == 0 {
            return Poll::Ready(Ok(0));
        }
        self.state.poll_receive(cx, || self.state.receive(max, &mut each))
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
        self.state.poll_receive(cx, || self.state.receive_merged(buffers, meta))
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
        let SocketState { id, home, shards, .. } = &*self.state;
        let refusals = &shards.all[*home].refusals;
        refusals.abandon(*id);
        match self.state.burst(Kick::Lazy, |burst| burst.transmit(transmit)) {
            Ok(()) => Ok(()),
            Err(Refusal::Failed(error)) => Err(error),
            Err(Refusal::Blocked(reason)) => {
                refusals.record(*id, reason, transmit.segments().0, shards.now());
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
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

    async fn send_with<T>(
        &self,
        mut attempt: impl FnMut(&mut Burst<'_>) -> Result<T, Refusal>,
    ) -> io::Result<T> {
        loop {
            coop::consume_budget().await;
            match self.state.burst(Kick::Now, &mut attempt) {
                Ok(sent) => return Ok(sent),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Blocked(blocked)) => {
                    poll_fn(|cx| self.state.poll_unblocked(cx.waker(), blocked)).await?
                }
            }
        }
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UdpSocket({} on {:?})", self.state.claim().local, self.state.interface.name)
    }
}
