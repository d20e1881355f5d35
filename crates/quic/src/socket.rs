//! An endpoint's socket, in terms that suit every QUIC library.

use std::{
    io::{self, IoSliceMut},
    net::{self, SocketAddr},
    num::NonZeroUsize,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker, ready},
};

use qxdp_udp::{Interface, RecvMeta, Sender, Transmit, UdpSocket};

use crate::{ecn, handover::Sorter};

/// The most buffers that one receive fills. quinn and noq offer no more.
const MAX_RECEIVE_BUFFERS: usize = 32;

/// The socket of one endpoint.
///
/// A clone is the same socket, with a turn of its own when the socket pushes back. So give the
/// library a new clone whenever it asks for a sender or a poller.
///
/// No send fails, since an error would end the connection. A datagram that cannot be sent is
/// counted in the interface's statistics, and QUIC sees a loss.
///
/// A connection that has had to repeat its Initial packet is sent without ECN marks from then on,
/// since its path may drop them.
#[derive(Debug)]
pub struct QuicSocket {
    pub(crate) state: Arc<SocketState>,
    /// Made on first use, since a connection can begin before its process has taken over.
    sender: Option<Sender>,
}

impl QuicSocket {
    /// The datagrams that each of a library's receive buffers must hold, which is all that GRO merges.
    pub const RECEIVE_SEGMENTS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

