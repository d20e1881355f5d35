//! What a handover and its workers share, between the making of the endpoints and the takeover.
//!
//! The endpoints are made first, so that nothing slow or likely to fail is left for the moment in
//! which traffic waits. Their kernel sockets come last, since binding those takes the traffic.

use std::{
    io,
    net::UdpSocket,
    sync::{Arc, Mutex, OnceLock, PoisonError, Weak},
};

use qxdp_udp::SocketBuilder;
use tokio::runtime::Handle;

use super::{demux::Demux, message::Keys, sorter::Sorter};
use crate::{
    Keyring, QuicSocket, Router, random::random, socket::SocketState,
    workers::sockets::adopt_member,
};

pub(crate) struct SharedPorts {
    pub(super) demux: Arc<Demux>,
    /// The old process's keys, if there is an old process.
    inherited: Option<Keys>,
    settled: OnceLock<SettledKeys>,
    pending: Mutex<Vec<PendingSocket>>,
}

impl SharedPorts {
    /// Merges the caller's keys with the old process's, before any endpoint is made.
    ///
    /// What the caller has set wins. Returns the secret for stateless resets.
    pub(crate) fn settle_keys(
        &self,
        keyring: &Keyring,
        has_own_ids: bool,
        mut reset_secret: Option<[u8; 64]>,
    ) -> io::Result<[u8; 64]> {
        keyring.set_generation(self.demux.generation);
        if let Some(inherited) = &self.inherited {
            keyring.inherit(&inherited.ids, has_own_ids)?;
            reset_secret.get_or_insert(inherited.reset_secret);
        }
        let reset_secret = reset_secret.map_or_else(random, Ok)?;
        _ = self.settled.set(SettledKeys { keyring: keyring.clone(), reset_secret });
        Ok(reset_secret)
    }

    /// The socket of `worker` for the address with index `port`. Call this in the worker's runtime.
    pub(crate) fn socket(
        &self,
        port: usize,
        worker: usize,
        options: SocketBuilder,
        keyring: &Keyring,
    ) -> QuicSocket {
        let sorter = Sorter::new(self.demux.clone(), port, worker as u8, Router::new(keyring));
        let socket = QuicSocket::pending(sorter);
        let state = Arc::downgrade(&socket.state);
        let pending = PendingSocket { state, port, worker, options, runtime: Handle::current() };
        self.pending.lock().unwrap_or_else(PoisonError::into_inner).push(pending);
        socket
    }

    pub(super) fn new(demux: Demux, inherited: Option<Keys>) -> Self {
        Self { demux: demux.into(), inherited, settled: OnceLock::new(), pending: Mutex::default() }
    }

    /// `None` until the workers have been spawned.
    pub(super) fn settled_keys(&self) -> Option<SettledKeys> {
        self.settled.get().cloned()
    }

    /// The first worker's runtime, from when its endpoints are made until they get their sockets.
    pub(super) fn first_runtime(&self) -> Option<Handle> {
        let pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        pending.first().map(|pending| pending.runtime.clone())
    }

    /// Gives each endpoint its kernel socket. `groups` has, for each address, one for each worker.
    pub(super) fn adopt(&self, groups: &[&[UdpSocket]]) -> io::Result<()> {
        for pending in self.pending.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            let Some(state) = pending.state.upgrade() else {
                let problem = "an endpoint has ended: keep the workers running while taking over";
                return Err(io::Error::other(problem));
            };
            let _runtime = pending.runtime.enter();
            // The next process is offered this socket, and may hold it after we end.
            let options = pending.options.shared(true);
            state.set_udp(adopt_member(options, groups[pending.port], pending.worker)?);
        }
        Ok(())
    }
}

/// The keys that this process's endpoints use, and that its successor will be offered.
#[derive(Clone)]
pub(super) struct SettledKeys {
    pub(super) keyring: Keyring,
    pub(super) reset_secret: [u8; 64],
}

/// An endpoint's socket that has yet to get its kernel socket.
struct PendingSocket {
    state: Weak<SocketState>,
    port: usize,
    worker: usize,
    options: SocketBuilder,
    runtime: Handle,
}
