//! A UDP socket's calls for receiving, which read its shard and its companion in turn.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    sync::atomic::Ordering,
    task::{Context, Poll, ready},
};

use qxdp_engine::Drained;
use qxdp_umem::Layout;
use qxdp_wire::Datagram;
use tokio::task::coop;

use super::{
    RecvMeta, UdpSocket,
    sink::{Lend, Sink, Slots},
    state::SocketState,
};

/// How many packets [`UdpSocket::try_recv_from`] moves out of each other worker's rings.
const FOREIGN_BATCH: usize = 256;

/// Receiving.
impl UdpSocket {
    /// Receives one datagram, and returns its length. What does not fit is lost.
    ///
    /// # Errors
    ///
    /// As for [`recv_from`](Self::recv_from).
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).await.map(|(len, _)| len)
    }

    /// Receives one datagram, and returns its length and sender. What does not fit is lost.
    ///
    /// # Errors
    ///
    /// What ICMP has reported to a connected socket, unless it is a [QUIC](super::SocketBuilder::quic)
    /// socket. Also if the runtime that the socket was bound on has shut down.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let mut meta = RecvMeta::default();
        self.recv_in_place(1, |datagram| meta = RecvMeta::copy(datagram, buffer)).await?;
        Ok((meta.len, meta.source))
    }

    /// Like [`recv_from`](Self::recv_from), but never waits.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if there is no datagram, and as for [`recv_from`](Self::recv_from).
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let member = &self.state.member;
        // The tasks that drain the other workers' queues may not have had a turn.
        for shard in (0..member.shards.count()).filter(|&shard| shard != member.home) {
            if member.shards.get(shard).has_frames() {
                member.shards.ingress(shard).drain_to_inboxes(FOREIGN_BATCH);
            }
        }
        // Frames for other sockets may be ahead of ours, but no more than a ring holds.
        for _ in 0..=Layout::MAX_RING {
            let mut meta = RecvMeta::default();
            let each = |datagram: &Datagram<'_>| meta = RecvMeta::copy(datagram, buffer);
            let drained = self.state.receive(&mut Lend { max: 1, each })?;
            if drained.delivered > 0 {
                return Ok((meta.len, meta.source));
            }
            if !drained.more {
                break;
            }
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    /// Waits for a datagram, receives as many as have come and fit, and returns how many.
    ///
    /// # Errors
    ///
    /// As for [`recv_from`](Self::recv_from).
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
    /// [`Interface::stats`](crate::Interface::stats), but must not otherwise use the interface or
    /// its sockets.
    ///
    /// # Errors
    ///
    /// As for [`recv_from`](Self::recv_from).
    pub async fn recv_in_place(
        &self,
        max: usize,
        each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<usize> {
        if max == 0 {
            return Ok(0);
        }
        let member = &self.state.member;
        let mut sink = Lend { max, each };
        loop {
            coop::consume_budget().await;
            // This is made before looking, so that an arrival in between is not missed.
            let arrival = member.readers.arrival.notified();
            let drained = self.state.receive(&mut sink)?;
            if drained.delivered > 0 {
                return Ok(drained.delivered);
            }
            if !drained.more {
                member.task.check()?;
                arrival.await;
            }
        }
    }

    /// Like [`recv_in_place`](Self::recv_in_place), by polling. Only the task that polled last is
    /// woken.
    ///
    /// # Errors
    ///
    /// As for [`recv_from`](Self::recv_from).
    #[inline]
    pub fn poll_recv_in_place(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        each: impl FnMut(&Datagram<'_>),
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, &mut Lend { max, each })
    }

    /// Fills at least one buffer and returns how many. Only the task that polled last is woken.
    ///
    /// As with GRO, a run of datagrams from one peer shares a buffer, [`RecvMeta::stride`] apart.
    /// If each buffer holds 65,535 bytes, the kernel path writes to them without a further copy.
    ///
    /// # Errors
    ///
    /// As for [`recv_from`](Self::recv_from).
    #[inline]
    pub fn poll_recv_merged(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut slots = Slots::new(buffers, meta);
        self.poll_receive(cx, &mut slots).map_ok(|_| slots.used())
    }

    /// Looks once, and arranges for the task to be woken if nothing was there.
    #[inline]
    fn poll_receive(&self, cx: &mut Context<'_>, sink: &mut impl Sink) -> Poll<io::Result<usize>> {
        if sink.room() == 0 {
            return Poll::Ready(Ok(0));
        }
        let member = &self.state.member;
        let budget = ready!(coop::poll_proceed(cx));
        member.readers.set_poller(cx.waker());
        let drained = self.state.receive(sink)?;
        // A caller may stop after any batch. quinn does so with a socket that it has replaced, and
        // does not come back by itself.
        if drained.more {
            cx.waker().wake_by_ref();
        }
        if drained.delivered == 0 {
            member.task.check()?;
            return Poll::Pending;
        }
        budget.made_progress();
        Poll::Ready(Ok(drained.delivered))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Shard,
    Companion,
}

impl SocketState {
    /// Reads from the first source that has something. The other one comes first next time.
    #[inline]
    fn receive(&self, sink: &mut impl Sink) -> io::Result<Drained> {
        let mut order = [Source::Shard, Source::Companion];
        if self.reads_kernel_first.load(Ordering::Relaxed)
            && self.companion.may_be_readable()
            && !self.is_spilling()
        {
            order.reverse();
        }
        let mut more = false;
        for source in order {
            let drained = match source {
                _ if !self.may_hold(source) => continue,
                Source::Shard => self.receive_from_shard(sink),
                Source::Companion if self.companion_must_wait() => {
                    Drained { delivered: 0, more: true }
                }
                Source::Companion => self.receive_from_companion(sink)?,
            };
            more |= drained.more;
            if drained.delivered > 0 {
                self.reads_kernel_first.store(source == Source::Shard, Ordering::Relaxed);
                more |= source == order[0] && self.may_hold(order[1]);
                return Ok(Drained { more, ..drained });
            }
        }
        Ok(Drained { delivered: 0, more })
    }

    #[inline]
    fn may_hold(&self, source: Source) -> bool {
        match source {
            Source::Companion => self.companion.may_be_readable(),
            // A shard without queues has only the inbox, which wakes the readers when it fills.
            Source::Shard => {
                self.member.shard().has_queues() || self.member.readers.woken.load(Ordering::SeqCst)
            }
        }
    }

    #[inline]
    fn receive_from_shard(&self, sink: &mut impl Sink) -> Drained {
        let member = &self.member;
        let has_queues = member.shard().has_queues();
        let mut ingress = member.shards.ingress(member.home);
        let drained = ingress.receive(member.id, sink.room(), &mut |datagram| sink.push(datagram));
        let is_held_up = drained.delivered == 0 && drained.more;
        let awaited_renewal = if is_held_up { ingress.awaited_renewal(member.id) } else { None };
        // The flag is cleared under the lock, so that no datagram can arrive in between.
        if !has_queues && !drained.more {
            member.readers.woken.store(false, Ordering::SeqCst);
        }
        drop(ingress);

        if drained.delivered > 0 {
            member.task.note_traffic();
            self.watched.inbound.end();
        } else if let Some(slot) = awaited_renewal {
            self.await_renewal(slot);
        }
        drained
    }
}
