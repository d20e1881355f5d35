//! The policy that a socket carries with it: its cgroup, and its options for receiving.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use qxdp_engine::Claim;
use qxdp_wire::Protocol;
use socket2::SockRef;

use super::{
    Ruling, Rulings,
    cgroups::{Cgroup, Cgroups},
};
use crate::{
    host::{
        netlink::{Attributes, Netlink, u32_at},
        socket_options::{bound_device, number},
    },
    lock::lock,
    sys,
    watched::Watched,
};

/// The default has no policy.
#[derive(Default)]
pub(crate) struct SocketPolicy {
    cgroup: Option<Arc<Cgroup>>,
    /// `None` for a TCP port.
    pub(crate) watched: Option<Arc<Watched>>,
    pub(crate) options: Findings,
}

/// What a socket's options call for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Findings {
    rulings: Rulings,
    /// The kernel decides which of the port's sockets gets a flow.
    pub(crate) is_picked: bool,
    /// It may decide that for each of a flow's QUIC connections.
    pub(crate) is_picked_by_connection: bool,
    /// As in [`Watched`].
    pub(crate) buffer_bytes: usize,
}

impl SocketPolicy {
    /// A socket that is not adopted was made by this thread.
    pub(crate) fn read(
        cgroups: Option<&Cgroups>,
        claim: &Claim,
        watched: Option<Arc<Watched>>,
    ) -> Self {
        let adopted = watched.as_ref().filter(|watched| watched.role.is_adopted);
        let id = || adopted.and_then(|watched| cgroup_id(watched.socket.as_fd(), claim).ok()?);
        let cgroup = cgroups.map(|cgroups| cgroups.get(id()));
        Self { cgroup, watched, options: Findings::default() }
    }

    /// Reads the socket's options, and says whether they now call for anything else.
    pub(crate) fn read_options(&mut self, claim: &Claim) -> bool {
        let found = self.watched.as_ref().map(|watched| Findings::read(watched, claim));
        let found = found.unwrap_or_default();
        std::mem::replace(&mut self.options, found) != found
    }

    /// `some_socket_has_ipsec` says that some socket of the host has an IPsec policy of its own. The
    /// kernel does not say which.
    pub(crate) fn rulings(&self, protocol: Protocol, some_socket_has_ipsec: bool) -> Rulings {
        let mut rulings = self.cgroup.as_ref().map(|own| own.rulings(protocol)).unwrap_or_default();
        rulings.tighten(self.options.rulings);
        if some_socket_has_ipsec && self.watched.as_deref().is_some_and(Watched::is_reachable) {
            rulings
                .tighten(Rulings::both(Ruling::kernel("an IPsec policy that may be the socket's")));
        }
        rulings
    }
}

impl Findings {
    fn read(watched: &Watched, claim: &Claim) -> Self {
        let mut found = Self { buffer_bytes: watched.read_buffer_size(), ..Self::default() };
        // Even a socket that we made has the host's defaults for some options.
        if let Some(obstacle) = lock(&watched.options).obstacle() {
            found.rulings.outbound = Ruling::kernel(obstacle);
        }
        if !watched.is_reachable() {
            return found;
        }

        let socket = SockRef::from(&*watched.socket);
        let is_set = |level, name| number(&socket, level, name).is_some_and(|value| value != 0);
        let inbound = &mut found.rulings.inbound;
        if sys::has_socket_filter(socket.as_fd()) {
            inbound.tighten(Ruling::kernel("a socket filter"));
        }
        if is_set(libc::IPPROTO_UDP, libc::UDP_ENCAP) {
            inbound.tighten(Ruling::kernel("the socket option UDP_ENCAP"));
        }
        if is_set(libc::IPPROTO_UDP, libc::UDP_NO_CHECK6_RX) {
            inbound.tighten(Ruling::kernel("the socket option UDP_NO_CHECK6_RX"));
        }
        // The shards go by the claim, so only the kernel knows what the socket takes now.
        if bound_device(&socket) != claim.device || watched.socket.peer_addr().ok() != claim.peer {
            inbound.tighten(Ruling::leased("a device or peer that was set through its descriptor"));
        }
        if !watched.is_callers() {
            return found;
        }

        // Another socket, even another process's, can take flows from this one at any time.
        let reuses_port = is_set(libc::SOL_SOCKET, libc::SO_REUSEPORT);
        let reuses_address = is_set(libc::SOL_SOCKET, libc::SO_REUSEADDR);
        if reuses_port {
            inbound.tighten(Ruling::leased("the socket option SO_REUSEPORT"));
        } else if reuses_address {
            inbound.tighten(Ruling::leased("the socket option SO_REUSEADDR"));
        }
        found.is_picked = (reuses_port || reuses_address) && !watched.role.steers;
        found.is_picked_by_connection = found.is_picked && reuses_port && watched.role.quic;
        found
    }
}

/// Asks sock_diag for the cgroup of a UDP socket, among those on its port.
fn cgroup_id(socket: BorrowedFd<'_>, claim: &Claim) -> io::Result<Option<u64>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const INET_DIAG_CGROUP_ID: u16 = 21;
    /// The lengths of `inet_diag_req_v2` and of `inet_diag_msg`, which ends with the inode.
    const REQUEST_LEN: usize = 56;
    const REPLY_LEN: usize = 72;
    const STATES_AT: usize = 4;
    const LOCAL_PORT_AT: usize = 8;

    let mut request = [0; REQUEST_LEN];
    request[0] = if claim.local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
    request[1] = libc::IPPROTO_UDP as u8;
    // The request has a bit for each state that a socket may be in.
    request[STATES_AT..][..4].fill(0xff);
    request[LOCAL_PORT_AT..][..2].copy_from_slice(&claim.port().to_be_bytes());
    let inode = rustix::fs::fstat(socket)?.st_ino as u32;
    let each = |found: &mut Option<u64>, reply: &[u8]| {
        if u32_at(reply, REPLY_LEN - 4) == Some(inode) {
            let id = Attributes::after(REPLY_LEN, reply).bytes(INET_DIAG_CGROUP_ID);
            *found = id.and_then(|id| id.try_into().ok()).map(u64::from_ne_bytes);
        }
    };
    Netlink::open(NETLINK_SOCK_DIAG, &[])?.dump(SOCK_DIAG_BY_FAMILY, &request, each)
}
