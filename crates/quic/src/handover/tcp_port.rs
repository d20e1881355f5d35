//! A process's own TCP listener, beside those of its predecessors.
//!
//! A connection belongs to the cgroup of its listener, so each process makes its own. They form one
//! reuse-port group, whose program picks the newest by its index. The kernel numbers a group's
//! sockets as they join, and moves the last into the place of one that leaves. So the newest process
//! holds all older listeners, which keeps their numbers, until no older process is left to need one.
//! It accepts from them too, for the handshakes that had begun there.
//!
//! Since other processes hold copies, closing a listener would leave its clients to wait in its
//! backlog. So the newest process shuts down all listeners of a port that it does not serve. An older
//! process that has to serve again listens anew.

use std::{
    io::{self, PipeReader},
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    sync::Arc,
};

use rustix::{
    fs::{Uid, fchown, fstat},
    net::{self, sockopt},
};

use super::{
    listener::{Feed, SharedListener},
    sys::steer_group,
    twin::{cannot_bind, twin},
};

/// The most listeners of older processes on one port.
const MAX_FORMER_LISTENERS: usize = 1000;

pub(super) struct TcpPort {
    /// The address that was asked for, whose port may be 0.
    pub(super) requested: SocketAddr,
    /// Hangs up when the caller has dropped its `SharedListener`.
    pub(super) in_use: PipeReader,
    /// The address as it was bound.
    address: SocketAddr,
    own: Arc<TcpListener>,
    /// The older processes' listeners, in the order in which they joined the group, which `own` joins last.
    former: Vec<Arc<TcpListener>>,
    feed: Feed,
}

impl TcpPort {
    /// A port that no other process has.
    pub(super) fn first(
        requested: SocketAddr,
        own: TcpListener,
    ) -> io::Result<(Self, SharedListener)> {
        Self::new(requested, own, Vec::new())
    }

    /// Binds beside `offered`, which is a predecessor's [`listeners`](Self::listeners).
    ///
    /// The new socket gets no connection until it is [opened](Self::open).
    pub(super) fn beside(
        requested: SocketAddr,
        mut offered: Vec<TcpListener>,
    ) -> io::Result<(Self, SharedListener)> {
        let address = offered[0].local_addr()?;
        if offered.len() > MAX_FORMER_LISTENERS {
            return Err(io::Error::other(format!(
                "old processes have kept running through {MAX_FORMER_LISTENERS} upgrades: stop them with SIGTERM"
            )));
        }
        let own = bind_beside(&offered[0], address).map_err(|error| cannot_bind(address, error))?;
        // The predecessor offers its own listener first, but that one joined the group last.
        offered.rotate_left(1);
        Self::new(requested, own, offered)
    }

    /// This process's own listener, and then the former ones.
    pub(super) fn listeners(&self) -> impl Iterator<Item = &Arc<TcpListener>> {
        [&self.own].into_iter().chain(&self.former)
    }

    pub(super) fn has_former(&self) -> bool {
        !self.former.is_empty()
    }

    /// Starts to listen, and takes all new connections.
    pub(super) fn open(&self) -> io::Result<()> {
        if self.has_former() {
            // The kernel lowers the backlog to `net.core.somaxconn`.
            net::listen(&self.own, i32::MAX)?;
            self.take_connections();
        }
        self.publish();
        Ok(())
    }

    /// Takes the new connections back from a successor that has gone, which may have closed the port.
    pub(super) fn reopen(&mut self) -> io::Result<()> {
        if !is_listening(&self.own) {
            self.former.clear();
            // tokio may take a listener that was shut down for ready ever after, so it is registered anew.
            self.feed.set(Vec::new());
            // A socket that was bound to port 0 has lost its port, and any other is still bound.
            _ = net::bind(&self.own, &self.address);
            net::listen(&self.own, i32::MAX)?;
            self.publish();
        }
        self.take_connections();
        Ok(())
    }

    /// Has new connections refused, and frees the port.
    pub(super) fn close(mut self) {
        let mut listeners = std::mem::take(&mut self.former);
        listeners.push(self.own.clone());
        for listener in listeners {
            shut_down(&listener);
        }
    }

    /// Closes the former listeners if the successor has not bound beside ours, and so may not hold them.
    ///
    /// Such a successor has either dropped the port, or accepts from our listener alone. The former
    /// ones would then get connections as soon as the kernel renumbered the group.
    pub(super) fn leave_to_successor(&mut self) {
        if sockopt::socket_reuseport(&self.own) == Ok(false) {
            self.close_oldest();
            self.close_former();
        }
    }

    /// Closes the oldest listener. The kernel moves ours to index 0, where it stays whichever
    /// others close.
    ///
    /// In between, a handshake can begin on any of the others. Give it time before
    /// [`close_former`](Self::close_former).
    pub(super) fn close_oldest(&mut self) {
        if self.has_former() {
            let oldest = self.former.remove(0);
            self.publish();
            shut_down(&oldest);
            self.steer(0);
        }
    }

    pub(super) fn close_former(&mut self) {
        let former = std::mem::take(&mut self.former);
        self.publish();
        for listener in former {
            shut_down(&listener);
        }
    }

    fn new(
        requested: SocketAddr,
        own: TcpListener,
        former: Vec<TcpListener>,
    ) -> io::Result<(Self, SharedListener)> {
        for listener in former.iter().chain([&own]) {
            listener.set_nonblocking(true)?;
        }
        let address = own.local_addr()?;
        let (in_use, user) = io::pipe()?;
        let feed = Feed::default();
        let listener = SharedListener::new(address, feed.clone(), user);
        let former = former.into_iter().map(Arc::new).collect();
        Ok((Self { requested, in_use, address, own: own.into(), former, feed }, listener))
    }

    /// Has the kernel give new connections to this process's listener, which is the group's last.
    fn take_connections(&self) {
        if self.has_former() {
            self.steer(self.former.len());
            // The listener stays in its group without this option. A successor must set it again to
            // bind beside us, which is how `leave_to_successor` knows that it has.
            _ = sockopt::set_socket_reuseport(&self.own, false);
        }
    }

    fn steer(&self, index: usize) {
        if let Err(error) = steer_group(&*self.own, index as u32) {
            tracing::warn!(
                "cannot steer the TCP connections of {} ({error}), so an old process's cgroup \
                 judges some of them: stop the old processes with SIGTERM",
                self.requested
            );
        }
    }

    /// Tells the `SharedListener` which sockets to accept from.
    fn publish(&self) {
        self.feed.set(self.listeners().cloned().collect());
    }
}

impl Drop for TcpPort {
    fn drop(&mut self) {
        self.feed.set(Vec::new());
    }
}

pub(super) fn is_listening(socket: impl AsFd) -> bool {
    sockopt::socket_acceptconn(socket) == Ok(true)
}

/// Unlike closing, this takes effect whoever else has a descriptor.
pub(super) fn shut_down(listener: &TcpListener) {
    // The socket stays bound, and this option lets a later listener be bound all the same.
    _ = sockopt::set_socket_reuseaddr(listener, true);
    // Two processes may both do this. A second `shutdown` would mark the socket, and once it
    // listened again all its connections would begin at their end of file.
    _ = net::connect_unspec(listener);
}

fn bind_beside(old: &TcpListener, address: SocketAddr) -> io::Result<TcpListener> {
    let socket = twin(old, address)?;
    // A group has one owner, and root may take over from another user.
    let owner = fstat(old)?.st_uid;
    if fstat(&socket)?.st_uid != owner {
        fchown(&socket, Some(Uid::from_raw(owner)), None)?;
    }
    sockopt::set_socket_reuseport(old, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket.into())
}
