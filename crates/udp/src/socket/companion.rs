//! The kernel socket beside each of ours.
//!
//! Any number of tasks may use the companion, but tokio keeps only one waker for each direction. So
//! tokio is given the companion's own wakers, which count its signals and pass them on to every
//! waiting task. The counts also spare a socket on AF_XDP a system call for each look.

use std::{
    io::{self, ErrorKind, IoSliceMut},
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    task::{Context, Poll, Waker},
};

use qxdp_engine::{Claim, Counters, Nanos, Transmit, widen};
use qxdp_wire::{Ecn, Protocol, Verify};
use socket2::{SockRef, Socket};
use tokio::{io::Interest, net::UdpSocket};

use super::{
    RecvMeta,
    waiters::{Readable, Readers, Writers},
};
use crate::{
    lock::lock,
    nic::SocketOptions,
    sys::{self, Received, UdpCalls},
    watched::{Role, Watched},
};

/// No message is longer than this, whether it is one datagram or many.
pub(super) const MAX_MESSAGE_BYTES: usize = 65_535;

pub(super) struct Companion {
    socket: Arc<UdpSocket>,
    pub(super) calls: UdpCalls,
    pub(super) watched: Arc<Watched>,
    /// The address that it was bound to. Connecting can make that more specific.
    local: SocketAddr,
    is_workers: bool,
    readable: Arc<Readable>,
    readable_waker: Waker,
    pub(super) writers: Arc<Writers>,
    writers_waker: Waker,
    /// Signals `readable` when ICMP reports an error, which a socket hears of only if it
    /// is connected or has asked to.
    error_watch: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    /// The kernel's count of drops, as of the latest read.
    drops: AtomicU32,
}

impl Companion {
    /// `is_workers` says that the socket is one of several workers'.
    pub(super) fn new(
        socket: Socket,
        role: Role,
        is_workers: bool,
        readers: Arc<Readers>,
    ) -> io::Result<Self> {
        let local = socket.local_addr()?.as_socket().ok_or(ErrorKind::InvalidInput)?;
        socket.set_nonblocking(true)?;
        let readable = Arc::new(Readable::new(readers));
        let writers = Arc::<Writers>::default();
        let calls = UdpCalls::configure(&socket, local, role.quic)?;
        let options = SocketOptions::read(&socket, local, role.quic)?;
        let socket = Arc::new(UdpSocket::from_std(socket.into())?);
        let companion = Self {
            calls,
            watched: Arc::new(Watched::new(socket.clone(), role, options)),
            socket,
            local,
            is_workers,
            readable_waker: readable.clone().into(),
            readable,
            writers_waker: writers.clone().into(),
            writers,
            error_watch: Mutex::new(None),
            drops: AtomicU32::new(0),
        };
        if companion.peer_addr().is_ok() || options.reports_errors {
            companion.watch_errors();
        }
        Ok(companion)
    }

    /// The traffic that the kernel gives to the socket now.
    pub(super) fn claim(&self) -> io::Result<Claim> {
        let socket = SockRef::from(&*self.socket);
        let local = self.socket.local_addr()?;
        Ok(Claim {
            protocol: Protocol::Udp,
            local,
            peer: self.peer_addr().ok(),
            dual_stack: local.is_ipv6() && !socket.only_v6()?,
            reuse_port: sys::is_in_group(&socket, self.is_workers)?,
            device: lock(&self.watched.options).device,
            verify: if self.watched.role.quic { Verify::Headers } else { Verify::All },
        })
    }

    /// The revision of the options for sending, which are read again first if that is due.
    #[inline]
    pub(super) fn follow_options(&self, now: Nanos) -> u16 {
        if self.watched.is_due(now)
            && let Some((before, after)) = self.watched.read_options(now)
            && after.reports_errors
            && !before.reports_errors
        {
            self.watch_errors();
        }
        self.watched.revision()
    }

