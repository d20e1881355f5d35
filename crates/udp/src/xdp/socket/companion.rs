//! The kernel socket beside each of ours.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    task::{Context, Poll, Waker},
};

use qxdp_base::lock;
use qxdp_device::{AdoptedSocket, SocketOptions, set_option};
use qxdp_engine::{Claim, Counters, widen};
use qxdp_wire::{Ecn, Protocol, Verify};
use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

use super::waiters::{Readable, Readers, Writers};
use crate::{
    transmit::{RecvMeta, Transmit},
    xdp::sys::{self, Control, Received},
};

/// No message is longer than this, whether it is one datagram or many.
pub(super) const MAX_MESSAGE: usize = 65_535;
/// The most payload that one send with GSO takes, under either family.
const MAX_GSO: usize = 65_507 - 20;

pub(super) struct Companion {
    socket: Arc<AsyncFd<Socket>>,
    pub(super) options: SocketOptions,
    local: SocketAddr,
    pub(super) quic: bool,
    readable: Arc<Readable>,
    pub(super) writers: Arc<Writers>,
    /// Made of `readable` and `writers`.
    wakers: [Waker; 2],
    /// Signals `readable` when ICMP reports an error, which only a connected socket hears of.
    errors: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    drops: AtomicU32,
}

impl Companion {
    pub(super) fn new(socket: Socket, quic: bool, readers: Arc<Readers>) -> io::Result<Self> {
        let local = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        configure(&socket, local, quic)?;
        let readable = Arc::new(Readable { signals: 1.into(), emptied: 0.into(), readers });
        let writers = Arc::<Writers>::default();
        let companion = Self {
            options: SocketOptions::read(&socket, local)?,
            socket: Arc::new(sys::register(socket, Interest::READABLE | Interest::WRITABLE)?),
            local,
            quic,
            wakers: [readable.clone().into(), writers.clone().into()],
            readable,
            writers,
            errors: Mutex::new(None),
            drops: AtomicU32::new(0),
        };
        if companion.socket.get_ref().peer_addr().is_ok() {
            companion.watch_errors();
        }
        Ok(companion)
    }

    /// The traffic that the kernel gives to the socket now.
    pub(super) fn claim(&self) -> io::Result<Claim> {
        let socket = self.socket.get_ref();
        let local = socket.local_addr()?.as_socket().unwrap_or(self.local);
        Ok(Claim {
            protocol: Protocol::Udp,
            local,
            peer: socket.peer_addr().ok().and_then(|peer| peer.as_socket()),
            dual_stack: local.is_ipv6() && !socket.only_v6()?,
            reuse_port: socket.reuse_port()?,
            device: self.options.device,
            verify: if self.quic { Verify::Headers } else { Verify::All },
        })
    }

    pub(super) fn share(&self) -> AdoptedSocket {
        self.socket.clone()
    }

