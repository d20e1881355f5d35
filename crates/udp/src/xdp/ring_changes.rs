//! What the device's threads do to an interface's shards and tasks.

use std::{sync::Arc, thread, time::Duration};

use qxdp_device::{Rings, Traffic};
use qxdp_engine::{GatedRx, MILLISECOND, Message, Nanos, NicId};

use crate::xdp::{roster::Roster, shards::Shards};

/// How long a NIC that is given up may take to send its queued frames.
const LINGER: Nanos = 200 * MILLISECOND;

pub(crate) struct RingChanges {
    pub(crate) shards: Arc<Shards>,
    pub(crate) roster: Arc<Roster>,
}

impl qxdp_device::Shards for RingChanges {
    fn add(&self, nic: NicId, name: &str, rings: Vec<Rings>) {
        for (shard, Rings { queues, tx }) in rings.into_iter().enumerate() {
            self.shards.with_receiver(shard, |receiver| {
                queues.into_iter().for_each(|queue| receiver.add_queue(queue));
            });
            if let Some(tx) = tx {
                self.shards.sender(shard).add_ring(nic, name.into(), tx);
            }
        }
    }

    fn remove(&self, nic: NicId) {
        let (shards, all) = (&self.shards, 0..self.shards.all.len());
        // Receiving comes first, since what is on those rings waits for nothing.
        for shard in all.clone() {
            shards.with_receiver(shard, |receiver| receiver.remove_queues(nic));
        }
        let deadline = shards.now() + LINGER;
        let is_busy = |&shard: &usize| !shards.sender(shard).drain_ring(nic, shards.now());
        while all.clone().filter(is_busy).count() > 0 && shards.now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        all.for_each(|shard| _ = shards.sender(shard).remove_ring(nic));
    }

    fn rearrange(&self, receiving: usize, sending: usize) {
        self.shards.rearrange(receiving, sending);
        self.roster.rearrange();
    }

    fn tell(&self, shard: Option<usize>, message: &Message) {
        // Any shard may get a transmit ring later.
        for shard in shard.map_or(0..self.shards.all.len(), |shard| shard..shard + 1) {
            self.shards.sender(shard).tell(message, self.shards.now());
        }
    }

    fn try_with_queue(
        &self,
        shard: usize,
        queue: (NicId, u32),
        work: &mut dyn FnMut(&mut GatedRx),
    ) -> bool {
        self.shards.try_with_ring(shard, queue, work)
    }

    fn service_senders(&self) {
        self.shards.service_senders();
    }

    fn traffic(&self) -> Traffic {
        self.shards.traffic()
    }
}
