//! The options of a socket, and binding its companion.

use std::{
    fmt, io,
    net::{self, SocketAddr},
    sync::{Arc, Mutex},
};

use qxdp_engine::Steer;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::runtime::Handle;

use super::{UdpSocket, state::SocketState};
use crate::{error::Error, interface::InterfaceState, lock::lock, sys, watched::Role};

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
    role: Role,
    only_v6: Option<bool>,
    before_bind: Option<Box<SocketHook>>,
    /// The lock only makes the builder `Sync`.
    steer: Mutex<Option<Box<dyn Steer>>>,
}

type SocketHook = dyn Fn(&net::UdpSocket) -> io::Result<()> + Send + Sync;

impl SocketBuilder {
    /// Suits the socket to a protocol that finds the path's MTU and authenticates its payloads.
    ///
    /// It then never fragments, ignores what ICMP reports, leaves UDP checksums unverified on
    /// AF_XDP, and receives with GRO through the kernel. Off by default.
    pub fn quic(mut self, quic: bool) -> Self {
        self.role.quic = quic;
        self
    }

    /// Whether an IPv6 socket that is bound here leaves IPv4 alone. The default is the host's
    /// `net.ipv6.bindv6only`.
    pub fn only_v6(mut self, only_v6: bool) -> Self {
        self.only_v6 = Some(only_v6);
        self
    }

