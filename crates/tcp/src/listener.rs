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

enum Listening {
    User(SharedStack),
    Kernel(tokio::net::TcpListener, Interface),
}

impl TcpListener {
    /// Listens with the default [`Options`], on the current tokio runtime.
    ///
    /// Port 0 picks a free port. `[::]` takes IPv4 too unless `net.ipv6.bindv6only` is set.
    pub fn bind(interface: &Interface, address: SocketAddr) -> io::Result<Self> {
        Options::new().bind(interface, address)
    }

    /// Waits for a connection, and returns it with the peer's address. It is safe to cancel.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    /// Like [`accept`](Self::accept).
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        let stack = match &self.inner {
            Listening::User(stack) => stack,
            Listening::Kernel(listener, interface) => loop {
                let (stream, peer) = ready!(listener.poll_accept(cx))?;
                if interface.admits(peer.ip()) {
                    return Poll::Ready(Ok((TcpStream::kernel(stream), peer)));
                }
            },
        };
        let budget = ready!(coop::poll_proceed(cx));
        let accepted = lock(stack).accept(cx.waker()).map_err(|kind| {
            io::Error::new(kind, "the tokio runtime that this listener was bound on has shut down")
        })?;
        let Some((token, ends)) = accepted else {
            return Poll::Pending;
        };
        budget.made_progress();
        let ends = ends.present(self.local.is_ipv6());
        Poll::Ready(Ok((TcpStream::user(stack.clone(), token, ends), ends.peer)))
    }

    /// The address that it is bound to.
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
///     let (group, runtime) = (group.clone(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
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

#[derive(Clone)]
enum Bound {
    User(Arc<Port>),
    Kernel(Arc<net::TcpListener>, Interface),
}

impl ListenerGroup {
    /// Starts a worker's listener on the current tokio runtime. This needs no capability.
    pub fn listen(&self, worker: usize) -> io::Result<TcpListener> {
        self.start(Some(worker))
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn start(&self, worker: Option<usize>) -> io::Result<TcpListener> {
        tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let inner = match &self.inner {
            Bound::User(port) => {
                Listening::User(driver::start(port, worker, |stack| stack.listen())?.0)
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
    pub fn bind(self, interface: &Interface, address: SocketAddr) -> io::Result<TcpListener> {
        self.bind_for(interface, address, 1)?.start(None)
    }

    /// Binds a port for all workers. This needs no runtime.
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
