//! What the device gives to the caller's shards, and what it needs of them.

use qxdp_engine::{GatedRx, Message, NicId, Queue};
use qxdp_umem::Tx;

/// One shard's part of a NIC, whose queues are dealt to the shards in turn.
#[derive(Default)]
pub struct Rings {
    /// Empty if the NIC has fewer queues than there are workers.
    pub queues: Vec<Queue>,
    /// Only the first so many shards have one.
    pub tx: Option<Tx>,
}

/// The shards of an interface, as the device's threads reach them.
pub trait Shards: Send + Sync {
    /// Gives each shard its part of a NIC.
    fn add(&self, nic: NicId, name: &str, rings: Vec<Rings>);
    /// Closes a NIC's rings, once they have had a moment to send what they hold.
    fn remove(&self, nic: NicId);
    /// Follows a change of the NICs: the first so many shards have queues, and the first so many
    /// have a transmit ring on every NIC.
    fn rearrange(&self, receiving: usize, sending: usize);
    /// Gives a message to one shard's sender, or to all.
    fn tell(&self, shard: Option<usize>, message: &Message);
    /// Runs `work` on a NIC's queue of this number. False if a socket is draining the shard.
    fn try_with_queue(
        &self,
        shard: usize,
        queue: (NicId, u32),
        work: &mut dyn FnMut(&mut GatedRx),
    ) -> bool;
    /// Services the senders when no socket does: after a link reset, or once theirs have closed.
    fn service_senders(&self);
    /// The datagrams so far.
    fn traffic(&self) -> Traffic;
}

/// The datagrams so far, in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Those that were received.
    pub inbound: PathCounts,
    /// Those that were sent.
    pub outbound: PathCounts,
}

/// Datagrams on each path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathCounts {
    /// Through AF_XDP.
    pub xdp: u64,
    /// Through the kernel.
    pub kernel: u64,
}

impl Traffic {
    pub(crate) fn total(self) -> PathCounts {
        let Self { inbound, outbound } = self;
        PathCounts { xdp: inbound.xdp + outbound.xdp, kernel: inbound.kernel + outbound.kernel }
    }
}
