//! Binding, and what a socket and its senders share.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use quinn_udp::UdpSocketState;
use qxdp_base::lock;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{net::UdpSocket, runtime::Handle};

use super::{
    group::{Group, Inbox, Steer},
    state::InterfaceState,
};

/// The most that macOS grants by default. Linux caps it at `rmem_max` and `wmem_max`.
const BUFFER: usize = 6 << 20;

/// What a socket is for.
pub(crate) struct Role {
    pub(crate) quic: bool,
    pub(crate) worker: Option<usize>,
    #[allow(dead_code, reason = "no socket leaves a reuse-port group here")]
    pub(crate) shared: bool,
    #[expect(dead_code, reason = "the kernel applies the policy of its own sockets")]
    pub(crate) adopted: bool,
    pub(crate) steer: Option<Box<dyn Steer>>,
}

pub(crate) struct SocketState {
    pub(crate) interface: Arc<InterfaceState>,
    pub(super) io: UdpSocket,
    pub(super) udp: UdpSocketState,
    pub(super) quic: bool,
    pub(super) inbox: Arc<Inbox>,
    pub(super) group: Option<Arc<Mutex<Group>>>,
    /// For a message that cannot go straight to the caller's buffers. Its lock keeps reads in order.
    pub(super) spare: Mutex<Vec<u8>>,
    /// The local address, and the peer if it is connected.
    pub(super) addresses: Mutex<(SocketAddr, Option<SocketAddr>)>,
}

impl SocketState {
    pub(crate) fn new(
        interface: Arc<InterfaceState>,
        socket: Socket,
        role: Role,
        runtime: &Handle,
    ) -> io::Result<Arc<Self>> {
        let (udp, _entered) = (UdpSocketState::new((&socket).into())?, runtime.enter());
        let (io, inbox) = (UdpSocket::from_std(socket.into())?, Arc::default());
        let local = io.local_addr()?;
        let worker = role.worker.filter(|_| interface.workers() > 1);
        Ok(Arc::new(Self {
            group: worker.map(|worker| interface.groups.join(local, worker, &inbox, role.steer)),
            addresses: Mutex::new((local, io.peer_addr().ok())),
            quic: role.quic,
            spare: Mutex::default(),
            interface,
            io,
            udp,
            inbox,
        }))
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        lock(&self.addresses).0
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.io.peer_addr()
    }

    pub(crate) fn default_destination(&self) -> io::Result<SocketAddr> {
        lock(&self.addresses).1.map_or_else(|| self.peer_addr(), Ok)
    }

    pub(crate) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        SockRef::from(&self.io).connect(&peer.into())?;
        *lock(&self.addresses) = (self.io.local_addr()?, Some(self.io.peer_addr()?));
        Ok(())
    }

    pub(crate) fn may_fragment(&self) -> bool {
        self.udp.may_fragment()
    }

    /// Its traffic is the kernel's already.
    pub(crate) fn release(&self) {}
}

impl Drop for SocketState {
    fn drop(&mut self) {
        self.group.iter().for_each(|group| lock(group).leave(&self.inbox));
        self.interface.count().rx_dropped_no_socket += self.inbox.len() as u64;
    }
}

pub(crate) fn bind(address: SocketAddr, only_v6: Option<bool>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if let Some(only_v6) = only_v6.filter(|_| address.is_ipv6()) {
        socket.set_only_v6(only_v6)?;
    }
    _ = socket.set_recv_buffer_size(BUFFER);
    _ = socket.set_send_buffer_size(BUFFER);
    socket.bind(&address.into())?;
    Ok(socket)
}

/// All are one kernel socket.
pub(crate) fn bind_group(
    address: SocketAddr,
    only_v6: Option<bool>,
    count: usize,
) -> io::Result<Vec<Socket>> {
    let socket = bind(address, only_v6)?;
    (0..count).map(|_| socket.try_clone()).collect()
}

pub(crate) fn bind_beside(member: &Socket, _: SocketAddr) -> io::Result<Socket> {
    member.try_clone()
}
