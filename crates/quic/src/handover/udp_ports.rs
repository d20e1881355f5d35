//! Binding a process's own UDP sockets over those of its predecessor.
//!
//! A socket stays in the cgroup of the process that made it, so an inherited one would be judged by
//! the old cgroup's programs. With `SO_REUSEADDR` on both sides, a second group of sockets can be
//! bound to the same address. The kernel gives every datagram to the group that was bound last, and
//! to the one before when that closes. So a process that dies has nothing to undo.
//!
//! The newest group never keeps `SO_REUSEADDR`, or anyone could bind over it. The older ones do,
//! since a successor must get past them all and is offered only the newest.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::mpsc,
    thread::{self, JoinHandle},
};

use rustix::net::{self, sockopt};

use super::twin::{cannot_bind, twin};
use crate::workers::sockets::{Binder, is_same_socket};

/// The sockets of one address, one for each worker.
pub(super) struct UdpPort {
    /// The address that was asked for, whose port may be 0.
    pub(super) requested: SocketAddr,
    pub(super) group: Vec<UdpSocket>,
}

impl UdpPort {
    /// Whether `socket` is a copy of one in the group.
    pub(super) fn has(&self, socket: &UdpSocket) -> io::Result<bool> {
        for member in &self.group {
            if is_same_socket(member, socket)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Keeps any other socket from being bound over this group.
    pub(super) fn make_exclusive(&self) {
        for socket in &self.group {
            _ = sockopt::set_socket_reuseaddr(socket, false);
        }
    }
}

/// A thread that keeps the right to bind a low port, until the process is ready for the traffic.
///
/// Binding any earlier would take datagrams from a predecessor that still serves.
pub(super) struct Rebinder {
    start: mpsc::Sender<()>,
    thread: JoinHandle<io::Result<Vec<Rebound>>>,
}

impl Rebinder {
    /// `inherited` holds the predecessor's groups, each with the index of its address.
    pub(super) fn spawn(binder: Binder, inherited: Vec<(usize, UdpPort)>) -> io::Result<Self> {
        let (start, started) = mpsc::channel();
        let thread = thread::Builder::new().name("qxdp-rebind".into()).spawn(move || {
            started.recv().map_err(io::Error::other)?;
            inherited.into_iter().map(|(index, old)| Rebound::bind(&binder, index, old)).collect()
        })?;
        Ok(Self { start, thread })
    }

    /// Binds the new groups. From now on, the kernel's datagrams wait in the new sockets.
    pub(super) fn bind(self) -> io::Result<Vec<Rebound>> {
        _ = self.start.send(());
        self.thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }
}

/// A new group over an old one. Dropping it gives the traffic back, unless it has been kept.
pub(super) struct Rebound {
    /// The index of the address among those of the workers.
    pub(super) index: usize,
    pub(super) group: Vec<UdpSocket>,
    /// The group to go back to.
    old: Option<UdpPort>,
    /// False if yet another process had taken the old group's place.
    old_was_exclusive: bool,
}

impl Rebound {
    fn bind(binder: &Binder, index: usize, old: UdpPort) -> io::Result<Self> {
        let address = old.group[0].local_addr()?;
        let old_was_exclusive = !sockopt::socket_reuseaddr(&old.group[0])?;
        let bound = bind_over(binder, &old.group, address);
        let mut rebound = Self { index, group: Vec::new(), old: Some(old), old_was_exclusive };
        rebound.group = bound.map_err(|error| cannot_bind(address, error))?;
        Ok(rebound)
    }

    /// Returns the new group for good.
    pub(super) fn keep(mut self) -> Vec<UdpSocket> {
        self.old = None;
        std::mem::take(&mut self.group)
    }
}

impl Drop for Rebound {
    fn drop(&mut self) {
        let Some(old) = &self.old else {
            return;
        };
        // The endpoints may hold the sockets open, but the kernel passes over a connected one.
        for socket in &self.group {
            _ = socket.local_addr().and_then(|address| socket.connect(address));
        }
        if self.old_was_exclusive {
            old.make_exclusive();
        }
    }
}

fn bind_over(
    binder: &Binder,
    old: &[UdpSocket],
    address: SocketAddr,
) -> io::Result<Vec<UdpSocket>> {
    let first = UdpSocket::from(twin(&old[0], address)?);
    // The kernel reports twice the size that was set.
    let receive = sockopt::socket_recv_buffer_size(&old[0])? / 2;
    let send = sockopt::socket_send_buffer_size(&old[0])? / 2;
    sockopt::set_socket_recv_buffer_size_force(&first, receive)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&first, receive))?;
    sockopt::set_socket_send_buffer_size_force(&first, send)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&first, send))?;
    if let Some(hook) = &binder.before_bind {
        hook(&first)?;
    }
    for socket in old {
        sockopt::set_socket_reuseaddr(socket, true)?;
    }
    // Without `SO_REUSEPORT` the first socket starts a group of its own, which the others join.
    sockopt::set_socket_reuseport(&first, false)?;
    net::bind(&first, &address)?;
    sockopt::set_socket_reuseaddr(&first, false)?;
    let mut group = vec![first];
    while group.len() < binder.nic.workers() {
        group.push(binder.options().bind_beside(&group[0])?);
    }
    Ok(group)
}
