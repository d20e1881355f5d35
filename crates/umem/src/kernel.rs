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

use crate::layout::Layout;
pub(crate) use bind::Opened;
pub use bind::{Bind, OpenError};
pub use socket::{KernelStats, Socket};

pub(crate) fn open(bind: &Bind<'_>, layout: Layout) -> Result<Opened, OpenError> {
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
