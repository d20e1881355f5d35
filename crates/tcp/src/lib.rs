//! TCP in user space, on the same AF_XDP rings as an [`Interface`]'s UDP sockets.
//!
//! ```no_run
//! use tokio::io::AsyncWriteExt;
//!
//! # async fn greet() -> Result<(), Box<dyn std::error::Error>> {
//! let nic = qxdp_tcp::Interface::open("eth0")?;
//! let listener = qxdp_tcp::TcpListener::bind(&nic, "[::]:8080".parse()?)?;
//! let (mut stream, _peer) = listener.accept().await?;
//! stream.write_all(b"hello\n").await?;
//! # Ok(()) }
//! ```
//!
//! smoltcp runs each connection's protocol. This crate owns what lies around that: finding a
//! segment's connection, handshakes, timers, limits, and a raw socket for what AF_XDP cannot carry.
//! It imports `qxdp-udp`, and knows nothing of QUIC.
//!
//! It suits many short connections over good paths. Its congestion control and loss recovery are
//! far simpler than Linux's, and its connections end with the process. `docs/tcp.md` lists all
//! that it lacks.
//!
//! It needs Linux, `CAP_NET_RAW` for each bind and connect, and a tokio runtime with timers. On an
//! interface that has [fallen back](qxdp_udp::Builder::fallback), the same types use the kernel's TCP.

#![cfg(target_os = "linux")]

mod companion;
mod directory;
mod driver;
mod ends;
mod listener;
mod options;
mod port;
mod stack;
mod stats;
mod stream;
#[allow(unsafe_code)]
mod sys;

pub use listener::{ListenerGroup, TcpListener};
pub use options::Options;
pub use qxdp_udp::Interface;
pub use stats::Stats;
pub use stream::TcpStream;
