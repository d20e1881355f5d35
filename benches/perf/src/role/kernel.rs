//! The baseline's sockets, which run no code of this project.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use quinn::{Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime};
use rustix::net::sockopt::{set_socket_recv_buffer_size_force, set_socket_send_buffer_size_force};
use socket2::SockRef;

use super::jumbo_socket::JumboSocket;

/// A companion socket has buffers of the same size.
const BUFFER_BYTES: usize = 8 << 20;
const IPV4_AND_UDP_HEADER_BYTES: u16 = 28;

/// An endpoint on quinn's own socket. Call it inside a tokio runtime.
pub(super) fn endpoint(
    address: SocketAddr,
    config: Option<ServerConfig>,
    mtu: u16,
) -> io::Result<Endpoint> {
    let mut endpoint_config = EndpointConfig::default();
    let runtime = Arc::new(TokioRuntime);
    let mut socket = runtime.wrap_udp_socket(bind(address)?)?;
    if mtu > 1500 {
        let payload = mtu - IPV4_AND_UDP_HEADER_BYTES;
        endpoint_config.max_udp_payload_size(payload).map_err(io::Error::other)?;
        socket = Arc::new(JumboSocket::new(socket, payload));
    }
    Endpoint::new_with_abstract_socket(endpoint_config, config, socket, runtime)
}

/// Without `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap the buffers.
pub(super) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot bind {address}: {error}")))?;
    set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| SockRef::from(&socket).set_recv_buffer_size(BUFFER_BYTES))?;
    set_socket_send_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| SockRef::from(&socket).set_send_buffer_size(BUFFER_BYTES))?;
    Ok(socket)
}
