//! The baseline's sockets, which run no code of this project.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use quinn::{Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use rustix::net::sockopt::{set_socket_recv_buffer_size_force, set_socket_send_buffer_size_force};
use socket2::SockRef;

/// The same as a companion socket's.
const BUFFER: usize = 8 << 20;

/// An endpoint on quinn's own socket. Call it inside a tokio runtime.
pub(super) fn endpoint(address: SocketAddr, config: Option<ServerConfig>) -> io::Result<Endpoint> {
    Endpoint::new(EndpointConfig::default(), config, bind(address)?, Arc::new(TokioRuntime))
}

/// Without `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap the buffers.
pub(super) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot bind {address}: {error}")))?;
    set_socket_recv_buffer_size_force(&socket, BUFFER)
        .or_else(|_| SockRef::from(&socket).set_recv_buffer_size(BUFFER))?;
    set_socket_send_buffer_size_force(&socket, BUFFER)
        .or_else(|_| SockRef::from(&socket).set_send_buffer_size(BUFFER))?;
    Ok(socket)
}
