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
//! It suits many short connections over good paths. Its congestion control and loss recovery are
//! far simpler than Linux's, and its connections end with the process. `docs/tcp.md` lists all
//! that it lacks.
//!
//! It needs Linux, `CAP_NET_RAW` for each bind and connect, and a tokio runtime with timers. On an
//! interface that has [fallen back](qxdp_udp::Builder::fallback), the same types use the kernel's TCP.
//!
//! [`TcpListener`] and [`TcpStream`] work as tokio's do. [`Options`] sets the limits, and binds a
//! [`ListenerGroup`] for several workers. [`Stats`] counts connections and dropped segments.
//!
//! # How it works
//!
//! smoltcp runs each connection's protocol, and this crate does what lies around that.
//!
//! - Each listener has a *stack*: a plain value with no I/O, which finds a segment's connection,
//!   answers handshakes, and keeps the timers and the limits.
//! - One task, the *driver*, moves the stack's segments to and from the rings. A stream only copies
//!   to and from its connection's buffers, so all that the ready tasks write leaves in one batch.
//! - Kernel sockets, the *companion*, hold the port and carry the segments that AF_XDP cannot.
//! - The stacks of one port share a *directory*, through which a segment that reached the wrong
//!   worker finds the right one.
//!
//! # Cargo features
//!
//! `xsk-rs` is on by default, and makes the AF_XDP sockets through xsk-rs. Without it the crate
//! still uses AF_XDP, and builds with no C toolchain.

#![cfg(target_os = "linux")]

mod addresses;
mod companion;
mod directory;
mod driver;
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
// A doc test, which shows that a socket cannot outlive its buffers, can reach only public items.
#[doc(hidden)]
pub use sys::Buffers;
