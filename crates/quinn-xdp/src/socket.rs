//! quinn's `AsyncUdpSocket`.

#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd};
#[cfg(windows)]
use std::os::windows::io::{AsSocket, BorrowedSocket};
use std::{
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use qxdp_quic::{QuicSocket, recv_meta_into, transmit_from};
use qxdp_udp::Interface;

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
pub struct XdpSocket(pub(crate) QuicSocket);

impl XdpSocket {
    /// Binds a socket, which lives on the current tokio runtime.
    ///
    /// # Errors
    ///
    /// Fails outside a tokio runtime, or if the address cannot be bound. The error holds an
    /// [`Error`](crate::Error).
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        QuicSocket::bind(nic, address).map(Self)
    }

    /// Takes over a bound kernel socket, such as one from systemd, and honours its options.
    ///
    /// # Errors
    ///
    /// Fails outside a tokio runtime, or if the socket is in another network namespace than `nic`.
    /// The error holds an [`Error`](crate::Error).
    pub fn adopt(nic: &Interface, socket: net::UdpSocket) -> io::Result<Self> {
        QuicSocket::adopt(nic, socket).map(Self)
    }

    /// Why this socket's traffic is not on the rings, if it is not. It completes a sentence that
    /// ends in "because". [`Interface::kernel_reason_for`] says the same for an endpoint's port.
    pub fn kernel_reason(&self) -> Option<String> {
        self.udp().kernel_reason()
    }

    /// Leaves the socket's traffic to the kernel from now on.
    ///
    /// Call it when an endpoint rebinds to a copy of the adopted socket. quinn keeps its previous
    /// socket until the new one receives, which would otherwise be never.
    pub fn release(&self) {
        self.0.release();
    }

    fn udp(&self) -> &qxdp_udp::UdpSocket {
        self.0.udp().expect("a handover gives its sockets only to endpoints")
    }
}

/// The kernel socket, for its options.
#[cfg(unix)]
impl AsFd for XdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp().as_fd()
    }
}

/// The kernel socket, for its options.
#[cfg(windows)]
impl AsSocket for XdpSocket {
    fn as_socket(&self) -> BorrowedSocket<'_> {
        self.udp().as_socket()
    }
}

impl AsyncUdpSocket for XdpSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller(self.0.clone()))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.0.try_send(&transmit_from!(transmit))
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(cx, buffers, meta, recv_meta_into!(quinn::udp))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.max_transmit_segments().get()
    }

    fn max_receive_segments(&self) -> usize {
        QuicSocket::RECEIVE_SEGMENTS.get()
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}

#[derive(Debug)]
struct Poller(QuicSocket);

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_writable(cx)
    }
}