    /// Calls `hook` on each kernel socket that is made here, just before it is bound.
    #[doc(hidden)]
    pub fn before_bind(
        mut self,
        hook: impl Fn(&net::UdpSocket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.role.has_hook = true;
        self.before_bind = Some(Box::new(hook));
        self
    }

    /// Says that every worker adopts a copy of the same kernel socket.
    #[doc(hidden)]
    pub fn common_to_workers(mut self, common: bool) -> Self {
        self.role.is_common = common;
        self
    }

    /// Makes it the socket of one of the interface's [workers](crate::Builder::workers).
    ///
    /// In a group from [`bind_group`](Self::bind_group), it then gets the flows of that worker's
    /// queues. In a group that the caller has bound, the kernel picks as it always did. If a worker
    /// ends, the others get its flows.
    pub fn worker(mut self, worker: usize) -> Self {
        self.role.worker = Some(worker);
        self
    }

    /// Says that another process has the same kernel socket, and may outlive this one.
    ///
    /// The kernel socket then keeps its share of a reuse-port group's flows when its worker ends.
    #[doc(hidden)]
    pub fn shared(mut self, shared: bool) -> Self {
        self.role.is_shared = shared;
        self
    }

    /// Lets a datagram's payload name the worker that gets it, within a reuse-port group.
    ///
    /// On `None`, or if that worker has no socket, the flow decides. `steer` is cloned for each
    /// worker. It runs for each datagram under the receive lock, so it must be quick and must not
    /// panic. Give every socket of the group the same one.
    pub fn steer(
        mut self,
        steer: impl FnMut(&[u8]) -> Option<usize> + Clone + Send + 'static,
    ) -> Self {
        self.role.steers = true;
        *lock(&self.steer) = Some(Box::new(steer));
        self
    }

    /// Binds a socket, which lives on the current tokio runtime. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// [`Error::Bind`] if the kernel refuses the address, and as for [`adopt`](Self::adopt).
    pub fn bind(self, address: SocketAddr) -> Result<UdpSocket, Error> {
        let socket = self.bind_alone(address);
        self.start(socket.map_err(|error| Error::Bind { address, error })?)
    }

    /// Binds one kernel socket for each worker, all on one port, for each to
    /// [`adopt`](Self::adopt). This needs no runtime.
    ///
    /// # Errors
    ///
    /// [`Error::Bind`] if the kernel refuses the address.
    pub fn bind_group(&self, address: SocketAddr) -> Result<Vec<net::UdpSocket>, Error> {
        let failed = |error| Error::Bind { address, error };
        // The first is bound without `SO_REUSEPORT`, so that a port in use is noticed.
        let mut group = vec![self.bind_alone(address).map_err(failed)?];
        // If the caller's hook has opened the port to others, the group is not ours alone.
        let is_ours = !sys::is_reusable(&group[0]);
        while group.len() < self.interface.shards.count() {
            group.push(self.bind_in_group(&group[0]).map_err(failed)?);
        }
        if is_ours {
            let record =
                |socket: &Socket| sys::identity_of(socket).zip(socket.recv_buffer_size().ok());
            lock(&self.interface.group_members).extend(group.iter().filter_map(record));
        }
        Ok(group.into_iter().map(Socket::into).collect())
    }

    /// Binds one more kernel socket to the address and port of `member`, in a group with it.
    ///
    /// # Errors
    ///
    /// [`Error::Bind`] if the kernel refuses, as when another user made `member`.
    #[doc(hidden)]
    pub fn bind_beside(self, member: &net::UdpSocket) -> Result<net::UdpSocket, Error> {
        let address = member.local_addr().map_err(Error::system("read a socket's address"))?;
        let socket = self.bind_in_group(&SockRef::from(member));
        socket.map(Socket::into).map_err(|error| Error::Bind { address, error })
    }

    /// Moves a kernel socket's traffic to AF_XDP, as [`Interface::adopt`](crate::Interface::adopt)
    /// does.
    ///
    /// # Errors
    ///
    /// [`Error::NoRuntime`] outside a tokio runtime. [`Error::Invalid`] for a worker that the
    /// interface lacks, or for a socket that is not UDP's or is of another network namespace.
    pub fn adopt(mut self, socket: net::UdpSocket) -> Result<UdpSocket, Error> {
        let socket = Socket::from(socket);
        make_ready(&socket)?;
        let members = &self.interface.group_members;
        self.role.own_buffer_bytes =
            sys::identity_of(&socket).and_then(|id| lock(members).get(&id).copied());
        let is_member = self.role.own_buffer_bytes.is_some();
        let is_dealt = self.role.worker.is_some() || self.role.steers;
        self.role.is_adopted = true;
        self.role.is_foreign = !(self.role.is_shared || is_member && is_dealt);
        self.start(socket)
    }

    pub(crate) fn new(interface: Arc<InterfaceState>) -> Self {
        Self {
            interface,
            role: Role::default(),
            only_v6: None,
            before_bind: None,
            steer: Mutex::new(None),
        }
    }

    fn start(self, socket: Socket) -> Result<UdpSocket, Error> {
        let runtime = Handle::try_current().map_err(|_| Error::NoRuntime)?;
        self.interface.check_socket(&socket, self.role.worker)?;
        let steer = lock(&self.steer).take();
        let state = SocketState::new(self.interface, socket, self.role, steer, &runtime);
        Ok(UdpSocket { state: state.map_err(Error::system("set up a socket"))? })
    }

    fn bind_alone(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = self.new_socket(address, self.only_v6)?;
        socket.bind(&address.into())?;
        Ok(socket)
    }

    fn bind_in_group(&self, member: &Socket) -> io::Result<Socket> {
        let address = member.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let only_v6 = address.is_ipv6() && member.only_v6()?;
        sys::join_group(member, self.new_socket(address, Some(only_v6))?)
    }

    fn new_socket(&self, address: SocketAddr, only_v6: Option<bool>) -> io::Result<Socket> {
        let socket = new_socket(address, only_v6)?.into();
        self.before_bind.as_ref().map_or(Ok(()), |hook| hook(&socket))?;
        Ok(socket.into())
    }
}

impl fmt::Debug for SocketBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SocketBuilder(on {:?})", self.interface.name)
    }
}

/// Refuses a socket that is not UDP's, and gives an unbound one a port, as its first send would.
fn make_ready(socket: &Socket) -> Result<(), Error> {
    let local = socket.local_addr().ok().and_then(|local| local.as_socket());
    let Some(address) = local.filter(|_| sys::is_udp(socket)) else {
        return Err(Error::Invalid("this is not a UDP socket: adopt one that is".into()));
    };
    if address.port() == 0 {
        socket.bind(&address.into()).map_err(|error| Error::Bind { address, error })?;
    }
    Ok(())
}

fn new_socket(address: SocketAddr, only_v6: Option<bool>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if let Some(only_v6) = only_v6.filter(|_| address.is_ipv6()) {
        socket.set_only_v6(only_v6)?;
    }
    sys::enlarge_buffers(&socket);
    Ok(socket)
}
