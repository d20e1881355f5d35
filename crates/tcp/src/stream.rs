//! A connection, as its user holds it.

mod user;

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSlice},
    net::{self, Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use qxdp_udp::{Interface, SegmentSocket};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    addresses::{FourTuple, canonical},
    driver::{self, SharedStack},
    options::Options,
    port::Port,
    stack::Token,
};
use user::UserStream;

/// A TCP connection.
///
/// Dropping it closes it as it would a kernel socket: what has been written is still sent, and
/// unread data makes it a reset. But that goes on only while the runtime does, so a program that is
/// about to end first waits until it is [`drained`](Self::drained).
pub struct TcpStream(Inner);

impl TcpStream {
    /// Connects with the default [`Options`], on the current tokio runtime.
    ///
    /// Each call sets up a port, a stack and a raw socket, so it suits a few long connections.
    ///
    /// # Errors
    ///
    /// There is no route to the peer, or the peer refuses or does not answer. Setting up the port can
    /// fail as [`TcpListener::bind`](crate::TcpListener::bind) does.
    ///
    /// # Panics
    ///
    /// If the runtime has no timers.
    pub async fn connect(interface: &Interface, peer: SocketAddr) -> io::Result<Self> {
        Options::new().connect(interface, peer).await
    }

    /// Our address.
    ///
    /// # Errors
    ///
    /// Only the kernel's TCP can fail, if `getsockname` does.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Inner::User(stream) => Ok(stream.tuple.local),
            Inner::Kernel(stream) => stream.local_addr(),
        }
    }

    /// The peer's address.
    ///
    /// # Errors
    ///
    /// Only the kernel's TCP can fail, once the connection has been reset.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Inner::User(stream) => Ok(stream.tuple.peer),
            Inner::Kernel(stream) => stream.peer_addr(),
        }
    }

    /// Sends short segments without waiting for earlier ones to be acknowledged. Off by default.
    ///
    /// # Errors
    ///
    /// Only the kernel's TCP can fail, if `setsockopt` does.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        match &self.0 {
            Inner::User(stream) => stream.set_nodelay(nodelay),
            Inner::Kernel(stream) => stream.set_nodelay(nodelay)?,
        }
        Ok(())
    }

    /// Waits until the peer has acknowledged all that was written, and the FIN after a `shutdown`.
    ///
    /// The kernel's TCP goes on sending without the process, so there this returns at once.
    ///
    /// # Errors
    ///
    /// The connection has been reset or has timed out, or its runtime has shut down.
    pub async fn drained(&mut self) -> io::Result<()> {
        match &self.0 {
            Inner::User(stream) => poll_fn(|cx| stream.poll_drained(cx)).await,
            Inner::Kernel(_) => Ok(()),
        }
    }

    /// Resets the connection, and discards what has not been sent.
    pub fn abort(self) {
        match &self.0 {
            Inner::User(stream) => stream.abort(),
            // Closing a socket whose linger time is zero sends a reset.
            Inner::Kernel(stream) => _ = SockRef::from(stream).set_linger(Some(Duration::ZERO)),
        }
    }

    pub(crate) fn user(stack: SharedStack, token: Token, tuple: FourTuple) -> Self {
        Self(Inner::User(UserStream { stack, token, tuple }))
    }

    pub(crate) fn kernel(stream: tokio::net::TcpStream) -> Self {
        Self(Inner::Kernel(stream))
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.0 {
            Inner::User(stream) => stream.poll_read(cx, buffer),
            Inner::Kernel(stream) => Pin::new(stream).poll_read(cx, buffer),
        }
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match &mut self.0 {
            Inner::User(stream) => stream.poll_write(cx, &[IoSlice::new(bytes)]),
            Inner::Kernel(stream) => Pin::new(stream).poll_write(cx, bytes),
        }
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match &mut self.0 {
            Inner::User(stream) => stream.poll_write(cx, slices),
            Inner::Kernel(stream) => Pin::new(stream).poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.0 {
            Inner::User(stream) => Poll::Ready(stream.shutdown()),
            Inner::Kernel(stream) => Pin::new(stream).poll_shutdown(cx),
        }
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TcpStream({:?} to {:?})", self.local_addr().ok(), self.peer_addr().ok())
    }
}

impl Options {
    /// Like [`TcpStream::connect`], with these buffers.
    ///
    /// # Errors
    ///
    /// A limit is out of range, or as for [`TcpStream::connect`].
    ///
    /// # Panics
    ///
    /// If the runtime has no timers.
    pub async fn connect(self, interface: &Interface, peer: SocketAddr) -> io::Result<TcpStream> {
        self.check()?;
        if !SegmentSocket::is_possible(interface) {
            return tokio::net::TcpStream::connect(peer).await.map(TcpStream::kernel);
        }
        let (source, target) = route_to(canonical(peer))?;
        let port = Port::bind(interface, source, Some(target), 1, self.max_connections(1))?;
        if port.needs_kernels_tcp()? {
            drop(port);
            return tokio::net::TcpStream::connect(peer).await.map(TcpStream::kernel);
        }
        let tuple = FourTuple::new(port.local, target);
        let (stack, token) = driver::start(&port, None, |stack| stack.connect(tuple, port.now()))?;
        let stream = UserStream { stack, token, tuple: tuple.as_reported(peer.is_ipv6()) };
        poll_fn(|cx| stream.poll_connected(cx)).await?;
        Ok(TcpStream(Inner::User(stream)))
    }
}

/// Whose TCP runs a connection.
enum Inner {
    User(UserStream),
    Kernel(tokio::net::TcpStream),
}

/// The source, without a port, and the destination that the kernel would use for `peer`.
///
/// Connecting a UDP socket makes the kernel choose both, and sends nothing.
fn route_to(peer: SocketAddr) -> io::Result<(SocketAddr, SocketAddr)> {
    if peer.port() == 0 {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "port 0 cannot be dialled: name the peer's port",
        ));
    }
    let socket = match peer {
        SocketAddr::V4(_) => net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(peer)?;
    let mut source = socket.local_addr()?;
    source.set_port(0);
    Ok((source, canonical(socket.peer_addr()?)))
}
