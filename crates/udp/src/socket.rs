//! The socket that callers hold.
//!
//! Its calls for sending are in `send`, and those for receiving in `receive`. Each takes the rings
//! through the socket's `membership` of a shard, or the kernel through its `companion`.

mod builder;
pub(crate) mod burst;
mod companion;
pub(crate) mod membership;
mod merge;
mod overload;
mod receive;
mod receive_kernel;
mod recv_meta;
mod remainders;
mod send;
mod sender;
mod sink;
mod spill;
mod state;
mod trains;
pub(crate) mod waiters;

#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd};
#[cfg(windows)]
use std::os::windows::io::{AsSocket, BorrowedSocket};
use std::{fmt, io, net::SocketAddr, sync::Arc};

pub use builder::SocketBuilder;
pub use recv_meta::RecvMeta;
pub use sender::Sender;
use state::SocketState;

/// A UDP socket whose traffic takes AF_XDP where it can, and the kernel where it cannot.
///
/// [`Interface::bind`](crate::Interface::bind) makes one. Any number of tasks may use it at once,
/// and every future is safe to cancel. It needs the tokio runtime that it was bound on to keep
/// running.
///
/// Datagrams keep their order on each of the two paths, but not between them.
pub struct UdpSocket {
    state: Arc<SocketState>,
}

impl UdpSocket {
    /// The address and port that the socket is bound to.
    ///
    /// # Errors
    ///
    /// None. The result has the form of tokio's, so that either socket fits the same code.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.state.claim().local)
    }

    /// Sets the peer for [`send`](Self::send), and receives from no other. Both stay on AF_XDP.
    ///
    /// As on a kernel socket, the local address becomes that of the route. An error that ICMP
    /// reports comes from the next receive.
    ///
    /// # Errors
    ///
    /// Whatever the kernel says, as when there is no route to the peer.
    pub fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.state.connect(peer)
    }

    /// The peer that the socket is connected to.
    ///
    /// # Errors
    ///
    /// `NotConnected` if it has none.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.state.claim().peer.map_or_else(|| self.state.companion.peer_addr(), Ok)
    }

    /// Why this socket's traffic is not on the rings, in either direction. It completes a sentence
    /// that ends in "because", and the wording may change.
    ///
    /// The cause may be the interface, the host's policy, one of the socket's options, or where its
    /// latest datagrams came from or went. Bulk that leaves in trains by choice is not counted.
    pub fn kernel_reason(&self) -> Option<String> {
        self.state.kernel_reason()
    }

    /// Leaves the socket's traffic to the kernel from now on. The socket keeps working.
    ///
    /// Call it before a copy of an adopted socket takes over, which otherwise receives nothing.
    pub fn release(&self) {
        self.state.release();
    }
}

/// The kernel socket, for its options. Datagrams on the rings cannot be read through it.
///
/// An option for sending holds from the next send, and one for receiving within a second.
#[cfg(unix)]
impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.state.watched.lend();
        self.state.watched.socket.as_fd()
    }
}

/// The kernel socket, for its options.
#[cfg(windows)]
impl AsSocket for UdpSocket {
    fn as_socket(&self) -> BorrowedSocket<'_> {
        self.state.watched.socket.as_socket()
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interface = &self.state.member.interface.name;
        write!(f, "UdpSocket({} on {interface:?})", self.state.claim().local)
    }
}
