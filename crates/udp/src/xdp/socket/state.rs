//! What a socket and its senders share, and its place on the interface.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Waker,
};

use qxdp_base::lock;
use qxdp_engine::{Addressee, Claim, Counters, Kick, Member, SocketId, Steer};
use socket2::Socket;
use tokio::runtime::Handle;

use super::{companion::Companion, merge::Merge, waiters::Readers};
use crate::{
    transmit::RecvMeta,
    xdp::{shards::Shards, state::InterfaceState, task::TaskHandle},
};

/// What a socket is for.
#[derive(Default)]
pub(crate) struct Role {
    pub(crate) quic: bool,
    pub(crate) worker: Option<usize>,
    pub(crate) shared: bool,
    /// The caller made the kernel socket.
    pub(crate) adopted: bool,
    pub(crate) steer: Option<Box<dyn Steer>>,
}

pub(crate) struct SocketState {
    pub(super) id: SocketId,
    pub(super) companion: Companion,
    pub(super) readers: Arc<Readers>,
    /// The shard that has its inbox.
    pub(super) home: usize,
    pub(super) task: Arc<TaskHandle>,
    /// As it was when the socket was made, and as `connect` has made it since.
    first_claim: Claim,
    later_claim: Mutex<Claim>,
    reconnected: AtomicBool,
    /// Its traffic has been left to the kernel for good.
    pub(super) released: AtomicBool,
    /// Its companion leaves the reuse-port group if its runtime ends.
    leaves_group: bool,
    /// Payloads decide which member of its reuse-port group gets a datagram.
    pub(super) is_steered: bool,
    /// Which source is read first. They take turns, so that neither starves the other.
    pub(super) kernel_first: AtomicBool,
    /// Some flow has earned a lease for receiving, so the two sources must be merged in order.
    pub(super) has_leases: AtomicBool,
    pub(super) merge: Mutex<Merge>,
    /// When the companion last received what NAT may have translated, by the low bits of the peer's port.
    kernel_arrivals: [AtomicU64; 64],
    pub(super) spare: Mutex<Spare>,
    pub(super) shards: Arc<Shards>,
    // Declared last, so that our hold on the rings has ended when the interface closes.
    pub(crate) interface: Arc<InterfaceState>,
}

/// A message from the companion, for readers that have no buffer of their own that is large enough.
#[derive(Default)]
pub(super) struct Spare {
    pub(super) buffer: Vec<u8>,
    pub(super) meta: RecvMeta,
    /// The datagrams in it that have been lent, and all of them.
    pub(super) lent: usize,
    pub(super) count: usize,
    /// An error that ended a batch, and is yet to be reported.
    pub(super) error: Option<io::Error>,
}

impl SocketState {
    pub(crate) fn new(
        interface: Arc<InterfaceState>,
        socket: Socket,
        role: Role,
        runtime: &Handle,
    ) -> io::Result<Arc<Self>> {
        let (id, readers) = (Shards::new_socket_id(), Arc::<Readers>::default());
        let companion = Companion::new(socket, role.quic, readers.clone())?;
        let (claim, home) = (companion.claim()?, role.worker.unwrap_or(0));
        let shards = interface.parts().shards.clone();

        let made = Arc::new(OnceLock::<Weak<Self>>::new());
        let orphan = made.clone();
        let orphaned =
            move || orphan.get().and_then(Weak::upgrade).iter().for_each(|it| it.retire());
        let task = interface.parts().roster.enrol(id, role.worker, runtime, Box::new(orphaned))?;
        let socket = Arc::new(Self {
            id,
            companion,
            readers,
            home,
            task,
            first_claim: claim,
            later_claim: Mutex::new(claim),
            reconnected: AtomicBool::new(false),
            released: AtomicBool::new(false),
            leaves_group: role.worker.is_some() && !role.shared,
            is_steered: role.steer.is_some() && claim.reuse_port,
            kernel_first: AtomicBool::new(false),
            has_leases: AtomicBool::new(false),
            merge: Mutex::default(),
            kernel_arrivals: [const { AtomicU64::new(0) }; _],
            spare: Mutex::default(),
            shards,
            interface,
        });
        _ = made.set(Arc::downgrade(&socket));
        socket.join(claim, role.steer);
        if let Some(attached) = socket.interface.attached() {
            attached.claim(id, claim, role.adopted.then(|| socket.companion.share()));
        }
        Ok(socket)
    }

    #[inline]
    pub(super) fn claim(&self) -> Claim {
        match self.reconnected.load(Ordering::Acquire) {
            false => self.first_claim,
            true => *lock(&self.later_claim),
        }
    }

    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        &self.shards.all[self.home].counters
    }

    #[inline]
    pub(super) fn kernel_arrival(&self, peer: SocketAddr) -> &AtomicU64 {
        &self.kernel_arrivals[usize::from(peer.port()) % self.kernel_arrivals.len()]
    }

    pub(crate) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.companion.connect(peer)?;
        let claim = self.companion.claim()?;
        *lock(&self.later_claim) = claim;
        self.reconnected.store(true, Ordering::Release);
        if !self.released.load(Ordering::Relaxed) {
            self.join(claim, None);
            if let Some(attached) = self.interface.attached() {
                attached.change_claim(self.id, claim);
            }
        }
        Ok(())
    }

    /// Leaves the socket's traffic to the kernel, or to the rest of its group.
    pub(crate) fn release(&self) {
        self.released.store(true, Ordering::Relaxed);
        if let Some(attached) = self.interface.attached() {
            attached.release(self.id);
        }
        for shard in 0..self.shards.all.len() {
            self.shards.with_receiver(shard, |receiver| receiver.withdraw(self.id));
        }
    }

    fn join(&self, claim: Claim, steer: Option<Box<dyn Steer>>) {
        let addressee = Addressee { socket: self.id, home: self.home };
        let (member, waker) =
            (Member { addressee, claim, steer }, Waker::from(self.readers.clone()));
        self.shards.join(&member, &waker);
    }

    /// Its runtime has gone, so it must not keep flows from the rest of its group.
    fn retire(&self) {
        let claim = self.claim();
        if claim.reuse_port {
            self.release();
        }
        // The kernel passes over a connected member of a group.
        if claim.reuse_port && self.leaves_group {
            _ = self.companion.connect(claim.local);
        }
        self.readers.notify();
    }
}

impl Drop for SocketState {
    fn drop(&mut self) {
        if let Some(attached) = self.interface.attached() {
            attached.release(self.id);
        }
        for shard in 0..self.shards.all.len() {
            self.shards.with_receiver(shard, |receiver| receiver.leave(self.id));
        }
        let spare = lock(&self.spare);
        self.counters().rx_dropped_no_socket.add(spare.count - spare.lent);
        if self.shards.sender_for(self.home).finish(self.task.id, Kick::Now, self.shards.now()) {
            self.task.start_sending();
        }
        self.interface.parts().roster.leave(self.id);
    }
}
