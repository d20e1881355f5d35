//! Owned AF_XDP frames, pools and rings, behind a safe API.
//!
//! An AF_XDP socket shares one block of memory with the kernel, the *UMEM*, which is cut into
//! *frames*. Four rings pass frames to the kernel and back. Whoever touches a frame while the other
//! side has it corrupts a packet, so this crate has the compiler check that a frame has one owner:
//!
//! - To send, take a [`Frame`] from a [`Tx`], write it through the [`Pool`], and submit it.
//!   Submitting moves the frame, so its bytes are out of reach until the kernel has sent them.
//! - To receive, borrow a [`Batch`] from an [`Rx`]. Its frames go back to the kernel on drop.
//!
//! The compiler cannot check a driver, so each half also records which frames the kernel holds, and
//! ignores a descriptor that returns any other frame.
//!
//! ```
//! use qxdp_umem::{Layout, Queue};
//!
//! let (mut near, mut far) = Queue::pair(Layout::default())?;
//!
//! let mut frame = near.tx.take(5).expect("every frame is free");
//! near.tx.pool().copy(&mut frame, b"hello")?;
//! near.tx.submit(frame)?;
//! near.tx.kick()?;
//!
//! for packet in far.rx.receive(32).iter() {
//!     assert_eq!(*packet, *b"hello");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Queue::pair`] joins two queues in memory, and [`Queue::open`] binds one to a device. The crate
//! needs Linux, loads no XDP program, and knows nothing of routes or of async runtimes.
//!
//! The [guide] covers sending, receiving, jumbo packets, checksum offload and the cargo features.

#![allow(unsafe_code)]
#![cfg_attr(
    not(all(target_os = "linux", not(quinn_xdp_kernel_only))),
    allow(dead_code, reason = "without AF_XDP there are only queues in ordinary memory")
)]

// `guide.md` is a link to `docs/frames.md`, which puts the guide in the crate's archive too.
#[doc = include_str!("guide.md")]
pub mod guide {}

#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
mod kernel;
mod layout;
mod loans;
mod memory;
mod packet;
mod pair;
mod pool;
mod queue;
mod rx;
#[cfg(feature = "simulation")]
mod simulated;
mod tx;
mod tx_metadata;

#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
pub use kernel::{Bind, KernelStats, OpenError, Socket};
pub use layout::{Layout, LayoutError};
pub use packet::Packet;
pub use pool::{Frame, FrameError, Pool, Rejected};
pub use queue::Queue;
pub use qxdp_wire as wire;
pub use rx::{Batch, Rx};
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub use simulated::SimulatedDevice;
pub use tx::{Kick, Tx};
