//! A UDP socket on AF_XDP that behaves like a kernel socket.
//!
//! This crate owns the [`Interface`] and the [`UdpSocket`], and runs `qxdp-engine` on tokio for a
//! device that `qxdp-device` has attached to. It knows nothing of quinn.
//!
//! ```no_run
//! # async fn echo() -> Result<(), Box<dyn std::error::Error>> {
//! let nic = qxdp_udp::Interface::open("eth0")?;
//! let socket = nic.bind("[::]:7000".parse()?)?;
//! let mut buffer = [0; 1500];
//! let (len, peer) = socket.recv_from(&mut buffer).await?;
//! socket.send_to(&buffer[..len], peer).await?;
//! # Ok(()) }
//! ```
//!
//! Each [`UdpSocket`] has a kernel socket beside it, its *companion*. The companion holds the
//! port and carries whatever AF_XDP cannot, such as fragments, loopback traffic and the first
//! packet on a new route. So unusual traffic is slower, but not lost.
//!
//! An adapter for a QUIC library needs [`Interface::socket`], [`UdpSocket::poll_recv_merged`] and
//! a [`Sender`] for each connection.
//!
//! Off Linux, and with `--cfg quinn_xdp_kernel_only`, the API is the same and every socket is
//! quinn-udp's. Opening then needs [`Builder::fallback`] or [`XdpMode::Off`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `serde` | `Deserialize` for [`Builder`], [`XdpMode`] and [`Wait`] |
//! | `prometheus-client` | `Interface::register_metrics` |
//! | `metrics` | `Interface::export_metrics` |
//! | `segments` | `SegmentSocket`, for a TCP stack in user space such as `qxdp-tcp` |
//! | `omit-libxdp-programs` | Nothing. It keeps libxdp's GPL programs out of a binary that never has libxdp load them |

mod builder;
#[cfg(feature = "serde")]
mod deserialize;
mod error;
#[cfg(feature = "metrics")]
mod export_metrics;
#[cfg(feature = "prometheus-client")]
mod export_prometheus;
mod interface;
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
mod kernel_only;
mod modes;
mod rules;
#[cfg(feature = "segments")]
mod segment;
#[cfg(feature = "segments")]
mod segment_socket;
mod settings;
mod slots;
mod socket;
mod stats;
mod tap;
mod transmit;
#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
mod xdp;

#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
use kernel_only as backend;
#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
use xdp as backend;

pub use builder::Builder;
pub use error::Error;
pub use interface::Interface;
pub use modes::{Datapath, Device, Wait, XdpMode};
pub use qxdp_wire::{Datagram, Ecn};
pub use rules::{Rules, RulesError};
pub use socket::{Sender, SocketBuilder, UdpSocket};
pub use stats::{Metric, Stats};
pub use tap::Direction;
pub use transmit::{RecvMeta, Transmit};
#[cfg(feature = "segments")]
pub use {segment::Segment, segment_socket::SegmentSocket};
