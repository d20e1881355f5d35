//! Run [quinn] on AF_XDP by changing one line.
//!
//! The endpoint keeps what a kernel socket gave it: the host's firewall, IPv6, routing, NAT, ECN and
//! loopback. Traffic that AF_XDP cannot or may not carry goes through the kernel.
//!
//! # Getting started
//!
//! **1. Add the dependency**, by git URL or by path. It is for quinn 0.11 on tokio, and turns on
//! none of quinn's crypto features, so your choice of them stands.
//!
//! ```toml
//! [dependencies]
//! quinn = "0.11"
//! quinn-xdp = { git = "file:///path/to/quinn-xdp" }
//! ```
//!
//! The default build compiles libxdp, which on Debian needs these packages:
//!
//! ```sh
//! sudo apt-get install clang libelf-dev m4 make pkg-config zlib1g-dev
//! ```
//!
//! **2. Open the interface, and make the endpoint on it.** [`server`] stands for
//! `Endpoint::server`, and [`client`] for `Endpoint::client`. The rest of the program stays as it is.
//!
//! ```no_run
//! # async fn run(server_config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
//! let nic = quinn_xdp::Interface::open("eth0")?;
//! let endpoint = quinn_xdp::server(&nic, server_config, "[::]:4433".parse()?)?;
//! # Ok(()) }
//! ```
//!
//! **3. Grant the [capabilities](guide::operating#privileges)**, or run as root. AF_XDP needs
//! Linux 6.1 or later. With [`Builder::fallback`], a host that cannot have it gets kernel sockets
//! instead of an error.
//!
//! ```sh
//! sudo setcap cap_net_raw,cap_net_admin,cap_bpf+ep target/release/my-server
//! ```
//!
//! **4. Check that AF_XDP is in use.** [`Interface::datapath`] names the mode, and
//! [`Interface::kernel_reason`] says what keeps traffic in the kernel. Under load from another host,
//! the share of packets that fall back to the kernel should be near 0. Loopback always does. Bulk may
//! also leave through the kernel by choice, in [trains](guide::operating#trains), where that costs less.
//!
//! ```no_run
//! # fn check(nic: &quinn_xdp::Interface) {
//! println!("{} mode", nic.datapath());
//! if let Some(reason) = nic.kernel_reason() {
//!     println!("traffic takes the kernel: {reason}");
//! }
//! let stats = nic.stats();
//! println!("{:.0}% of packets took AF_XDP", 100.0 * stats.xdp_share());
//! println!("{:.0}% left in trains", 100.0 * stats.train_share());
//! println!("{:.0}% fell back", 100.0 * stats.fallback_share());
//! # }
//! ```
//!
//! If many fall back, [Troubleshooting](guide::troubleshooting) leads from each counter to its cause.
//!
//! # Going further
//!
//! | To | Use | Guide |
//! |---|---|---|
//! | Keep your own `EndpointConfig`, socket or runtime | [`XdpSocket`], [`XdpRuntime`] | [Migrating](guide::migrating) |
//! | Keep a socket's options, or a reuse-port group | [`XdpSocket`] | [Socket options](guide::socket_options) |
//! | Set options, and export counters | [`Builder`], [`Stats`] | [Configuring](guide::configuring) |
//! | Go faster on lossy or distant paths, on any socket | [`transport_preset`], [`BbrConfig`] | [Congestion control](guide::congestion) |
//! | Use an MTU of 9,000 | [`JumboPreset`] | [Operating](guide::operating) |
//! | Know what a firewall costs | [`Interface::kernel_reason`] | [The host's policy](guide::host_policy) |
//! | Drop sources early, or cap the rate | [`Rules`], [`Builder::max_rate`] | [Filtering](guide::filtering) |
//! | Use every core, or a load balancer | [`Workers`], [`ConnectionIds`] | [Scaling](guide::scaling) |
//! | Upgrade with no outage | [`Handover`] | [Upgrading](guide::upgrading) |
//! | Share a NIC with other programs | [`Builder`] | [Sharing](guide::sharing) |
//! | See what a NIC allows | [`Device`] | [Drivers](guide::drivers) |
//! | Build for macOS or Windows | [`Builder::fallback`], [`XdpMode::Off`] | [Platforms](guide::platforms) |
//!
//! For plain UDP, depend on `qxdp-udp`, and for noq on `noq-xdp`. A fork of quinn or noq needs
//! [a short adapter](guide::adapters). All have the same [`Interface`].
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

