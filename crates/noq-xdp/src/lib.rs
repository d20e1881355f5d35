//! Run [noq] on AF_XDP by changing one line.
//!
//! ```no_run
//! # async fn run(server_config: noq::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
//! let nic = noq_xdp::Interface::open("eth0")?;
//! let endpoint = noq_xdp::server(&nic, server_config, "[::]:4433".parse()?)?;
//! # Ok(()) }
//! ```
//!
//! Traffic that AF_XDP cannot carry goes through the kernel. The host's drop rules and qdiscs do
//! not see the rest, so [`Rules`] and [`Builder::max_rate`] stand in for them.
//!
//! - [`Interface`] is the type that `quinn-xdp` and `qxdp-udp` have, so all three can share one.
//! - [`XdpSocket`] is for an endpoint with its own `EndpointConfig`.
//! - [`Workers`] runs one endpoint on each core.
//!
//! Like `quinn-xdp`, it builds on every platform, and has the features of `qxdp-udp`.
//!
//! This crate owns only noq's traits. It imports `qxdp-udp` for the socket, and `qxdp-quic` for
//! what it shares with `quinn-xdp`. It turns on none of noq's crypto features.

mod connection_ids;
mod reset_key;
mod socket;
mod workers;

use std::{io, net::SocketAddr, sync::Arc};

use noq::{Endpoint, ServerConfig, TokioRuntime};

pub use connection_ids::{ConnectionIds, IdRotation};
pub use qxdp_udp::{
    Builder, Datapath, Device, Direction, Error, Interface, Metric, Rules, RulesError, Stats, Wait,
    XdpMode,
};
pub use socket::XdpSocket;
pub use workers::Workers;

/// Makes an endpoint that accepts connections, like `noq::Endpoint::server`.
///
/// As there, an IPv6 socket takes IPv4 too, even under `net.ipv6.bindv6only`.
///
/// Call it inside a tokio runtime. An error from binding holds an [`Error`].
pub fn server(nic: &Interface, config: ServerConfig, address: SocketAddr) -> io::Result<Endpoint> {
    endpoint(nic, Some(config), address)
}

/// Makes an endpoint for outgoing connections, like `noq::Endpoint::client`.
///
/// In all else it is like [`server`].
pub fn client(nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
    endpoint(nic, None, address)
}

fn endpoint(
    nic: &Interface,
    config: Option<ServerConfig>,
    address: SocketAddr,
) -> io::Result<Endpoint> {
    let socket = XdpSocket::new(nic.socket().quic(true).only_v6(false).bind(address)?);
    Endpoint::new_with_abstract_socket(
        reset_key::endpoint_config()?,
        config,
        Box::new(socket),
        Arc::new(TokioRuntime),
    )
}
