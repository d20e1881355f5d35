//! What the device gives to the caller's shards, and what it needs of them.

use qxdp_engine::{GatedRx, Message};
use qxdp_umem::Tx;

/// The rings of one shard. Queue `q` belongs to shard `q % n`, of the `n` that have queues.
#[derive(Default)]
pub struct Rings {
    /// Empty if the device has fewer queues than there are workers.
    pub queues: Vec<GatedRx>,
    /// Only the first so many shards have one.
    pub tx: Option<Tx>,
}

/// The shards of an interface, as the control thread reaches them.
pub trait Shards: Send + Sync {
    /// Gives a message to one shard's sender, or to all.
    fn tell(&self, shard: Option<usize>, message: &Message);
    /// Runs `work` on one of a shard's queues, unless a socket is draining them. Says if it did.
    fn try_with_queue(
        &self,
        shard: usize,
        index: usize,
        work: &mut dyn FnMut(&mut GatedRx),
    ) -> bool;
    /// Services the senders when no socket does: after a link reset, or once theirs have closed.
    fn service_senders(&self);
    /// The datagrams so far.
    fn traffic(&self) -> Traffic;
}

/// Datagrams sent and received on each path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Through AF_XDP.
    pub xdp: u64,
    /// Through the kernel.
    pub kernel: u64,
}
