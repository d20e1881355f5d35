//! The choices about sockets that are the same for every QUIC library.

use std::{
    io,
    net::{self, SocketAddr},
};

use qxdp_udp::Interface;

/// With this many, each of a library's receive buffers holds whatever GRO has merged.
pub const RECEIVE_SEGMENTS: usize = 64;

/// Binds a socket for each worker. `[::]` leaves IPv4 to any address in `all` with the same port.
pub fn bind_group(
    nic: &Interface,
    address: SocketAddr,
    all: &[SocketAddr],
) -> io::Result<Vec<net::UdpSocket>> {
    let shares_port = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
    let only_v6 = address.is_ipv6() && address.ip().is_unspecified() && all.iter().any(shares_port);
    let socket = if only_v6 { nic.socket().only_v6(true) } else { nic.socket() };
    Ok(socket.bind_group(address)?)
}
