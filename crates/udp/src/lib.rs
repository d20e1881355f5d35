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

mod builder;
mod closing;
mod error;
mod interface;
mod modes;
mod refusals;
mod ring_changes;
mod roster;
mod rules;
mod shards;
mod socket;
mod state;
mod stats;
#[allow(unsafe_code)]
mod sys;
mod tap;
mod task;

pub use builder::Builder;
pub use error::Error;
pub use interface::{Device, Interface};
pub use modes::{Datapath, Wait, XdpMode};
pub use qxdp_wire::{Datagram, Ecn};
pub use rules::{Rules, RulesError};
pub use socket::{RecvMeta, Sender, SocketBuilder, Transmit, UdpSocket};
pub use stats::{Metric, Stats};
pub use tap::Direction;
