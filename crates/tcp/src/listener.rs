//! Listening, on one runtime or on each worker's.

use std::{
    fmt,
    future::poll_fn,
    io,
    net::{self, SocketAddr},
    sync::Arc,
    task::{Context, Poll, ready},
};

use qxdp_udp::internal::lock;
use qxdp_udp::{Error, Interface, SegmentSocket};
use socket2::{Domain, Socket, Type};
use tokio::task::coop;

use crate::{
    driver::{self, SharedStack},
    options::Options,
    port::{self, Port},
    stats::Stats,
    stream::TcpStream,
};

/// Accepts TCP connections on an [`Interface`].
///
/// Dropping it refuses new connections. The port is free again once the others have closed.
pub struct TcpListener {
    local: SocketAddr,
    inner: Listening,
}

impl TcpListener {
    /// Listens with the default [`Options`], on the current tokio runtime.
    ///
    /// Port 0 picks a free port. `[::]` takes IPv4 too unless `net.ipv6.bindv6only` is set.
    ///
    /// # Errors
    ///
    /// The port is taken or needs a privilege, the address is not this host's, the thread lacks
    /// `CAP_NET_RAW` or is in another network namespace than the interface, or there is no runtime.
    ///
    /// # Panics
    ///
    /// If the runtime has no timers.
    pub fn bind(interface: &Interface, address: SocketAddr) -> io::Result<Self> {
        Options::new().bind(interface, address)
    }

    /// Waits for a connection, and returns it with the peer's address. It is safe to cancel.
    ///
    /// # Errors
    ///
    /// The runtime that the listener was bound on has shut down. The kernel's TCP can also run out of
    /// descriptors.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    /// Polls for a connection. Several tasks may wait at once, except on the kernel's TCP.
    ///
    /// # Errors
    ///
    /// As for [`accept`](Self::accept).
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        let stack = match &self.inner {
            Listening::User(stack) => stack,
            Listening::Kernel(listener, interface) => loop {
                let (stream, peer) = ready!(listener.poll_accept(cx))?;
                // No XDP program has filtered this peer, so a denied one is dropped here.
                if interface.admits(peer.ip()) {
                    return Poll::Ready(Ok((TcpStream::kernel(stream), peer)));
                }
            },
        };
        // Tokio's budget makes a task yield even though its listener always has a connection ready.
        let budget = ready!(coop::poll_proceed(cx));
        let accepted = lock(stack).accept(cx.waker()).map_err(|kind| {
            io::Error::new(kind, "the tokio runtime that this listener was bound on has shut down")
        })?;
        let Some((token, tuple)) = accepted else {
            return Poll::Pending;
        };
        budget.made_progress();
        let tuple = tuple.as_reported(self.local.is_ipv6());
        Poll::Ready(Ok((TcpStream::user(stack.clone(), token, tuple), tuple.peer)))
    }

    /// The address that the listener is bound to.
    ///
    /// # Errors
    ///
    /// This never fails. It returns a `Result` as tokio's listener does.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local)
    }

    /// The counters of this listener and its connections. `None` on the kernel's TCP.
    pub fn stats(&self) -> Option<Stats> {
        match &self.inner {
            Listening::User(stack) => Some(lock(stack).stats),
            Listening::Kernel(..) => None,
        }
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        if let Listening::User(stack) = &self.inner {
            lock(stack).stop_listening();
        }
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TcpListener({})", self.local)
    }
}

/// A port with one stack for each of an interface's [workers](qxdp_udp::Builder::workers).
///
/// Each worker accepts the connections of its own queues. Clones are the same group.
///
/// ```no_run
/// # fn run(nic: &qxdp_tcp::Interface) -> Result<(), Box<dyn std::error::Error>> {
/// let group = qxdp_tcp::Options::new().bind_group(nic, "[::]:8080".parse()?)?;
/// for worker in 0..nic.workers() {
///     let group = group.clone();
///     let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
///     std::thread::spawn(move || {
///         runtime.block_on(async {
///             let (stream, peer) = group.listen(worker)?.accept().await?;
///             std::io::Result::Ok(())
///         })
///     });
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ListenerGroup {
    local: SocketAddr,
    inner: Bound,
}

impl ListenerGroup {
    /// Starts a worker's listener on the current tokio runtime. This needs no capability.
    ///
    /// # Errors
    ///
    /// The interface has no such worker, the worker has a listener already, or there is no runtime.
    ///
    /// # Panics
    ///
    /// If the runtime has no timers.
    pub fn listen(&self, worker: usize) -> io::Result<TcpListener> {
        self.start(Some(worker))
    }

    /// The address that the group is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// With no `worker`, the one listener takes the connections of every queue.
    fn start(&self, worker: Option<usize>) -> io::Result<TcpListener> {
        tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let inner = match &self.inner {
            Bound::User(port) => {
                let (stack, ()) = driver::start(port, worker, |stack| {
                    stack.listen();
                    Ok(())
                })?;
                Listening::User(stack)
            }
            Bound::Kernel(listener, interface) => Listening::Kernel(
                tokio::net::TcpListener::from_std(listener.try_clone()?)?,
                interface.clone(),
            ),
        };
        Ok(TcpListener { local: self.local, inner })
    }
}

impl fmt::Debug for ListenerGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ListenerGroup({})", self.local)
    }
}

impl Options {
    /// Like [`TcpListener::bind`], with these limits.
    ///
    /// # Errors
    ///
    /// A limit is out of range, or as for [`TcpListener::bind`].
    ///
    /// # Panics
    ///
    /// If the runtime has no timers.
    pub fn bind(self, interface: &Interface, address: SocketAddr) -> io::Result<TcpListener> {
        self.bind_for(interface, address, 1)?.start(None)
    }

    /// Binds a port for all workers. This needs no runtime.
    ///
    /// # Errors
    ///
    /// A limit is out of range, or the port cannot be bound, as for [`TcpListener::bind`].
    pub fn bind_group(
        self,
        interface: &Interface,
        address: SocketAddr,
    ) -> io::Result<ListenerGroup> {
        self.bind_for(interface, address, interface.workers())
    }

    fn bind_for(
        self,
        interface: &Interface,
        mut address: SocketAddr,
        workers: usize,
    ) -> io::Result<ListenerGroup> {
        self.check()?;
        if SegmentSocket::is_possible(interface) {
            let port = Port::bind(interface, address, None, workers, self)?;
            if !port.needs_kernels_tcp()? {
                return Ok(ListenerGroup { local: port.local, inner: Bound::User(port) });
            }
            // The policy was read for this port, so the kernel's listener must not pick another.
            address.set_port(port.local.port());
        }
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into()).map_err(|error| port::explain(address, &error))?;
        socket.listen(self.max_connections.try_into().unwrap_or(i32::MAX))?;
        let listener = net::TcpListener::from(socket);
        let local = listener.local_addr()?;
        Ok(ListenerGroup { local, inner: Bound::Kernel(Arc::new(listener), interface.clone()) })
    }
}

/// Whose TCP serves a listener.
enum Listening {
    User(SharedStack),
    /// The interface is kept for its filter.
    Kernel(tokio::net::TcpListener, Interface),
}

/// Whose TCP serves a group.
#[derive(Clone)]
enum Bound {
    User(Arc<Port>),
    /// All workers accept from this one socket.
    Kernel(Arc<net::TcpListener>, Interface),
}
