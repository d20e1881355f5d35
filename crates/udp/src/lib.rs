//! A UDP socket on AF_XDP that behaves like a kernel socket.
//!
//! An [`Interface`] attaches to a network device, and a [`UdpSocket`] is bound on it. This crate
//! knows nothing of QUIC: for quinn, use `quinn-xdp`.
//!
//! ```no_run
//! # async fn echo() -> Result<(), Box<dyn std::error::Error>> {
//! let nic = qxdp_udp::Interface::open("eth0")?;
//! let socket = nic.bind("[::]:7000".parse()?)?;
//! let mut buffer = [0; 1500];
//! let (len, peer) = socket.recv_from(&mut buffer).await?;
//! socket.send_to(&buffer[..len], peer).await?;
//! assert!(nic.stats().rx_xdp_packets > 0, "{:?}", nic.kernel_reason());
//! # Ok(()) }
//! ```
//!
//! # Two paths
//!
//! Each [`UdpSocket`] has a kernel socket beside it, its *companion*. The companion holds the port,
//! and carries whatever AF_XDP cannot or may not: fragments, loopback traffic, the first packet on a
//! new route, and the packets that the host's firewall must judge. So unusual traffic is slower, but
//! not lost, and what the host refuses to a kernel socket it refuses to this one.
//!
//! Without AF_XDP the companion carries everything. That is so after a [fallback](Builder::fallback),
//! in the mode [`XdpMode::Off`], off Linux, and with `--cfg quinn_xdp_kernel_only`. The API is the
//! same in each case.
//!
//! # Adapters
//!
//! An adapter for a QUIC library needs [`Interface::socket`], [`UdpSocket::poll_recv_merged`] and
//! a [`Sender`] for each connection.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `xsk-rs`, on by default | AF_XDP sockets from xsk-rs. Without it our own rings serve, and the crate builds with cargo alone |
//! | `serde` | `Deserialize` for [`Builder`], [`XdpMode`] and [`Wait`] |
//! | `prometheus-client` | `Interface::register_metrics` |
//! | `metrics` | `Interface::export_metrics` |
//! | `segments` | The rings for `qxdp-tcp`, which turns this on |
//! | `omit-libxdp-programs` | Nothing. It keeps libxdp's GPL programs out of a binary that never has libxdp load them |

#![cfg_attr(
    not(all(target_os = "linux", not(quinn_xdp_kernel_only))),
    allow(dead_code, reason = "only `nic` and `host` give the shards rings and routes")
)]

mod capture;
mod error;
#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
mod host;
mod interface;
mod lock;
mod modes;
#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
mod nic;
mod options;
mod rules;
#[cfg(feature = "segments")]
mod segments;
mod shards;
mod socket;
#[allow(unsafe_code)]
mod sys;
mod task;
mod watched;

pub use error::Error;
pub use interface::Interface;
pub use modes::{Datapath, Device, XdpMode};
pub use options::Builder;
pub use qxdp_engine::{Direction, Metric, QueueStats, Stats, Transmit, UnknownWait, Wait};
pub use qxdp_wire::{Datagram, Ecn};
pub use rules::{Rules, RulesError};
#[cfg(feature = "segments")]
#[doc(hidden)]
pub use segments::{Segment, SegmentSocket};
pub use socket::{RecvMeta, Sender, SocketBuilder, UdpSocket};
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
use sys::nic;

/// For the other crates of this project. Any version may change it.
#[doc(hidden)]
pub mod internal {
    pub use qxdp_engine::DatagramQueue;

    #[cfg(all(feature = "fuzzing", target_os = "linux", not(quinn_xdp_kernel_only)))]
    pub use crate::host::fuzzing::parse_as_every_message;
    #[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
    pub use crate::nic::{probe, rights::is_in_user_namespace};
    pub use crate::{
        lock::lock,
        options::{Flag, FlagForm, QueueList, SETTINGS, Setting, units},
    };
}
