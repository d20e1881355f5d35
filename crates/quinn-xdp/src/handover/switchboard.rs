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

use quinn::udp::RecvMeta;
use qxdp_quic::{Handshakes, Owner, Router, destination_id, is_long_header};
use rustix::{
    io::Errno,
    net::{SendFlags, send},
    time::{ClockId, clock_gettime},
};

use super::{inbox::Inbox, message::Message};

pub(super) struct Switchboard {
    pub(super) generation: u8,
    pub(super) ports: Vec<Port>,
    pub(super) handshakes: Handshakes,
    /// The generation that answers new clients.
    greeter: AtomicU8,
    /// The mailboxes of the older processes.
    older: RwLock<BTreeMap<u8, Arc<OwnedFd>>>,
    has_older: AtomicBool,
    pub(super) forwarded: AtomicU64,
    pub(super) dropped: AtomicU64,
}

pub(super) struct Port {
    /// As it was bound.
    pub(super) address: SocketAddr,
    /// Whether this process reads the port.
    pub(super) is_read: AtomicBool,
    /// One for each worker.
    pub(super) lines: Vec<Line>,
}

/// Aligned so that two workers never write to one cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Line {
    pub(super) inbox: Inbox,
    /// The worker may have read datagrams that it has yet to sort.
    pub(super) is_sorting: AtomicBool,
}

impl Switchboard {
    /// It reads no port until it is told to.
    pub(super) fn new(
        generation: u8,
        key: [u8; 16],
        addresses: &[SocketAddr],
        workers: usize,
    ) -> Self {
        let port = |&address| Port {
            address,
            is_read: AtomicBool::new(false),
            lines: (0..workers).map(|_| Line::default()).collect(),
        };
        Self {
            generation,
            ports: addresses.iter().map(port).collect(),
            handshakes: Handshakes::new(key),
            greeter: generation.into(),
            older: RwLock::default(),
            has_older: AtomicBool::new(false),
            forwarded: 0.into(),
            dropped: 0.into(),
        }
    }

    /// Reads every port, and gives new clients to the generation `greeter`.
    pub(super) fn read(&self, greeter: u8) {
        self.greeter.store(greeter, SeqCst);
        for port in &self.ports {
            port.is_read.store(true, SeqCst);
            port.lines.iter().for_each(|line| line.inbox.wake());
        }
    }

    /// Stops reading some ports, and waits up to a second until their handshakes are all noted.
    pub(super) fn stop_reading(&self, chosen: impl Fn(SocketAddr) -> bool) {
        let ports = || self.ports.iter().filter(|port| chosen(port.address));
        ports().for_each(|port| port.is_read.store(false, SeqCst));
        let deadline = Instant::now() + Duration::from_secs(1);
        for line in ports().flat_map(|port| &port.lines) {
            while line.is_sorting.load(SeqCst) && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(100));
            }
        }
    }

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

    /// Passes on a datagram that `worker` has read, unless it is its own. Says whether it is.
    #[inline]
    pub(super) fn keeps(
        &self,
        port: &Port,
        worker: u8,
        router: &mut Router,
        meta: &RecvMeta,
        datagram: &[u8],
    ) -> bool {
        let is_long = is_long_header(datagram);
        if !is_long && !self.has_older.load(Relaxed) {
            return true;
        }
        let owner = match (router.owner(datagram), destination_id(datagram, 0)) {
            // The socket has steered it to its worker.
            (Some(owner), _) if owner.generation == self.generation => return true,
            (Some(owner), _) => owner,
            (None, Some(id)) if is_long => {
                let claimant = Owner { generation: self.greeter.load(Relaxed), worker };
                self.handshakes.claim(id, claimant, seconds())
            }
            (None, _) => return true,
        };
        if owner.generation != self.generation && self.forward(port, owner, meta, datagram) {
            return false;
        }
        // If its process has ended, our endpoint answers for it with a stateless reset.
        let is_own = usize::from(owner.worker) % port.lines.len() == usize::from(worker);
        if !is_own {
            self.deliver(port.address, owner.worker, *meta, datagram.into());
        }
        is_own
    }

    /// Puts a datagram in the inbox of one of our workers.
    pub(super) fn deliver(&self, port: SocketAddr, worker: u8, meta: RecvMeta, payload: Vec<u8>) {
        let port = self.ports.iter().find(|ours| ours.address == port);
        let line = port.map(|port| &port.lines[usize::from(worker) % port.lines.len()]);
        if !line.is_some_and(|line| line.inbox.push(meta, payload)) {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Returns whether the owner's process still runs.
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
pub(super) fn seconds() -> u64 {
    clock_gettime(ClockId::Monotonic).tv_sec as u64
}