    pub(super) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.socket.get_ref().connect(&peer.into())?;
        self.watch_errors();
        Ok(())
    }

    /// Sends with GSO where the route allows it. Returns how many datagrams and bytes were sent
    /// before any error.
    pub(super) fn send(&self, transmit: &Transmit<'_>) -> (usize, usize, io::Result<()>) {
        let Transmit { destination, source_ip, ecn, contents, .. } = *transmit;
        let (count, size) = transmit.segments();
        let class = self.options.traffic_class(destination.ip()) | ecn as u8;
        let (mut datagrams, mut bytes, mut at_once) = (0, 0, (MAX_GSO / size.max(1)).max(1));
        while datagrams < count {
            let batch = at_once.min(count - datagrams);
            let part = &contents[bytes..contents.len().min(bytes + batch * size)];
            let segment_size = (batch > 1).then_some(size as u16);
            let control = Control::for_sending(destination.ip(), source_ip, class, segment_size);
            match sys::send(self.socket.get_ref(), part, destination, &control) {
                Ok(()) => {
                    datagrams += batch;
                    bytes += part.len();
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.watch_room();
                    return (datagrams, bytes, Err(error));
                }
                // GSO fails under IPsec, without checksum offload, and where fragments are needed.
                Err(error)
                    if batch > 1
                        && matches!(
                            error.raw_os_error(),
                            Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE)
                        ) =>
                {
                    at_once = 1;
                }
                Err(error) => return (datagrams, bytes, Err(error)),
            }
        }
        (datagrams, bytes, Ok(()))
    }

    #[inline]
    pub(super) fn may_be_readable(&self) -> bool {
        let Readable { signals, emptied, .. } = &*self.readable;
        signals.load(Ordering::SeqCst) != emptied.load(Ordering::SeqCst)
    }

    /// Has the next look make a system call, without waiting for tokio to report an arrival.
    pub(super) fn expect_arrival(&self) {
        self.readable.signals.fetch_add(1, Ordering::SeqCst);
    }

    /// Reads into some of the buffers, as [`sys::receive`] does. Nothing to read is no error.
    ///
    /// `each` also gets the device that a message came by.
    pub(super) fn receive(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        counters: &Counters,
        mut each: impl FnMut(&mut [IoSliceMut<'_>], usize, RecvMeta, u32),
    ) -> io::Result<()> {
        // Readiness is taken before the read, so that news of a later arrival is kept.
        let signals = self.readable.signals.load(Ordering::SeqCst);
        let mut cx = Context::from_waker(&self.wakers[0]);
        let connected = lock(&self.errors).as_mut().map(|errors| errors.as_mut().poll(&mut cx));
        let ready = self.socket.poll_read_ready(&mut cx);

        let wanted = buffers.len().min(sys::BATCH);
        let outcome = sys::receive(self.socket.get_ref(), buffers, |buffers, index, received| {
            let device = received.details.device;
            each(buffers, index, self.describe(received, counters), device);
        });
        let emptied = match &outcome {
            // An error can cut a batch short.
            Ok(count) => *count < wanted && connected.is_none(),
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        };
        let will_signal = emptied
            && match ready {
                // A socket that has been shut down stays ready, and has nothing more to read.
                Poll::Ready(Ok(mut ready)) if !ready.ready().is_read_closed() => {
                    ready.clear_ready();
                    self.socket.poll_read_ready(&mut cx).is_pending()
                }
                _ => true,
            };
        if will_signal {
            self.readable.emptied.store(signals, Ordering::SeqCst);
        }
        match outcome {
            // QUIC ignores what ICMP claims.
            Err(error) if !emptied && !self.quic => Err(error),
            _ => Ok(()),
        }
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

    fn watch_room(&self) {
        let waker = &self.wakers[1];
        if let Poll::Ready(ready) = self.socket.poll_write_ready(&mut Context::from_waker(waker)) {
            // This readiness may be old or new, so everyone tries once more.
            ready.into_iter().for_each(|mut ready| ready.clear_ready());
            waker.wake_by_ref();
        }
    }

    fn watch_errors(&self) {
        let socket = self.socket.clone();
        let watch = async move {
            while let Ok(mut ready) = socket.ready(Interest::ERROR).await {
                ready.clear_ready();
            }
            std::future::pending().await
        };
        *lock(&self.errors) = Some(Box::pin(watch));
        self.wakers[0].wake_by_ref();
    }
}

fn configure(socket: &Socket, local: SocketAddr, quic: bool) -> io::Result<()> {
    let set = |level, name, value| set_option(socket, level, name, value);
    socket.set_nonblocking(true)?;
    set(libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
    // A sandbox such as gVisor has no GRO, and is only slower for it.
    _ = set(libc::IPPROTO_UDP, libc::UDP_GRO, quic.into());
    set(libc::IPPROTO_IP, libc::IP_RECVTOS, 1)?;
    if quic {
        // QUIC finds the path's MTU itself, so set don't-fragment and ignore what ICMP claims.
        set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    }
    if local.is_ipv4() {
        return set(libc::IPPROTO_IP, libc::IP_PKTINFO, 1);
    }
    if quic {
        set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        set(libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
    }
    set(libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
    set(libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)
}