mod congestion;
pub mod handover;
mod jumbo;
mod library;
mod runtime;
mod socket;

/// The guides, which are also in the repository's `docs`.
// Their snippets open real interfaces, so the crate of examples tests them in namespaces.
#[cfg(all(doc, not(doctest)))]
pub mod guide {
    include!(concat!(env!("OUT_DIR"), "/guides.rs"));
}

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use quinn::{AckFrequencyConfig, Endpoint, ServerConfig, TransportConfig};
use qxdp_quic::{Library, QuicSocket, ResetKey};

pub use congestion::BbrConfig;
use congestion::PACKETS_PER_ACK;
pub use handover::{Generation, Handover, HandoverStats, Phase, SharedListener};
pub use jumbo::JumboPreset;
#[doc(hidden)]
pub use library::Quinn;
pub use qxdp_quic::{ConnectionIds, IdRotation};
pub use qxdp_udp::{
    Builder, Datapath, Device, Direction, Error, Interface, Metric, QueueStats, Rules, RulesError,
    Stats, Wait, XdpMode,
};
pub use runtime::XdpRuntime;
pub use socket::XdpSocket;

/// Runs one `quinn::Endpoint` on each of an interface's [workers](Builder::workers), all on one port.
///
/// [`qxdp_quic::Workers`] has the methods.
///
/// ```no_run
/// # fn run(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::builder("eth0").workers(4).open()?;
/// let workers = quinn_xdp::Workers::bind(&nic, "[::]:4433".parse()?)?;
/// let threads = workers.spawn(config, |_worker, endpoint| async move {
///     while let Some(incoming) = endpoint.accept().await {
///         tokio::spawn(async move { incoming.await });
///     }
/// })?;
/// # Ok(()) }
/// ```
pub type Workers = qxdp_quic::Workers<Quinn>;

/// One of the [`Workers`], whose thread has yet to start. [`qxdp_quic::Worker`] has the methods.
pub type Worker = qxdp_quic::Worker<Endpoint>;

/// Makes an endpoint that accepts connections, like `quinn::Endpoint::server`.
///
/// # Errors
///
/// Fails outside a tokio runtime, or if the address cannot be bound. The error holds an [`Error`].
pub fn server(nic: &Interface, config: ServerConfig, address: SocketAddr) -> io::Result<Endpoint> {
    let socket = QuicSocket::bind(nic, address)?;
    Quinn::endpoint(socket, Quinn::endpoint_config(ResetKey::random()?), Some(config))
}

/// Makes an endpoint for outgoing connections, like `quinn::Endpoint::client`.
///
/// As there, an IPv6 socket reaches IPv4 too, even under `net.ipv6.bindv6only`.
///
/// ```no_run
/// # async fn run(config: quinn::ClientConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::open("eth0")?;
/// let endpoint = quinn_xdp::client(&nic, "[::]:0".parse()?)?;
/// let connection = endpoint.connect_with(config, "192.0.2.1:4433".parse()?, "example.com")?.await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Fails as [`server`] does.
pub fn client(nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
    let socket = QuicSocket::bind_dual_stack(nic, address)?;
    Quinn::endpoint(socket, Quinn::endpoint_config(ResetKey::random()?), None)
}

/// The QUIC settings of this project's benchmarks and of `qxdp`, for any socket.
///
/// - The peer is asked to acknowledge every 32 packets, or after 1 ms. That spares a sender which
///   is the bottleneck.
/// - The congestion controller is [`BbrConfig`]'s. `congestion_controller_factory` replaces it.
/// - A packet is lost once it is a quarter of a round trip late, however many others have overtaken
///   it, so that reordering causes no retransmissions.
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
        .congestion_controller_factory(Arc::new(BbrConfig::default()))
        .packet_threshold(u32::MAX)
        .time_threshold(1.25)
        .stream_receive_window((8u32 << 20).into())
        .receive_window((16u32 << 20).into())
        .send_window(16 << 20);
    transport
}
