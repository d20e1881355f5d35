//! quinn's `AsyncUdpSocket`.

use std::{
    cell::Cell,
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    pin::Pin,
    ptr,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller,
    udp::{EcnCodepoint, RecvMeta, Transmit},
};
use qxdp_udp::{
    Direction, Ecn, Error, Interface,
    quic::{self, Blocked},
};

use crate::slots::Slots;

/// A socket for `quinn::Endpoint::new_with_abstract_socket` and `rebind_abstract`.
///
/// Where the interface has fallen back to the kernel, this is quinn's own socket, unless rules, a
/// rate cap or a tap need ours.
///
/// ```no_run
/// # use std::sync::Arc;
/// # fn run(config: quinn::EndpointConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::open("eth0")?;
/// let socket = quinn_xdp::XdpSocket::adopt(&nic, std::net::UdpSocket::bind("[::]:4433")?)?;
/// let runtime = Arc::new(quinn::TokioRuntime);
/// let endpoint = quinn::Endpoint::new_with_abstract_socket(config, None, Arc::new(socket), runtime)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct XdpSocket(Inner);

#[derive(Debug)]
enum Inner {
    Ours(Arc<quic::Socket>),
    Quinns(Counted),
}

/// quinn's own socket, with its traffic added to the interface's counters.
#[derive(Debug)]
struct Counted {
    socket: Arc<dyn AsyncUdpSocket>,
    nic: Interface,
    worker: Option<usize>,
}

impl Counted {
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket.try_send(transmit)?;
        let len = transmit.contents.len();
        self.count(Direction::Sent, len, transmit.segment_size.unwrap_or(len));
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let filled = ready!(self.socket.poll_recv(cx, buffers, meta))?;
        for meta in &meta[..filled] {
            self.count(Direction::Received, meta.len, meta.stride);
        }
        Poll::Ready(Ok(filled))
    }

    fn count(&self, direction: Direction, len: usize, segment: usize) {
        let datagrams = len.div_ceil(segment.max(1)).max(1);
        quic::count_bypassed(&self.nic, self.worker, direction, datagrams, len);
    }
}

impl XdpSocket {
    /// Binds a socket, which lives on the current tokio runtime.
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Self::adopt(nic, quic::bind(address)?)
    }

    /// Takes over a bound kernel socket, such as one from systemd, and honours its options.
    pub fn adopt(nic: &Interface, socket: net::UdpSocket) -> io::Result<Self> {
        Self::new(nic, socket, None)
    }

    pub(crate) fn new(
        nic: &Interface,
        socket: net::UdpSocket,
        worker: Option<usize>,
    ) -> io::Result<Self> {
        tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        Ok(Self(match quic::bypass(nic) {
            true => Inner::Quinns(Counted {
                socket: TokioRuntime.wrap_udp_socket(socket)?,
                nic: nic.clone(),
                worker,
            }),
            false => Inner::Ours(Arc::new(quic::Socket::new(nic, socket, worker)?)),
        }))
    }
}

impl AsyncUdpSocket for XdpSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        match &self.0 {
            Inner::Ours(socket) => Box::pin(Poller { socket: socket.clone(), blocked: None }),
            Inner::Quinns(Counted { socket, .. }) => socket.clone().create_io_poller(),
        }
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let socket = match &self.0 {
            Inner::Ours(socket) => socket,
            Inner::Quinns(socket) => return socket.try_send(transmit),
        };
        let mut ours = qxdp_udp::Transmit::new(transmit.destination, transmit.contents);
        (ours.source_ip, ours.segment_size) = (transmit.src_ip, transmit.segment_size);
        ours.ecn = Ecn::from_bits(transmit.ecn.map_or(0, |ecn| ecn as u8));
        let poller = ABOUT_TO_SEND.take();
        socket.try_send(&ours).map_err(|blocked| {
            REFUSED.set(Some((poller, blocked)));
            io::ErrorKind::WouldBlock.into()
        })
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let socket = match &self.0 {
            Inner::Ours(socket) => socket,
            Inner::Quinns(socket) => return socket.poll_recv(cx, buffers, meta),
        };
        let mut slots = Slots::new(buffers, meta);
        ready!(socket.poll_recv(cx, slots.free(), |datagram| {
            let meta = RecvMeta {
                addr: datagram.source,
                dst_ip: Some(datagram.destination.ip()),
                ecn: EcnCodepoint::from_bits(datagram.ecn as u8),
                ..RecvMeta::default()
            };
            slots.push(meta, datagram.payload);
        }))?;
        Poll::Ready(Ok(slots.used()))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Inner::Ours(socket) => Ok(socket.local_addr()),
            Inner::Quinns(Counted { socket, .. }) => socket.local_addr(),
        }
    }

    fn max_transmit_segments(&self) -> usize {
        match &self.0 {
            Inner::Ours(_) => qxdp_udp::Transmit::MAX_SEGMENTS,
            Inner::Quinns(Counted { socket, .. }) => socket.max_transmit_segments(),
        }
    }

    fn max_receive_segments(&self) -> usize {
        match &self.0 {
            Inner::Ours(_) => quinn::udp::BATCH_SIZE,
            Inner::Quinns(Counted { socket, .. }) => socket.max_receive_segments(),
        }
    }

    fn may_fragment(&self) -> bool {
        matches!(&self.0, Inner::Quinns(Counted { socket, .. }) if socket.may_fragment())
    }
}

// quinn does not tell a poller what its connection is sending, yet a full queue must hold back
// only that connection. It does call `poll_writable`, `try_send` and `poll_writable` in a row on
// one thread, so these carry the refusal from the socket to the poller that it concerns.
thread_local! {
    static ABOUT_TO_SEND: Cell<usize> = const { Cell::new(0) };
    static REFUSED: Cell<Option<(usize, Blocked)>> = const { Cell::new(None) };
}

#[derive(Debug)]
struct Poller {
    socket: Arc<quic::Socket>,
    blocked: Option<Blocked>,
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let identity = ptr::from_ref::<Self>(&self).addr();
        if let Some((poller, blocked)) = REFUSED.take()
            && poller == identity
        {
            self.blocked = Some(blocked);
        }
        if let Some(blocked) = self.blocked {
            ready!(self.socket.poll_unblocked(cx, blocked))?;
            self.blocked = None;
        }
        ABOUT_TO_SEND.set(identity);
        Poll::Ready(Ok(()))
    }
}
