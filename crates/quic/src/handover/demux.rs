//! Gets each datagram to the process and the worker that own its connection.
//!
//! Each generation sends through kernel sockets of its own, but the kernel gives all datagrams to
//! the newest. It passes an older one's datagrams to that one's *mailbox*, a Unix socket.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    os::fd::OwnedFd,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard,
        atomic::{
            AtomicBool, AtomicU8, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread,
    time::{Duration, Instant},
};

use qxdp_udp::RecvMeta;
use rustix::{
    io::Errno,
    net::{SendFlags, send},
    time::{ClockId, clock_gettime},
};

use super::{handshakes::Handshakes, inbox::Inbox, message::Message};
use crate::{
    Router,
    header::{destination_id, is_long_header},
    owner::Owner,
};

/// How long to wait for a worker to finish sorting the datagrams that it has read.
const SORTING_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Demux {
    pub(super) generation: u8,
    /// The ports that this process serves, and then the leftover ones.
    pub(super) ports: Vec<Port>,
    pub(super) handshakes: Handshakes,
    /// The generation that answers new clients.
    acceptor: AtomicU8,
    /// The mailboxes of the older processes.
    older: RwLock<BTreeMap<u8, Arc<OwnedFd>>>,
    /// Lets the packet path skip the lock on `older` while this process is alone.
    has_older: AtomicBool,
    pub(super) forwarded: AtomicU64,
    pub(super) dropped: AtomicU64,
}

pub(super) struct Port {
    /// The address as it was bound.
    pub(super) address: SocketAddr,
    /// Whether this process reads the port.
    pub(super) is_read: AtomicBool,
    /// The generation that answers new clients, if this process has no endpoint on the port.
    left_to: Option<u8>,
    slots: Vec<WorkerSlot>,
}

impl Port {
    /// A port that `readers` endpoints or tasks will read.
    pub(super) fn new(address: SocketAddr, readers: usize, left_to: Option<u8>) -> Self {
        let slots = (0..readers).map(|_| WorkerSlot::default()).collect();
        Self { address, is_read: AtomicBool::new(false), left_to, slots }
    }

    /// The slot that serves `worker`. An ID from another process can name a worker that we lack.
    pub(super) fn slot(&self, worker: u8) -> &WorkerSlot {
        &self.slots[usize::from(worker) % self.slots.len()]
    }
}

/// One worker's part of a port. It is aligned so that two workers never write to one cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct WorkerSlot {
    pub(super) inbox: Inbox,
    /// The worker may have read datagrams that it has yet to sort.
    pub(super) is_sorting: AtomicBool,
}

impl Demux {
    /// No port is read until [`start_reading`](Self::start_reading).
    pub(super) fn new(generation: u8, key: [u8; 16], ports: Vec<Port>) -> Self {
        Self {
            generation,
            ports,
            handshakes: Handshakes::new(key),
            acceptor: generation.into(),
            older: RwLock::default(),
            has_older: AtomicBool::new(false),
            forwarded: 0.into(),
            dropped: 0.into(),
        }
    }

    /// Reads every port, and gives new clients to the generation `acceptor`.
    pub(super) fn start_reading(&self, acceptor: u8) {
        self.acceptor.store(acceptor, SeqCst);
        for port in &self.ports {
            port.is_read.store(true, SeqCst);
            for slot in &port.slots {
                slot.inbox.wake();
            }
        }
    }

    /// Stops reading some ports, and waits up to a second until their handshakes are all noted.
    pub(super) fn stop_reading(&self, chosen: impl Fn(SocketAddr) -> bool) {
        let ports = || self.ports.iter().filter(|port| chosen(port.address));
        for port in ports() {
            port.is_read.store(false, SeqCst);
        }
        let deadline = Instant::now() + SORTING_TIMEOUT;
        for slot in ports().flat_map(|port| &port.slots) {
            while slot.is_sorting.load(SeqCst) && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Stops reading, and closes the older processes' mailboxes. The newest of those processes
    /// then sees its mailbox hang up, and serves again.
    pub(super) fn withdraw(&self) {
        self.stop_reading(|_| true);
        self.change_older(BTreeMap::clear);
    }

    /// The generation and the mailbox of each older process that still runs.
    pub(super) fn older(&self) -> Vec<(u8, Arc<OwnedFd>)> {
        self.mailboxes()
            .iter()
            .map(|(generation, mailbox)| (*generation, mailbox.clone()))
            .collect()
    }

    pub(super) fn change_older(&self, change: impl FnOnce(&mut BTreeMap<u8, Arc<OwnedFd>>)) {
        let mut older = self.older.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut older);
        self.has_older.store(!older.is_empty(), SeqCst);
    }

    /// Returns true if `worker`, which has read `datagram`, should keep it. Otherwise the datagram
    /// has been passed to its owner.
    #[inline]
    pub(super) fn keep_or_pass_on(
        &self,
        port: &Port,
        worker: u8,
        router: &mut Router,
        meta: &RecvMeta,
        datagram: &[u8],
    ) -> bool {
        let is_long = is_long_header(datagram);
        // A process that is alone owns every established connection. It still notes who answers
        // each handshake, since a successor may arrive in the middle of one.
        if !is_long && !self.has_older.load(Relaxed) {
            return true;
        }
        let owner = match (router.owner(datagram), destination_id(datagram, 0)) {
            // The socket has steered it to its worker.
            (Some(owner), _) if owner.generation == self.generation => return true,
            (Some(owner), _) => owner,
            // The client chose this ID, so the first to see it claims the handshake.
            (None, Some(id)) if is_long => {
                let generation = port.left_to.unwrap_or_else(|| self.acceptor.load(Relaxed));
                let claimant = Owner { generation, worker };
                self.handshakes.claim(id, claimant, monotonic_seconds())
            }
            (None, _) => return true,
        };
        if owner.generation != self.generation && self.forward(port, owner, meta, datagram) {
            return false;
        }
        // Either the owner is one of our workers, or its process has ended. In that case our
        // endpoint answers for it with a stateless reset.
        let is_own = usize::from(owner.worker) % port.slots.len() == usize::from(worker);
        if !is_own {
            self.deliver(port.address, owner.worker, *meta, datagram);
        }
        is_own
    }

    /// Puts a datagram in the inbox of one of our workers.
    pub(super) fn deliver(&self, port: SocketAddr, worker: u8, meta: RecvMeta, payload: &[u8]) {
        let port = self.ports.iter().find(|ours| ours.address == port);
        if !port.is_some_and(|port| port.slot(worker).inbox.push(meta, payload)) {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Sends a datagram to the mailbox of its owner's process, and returns whether that still runs.
    #[cold]
    fn forward(&self, port: &Port, owner: Owner, meta: &RecvMeta, datagram: &[u8]) -> bool {
        let older = self.mailboxes();
        let Some(mailbox) = older.get(&owner.generation) else {
            return false;
        };
        let message = Message::Datagram {
            port: port.address,
            worker: owner.worker,
            meta: *meta,
            payload: datagram.into(),
        };
        let counter =
            match send(mailbox, &message.emit(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(_) => &self.forwarded,
                Err(Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN) => {
                    return false;
                }
                Err(_) => &self.dropped,
            };
        counter.fetch_add(1, Relaxed);
        true
    }

    fn mailboxes(&self) -> RwLockReadGuard<'_, BTreeMap<u8, Arc<OwnedFd>>> {
        self.older.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The clock of the table of handshakes, which is the same in every process.
pub(super) fn monotonic_seconds() -> u64 {
    clock_gettime(ClockId::Monotonic).tv_sec as u64
}
