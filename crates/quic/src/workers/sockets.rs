//! The kernel sockets of the workers, which are bound here or adopted.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use qxdp_udp::{Interface, SocketBuilder};

use crate::invalid_input;

/// Binds kernel sockets for an interface's workers, with the caller's options.
#[derive(Clone)]
pub(crate) struct Binder {
    pub(crate) nic: Interface,
    pub(crate) before_bind: Option<SocketHook>,
}

/// Sets the caller's options on a socket that has not been bound.
pub(crate) type SocketHook = Arc<dyn Fn(&UdpSocket) -> io::Result<()> + Send + Sync>;

impl Binder {
    /// Binds a socket to `address` for each worker. `all` is every address of the workers.
    pub(crate) fn bind_group(
        &self,
        address: SocketAddr,
        all: &[SocketAddr],
    ) -> io::Result<Vec<UdpSocket>> {
        let mut options = self.options();
        if leaves_ipv4_to_another(address, all) {
            options = options.only_v6(true);
        }
        Ok(options.bind_group(address)?)
    }

    pub(crate) fn options(&self) -> SocketBuilder {
        match self.before_bind.clone() {
            Some(hook) => self.nic.socket().before_bind(move |socket| hook(socket)),
            None => self.nic.socket(),
        }
    }
}

/// Sorts the caller's sockets by address, into groups that have a socket for each worker.
pub(crate) fn adopted_groups(
    sockets: impl IntoIterator<Item = UdpSocket>,
    workers: usize,
) -> io::Result<Vec<(SocketAddr, Vec<UdpSocket>)>> {
    let mut groups: Vec<(SocketAddr, Vec<UdpSocket>)> = Vec::new();
    for socket in sockets {
        let address = socket.local_addr()?;
        if address.port() == 0 {
            return Err(invalid_input("a socket has no port: bind it before adopting it"));
        }
        match groups.iter_mut().find(|(bound, _)| *bound == address) {
            Some((_, group)) => group.push(socket),
            None => groups.push((address, vec![socket])),
        }
    }
    for (address, group) in &mut groups {
        let count = group.len();
        if count != 1 && count != workers {
            return Err(invalid_input(format!(
                "{address} has {count} sockets, and the interface has {workers} workers: give one \
                 socket, or open the interface with `workers({count})`"
            )));
        }
        // Further sockets would lack this one's options and its cgroup, and binding them could
        // need rights that only its maker had. So the workers share it.
        while group.len() < workers {
            group.push(group[0].try_clone()?);
        }
    }
    Ok(groups)
}

/// Gives a worker its socket from `group`, in which all may be copies of one.
pub(crate) fn adopt_member(
    options: SocketBuilder,
    group: &[UdpSocket],
    worker: usize,
) -> io::Result<qxdp_udp::UdpSocket> {
    let is_common = group.len() > 1 && is_same_socket(&group[0], &group[1])?;
    Ok(options.common_to_workers(is_common).adopt(group[worker].try_clone()?)?)
}

/// Whether two descriptors are copies of one socket.
#[cfg(target_os = "linux")]
pub(crate) fn is_same_socket(first: &UdpSocket, second: &UdpSocket) -> io::Result<bool> {
    Ok(rustix::fs::fstat(first)?.st_ino == rustix::fs::fstat(second)?.st_ino)
}

/// Only Linux has reuse-port groups, so elsewhere the sockets of an address are always one.
#[cfg(not(target_os = "linux"))]
fn is_same_socket(_: &UdpSocket, _: &UdpSocket) -> io::Result<bool> {
    Ok(true)
}

/// Whether `address` is `[::]`, and an IPv4 address in `all` has the same port.
pub(crate) fn leaves_ipv4_to_another(address: SocketAddr, all: &[SocketAddr]) -> bool {
    let takes_ipv4 = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
    address.is_ipv6() && address.ip().is_unspecified() && all.iter().any(takes_ipv4)
}
