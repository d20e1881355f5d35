//! The options of a socket, and binding its companion.

use std::{
    fmt,
    net::{self, SocketAddr},
    sync::{Arc, Mutex},
};

use qxdp_base::lock;
use socket2::{SockRef, Socket};

use super::udp::UdpSocket;
use crate::{
    backend::{self, InterfaceState, Role, SocketState, Steer},
    error::Error,
};

/// Options for a [`UdpSocket`], from [`Interface::socket`](crate::Interface::socket).
///
/// ```no_run
/// # fn run(nic: &qxdp_udp::Interface) -> Result<(), Box<dyn std::error::Error>> {
/// let socket = nic.socket().quic(true).only_v6(false).bind("[::]:4433".parse()?)?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct SocketBuilder {
    interface: Arc<InterfaceState>,
    quic: bool,
    only_v6: Option<bool>,
    worker: Option<usize>,
    shared: bool,
    /// The lock only makes the builder `Sync`.
    steer: Mutex<Option<Box<dyn Steer>>>,
}

impl SocketBuilder {
    /// Suits the socket to a protocol that finds the path's MTU and authenticates its payloads.
    ///
    /// It then never fragments, ignores what ICMP reports, leaves UDP checksums unverified on
    /// AF_XDP, and receives with GRO through the kernel. Off by default.
    pub fn quic(mut self, quic: bool) -> Self {
        self.quic = quic;
        self
    }

    /// Whether an IPv6 socket that is bound here leaves IPv4 alone. The default is the host's
    /// `net.ipv6.bindv6only`.
    pub fn only_v6(mut self, only_v6: bool) -> Self {
        self.only_v6 = Some(only_v6);
        self
    }

    /// Makes it the socket of one of the interface's [workers](crate::Builder::workers).
    ///
    /// In a reuse-port group, it then gets the flows of that worker's queues. If a worker ends,
    /// the others get its flows.
    pub fn worker(mut self, worker: usize) -> Self {
        self.worker = Some(worker);
        self
    }

    /// Says that another process has the same kernel socket, and may outlive this one.
    ///
    /// The kernel socket then keeps its share of a reuse-port group's flows when its worker ends.
    pub fn shared(mut self, shared: bool) -> Self {
        self.shared = shared;
        self
    }

    /// Lets a datagram's payload name the worker that gets it, within a reuse-port group.
    ///
    /// On `None`, or if that worker has no socket, the flow decides. `steer` is cloned for each
    /// worker. It runs for each datagram under the receive lock, so it must be quick and must not
    /// panic. Give every socket of the group the same one.
    pub fn steer(self, steer: impl FnMut(&[u8]) -> Option<usize> + Clone + Send + 'static) -> Self {
        *lock(&self.steer) = Some(Box::new(steer));
        self
    }

    /// Binds a socket, which lives on the current tokio runtime. Port 0 picks a free port.
    pub fn bind(self, address: SocketAddr) -> Result<UdpSocket, Error> {
        let socket = backend::bind(address, self.only_v6);
        self.start(socket.map_err(|error| Error::Bind { address, error })?.into(), false)
    }

    /// Binds one kernel socket for each worker, all on one port, for each to
    /// [`adopt`](Self::adopt). This needs no runtime.
    pub fn bind_group(&self, address: SocketAddr) -> Result<Vec<net::UdpSocket>, Error> {
        let group = backend::bind_group(address, self.only_v6, self.interface.workers());
        Ok(group
            .map_err(|error| Error::Bind { address, error })?
            .into_iter()
            .map(Socket::into)
            .collect())
    }

    /// Binds one more kernel socket to the address and port of `member`, in a group with it.
    pub fn bind_beside(self, member: &net::UdpSocket) -> Result<net::UdpSocket, Error> {
        let address = member
            .local_addr()
            .map_err(|error| Error::System { action: "read a socket's address", error })?;
        let socket = backend::bind_beside(&SockRef::from(member), address);
        socket.map(Socket::into).map_err(|error| Error::Bind { address, error })
    }

    /// Moves a kernel socket's traffic to AF_XDP, as [`Interface::adopt`](crate::Interface::adopt)
    /// does.
    pub fn adopt(self, socket: net::UdpSocket) -> Result<UdpSocket, Error> {
        self.start(socket, true)
    }

    fn start(self, socket: net::UdpSocket, adopted: bool) -> Result<UdpSocket, Error> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        Error::check_worker(self.worker, self.interface.workers())?;
        Error::check_namespace(self.interface.is_in_another_namespace(&socket))?;
        let role = Role {
            quic: self.quic,
            worker: self.worker,
            shared: self.shared,
            adopted,
            steer: lock(&self.steer).take(),
        };
        let state = SocketState::new(self.interface, socket.into(), role, &runtime);
        state
            .map(UdpSocket::new)
            .map_err(|error| Error::System { action: "set up a socket", error })
    }

    pub(crate) fn new(interface: Arc<InterfaceState>) -> Self {
        Self {
            interface,
            quic: false,
            only_v6: None,
            worker: None,
            shared: false,
            steer: Mutex::new(None),
        }
    }
}

impl fmt::Debug for SocketBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SocketBuilder(on {:?})", self.interface.name)
    }
}