    /// Binds a socket, which lives on the current tokio runtime.
    ///
    /// # Errors
    ///
    /// Fails outside a tokio runtime, or if the address cannot be bound.
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(nic.socket().quic(true).bind(address)?))
    }

    /// Like [`bind`](Self::bind), but an IPv6 socket takes IPv4 even under `net.ipv6.bindv6only`.
    ///
    /// # Errors
    ///
    /// Fails as `bind` does.
    pub fn bind_dual_stack(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(nic.socket().quic(true).only_v6(false).bind(address)?))
    }

    /// Takes over a bound kernel socket.
    ///
    /// # Errors
    ///
    /// Fails outside a tokio runtime, or if the socket is in another network namespace than `nic`.
    pub fn adopt(nic: &Interface, socket: net::UdpSocket) -> io::Result<Self> {
        Ok(Self::new(nic.socket().quic(true).adopt(socket)?))
    }

    /// The socket beneath, for its options and its [`kernel_reason`](UdpSocket::kernel_reason).
    ///
    /// It is `None` only for the socket of a handover, until its process has taken over.
    #[inline]
    pub fn udp(&self) -> Option<&UdpSocket> {
        self.state.bound.get().map(|bound| &bound.udp)
    }

    /// Leaves the socket's traffic to the kernel from now on.
    pub fn release(&self) {
        if let Some(udp) = self.udp() {
            udp.release();
        }
    }

    /// Sends all of a transmit, or none of it and waits. The result is never an error.
    ///
    /// Under a no-op waker, with which noq polls a stateless reply once, it does not wait. A reply
    /// that finds no room is then dropped and counted.
    #[inline]
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        transmit: &Transmit<'_>,
    ) -> Poll<io::Result<()>> {
        // Waiting would take a turn for nobody, and the loss would go uncounted.
        if wakes_no_task(cx.waker()) {
            _ = self.try_send(transmit);
        } else if let Some(sender) = self.sender() {
            let unmarked = ecn::without_doubtful_mark(transmit);
            _ = ready!(sender.poll_send(cx, unmarked.as_ref().unwrap_or(transmit)));
        }
        Poll::Ready(Ok(()))
    }

    /// Sends a transmit without waiting.
    ///
    /// # Errors
    ///
    /// Fails only with `WouldBlock`. The same task then calls [`poll_writable`](Self::poll_writable).
    #[inline]
    pub fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let unmarked = ecn::without_doubtful_mark(transmit);
        let transmit = unmarked.as_ref().unwrap_or(transmit);
        match self.udp().map(|udp| udp.try_send(transmit)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits until the transmit that [`try_send`](Self::try_send) last refused to this task is
    /// worth trying again. Without one, it is ready at once.
    ///
    /// # Errors
    ///
    /// Fails if it must wait, and the socket's runtime has shut down.
    #[inline]
    pub fn poll_writable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.sender().map_or(Poll::Ready(Ok(())), |sender| sender.poll_ready(cx))
    }

    /// Fills some buffers, describes each in `meta` by way of `convert`, and returns how many.
    ///
    /// [`recv_meta_into!`](crate::recv_meta_into) makes `convert`.
    ///
    /// A buffer may be left empty, if all its datagrams were for another process.
    #[inline]
    pub fn poll_recv<M>(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [M],
        convert: impl Fn(&RecvMeta) -> M,
    ) -> Poll<io::Result<usize>> {
        let mut received = [RecvMeta::default(); MAX_RECEIVE_BUFFERS];
        let received = &mut received[..meta.len().min(MAX_RECEIVE_BUFFERS)];
        let filled = ready!(match (&self.state.sorter, self.udp()) {
            (Some(sorter), udp) => sorter.poll_recv(udp, cx, buffers, received),
            (None, Some(udp)) => udp.poll_recv_merged(cx, buffers, received),
            (None, None) => Poll::Pending,
        })?;
        for (meta, received) in meta.iter_mut().zip(&received[..filled]) {
            *meta = convert(received);
        }
        Poll::Ready(Ok(filled))
    }

    /// The address and port that the socket is bound to.
    ///
    /// # Errors
    ///
    /// Fails if the kernel cannot name the socket's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.state.sorter {
            Some(sorter) => Ok(sorter.local_addr()),
            None => self.udp().ok_or(io::ErrorKind::NotConnected)?.local_addr(),
        }
    }

    /// The most datagrams in one transmit.
    #[inline]
    pub fn max_transmit_segments(&self) -> NonZeroUsize {
        self.state.bound.get().map_or(NonZeroUsize::MIN, |bound| bound.max_transmit_segments)
    }

    /// Whether a datagram may be fragmented on its way, which rules out MTU discovery.
    pub fn may_fragment(&self) -> bool {
        self.udp().is_some_and(UdpSocket::may_fragment)
    }

    pub(crate) fn new(udp: UdpSocket) -> Self {
        let state = SocketState { bound: OnceLock::new(), sorter: None };
        state.set_udp(udp);
        Self { state: Arc::new(state), sender: None }
    }

    /// A socket on a port that processes share. It gets its UDP socket as this process takes over.
    pub(crate) fn pending(sorter: Sorter) -> Self {
        let state = SocketState { bound: OnceLock::new(), sorter: Some(sorter) };
        Self { state: Arc::new(state), sender: None }
    }

    #[inline]
    fn sender(&mut self) -> Option<&mut Sender> {
        if self.sender.is_none() {
            self.sender = self.udp().map(UdpSocket::sender);
        }
        self.sender.as_mut()
    }
}

impl Clone for QuicSocket {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), sender: None }
    }
}

/// Whether `waker` is the no-op one with which noq sends a stateless reply.
///
/// noq's trait has no other way to tell such a reply from a connection's transmit, and noq does not
/// promise this one. A test of `noq-xdp` fails if a release of noq changes it.
fn wakes_no_task(waker: &Waker) -> bool {
    waker.data().is_null()
}

#[derive(Debug)]
pub(crate) struct SocketState {
    /// Empty only in a handover, until the process takes over. What is sent before then is lost.
    bound: OnceLock<Bound>,
    /// Present if other processes share the port.
    sorter: Option<Sorter>,
}

impl SocketState {
    pub(crate) fn set_udp(&self, udp: UdpSocket) {
        let segments = NonZeroUsize::new(udp.max_transmit_segments()).unwrap_or(NonZeroUsize::MIN);
        _ = self.bound.set(Bound { udp, max_transmit_segments: segments });
    }
}

#[derive(Debug)]
struct Bound {
    udp: UdpSocket,
    max_transmit_segments: NonZeroUsize,
}
