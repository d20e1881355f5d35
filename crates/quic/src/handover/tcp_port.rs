//! A process's own TCP listener, beside those of its predecessors.
//!
//! A connection belongs to the cgroup of its listener, so each process makes its own. They form one
//! reuse-port group, whose program picks the newest by its index. The kernel numbers a group's
//! sockets as they join, and moves the last into the place of one that leaves. So the newest process
//! holds all older listeners, which keeps their numbers, until no older process is left to need one.
//! It accepts from them too, for the handshakes that had begun there.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
};

use rustix::{
    fs::{Uid, fchown, fstat},
    net::{self, Shutdown, sockopt},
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
    own: Arc<TcpListener>,
    /// The older processes' listeners, in the order in which they joined the group, which `own` joins last.
    former: Vec<Arc<TcpListener>>,
    feed: Feed,
}

impl TcpPort {
    /// A port that no other process has.
    pub(super) fn first(requested: SocketAddr, own: TcpListener) -> io::Result<Self> {
        own.set_nonblocking(true)?;
        Ok(Self { requested, own: own.into(), former: Vec::new(), feed: Feed::default() })
    }

    /// Binds beside `offered`, which is a predecessor's [`listeners`](Self::listeners).
    ///
    /// The new socket gets no connection until it is [opened](Self::open).
    pub(super) fn beside(requested: SocketAddr, mut offered: Vec<TcpListener>) -> io::Result<Self> {
        let address = offered[0].local_addr()?;
        if offered.len() > MAX_FORMER_LISTENERS {
            return Err(io::Error::other(format!(
                "old processes have kept running through {MAX_FORMER_LISTENERS} upgrades: stop them with SIGTERM"
            )));
        }
        let own = bind_beside(&offered[0], address).map_err(|error| cannot_bind(address, error))?;
        // The predecessor offers its own listener first, but that one joined the group last.
        offered.rotate_left(1);
        for listener in &offered {
            listener.set_nonblocking(true)?;
        }
        let former = offered.into_iter().map(Arc::new).collect();
        Ok(Self { requested, own: own.into(), former, feed: Feed::default() })
    }

    pub(super) fn shared_listener(&self) -> io::Result<SharedListener> {
        Ok(SharedListener::new(self.own.local_addr()?, self.feed.clone()))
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

    /// Has the kernel give new connections to this process's listener, which is the group's last.
    pub(super) fn take_connections(&self) {
        if self.has_former() {
            self.steer(self.former.len());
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
            self.close(&[oldest]);
            self.steer(0);
        }
    }

    pub(super) fn close_former(&mut self) {
        let former = std::mem::take(&mut self.former);
        self.close(&former);
    }

    fn close(&self, listeners: &[Arc<TcpListener>]) {
        self.publish();
        for listener in listeners {
            // Unlike closing, this takes effect whoever else has a descriptor.
            _ = net::shutdown(listener, Shutdown::Both);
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
