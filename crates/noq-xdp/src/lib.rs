//! Run [noq] on AF_XDP by changing one line.
//!
//! ```no_run
//! # async fn run(server_config: noq::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
//! let nic = noq_xdp::Interface::open("eth0")?;
//! let endpoint = noq_xdp::server(&nic, server_config, "[::]:4433".parse()?)?;
//! println!("listening in {} mode", nic.datapath());
//! # Ok(()) }
//! ```
//!
//! The endpoint keeps what a kernel socket gave it, the host's firewall included. Traffic that AF_XDP
//! cannot or may not carry goes through the kernel, and [`Interface::kernel_reason`] says why. Under
//! load from another host, [`Stats::fallback_share`] should be near 0.
//!
//! - [`Interface`] is the type that `quinn-xdp` and `qxdp-udp` have, so all three can share one.
//! - [`XdpSocket`] is for an endpoint with its own `EndpointConfig`.
//! - [`Workers`] runs one endpoint on each core.
//! - [`Handover`] passes the ports of one endpoint or of the workers to a new process, for an upgrade with no outage.
//!
//! The packages, capabilities and guides in `quinn-xdp`'s documentation apply here too. This crate
//! builds on every platform, and turns on none of noq's crypto features.
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `xsk-rs` | On | AF_XDP sockets from xsk-rs, which builds libxdp with clang. Without it our own rings serve, and the crate builds with cargo alone |
//! | `serde` | Off | A [`Builder`] from a configuration file |
//! | `metrics` | Off | The counters, for a recorder of the `metrics` crate |
//! | `prometheus-client` | Off | The counters, for a registry of the `prometheus-client` crate |
//! | `omit-libxdp-programs` | Off | A binary without libxdp's GPL programs, which this crate never loads |

mod library;
mod socket;

use std::{io, net::SocketAddr};

use noq::{Endpoint, ServerConfig};
use qxdp_quic::{Library, QuicSocket, ResetKey};

#[doc(hidden)]
pub use library::Noq;
pub use qxdp_quic::{ConnectionIds, Generation, HandoverStats, IdRotation, Phase, SharedListener};
pub use qxdp_udp::{
    Builder, Datapath, Device, Direction, Error, Interface, Metric, QueueStats, Rules, RulesError,
    Stats, Wait, XdpMode,
};
pub use socket::XdpSocket;

/// Runs one `noq::Endpoint` on each of an interface's [workers](Builder::workers), all on one port.
///
/// [`qxdp_quic::Workers`] has the methods. noq has all of them but `id_lifetime`.
///
/// ```no_run
/// # fn run(config: noq::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = noq_xdp::Interface::builder("eth0").workers(4).open()?;
/// let workers = noq_xdp::Workers::bind(&nic, "[::]:4433".parse()?)?;
/// let threads = workers.spawn(config, |_worker, endpoint| async move {
///     while let Some(incoming) = endpoint.accept().await {
///         tokio::spawn(async move { incoming.await });
///     }
/// })?;
/// # Ok(()) }
/// ```
pub type Workers = qxdp_quic::Workers<Noq>;

/// One of the [`Workers`], whose thread has yet to start. [`qxdp_quic::Worker`] has the methods.
pub type Worker = qxdp_quic::Worker<Endpoint>;

/// Replaces a running server with no outage, or starts the first one.
///
/// [`qxdp_quic::Handover`] has the methods, and explains the steps.
///
/// ```no_run
/// # async fn run(config: noq::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// # async fn serve(_: noq::Endpoint) {}
/// let nic = noq_xdp::Interface::builder("eth0").standby(true).open_async().await?;
/// let mut handover = noq_xdp::Handover::connect_async("/run/example/handover").await?;
/// let endpoint = handover.endpoint(&nic, "[::]:4433".parse()?, Default::default(), config)?;
/// let generation = handover.take_over_async().await?;
/// tokio::spawn(serve(endpoint.clone()));
/// generation.until_finished(|| endpoint.wait_idle()).await;
/// # Ok(()) }
/// ```
pub type Handover = qxdp_quic::Handover<Noq>;

/// Makes an endpoint that accepts connections, like `noq::Endpoint::server`.
///
/// As there, an IPv6 socket takes IPv4 too, even under `net.ipv6.bindv6only`.
///
/// # Errors
///
/// Fails outside a tokio runtime, or if the address cannot be bound. The error holds an [`Error`].
pub fn server(nic: &Interface, config: ServerConfig, address: SocketAddr) -> io::Result<Endpoint> {
    let socket = QuicSocket::bind_dual_stack(nic, address)?;
    Noq::endpoint(socket, Noq::endpoint_config(ResetKey::random()?), Some(config))
}

/// Makes an endpoint for outgoing connections, like `noq::Endpoint::client`.
///
/// # Errors
///
/// Fails as [`server`] does.
pub fn client(nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
    let socket = QuicSocket::bind_dual_stack(nic, address)?;
    Noq::endpoint(socket, Noq::endpoint_config(ResetKey::random()?), None)
}
