//! The policy that a socket carries with it.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use qxdp_engine::Claim;
use qxdp_wire::Protocol;

use super::{
    Ruling, Rulings,
    cgroups::{Cgroup, Cgroups},
};
use crate::{
    host::netlink::{Attributes, Netlink, u32_at},
    sys,
};

/// A socket that the caller made. It may come from another cgroup, and the caller may have a copy.
pub(crate) type AdoptedSocket = Arc<dyn AsFd + Send + Sync>;

/// The default has no policy, as under `bypass_host_policy`.
#[derive(Default)]
pub(crate) struct SocketPolicy {
    cgroup: Option<Arc<Cgroup>>,
    adopted: Option<AdoptedSocket>,
    has_filter: bool,
}

impl SocketPolicy {
    /// A socket that is not `adopted` was made by this thread.
    pub(crate) fn read(cgroups: &Cgroups, claim: &Claim, adopted: Option<AdoptedSocket>) -> Self {
        let id = adopted.as_ref().and_then(|socket| cgroup_id(socket.as_fd(), claim).ok()?);
        let mut policy = Self { cgroup: Some(cgroups.get(id)), adopted, has_filter: false };
        policy.look_for_filter();
        policy
    }

    /// Says whether the socket has gained or lost a filter.
    pub(crate) fn look_for_filter(&mut self) -> bool {
        let found = self.adopted.as_ref().is_some_and(|own| sys::has_socket_filter(own.as_fd()));
        std::mem::replace(&mut self.has_filter, found) != found
    }

    /// `some_socket_has_ipsec` says that some socket of the host has an IPsec policy of its own. The
    /// kernel does not say which.
    pub(crate) fn rulings(&self, protocol: Protocol, some_socket_has_ipsec: bool) -> Rulings {
        let mut rulings = self.cgroup.as_ref().map(|own| own.rulings(protocol)).unwrap_or_default();
        if self.has_filter {
            rulings.inbound.tighten(Ruling::kernel("a socket filter"));
        }
        if some_socket_has_ipsec && self.adopted.is_some() {
            rulings
                .tighten(Rulings::both(Ruling::kernel("an IPsec policy that may be the socket's")));
        }
        rulings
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
