//! noq's `AsyncUdpSocket` and `UdpSender`, on the public calls of `qxdp-udp` alone.

use std::{
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    num::NonZeroUsize,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use noq::{
    AsyncUdpSocket, UdpSender,
    udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, Transmit},
};
use qxdp_quic::RECEIVE_SEGMENTS;
use qxdp_udp::{Ecn, Interface, Sender, UdpSocket};

/// A socket for `noq::Endpoint::new_with_abstract_socket` and `rebind_abstract`.
///
/// A clone is the same socket. Keep one to [`release`](Self::release) it, and give only one to an
/// endpoint.
///
/// ```no_run
/// # use std::sync::Arc;
/// # fn run(config: noq::EndpointConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = noq_xdp::Interface::open("eth0")?;
/// let socket = noq_xdp::XdpSocket::adopt(&nic, std::net::UdpSocket::bind("[::]:4433")?)?;
/// let runtime = Arc::new(noq::TokioRuntime);
/// let endpoint = noq::Endpoint::new_with_abstract_socket(config, None, Box::new(socket), runtime)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct XdpSocket {
    socket: Arc<UdpSocket>,
    max_segments: NonZeroUsize,
}

impl XdpSocket {
    /// Binds a socket, which lives on the current tokio runtime.
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(nic.socket().quic(true).bind(address)?))
    }

    /// Takes over a bound kernel socket, such as one from systemd, and honours its options.
    pub fn adopt(nic: &Interface, socket: net::UdpSocket) -> io::Result<Self> {
        Ok(Self::new(nic.socket().quic(true).adopt(socket)?))
    }

    /// Leaves the socket's traffic to the kernel from now on.
    ///
    /// Call it when an endpoint rebinds to a copy of the adopted socket. noq keeps its previous
    /// socket until the new one receives, which would otherwise be never.
    pub fn release(&self) {
        self.socket.release();
    }

    pub(crate) fn new(socket: UdpSocket) -> Self {
        Self {
            max_segments: at_least_one(socket.max_transmit_segments()),
            socket: Arc::new(socket),
        }
    }
}

impl AsyncUdpSocket for XdpSocket {
    fn create_sender(&self) -> Pin<Box<dyn UdpSender>> {
        Box::pin(XdpSender { sender: self.socket.sender(), owner: self.clone() })
    }

    fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut ours = [qxdp_udp::RecvMeta::default(); BATCH_SIZE];
        let ours = &mut ours[..meta.len().min(BATCH_SIZE)];
        let filled = ready!(self.socket.poll_recv_merged(cx, buffers, ours))?;
        for (meta, ours) in meta.iter_mut().zip(&ours[..filled]) {
            *meta = RecvMeta::default();
            meta.addr = ours.source;
            meta.len = ours.len;
            meta.stride = ours.stride;
            meta.ecn = EcnCodepoint::from_bits(ours.ecn as u8);
            meta.dst_ip = Some(ours.destination_ip);
        }
        Poll::Ready(Ok(filled))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_receive_segments(&self) -> NonZeroUsize {
        at_least_one(RECEIVE_SEGMENTS)
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

#[derive(Debug)]
struct XdpSender {
    sender: Sender,
    owner: XdpSocket,
}

impl UdpSender for XdpSender {
    /// Never fails, since that would end the connection. The drop is counted, and QUIC sees a loss.
    fn poll_send(
        mut self: Pin<&mut Self>,
        transmit: &Transmit<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let mut ours = qxdp_udp::Transmit::new(transmit.destination, transmit.contents);
        ours.source_ip = transmit.src_ip;
        ours.segment_size = transmit.segment_size;
        ours.ecn = Ecn::from_bits(transmit.ecn.map_or(0, |ecn| ecn as u8));
        // noq polls a stateless reply once, with a waker that names no task, and then forgets it.
        // Waiting would take a turn for nobody, and the loss would go uncounted.
        if cx.waker().data().is_null() {
            _ = self.owner.socket.try_send(&ours);
            return Poll::Ready(Ok(()));
        }
        self.sender.poll_send(cx, &ours).map(|_| Ok(()))
    }

    fn max_transmit_segments(&self) -> NonZeroUsize {
        self.owner.max_segments
    }
}

fn at_least_one(count: usize) -> NonZeroUsize {
    NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN)
}
