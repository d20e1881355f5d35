//! Making a socket that can be bound where another process's is.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
};

use rustix::net::{self, AddressFamily, SocketFlags, sockopt};

/// An unbound socket of the type and the families of `old`, which is bound to `address`.
pub(super) fn twin(old: impl AsFd, address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, sockopt::socket_type(&old)?, flags, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, sockopt::ipv6_v6only(&old)?)?;
    }
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(socket)
}

/// Explains why a twin could not be bound.
pub(super) fn cannot_bind(address: SocketAddr, error: io::Error) -> io::Error {
    let problem = format!(
        "cannot bind {address} beside the old process: {error}: give this process the rights that \
         a first one would need, or stop the old one first"
    );
    io::Error::new(error.kind(), problem)
}
