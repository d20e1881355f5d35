//! quinn's `AsyncUdpSocket`, on the public calls of `qxdp-udp` alone.

use std::{
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, Transmit},
};
use qxdp_udp::{Ecn, Interface, Sender, UdpSocket};

/// A socket for `quinn::Endpoint::new_with_abstract_socket` and `rebind_abstract`.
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
pub struct XdpSocket {
    socket: UdpSocket,
    max_segments: usize,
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
    /// Call it when an endpoint rebinds to a copy of the adopted socket. quinn keeps its previous
    /// socket until the new one receives, which would otherwise be never.
    pub fn release(&self) {
        self.socket.release();
    }

    /// As with quinn's own client, an IPv6 socket reaches IPv4 too.
    pub(crate) fn bind_client(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(nic.socket().quic(true).only_v6(false).bind(address)?))
    }

    pub(crate) fn new(socket: UdpSocket) -> Self {
        Self { max_segments: socket.max_transmit_segments(), socket }
    }
}

impl AsyncUdpSocket for XdpSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller { sender: self.socket.sender() })
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let mut ours = qxdp_udp::Transmit::new(transmit.destination, transmit.contents);
        ours.source_ip = transmit.src_ip;
        ours.segment_size = transmit.segment_size;
        ours.ecn = Ecn::from_bits(transmit.ecn.map_or(0, |ecn| ecn as u8));
        match self.socket.try_send(&ours) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
            // Any other error would end the connection. It is counted, and QUIC sees a loss.
            _ => Ok(()),
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut ours = [qxdp_udp::RecvMeta::default(); BATCH_SIZE];
        let ours = &mut ours[..meta.len().min(BATCH_SIZE)];
        let filled = ready!(self.socket.poll_recv_merged(cx, buffers, ours))?;
        for (meta, ours) in meta.iter_mut().zip(&ours[..filled]) {
            *meta = RecvMeta {
                addr: ours.source,
                len: ours.len,
                stride: ours.stride,
                ecn: EcnCodepoint::from_bits(ours.ecn as u8),
                dst_ip: Some(ours.destination_ip),
            };
        }
        Poll::Ready(Ok(filled))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.max_segments
    }

    fn max_receive_segments(&self) -> usize {
        qxdp_quic::RECEIVE_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

#[derive(Debug)]
struct Poller {
    sender: Sender,
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.sender.poll_ready(cx)
    }
}
