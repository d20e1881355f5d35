//! Binding kernel sockets, alone and in reuse-port groups.

use std::{io, net::SocketAddr};

use qxdp_device::set_option;
use socket2::{Domain, Socket, Type};

/// Whole transfers can come this way. Without `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap it.
const BUFFER: i32 = 8 << 20;

pub(crate) fn bind(address: SocketAddr, only_v6: Option<bool>) -> io::Result<Socket> {
    bind_one(address, only_v6, false)
}

pub(crate) fn bind_group(
    address: SocketAddr,
    only_v6: Option<bool>,
    count: usize,
) -> io::Result<Vec<Socket>> {
    // The first is bound alone, so that a port in use is noticed.
    let first = bind(address, only_v6)?;
    first.set_reuse_port(count > 1)?;
    let local = first.local_addr()?.as_socket().unwrap_or(address);
    [Ok(first)].into_iter().chain((1..count).map(|_| bind_one(local, only_v6, true))).collect()
}

/// `address` is that of `member`.
pub(crate) fn bind_beside(member: &Socket, address: SocketAddr) -> io::Result<Socket> {
    member.set_reuse_port(true)?;
    bind_one(address, Some(address.is_ipv6() && member.only_v6()?), true)
}

fn bind_one(address: SocketAddr, only_v6: Option<bool>, reuse_port: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_reuse_port(reuse_port)?;
    if let Some(only_v6) = only_v6.filter(|_| address.is_ipv6()) {
        socket.set_only_v6(only_v6)?;
    }
    for (forced, capped) in
        [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        let set = |name| set_option(&socket, libc::SOL_SOCKET, name, BUFFER);
        _ = set(forced).or_else(|_| set(capped));
    }
    socket.bind(&address.into())?;
    Ok(socket)
}
