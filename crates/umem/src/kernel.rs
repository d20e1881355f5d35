//! The kernel's side of a queue: an AF_XDP socket and its four rings.
//!
//! There are two ways to make them: `xsk` goes through xsk-rs and libxdp, and `direct` makes the
//! system calls itself. Both give the same rings to the rest of the crate.

mod bind;
mod direct;
mod mapping;
mod socket;
#[cfg(feature = "xsk-rs")]
mod xsk;

use crate::{layout::Layout, queue::Queue, rx::Rx, tx::Tx};
use bind::Opened;
pub use bind::{Bind, OpenError};
pub use socket::{KernelStats, Socket};

impl Queue {
    /// Binds an AF_XDP socket to one queue of a device. This loads no XDP program.
    ///
    /// A program that another thread spawns meanwhile does not inherit the socket. With xsk-rs, that
    /// takes a short-lived thread and `close_range` (Linux 5.9). Where either is refused, the socket
    /// is marked close-on-exec only once it is bound.
    ///
    /// # Errors
    ///
    /// - [`OpenError::Layout`]: a size is not possible.
    /// - [`OpenError::Memory`]: the thread lacks `CAP_NET_RAW`, or may not lock that much memory.
    /// - [`OpenError::Bind`]: the device or the queue does not exist, another socket has the queue,
    ///   or the driver lacks a mode that was asked for.
    pub fn open(bind: &Bind<'_>, layout: Layout) -> Result<(Self, Socket), OpenError> {
        layout.check()?;
        let Opened { receiver, sender, memory, socket } = open(bind, layout)?;
        let rx = Rx::new(receiver, memory.clone(), layout);
        let tx = Tx::new(sender, memory, layout, bind.checksum_offload);
        Ok((Self { rx, tx }, socket))
    }
}

fn open(bind: &Bind<'_>, layout: Layout) -> Result<Opened, OpenError> {
    // Checksum offload needs memory that was registered with room for TX metadata, which neither
    // xsk-rs nor libxdp can ask for.
    #[cfg(feature = "xsk-rs")]
    if !bind.checksum_offload {
        return xsk::open(bind, layout);
    }
    direct::open(bind, layout)
}

/// Narrows a descriptor's address. An address that is out of range must not wrap round to a frame.
#[inline]
fn offset(address: u64) -> u32 {
    address.try_into().unwrap_or(u32::MAX)
}
