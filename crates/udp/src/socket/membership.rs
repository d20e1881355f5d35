//! A socket's place on an interface. A UDP socket has one, and so has a TCP port.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::Waker,
};

use qxdp_engine::{Claim, Counters, KickTiming, Recipient, SocketEntry, SocketId, Steer};
use tokio::runtime::Handle;

use super::waiters::Readers;
use crate::{
    interface::InterfaceState,
    nic::SocketOptions,
    shards::{LockedShard, Shards},
    task::{OnShutdown, TaskHandle},
};

/// Dropping it leaves the socket's traffic to the kernel, and sends what the socket has queued.
pub(crate) struct Membership {
    pub(crate) id: SocketId,
    /// The shard that has its inbox.
    pub(crate) home: usize,
    /// What the control thread needs in order to look up the socket's routes.
    pub(crate) options: Arc<Mutex<SocketOptions>>,
    pub(crate) readers: Arc<Readers>,
    /// The task of its home shard, on its own runtime.
    pub(crate) task: Arc<TaskHandle>,
    pub(crate) shards: Arc<Shards>,
    // This is declared last, so that our hold on the rings has ended when the interface closes.
    pub(crate) interface: Arc<InterfaceState>,
}

impl Membership {
    /// The socket receives nothing from the rings until it has [joined](Self::join).
    pub(crate) fn new(
        interface: Arc<InterfaceState>,
        worker: Option<usize>,
        options: Arc<Mutex<SocketOptions>>,
        readers: Arc<Readers>,
        runtime: &Handle,
        on_shutdown: OnShutdown,
    ) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let task = interface.tasks.register(id, worker, runtime, on_shutdown)?;
        let shards = interface.shards.clone();
        Ok(Self { id, home: worker.unwrap_or(0), options, readers, task, shards, interface })
    }

    #[inline]
    pub(crate) fn shard(&self) -> &LockedShard {
        self.shards.get(self.home)
    }

    #[inline]
    pub(crate) fn counters(&self) -> &Counters {
        &self.shard().counters
    }

    /// Tells every shard which datagrams are the socket's. Its inbox holds at least `buffer_bytes`.
    pub(crate) fn join(
        &self,
        claim: Claim,
        steer: Option<Box<dyn Steer>>,
        buffer_bytes: Arc<AtomicUsize>,
    ) {
        let recipient = Recipient { socket: self.id, home: self.home };
        let entry = SocketEntry { recipient, claim, steer, buffer_bytes };
        let waker = Waker::from(self.readers.clone());
        // Its home comes first, so that the inbox is there for what the other shards hand over.
        self.shards.ingress(self.home).join(&entry, &waker);
        for shard in (0..self.shards.count()).filter(|&shard| shard != self.home) {
            self.shards.ingress(shard).join(&entry, &waker);
        }
    }

    /// Takes no more datagrams from the rings. Those in the inbox can still be read.
    pub(crate) fn withdraw(&self) {
        if let Some(attached) = self.interface.attached() {
            attached.release(self.id);
        }
        for shard in 0..self.shards.count() {
            self.shards.ingress(shard).withdraw(self.id);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(attached) = self.interface.attached() {
            attached.release(self.id);
        }
        for shard in 0..self.shards.count() {
            self.shards.ingress(shard).leave(self.id);
        }
        let now = self.shards.now();
        if self.shards.egress_for(self.home).finish(self.task.id, KickTiming::Now, now) {
            self.task.start_sending();
        }
        self.interface.tasks.unregister(self.id);
    }
}
