//! The socket that callers hold.

pub(crate) mod companion;
mod driver;
mod payloads;
pub mod quic;
mod send;
mod shared;
mod transmit;

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    sync::Arc,
};

use qxdp_umem::Layout;
use qxdp_wire::{Datagram, Ecn};
use tokio::task::coop;

use crate::{Error, Interface, lock, rx::Drained, sys};
use driver::{Driver, Lease};
use payloads::Generated;
use send::{Burst, Envelope, Refusal};
use shared::Shared;
pub use transmit::{RecvMeta, Transmit};

/// A UDP socket whose traffic takes AF_XDP where it can, and the kernel where it cannot.
///
/// Made by [`Interface::bind`]. Any number of tasks may use it at once, and every future is safe
/// to cancel. It needs the tokio runtime that it was bound on to keep running.
///
/// Datagrams keep their order on each of the two paths, but not between them.
pub struct UdpSocket(Arc<Shared>, Lease);

impl UdpSocket {
    /// The address and port that the socket is bound to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.companion.claim.local)
    }

    /// Sends one datagram, and returns its length.
    pub async fn send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.send_batch(&[Transmit::new(target, payload)]).await?;
        Ok(payload.len())
    }

    /// Like [`send_to`](Self::send_to), but fails with `WouldBlock` rather than wait.
    pub fn try_send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        match self.0.burst(|burst| burst.transmit(&Transmit::new(target, payload))) {
            Ok(()) => Ok(payload.len()),
            Err(Refusal::Blocked(_)) => Err(io::ErrorKind::WouldBlock.into()),
            Err(Refusal::Failed(error)) => Err(error),
        }
    }

    /// Sends the first of `transmits`, as many as there is room for, and returns how many.
    ///
    /// Like `sendmmsg`, it waits or fails only if it cannot send the first.
    pub async fn send_batch(&self, transmits: &[Transmit<'_>]) -> io::Result<usize> {
        self.send(|burst| {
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
    /// at most [`Transmit::MAX_SEGMENTS`].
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
            ecn: Ecn::NotEct,
            count,
            longest: len,
            bytes: count.saturating_mul(len),
        };
        let mut payloads = Generated { fill, len, spare: Vec::new() };
        self.send(|burst| burst.send(&envelope, &mut payloads)).await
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
        // Frames for other sockets may be ahead of ours, but no more than a ring holds.
        for _ in 0..=Layout::MAX_RING {
            let drained =
                self.0.receive(1, &mut |datagram| meta = Some(RecvMeta::copy(datagram, buffer)))?;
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
    /// `each` runs under the receive lock. It may call [`try_send_to`](Self::try_send_to) and
    /// [`Interface::stats`], but must not otherwise use the interface or its sockets.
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
            let arrival = self.0.mailbox.readers.notified();
            match self.0.receive(max, &mut each)? {
                Drained { delivered: 0, more: true } => {}
                Drained { delivered: 0, .. } => {
                    self.0.driver.check()?;
                    arrival.await;
                }
                Drained { delivered, .. } => return Ok(delivered),
            }
        }
    }

    pub(crate) fn new(
        interface: &Interface,
        socket: net::UdpSocket,
        role: Role,
    ) -> Result<Self, Error> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        if interface
            .attached()
            .is_some_and(|attached| attached.namespace != sys::namespace_of(&socket))
        {
            let problem = "the socket is in another network namespace: make it where the interface was opened";
            return Err(Error::Invalid(problem.into()));
        }
        let shared =
            Shared::new(interface, socket, role).map_err(Error::system("set up a socket"))?;
        let shared = Arc::new(shared);
        let lease = Lease::new(Some(shared.clone()).into());
        let spin_time = interface.attached().map_or(0, |attached| attached.spin_time);
        runtime.spawn(Driver::new(lease.clone(), spin_time));
        Ok(Self(shared, lease))
    }

    async fn send<T>(
        &self,
        mut attempt: impl FnMut(&mut Burst<'_>) -> Result<T, Refusal>,
    ) -> io::Result<T> {
        loop {
            coop::consume_budget().await;
            match self.0.burst(&mut attempt) {
                Ok(sent) => return Ok(sent),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Blocked(blocked)) => {
                    poll_fn(|cx| self.0.poll_unblocked(cx.waker(), blocked)).await?
                }
            }
        }
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        lock(&self.1).take();
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UdpSocket({} on {:?})", self.0.companion.claim.local, self.0.interface)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Plain,
    Quic { worker: Option<usize> },
}