    pub(super) fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    pub(super) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        SockRef::from(&*self.socket).connect(&peer.into())?;
        self.watch_errors();
        Ok(())
    }

    /// Sends with GSO where the route allows it. Returns the datagrams sent before any error.
    pub(super) fn send(&self, transmit: &Transmit<'_>) -> (usize, io::Result<()>) {
        let (count, size) = transmit.segments();
        let traffic_class = lock(&self.watched.options).traffic_class(transmit.destination.ip());
        let mut per_call = Transmit::segments_per_call(size).min(self.calls.max_segments());
        let mut sent = 0;
        // Under `IP_RECVERR`, a call can fail with what ICMP has said of an earlier packet, which
        // may have been another peer's. That clears the error, and QUIC ignores what ICMP claims.
        let mut may_retry = self.watched.role.quic;
        while sent < count {
            let datagrams = per_call.min(count - sent);
            let mut part = *transmit;
            part.contents = transmit.payloads(sent, datagrams, size);
            part.segment_size = (datagrams > 1).then_some(size);
            match self.calls.send(&self.socket, &part, traffic_class) {
                Ok(()) => sent += datagrams,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.watch_room();
                    return (sent, Err(error));
                }
                Err(error) if datagrams > 1 && sys::may_be_gso_failure(&error) => per_call = 1,
                Err(_) if may_retry => may_retry = false,
                Err(error) => return (sent, Err(error)),
            }
        }
        (sent, Ok(()))
    }

    /// Whether all that was sent has left the host's qdiscs and devices.
    pub(super) fn is_drained(&self) -> bool {
        self.calls.is_drained(&self.socket)
    }

    /// False only if the socket was empty at the last read, and has not signalled since.
    #[inline]
    pub(super) fn may_be_readable(&self) -> bool {
        self.readable.has_signalled()
    }

    /// Has the next look make a system call, without waiting for tokio to report an arrival.
    pub(super) fn expect_arrival(&self) {
        self.readable.signal();
    }

    /// Reads a message into each of the first buffers, as far as there are any.
    ///
    /// `each` gets all of the buffers, and each message's index, details and arrival device.
    pub(super) fn receive(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        counters: &Counters,
        mut each: impl FnMut(&mut [IoSliceMut<'_>], usize, RecvMeta, u32),
    ) -> io::Result<()> {
        // The count is taken before the read, so that the signal of a later arrival is not lost.
        let signals = self.readable.signals();
        let mut cx = Context::from_waker(&self.readable_waker);
        let is_connected =
            lock(&self.error_watch).as_mut().map(|watch| watch.as_mut().poll(&mut cx)).is_some();

        let wanted = buffers.len().min(sys::RECEIVE_BATCH);
        let mut read = || {
            self.calls.receive(&self.socket, buffers, |buffers, index, received| {
                let device = received.details.device;
                each(buffers, index, self.describe(received, counters), device);
            })
        };
        let is_emptied = |outcome: &io::Result<usize>| match outcome {
            // On a connected socket, a pending error can cut a batch short.
            Ok(count) => *count < wanted && !is_connected,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        };
        // Reading inside `try_io` clears tokio's readiness, but never that of a later arrival. If
        // tokio has not yet heard of any, `try_io` does not call, and we read all the same.
        let mut outcome = None;
        _ = self.socket.try_io(Interest::READABLE, || {
            if is_emptied(outcome.insert(read())) {
                Err(ErrorKind::WouldBlock.into())
            } else {
                Ok(())
            }
        });
        let outcome = outcome.unwrap_or_else(read);

        if is_emptied(&outcome) {
            if self.will_signal(&mut cx) {
                self.readable.set_emptied_at(signals);
            }
            return Ok(());
        }
        match outcome {
            // QUIC ignores what ICMP claims.
            Err(error) if !self.watched.role.quic && error.kind() != ErrorKind::Interrupted => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Asks tokio to signal the next arrival. False if there has been one already.
    fn will_signal(&self, cx: &mut Context<'_>) -> bool {
        let Poll::Ready(Ok(())) = self.socket.poll_recv_ready(cx) else {
            return true;
        };
        // A socket that has been shut down stays ready, and has nothing more to read.
        let ready = pin!(self.socket.ready(Interest::READABLE)).poll(cx);
        matches!(ready, Poll::Ready(Ok(ready)) if ready.is_read_closed())
    }

    fn describe(&self, received: Received, counters: &Counters) -> RecvMeta {
        let Received { len, source, details } = received;
        if let Some(drops) = details.drops {
            let earlier = self.drops.swap(drops, Ordering::Relaxed);
            counters.rx_dropped_companion.add(drops.wrapping_sub(earlier) as usize);
        }
        let destination_ip = match details.destination {
            Some(ip) if self.local.is_ipv6() => widen(ip).into(),
            ip => ip.unwrap_or(self.local.ip()),
        };
        let stride = details.segment_size.unwrap_or(len).max(1);
        RecvMeta { source, destination_ip, ecn: Ecn::from_bits(details.traffic_class), len, stride }
    }

    /// Has `writers` signalled when the socket's buffer has room again.
    fn watch_room(&self) {
        let mut cx = Context::from_waker(&self.writers_waker);
        if self.socket.poll_send_ready(&mut cx).is_ready() {
            // This readiness may be older than the failed send, or newer. So it is cleared, and
            // every writer tries once more.
            clear_readiness(&self.socket, Interest::WRITABLE);
            self.writers_waker.wake_by_ref();
        }
    }

    fn watch_errors(&self) {
        let socket = self.socket.clone();
        let watch = async move {
            // The error itself comes from the read that follows each poll of this future.
            while socket.ready(Interest::ERROR).await.is_ok() {
                clear_readiness(&socket, Interest::ERROR);
            }
            std::future::pending().await
        };
        *lock(&self.error_watch) = Some(Box::pin(watch));
        self.readable_waker.wake_by_ref();
    }
}

fn clear_readiness(socket: &UdpSocket, interest: Interest) {
    _ = socket.try_io(interest, || Err::<(), _>(ErrorKind::WouldBlock.into()));
}
