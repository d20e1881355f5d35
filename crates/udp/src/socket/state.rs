//! What a UDP socket and its senders share.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
};

use qxdp_engine::{Claim, Steer};
use socket2::Socket;
use tokio::runtime::Handle;

use super::{
    companion::Companion, membership::Membership, merge::Merge, receive_kernel::MessageBuffer,
    remainders::Remainders, trains::Trains, waiters::Readers,
};
use crate::{
    interface::InterfaceState,
    lock::lock,
    watched::{Role, Watched},
};

/// Peers share this many records of a kernel arrival. A collision costs the other peer only a
/// route lookup of its own.
const KERNEL_ARRIVAL_SLOTS: usize = 64;

pub(super) struct SocketState {
    // This is declared first, so that steering ends before the companion gives up the port.
    pub(super) member: Membership,
    pub(super) companion: Companion,
    pub(super) trains: Trains,
    pub(super) remainders: Remainders,
    pub(super) role: Role,
    pub(super) watched: Arc<Watched>,
    /// The claim as it was when the socket was made. Reading it takes no lock.
    first_claim: Claim,
    /// The claim since the latest `connect`, if `has_reconnected`.
    later_claim: Mutex<Claim>,
    has_reconnected: AtomicBool,
    /// Its traffic has been left to the kernel for good.
    pub(super) is_released: AtomicBool,
    /// We, and not the kernel, decide which member of its group gets what the companion receives.
    pub(super) deals_datagrams: bool,
    /// Which source is read first. They take turns, so that neither starves the other.
    pub(super) reads_kernel_first: AtomicBool,
    /// Some flow has earned a lease for receiving, so the two sources must be merged in order.
    pub(super) has_leases: AtomicBool,
    pub(super) merge: Mutex<Merge>,
    /// The datagrams that have been read from the companion in the present spill.
    pub(super) spill_read: AtomicUsize,
    pub(super) message_buffer: Mutex<MessageBuffer>,
    /// When the companion last received what NAT may have translated, by the peer's port.
    kernel_arrivals: [AtomicU64; KERNEL_ARRIVAL_SLOTS],
}

impl SocketState {
    pub(super) fn new(
        interface: Arc<InterfaceState>,
        socket: Socket,
        role: Role,
        steer: Option<Box<dyn Steer>>,
        runtime: &Handle,
    ) -> io::Result<Arc<Self>> {
        let readers = Arc::<Readers>::default();
        let is_workers = role.worker.is_some() && interface.shards.count() > 1;
        let companion = Companion::new(socket, role, is_workers, readers.clone())?;
        let mut claim = companion.claim()?;
        claim.reuse_port |= role.is_common;

        // The task is registered before the socket exists, so its callback finds the socket here.
        let made = Arc::new(OnceLock::<Weak<Self>>::new());
        let on_shutdown = Box::new({
            let made = made.clone();
            move || {
                if let Some(socket) = made.get().and_then(Weak::upgrade) {
                    socket.retire();
                }
            }
        });
        let watched = companion.watched.clone();
        let socket = Arc::new(Self {
            member: Membership::new(
                interface,
                role.worker,
                watched.options.clone(),
                readers,
                runtime,
                on_shutdown,
            )?,
            companion,
            trains: Trains::new(role.quic, runtime),
            remainders: Remainders::default(),
            role,
            watched: watched.clone(),
            first_claim: claim,
            later_claim: Mutex::new(claim),
            has_reconnected: AtomicBool::new(false),
            is_released: AtomicBool::new(false),
            deals_datagrams: claim.reuse_port && (steer.is_some() || !role.has_kernel_group()),
            reads_kernel_first: AtomicBool::new(false),
            has_leases: AtomicBool::new(false),
            merge: Mutex::default(),
            spill_read: AtomicUsize::new(0),
            message_buffer: Mutex::default(),
            kernel_arrivals: [const { AtomicU64::new(0) }; _],
        });
        _ = made.set(Arc::downgrade(&socket));
        Trains::start_dispatcher(&socket, runtime);

        // The shards learn of the socket before the XDP program steers anything to it.
        socket.member.join(claim, steer, watched.buffer_bytes.clone());
        if let Some(attached) = socket.member.interface.attached() {
            attached.claim(socket.member.id, claim, Some(watched));
        }
        Ok(socket)
    }

    #[inline]
    pub(super) fn claim(&self) -> Claim {
        if self.has_reconnected.load(Ordering::Acquire) {
            *lock(&self.later_claim)
        } else {
            self.first_claim
        }
    }

    #[inline]
    pub(super) fn kernel_arrival(&self, peer: SocketAddr) -> &AtomicU64 {
        &self.kernel_arrivals[usize::from(peer.port()) % KERNEL_ARRIVAL_SLOTS]
    }

    pub(super) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.companion.connect(peer)?;
        let claim = self.companion.claim()?;
        *lock(&self.later_claim) = claim;
        self.has_reconnected.store(true, Ordering::Release);
        if !self.is_released.load(Ordering::Relaxed) {
            self.member.join(claim, None, self.watched.buffer_bytes.clone());
            if let Some(attached) = self.member.interface.attached() {
                attached.change_claim(self.member.id, claim);
            }
        }
        Ok(())
    }

    pub(super) fn kernel_reason(&self) -> Option<String> {
        if self.is_released.load(Ordering::Relaxed) {
            return Some("the socket has been released".into());
        }
        let interface = &self.member.interface;
        // The answer must allow for an option that the caller has only just set.
        if let Some(attached) = interface.attached() {
            self.companion.follow_options(self.member.shards.now());
            attached.read_options_of(self.member.id);
        }
        interface.port_reason(self.claim().port(), Some(self.member.id))
    }

    /// Leaves the socket's traffic to the kernel, or to the rest of its group.
    pub(super) fn release(&self) {
        self.is_released.store(true, Ordering::Relaxed);
        self.member.withdraw();
    }

    /// The socket's runtime has gone, so it must not keep flows from the rest of its group.
    fn retire(&self) {
        let claim = self.claim();
        if claim.reuse_port {
            self.release();
        }
        // The kernel passes over a connected member of a group. A kernel socket that another
        // process or worker also reads must stay as it is.
        let is_only_reader = !self.role.is_shared && self.role.has_kernel_group();
        if claim.reuse_port && self.role.worker.is_some() && is_only_reader {
            _ = self.companion.connect(claim.local);
        }
        self.member.readers.notify();
    }
}

impl Drop for SocketState {
    fn drop(&mut self) {
        self.send_last_trains();
        self.member.counters().rx_dropped_no_socket.add(lock(&self.message_buffer).unread());
    }
}
