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
mod send;
mod sender;
mod sink;
mod state;
mod trains;
pub(crate) mod waiters;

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

    /// Leaves the socket's traffic to the kernel from now on. The socket keeps working.
    ///
    /// Call it before a copy of an adopted socket takes over, which otherwise receives nothing.
    pub fn release(&self) {
        self.state.release();
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interface = &self.state.member.interface.name;
        write!(f, "UdpSocket({} on {interface:?})", self.state.claim().local)
    }
}
