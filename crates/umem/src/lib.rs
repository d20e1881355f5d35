//! Owned AF_XDP frames, pools and rings.
//!
//! This crate owns the memory that the kernel and the process share, and all `unsafe` code that
//! touches it. It imports `qxdp-wire` and xsk-rs, and knows nothing of programs, routes or tokio.
//!
//! A frame has one owner at a time:
//!
//! - To send, take a [`Frame`] from a [`Tx`], build it in place, and submit it. Submitting moves
//!   the frame, so its bytes are out of reach until the kernel gives it back.
//! - To receive, borrow a [`Batch`] from an [`Rx`]. Its frames go back to the kernel on drop.
//!
//! With [`Layout::chains`], a jumbo packet takes a *chain* of frames. One [`Frame`] from
//! [`Tx::take_for`] owns a whole chain, and [`Batch::for_each_packet`] joins the received ones.
//!
//! [`Queue::open`] binds rings to a device. [`Queue::pair`] joins two queues in memory. For
//! tests, the cargo feature `simulation` adds `Queue::simulated`, whose device is driven by hand,
//! and `Queue::pair_through_mlx5`.
//!
//! ```
//! use qxdp_umem::{Layout, Queue};
//! use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};
//!
//! let (mut near, mut far) = Queue::pair(Layout::default())?;
//! let flow = Flow::new("192.0.2.1:4433".parse()?, "192.0.2.2:50000".parse()?);
//! let template = Template::new(&flow).expect("both addresses are IPv4");
//!
//! let mut frame = near.tx.take().expect("the pool is full");
//! near.tx.pool().build(&mut frame, &template, b"hello", Ecn::NotEct)?;
//! near.tx.submit(frame)?;
//! near.tx.kick()?;
//!
//! for bytes in far.rx.receive(32).iter() {
//!     assert_eq!(Datagram::parse(bytes, Verify::All)?.payload, b"hello");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code)]

mod kernel;
mod layout;
mod memory;
#[cfg(feature = "omit-libxdp-programs")]
mod omitted_programs;
mod pool;
mod queue;
mod rx;
#[cfg(feature = "simulation")]
mod simulated;
mod twin;
mod tx;
mod tx_metadata;

pub use kernel::{Bind, KernelStats, OpenError, Socket};
pub use layout::{Layout, LayoutError};
pub use pool::{Frame, FrameError, Pool, Rejected};
pub use queue::Queue;
pub use rx::{Batch, Rx};
#[cfg(feature = "simulation")]
pub use simulated::SimulatedDevice;
pub use tx::{Kick, Tx};
