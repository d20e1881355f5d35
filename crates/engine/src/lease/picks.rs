//! Which socket each lease is for, on a port that several sockets share.
//!
//! The kernel does not say whether a reuse-port group has a steering program, or what that does. But
//! it delivers the packet that earns a lease to the socket that it picks, and the lease's later
//! frames follow that packet.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering},
};

use super::entry::{BUCKETS, WAYS};
use crate::claim::SocketId;

/// For each slot of the table of leases, the socket that last earned its lease.
#[derive(Default)]
pub struct Picks {
    /// Each holds the socket's ID plus one, or else 0.
    sockets: OnceLock<Box<[AtomicU64]>>,
}

impl Picks {
    /// Makes the table, which takes 2 MiB. Until then, nothing is recorded.
    pub fn enable(&self) {
        self.sockets.get_or_init(|| (0..BUCKETS * WAYS).map(|_| AtomicU64::new(0)).collect());
    }

    #[inline]
    pub(crate) fn set(&self, slot: usize, socket: SocketId) {
        if let Some(sockets) = self.sockets.get() {
            sockets[slot].store(socket + 1, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn get(&self, slot: u32) -> Option<SocketId> {
        self.sockets.get()?.get(slot as usize)?.load(Ordering::Relaxed).checked_sub(1)
    }
}
