//! noq's `AsyncUdpSocket` and `UdpSender`.

#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd};
#[cfg(windows)]
use std::os::windows::io::{AsSocket, BorrowedSocket};
use std::{
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    num::NonZeroUsize,
    pin::Pin,
    task::{Context, Poll},
};

use noq::{
    AsyncUdpSocket, UdpSender,
    udp::{RecvMeta, Transmit},
};
use qxdp_quic::{QuicSocket, recv_meta_into, transmit_from};
use qxdp_udp::Interface;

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
    /// Call it when an endpoint rebinds to a copy of the adopted socket. noq keeps its previous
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
    fn create_sender(&self) -> Pin<Box<dyn UdpSender>> {
        Box::pin(XdpSender(self.0.clone()))
    }

    fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(cx, buffers, meta, recv_meta_into!(noq::udp))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_receive_segments(&self) -> NonZeroUsize {
        QuicSocket::RECEIVE_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}

#[derive(Debug)]
struct XdpSender(QuicSocket);

impl UdpSender for XdpSender {
    fn poll_send(
        mut self: Pin<&mut Self>,
        transmit: &Transmit<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.0.poll_send(cx, &transmit_from!(transmit))
    }

    fn max_transmit_segments(&self) -> NonZeroUsize {
        self.0.max_transmit_segments()
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use noq::{
        ClientConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime,
        rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer},
    };
    use qxdp_udp::XdpMode;
    use tokio::{sync::mpsc, time::timeout};

    use super::*;

    /// Receives through our socket. In place of sending, it reports what each waker looks like.
    #[derive(Clone, Debug)]
    struct Spy {
        socket: XdpSocket,
        reports: mpsc::UnboundedSender<bool>,
    }

    impl AsyncUdpSocket for Spy {
        fn create_sender(&self) -> Pin<Box<dyn UdpSender>> {
            Box::pin(self.clone())
        }

        fn poll_recv(
            &mut self,
            cx: &mut Context<'_>,
            buffers: &mut [IoSliceMut<'_>],
            meta: &mut [RecvMeta],
        ) -> Poll<io::Result<usize>> {
            self.socket.poll_recv(cx, buffers, meta)
        }

        fn local_addr(&self) -> io::Result<SocketAddr> {
            self.socket.local_addr()
        }
    }

    impl UdpSender for Spy {
        fn poll_send(
            self: Pin<&mut Self>,
            _: &Transmit<'_>,
            cx: &mut Context<'_>,
        ) -> Poll<io::Result<()>> {
            // This is how `QuicSocket::poll_send` recognises a stateless reply.
            _ = self.reports.send(cx.waker().data().is_null());
            Poll::Ready(Ok(()))
        }
    }

    #[tokio::test]
    async fn noq_sends_a_stateless_reply_without_a_task_and_a_handshake_with_one() {
        let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let certificate = identity.cert.der().clone();
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let config = ServerConfig::with_single_cert(vec![certificate.clone()], key.into()).unwrap();
        let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
        let socket = XdpSocket::bind(&nic, "127.0.0.1:0".parse().unwrap()).unwrap();
        let address = socket.local_addr().unwrap();
        let (reports, mut reported) = mpsc::unbounded_channel();
        let endpoint = Endpoint::new_with_abstract_socket(
            EndpointConfig::default(),
            Some(config),
            Box::new(Spy { socket, reports }),
            Arc::new(TokioRuntime),
        )
        .unwrap();
        let mut next_report =
            async || timeout(Duration::from_secs(30), reported.recv()).await.unwrap().unwrap();

        // An Initial of a version that nobody has draws a Version Negotiation.
        let mut packet = [0; 1200];
        packet[..6].copy_from_slice(&[0xc0, 0x1a, 0x2a, 0x3a, 0x4a, 8]);
        let peer = net::UdpSocket::bind("127.0.0.1:0").unwrap();
        peer.send_to(&packet, address).unwrap();
        assert!(next_report().await, "a stateless reply would wait for a turn");

        let mut roots = RootCertStore::empty();
        roots.add(certificate).unwrap();
        let config = ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
        let _connecting = endpoint.connect_with(config, peer.local_addr().unwrap(), "localhost");
        assert!(!next_report().await, "a connection would get no back-pressure");
    }
}
