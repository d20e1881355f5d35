//! The calls of the public socket and its senders, which say what each promises.

use std::{
    future::poll_fn,
    io::{self, IoSliceMut},
    net::SocketAddr,
    task::{Context, Poll, ready},
};

use qxdp_engine::{Drained, Envelope, Kick};
use qxdp_umem::Layout;
use qxdp_wire::{Datagram, Ecn};
use tokio::task::coop;

use super::{
    payloads::Generated,
    send::{Burst, Refusal},
    state::SocketState,
};
use crate::{
    modes::Datapath,
    transmit::{RecvMeta, Transmit},
    xdp::refusals::BlockedReason,
};

impl SocketState {
    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.claim().local
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.claim().peer.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOTCONN))
    }

    pub(crate) fn default_destination(&self) -> io::Result<SocketAddr> {
        self.claim().peer.ok_or_else(|| io::Error::from_raw_os_error(libc::EDESTADDRREQ))
    }

    pub(crate) fn max_transmit_segments(&self) -> usize {
        // The kernel takes 64 KiB in one call.
        let fitting = match (self.interface.datapath(), self.interface.mtu) {
            (Datapath::Kernel, Some(mtu @ 1501..)) => {
                usize::from(u16::MAX) / mtu.min(9216) as usize
            }
            _ => usize::MAX,
        };
        fitting.min(Transmit::MAX_SEGMENTS)
    }

    pub(crate) fn may_fragment(&self) -> bool {
        !self.companion.quic
    }

    pub(crate) fn try_send_now(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        match self.burst(Kick::Now, |burst| burst.transmit(transmit)) {
            Ok(()) => Ok(()),
            Err(Refusal::Blocked(_)) => Err(io::ErrorKind::WouldBlock.into()),
            Err(Refusal::Failed(error)) => Err(error),
        }
    }

    #[inline]
    pub(crate) fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let SocketState { id, home, shards, .. } = self;
        let refusals = &shards.all[*home].refusals;
        refusals.abandon(*id);
        match self.burst(Kick::Lazy, |burst| burst.transmit(transmit)) {
            Ok(()) => Ok(()),
            Err(Refusal::Failed(error)) => Err(error),
            Err(Refusal::Blocked(reason)) => {
                refusals.record(*id, reason, transmit.segments().0, shards.now());
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
    }

    pub(crate) async fn send_batch(&self, transmits: &[Transmit<'_>]) -> io::Result<usize> {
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

    pub(crate) async fn send_in_place(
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
        self.send_with(|burst| burst.send(&envelope, Ecn::NotEct, &mut payloads).map(drop)).await
    }

    pub(crate) fn try_receive_one(&self, mut each: impl FnMut(&Datagram<'_>)) -> io::Result<()> {
        // The tasks that sort other workers' queues may not have had a turn.
        for shard in (0..self.shards.all.len()).filter(|&shard| shard != self.home) {
            if self.shards.has_frames(shard) {
                self.shards.with_receiver(shard, |receiver| receiver.sort(256));
            }
        }
        // Frames for other sockets may be ahead of ours, but no more than a ring holds.
        for _ in 0..=Layout::MAX_RING {
            let drained = self.receive(1, &mut each)?;
            if drained.delivered > 0 || !drained.more {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn recv_in_place(
        &self,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<usize> {
        loop {
            coop::consume_budget().await;
            // Made before looking, so that an arrival in between is not missed.
            let arrival = self.readers.arrival.notified();
            match self.receive(max, &mut each)? {
                Drained { delivered: 0, more: true } => {}
                Drained { delivered: 0, .. } => {
                    self.task.check()?;
                    arrival.await;
                }
                Drained { delivered, .. } => return Ok(delivered),
            }
        }
    }

    #[inline]
    pub(crate) fn poll_recv_in_place(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, || self.receive(max, &mut each))
    }

    #[inline]
    pub(crate) fn poll_recv_merged(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, || self.receive_merged(buffers, meta))
    }

    async fn send_with<T>(
        &self,
        mut attempt: impl FnMut(&mut Burst<'_>) -> Result<T, Refusal>,
    ) -> io::Result<T> {
        loop {
            coop::consume_budget().await;
            match self.burst(Kick::Now, &mut attempt) {
                Ok(sent) => return Ok(sent),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Blocked(blocked)) => {
                    poll_fn(|cx| self.poll_unblocked(cx.waker(), blocked)).await?
                }
            }
        }
    }
}

/// What one sender is waiting for, if anything.
#[derive(Default)]
pub(crate) struct Turn {
    blocked: Option<BlockedReason>,
}

impl Turn {
    #[inline]
    pub(crate) fn poll_send(
        &mut self,
        socket: &SocketState,
        cx: &mut Context<'_>,
        transmit: &Transmit<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(coop::poll_proceed(cx)).made_progress();
        loop {
            ready!(self.poll_unblocked(socket, cx))?;
            match socket.burst(Kick::Lazy, |burst| burst.transmit(transmit)) {
                Ok(()) => return Poll::Ready(Ok(())),
                Err(Refusal::Failed(error)) => return Poll::Ready(Err(error)),
                Err(Refusal::Blocked(reason)) => self.blocked = Some(reason),
            }
        }
    }

    #[inline]
    pub(crate) fn poll_ready(
        &mut self,
        socket: &SocketState,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.blocked = socket.shards.all[socket.home].refusals.claim(socket.id).or(self.blocked);
        self.poll_unblocked(socket, cx)
    }

    #[inline]
    fn poll_unblocked(
        &mut self,
        socket: &SocketState,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(reason) = self.blocked {
            ready!(socket.poll_unblocked(cx.waker(), reason))?;
            self.blocked = None;
        }
        Poll::Ready(Ok(()))
    }
}
