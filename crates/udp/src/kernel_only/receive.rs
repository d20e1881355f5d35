//! Receiving: straight into the caller's buffers, or through the filter and an inbox.

use std::{
    future::poll_fn,
    io::{self, ErrorKind, IoSliceMut},
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn_udp::BATCH_SIZE;
use qxdp_base::lock;
use qxdp_wire::{Datagram, Ecn};
use tokio::{io::Interest, task::coop};

use super::socket::SocketState;
use crate::{slots::Slots, tap::Direction, transmit::RecvMeta};

/// No message is longer than this, whether it is one datagram or many.
const MAX_MESSAGE: usize = 65_535;
/// Messages that one call reads while none of them is for the caller.
const MAX_READS: usize = 64;

impl SocketState {
    /// tokio takes a new socket to be empty until the runtime has had a turn, so this asks the kernel.
    pub(crate) fn try_receive_one(&self, mut each: impl FnMut(&Datagram<'_>)) -> io::Result<()> {
        self.receive(1, &mut each, || self.read()).map(drop)
    }

    pub(crate) async fn recv_in_place(
        &self,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<usize> {
        loop {
            coop::consume_budget().await;
            // Made before looking, so that an arrival in between is not missed.
            let mut arrival = pin!(self.inbox.arrival.notified());
            if let delivered @ 1.. = self.receive(max, &mut each, || self.read_if_ready())? {
                return Ok(delivered);
            }
            let mut ready = pin!(self.io.ready(Interest::READABLE | Interest::ERROR));
            poll_fn(|cx| match arrival.as_mut().poll(cx) {
                Poll::Ready(()) => Poll::Ready(Ok(())),
                Poll::Pending => ready.as_mut().poll(cx).map_ok(drop),
            })
            .await?;
        }
    }

    pub(crate) fn poll_recv_in_place(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, || self.receive(max, &mut each, || self.read_if_ready()))
    }

    pub(crate) fn poll_recv_merged(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let is_plain = self.group.is_none()
            && self.interface.tap.is_none()
            && !self.interface.filter.is_active();
        self.poll_receive(cx, || {
            if is_plain && self.inbox.len() == 0 && buffers.iter().all(|it| it.len() >= MAX_MESSAGE)
            {
                return self.read_directly(buffers, meta);
            }
            let mut slots = Slots::new(buffers, meta);
            self.receive(slots.free(), &mut |datagram| slots.push(datagram), || {
                self.read_if_ready()
            })?;
            Ok(slots.used())
        })
    }

    fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        mut look: impl FnMut() -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(coop::poll_proceed(cx)).made_progress();
            *lock(&self.inbox.poller) = Some(cx.waker().clone());
            if let delivered @ 1.. = look()? {
                return Poll::Ready(Ok(delivered));
            }
            ready!(self.io.poll_recv_ready(cx))?;
        }
    }

    /// Lends up to `max` datagrams from the inbox, which `read` fills if it is empty.
    fn receive(
        &self,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
        read: impl Fn() -> io::Result<()>,
    ) -> io::Result<usize> {
        for _ in (0..MAX_READS).take_while(|_| self.inbox.len() == 0) {
            match read() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                outcome => self.excuse(outcome)?,
            }
        }
        let kept = std::iter::from_fn(|| self.inbox.pop()).take(max);
        Ok(kept.map(|(meta, payload)| each(&self.datagram(&meta, &payload))).count())
    }

    fn read_if_ready(&self) -> io::Result<()> {
        // `try_io` takes one interest at a time.
        match self.io.try_io(Interest::READABLE, || self.read()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.io.try_io(Interest::ERROR, || self.read())
            }
            outcome => outcome,
        }
    }

    /// Reads one message, and puts each datagram that the filter admits in its owner's inbox.
    fn read(&self) -> io::Result<()> {
        let (mut buffer, mut group) = (lock(&self.spare), self.group.as_deref().map(lock));
        buffer.resize(MAX_MESSAGE, 0);
        let mut message = [quinn_udp::RecvMeta::default()];
        self.udp.recv((&self.io).into(), &mut [IoSliceMut::new(&mut buffer)], &mut message)?;
        let meta = self.describe(&message[0]);
        for start in (0..meta.len.max(1)).step_by(meta.stride) {
            let datagram = self.datagram(&meta, &buffer[start..meta.len.min(start + meta.stride)]);
            if !self.interface.admits_now(meta.source.ip()) {
                continue;
            }
            self.note_received(1, datagram.payload.len());
            self.interface.tap.iter().for_each(|tap| tap.datagram(Direction::Received, &datagram));
            let inbox = group.as_mut().map_or(&self.inbox, |group| group.owner(&datagram));
            if !Arc::ptr_eq(inbox, &self.inbox) {
                self.interface.count().rx_handed_over += 1;
            }
            if !inbox.push(&datagram) {
                self.interface.count().rx_dropped_inbox_full += 1;
            }
        }
        Ok(())
    }

    fn read_directly(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let (slots, mut messages) =
            (buffers.len().min(meta.len()).min(BATCH_SIZE), [Default::default(); BATCH_SIZE]);
        let read =
            || self.udp.recv((&self.io).into(), &mut buffers[..slots], &mut messages[..slots]);
        let count = match self.io.try_io(Interest::READABLE, read) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(error) => self.excuse(Err(error)).map(|()| 0)?,
        };
        for (meta, message) in meta.iter_mut().zip(&messages[..count]) {
            *meta = self.describe(message);
            self.note_received(meta.len.div_ceil(meta.stride).max(1), meta.len);
        }
        Ok(count)
    }

    /// QUIC ignores what ICMP claims. So does a socket with no peer, though Windows tells it.
    fn excuse(&self, outcome: io::Result<()>) -> io::Result<()> {
        outcome.or_else(|error| match self.quic || lock(&self.addresses).1.is_none() {
            true => Ok(()),
            false => Err(error),
        })
    }

    fn note_received(&self, datagrams: usize, bytes: usize) {
        let mut stats = self.interface.count();
        stats.rx_kernel_packets += datagrams as u64;
        stats.rx_kernel_bytes += bytes as u64;
    }

    fn describe(&self, message: &quinn_udp::RecvMeta) -> RecvMeta {
        RecvMeta {
            source: message.addr,
            destination_ip: message.dst_ip.unwrap_or_else(|| self.local_addr().ip()),
            ecn: Ecn::from_bits(message.ecn.map_or(0, |ecn| ecn as u8)),
            len: message.len,
            stride: message.stride.max(1),
        }
    }

    fn datagram<'a>(&self, meta: &RecvMeta, payload: &'a [u8]) -> Datagram<'a> {
        let destination = SocketAddr::new(meta.destination_ip, self.local_addr().port());
        Datagram::new(meta.source, destination, meta.ecn, payload)
    }
}
