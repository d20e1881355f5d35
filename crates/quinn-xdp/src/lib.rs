//! Run [quinn] on AF_XDP by changing one line.
//!
//! ```no_run
//! # async fn run(server_config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
//! let nic = quinn_xdp::Interface::open("eth0")?;
//! let endpoint = quinn_xdp::server(&nic, server_config, "[::]:4433".parse()?)?;
//! # Ok(()) }
//! ```
//!
//! The endpoint keeps what a kernel socket gave it: IPv6, routing, ECN, loopback and other
//! interfaces. Traffic that AF_XDP cannot carry goes through the kernel. The host's drop rules and
//! qdiscs do not see the rest, so [`Rules`] and [`Builder::max_rate`] stand in for them.
//!
//! - [`Interface::builder`] has the options, and [`Interface::stats`] the counters.
//! - [`XdpSocket`] is for an endpoint with its own `EndpointConfig`.
//! - [`XdpRuntime`] makes `Endpoint::new` and `rebind` use AF_XDP as they are.
//! - [`JumboPreset`] lets packets grow to an MTU of 9,000.
//! - [`Workers`] runs one endpoint on each core.
//! - [`Handover`] passes their ports to a new process, for an upgrade with no outage.
//! - For plain UDP, depend on `qxdp-udp`, which has the same `Interface`.
//!
//! Off Linux, and with `--cfg quinn_xdp_kernel_only`, the API is the same and needs no C toolchain.
//! Opening then needs [`Builder::fallback`] or [`XdpMode::Off`]. The features, such as `serde`,
//! are those of `qxdp-udp`.
//!
//! This crate owns only the adapter to quinn, and imports `qxdp-udp` for everything beneath it.
//! It turns on none of quinn's crypto features.

mod congestion;
mod connection_ids;
#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
mod handover;
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
#[path = "no_handover.rs"]
mod handover;
mod handover_status;
mod jumbo;
mod reset_key;
mod rotation;
mod runtime;
mod socket;
mod workers;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use quinn::{AckFrequencyConfig, Endpoint, ServerConfig, TokioRuntime, TransportConfig};

use congestion::{PACKETS_PER_ACK, TolerantCubicFactory};
pub use connection_ids::ConnectionIds;
pub use handover::{Generation, Handover, SharedListener};
pub use handover_status::{HandoverStats, Phase};
pub use jumbo::JumboPreset;
pub use qxdp_udp::{
    Builder, Datapath, Device, Direction, Error, Interface, Metric, Rules, RulesError, Stats, Wait,
    XdpMode,
};
pub use rotation::IdRotation;
pub use runtime::XdpRuntime;
pub use socket::XdpSocket;
pub use workers::Workers;

/// Makes an endpoint that accepts connections, like `quinn::Endpoint::server`.
///
/// Call it inside a tokio runtime. An error from binding holds an [`Error`].
pub fn server(nic: &Interface, config: ServerConfig, address: SocketAddr) -> io::Result<Endpoint> {
    endpoint(XdpSocket::bind(nic, address)?, reset_key::endpoint_config()?, Some(config))
}

/// Makes an endpoint for outgoing connections, like `quinn::Endpoint::client`.
///
/// As there, an IPv6 socket reaches IPv4 too, even under `net.ipv6.bindv6only`.
///
/// Call it inside a tokio runtime. An error from binding holds an [`Error`].
///
/// ```no_run
/// # async fn run(config: quinn::ClientConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::open("eth0")?;
/// let endpoint = quinn_xdp::client(&nic, "[::]:0".parse()?)?;
/// let connection = endpoint.connect_with(config, "192.0.2.1:4433".parse()?, "example.com")?.await?;
/// # Ok(()) }
/// ```
pub fn client(nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
    endpoint(XdpSocket::bind_client(nic, address)?, reset_key::endpoint_config()?, None)
}

/// The QUIC settings of this project's benchmarks and of `qxdp`, for any socket.
///
/// - The peer is asked to acknowledge every 32 packets, or after 1 ms. That spares a sender which
///   is the bottleneck.
/// - The congestion controller is Cubic, and starts with ten packets. If the round trip is under
///   2 ms it starts with 33, so that a short transfer does not wait for delayed acknowledgements.
/// - Slow start eases off once the round trip grows, so that it overflows the path's queue less.
/// - While the round trip shows no queue, only every third lost packet cuts the congestion window.
///   That nearly doubles goodput under random loss. At a bottleneck whose queue is under 4 ms, it
///   also takes more than plain Cubic's share. `congestion_controller_factory` replaces it.
/// - The windows are 8 MiB for a stream, which fills 1 Gbit/s over 60 ms, and 16 MiB for a
///   connection each way. They bound the memory that a connection may hold.
///
/// Later versions may change these values.
///
/// ```
/// # fn configure(server_config: &mut quinn::ServerConfig) {
/// server_config.transport_config(std::sync::Arc::new(quinn_xdp::transport_preset()));
/// # }
/// ```
pub fn transport_preset() -> TransportConfig {
    // Each acknowledgement costs the sender about as much as a packet of data.
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold((PACKETS_PER_ACK - 1).into());
    acks.max_ack_delay(Some(Duration::from_millis(1)));
    let mut transport = TransportConfig::default();
    transport
        .ack_frequency_config(Some(acks))
        .congestion_controller_factory(Arc::new(TolerantCubicFactory))
        .stream_receive_window((8u32 << 20).into())
        .receive_window((16u32 << 20).into())
        .send_window(16 << 20);
    transport
}

fn endpoint(
    socket: XdpSocket,
    endpoint_config: quinn::EndpointConfig,
    config: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    Endpoint::new_with_abstract_socket(
        endpoint_config,
        config,
        Arc::new(socket),
        Arc::new(TokioRuntime),
    )
}
