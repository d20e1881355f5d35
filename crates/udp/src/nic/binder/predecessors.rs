//! Waits for another process of ours to give up a NIC, as in a rolling restart.
//!
//! Only our own kind is waited for. Another program's hook may be empty just while it is reloaded,
//! and taking it then would lock that program out. Reading a program's name needs `CAP_SYS_ADMIN`, so
//! each process shows itself by an abstract Unix socket, which is named after its first queue.

use std::{
    collections::HashMap,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    time::{Duration, Instant},
};

/// After a process has gone, the kernel may take this long to free its hook and queues.
const RELEASE_TIME: Duration = Duration::from_secs(20);

pub(super) struct Predecessors {
    first_queue: u32,
    /// When each NIC that is waited for was last seen to be held, by index.
    seen_at: HashMap<u32, Instant>,
}

impl Predecessors {
    /// `queues` are the ones that we bind, if not all.
    pub(super) fn new(queues: Option<&[u32]>) -> Self {
        let first_queue = queues.and_then(<[u32]>::first).copied().unwrap_or(0);
        Self { first_queue, seen_at: HashMap::new() }
    }

    /// Shows successors that we hold a NIC, for as long as the socket is open.
    pub(super) fn announce(&self, index: u32) -> Option<UnixDatagram> {
        let socket = UnixDatagram::bind_addr(&self.address(index).ok()?).ok()?;
        // Nothing is ever read, so nobody may queue anything.
        socket.shutdown(std::net::Shutdown::Read).ok()?;
        Some(socket)
    }

    /// Starts or goes on waiting for a NIC, if a process of ours holds it. Says whether one does.
    pub(super) fn note_if_held(&mut self, index: u32) -> bool {
        let probe = |address| UnixDatagram::unbound()?.connect_addr(&address);
        let is_held = self.address(index).and_then(probe).is_ok();
        if is_held {
            self.seen_at.insert(index, Instant::now());
        }
        is_held
    }

    pub(super) fn awaits(&self, index: u32) -> bool {
        self.seen_at.contains_key(&index)
    }

    pub(super) fn awaits_any(&self) -> bool {
        !self.seen_at.is_empty()
    }

    /// Stops waiting for the NICs that are not `missing`, or that something else keeps from us.
    pub(super) fn retain(&mut self, missing: impl Fn(u32) -> bool) {
        self.seen_at.retain(|&index, seen_at| missing(index) && seen_at.elapsed() < RELEASE_TIME);
    }

    fn address(&self, index: u32) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("quinn-xdp/queue/{index}/{}", self.first_queue))
    }
}
