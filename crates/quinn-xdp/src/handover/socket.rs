//! An endpoint's socket on a port that several processes share.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    pin::Pin,
    sync::{Arc, Mutex, OnceLock, PoisonError, Weak, atomic::Ordering::SeqCst},
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use qxdp_quic::{Keyring, RECEIVE_SEGMENTS, Router, random};

use super::{message::Keys, switchboard::Switchboard};
use crate::{
    socket::XdpSocket,
    workers::{Adopt, ChosenKeys, Sharing},
};

/// What a handover and its workers both hold.
#[derive(Clone)]
pub(super) struct SharedPorts {
    pub(super) switchboard: Arc<Switchboard>,
    pub(super) inherited: Option<Keys>,
    /// The keyring and the key for resets, once the workers have started.
    pub(super) agreed: Arc<OnceLock<(Keyring, [u8; 64])>>,
    /// The endpoints that have yet to get their kernel sockets.
    pub(super) vacancies: Arc<Mutex<Vec<Vacancy>>>,
}

pub(super) struct Vacancy {
    socket: Weak<SharedSocket>,
    adopt: Adopt,
}

impl SharedPorts {
    /// Gives each endpoint its socket. `groups` has, for each address, one for each worker.
    pub(super) fn fill(&self, groups: &[&[UdpSocket]]) -> io::Result<()> {
        let mut vacancies = self.vacancies.lock().unwrap_or_else(PoisonError::into_inner);
        for Vacancy { socket, adopt } in vacancies.drain(..) {
            let shared = socket.upgrade().ok_or_else(|| {
                io::Error::other(
                    "an endpoint has ended: keep the workers running while taking over",
                )
            })?;
            let kernel_socket = groups[shared.port][usize::from(shared.worker)].try_clone()?;
            _ = shared.socket.set(Arc::new(adopt(kernel_socket)?));
        }
        Ok(())
    }
}

impl Sharing for SharedPorts {
    fn agree_on_keys(&self, keyring: &Keyring, chosen: &ChosenKeys) -> io::Result<[u8; 64]> {
        keyring.set_generation(self.switchboard.generation);
        if let Some(keys) = &self.inherited {
            keyring.inherit(&keys.ids, chosen.connection_ids).map_err(|error| {
                let problem =
                    format!("{error}: keep the lengths of the old process, or stop it first");
                io::Error::new(io::ErrorKind::InvalidInput, problem)
            })?;
        }
        let resets = chosen.resets.or(self.inherited.as_ref().map(|keys| keys.resets));
        let resets = resets.map_or_else(random, Ok)?;
        _ = self.agreed.set((keyring.clone(), resets));
        Ok(resets)
    }

    fn share(
        &self,
        port: usize,
        worker: u8,
        adopt: Adopt,
        router: Router,
    ) -> Arc<dyn AsyncUdpSocket> {
        let socket = Arc::new(SharedSocket {
            switchboard: self.switchboard.clone(),
            port,
            worker,
            socket: OnceLock::new(),
            reader: Mutex::new(Reader { router, inbox_first: false }),
        });
        let vacancy = Vacancy { socket: Arc::downgrade(&socket), adopt };
        self.vacancies.lock().unwrap_or_else(PoisonError::into_inner).push(vacancy);
        socket
    }
}

impl fmt::Debug for SharedPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedPorts(generation {})", self.switchboard.generation)
    }
}

struct SharedSocket {
    switchboard: Arc<Switchboard>,
    port: usize,
    worker: u8,
    /// Set as the process takes over. What is sent before then is lost.
    socket: OnceLock<Arc<XdpSocket>>,
    reader: Mutex<Reader>,
}

struct Reader {
    router: Router,
    /// The socket and the inbox take turns, so that neither starves the other.
    inbox_first: bool,
}

impl SharedSocket {
    /// Reads from the socket, and leaves only this endpoint's datagrams in the buffers.
    fn poll_socket(
        &self,
        router: &mut Router,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let port = &self.switchboard.ports[self.port];
        if !port.is_read.load(SeqCst) {
            return Poll::Pending;
        }
        let Some(socket) = self.socket.get() else {
            return Poll::Pending;
        };
        let filled = ready!(socket.poll_recv(cx, buffers, meta))?;
        for (buffer, meta) in buffers.iter_mut().zip(meta).take(filled) {
            let (stride, mut kept) = (meta.stride.max(1), 0);
            for start in (0..meta.len).step_by(stride) {
                let range = start..meta.len.min(start + stride);
                if self.switchboard.keeps(port, self.worker, router, meta, &buffer[range.clone()]) {
                    if kept != start {
                        buffer.copy_within(range.clone(), kept);
                    }
                    kept += range.len();
                }
            }
            // quinn passes over a buffer that is left empty.
            meta.len = kept;
        }
        Poll::Ready(Ok(filled))
    }
}

impl AsyncUdpSocket for SharedSocket {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let Reader { router, inbox_first } =
            &mut *self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let line = &self.switchboard.ports[self.port].lines[usize::from(self.worker)];
        let mut poll_next = || {
            let is_inbox = *inbox_first;
            *inbox_first = !is_inbox;
            if is_inbox {
                return match line.inbox.take(cx.waker(), buffers, meta) {
                    0 => Poll::Pending,
                    filled => Poll::Ready(Ok(filled)),
                };
            }
            line.is_sorting.store(true, SeqCst);
            let polled = self.poll_socket(router, cx, buffers, meta);
            line.is_sorting.store(false, SeqCst);
            polled
        };
        // The inbox's waker also tells that the port is to be read, which can happen before the
        // waker is in place.
        let was_read = self.switchboard.ports[self.port].is_read.load(SeqCst);
        let polled = (0..2).map(|_| poll_next()).find(Poll::is_ready);
        if !was_read && self.switchboard.ports[self.port].is_read.load(SeqCst) {
            cx.waker().wake_by_ref();
        }
        polled.unwrap_or(Poll::Pending)
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        match self.socket.get() {
            Some(socket) => socket.clone().create_io_poller(),
            None => Box::pin(EarlyPoller { shared: self, poller: None }),
        }
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket.get().map_or(Ok(()), |socket| socket.try_send(transmit))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.switchboard.ports[self.port].address)
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.get().map_or(1, |socket| socket.max_transmit_segments())
    }

    fn max_receive_segments(&self) -> usize {
        RECEIVE_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

impl fmt::Debug for SharedSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedSocket({:?})", self.socket.get())
    }
}

/// For an outgoing connection that was begun before its endpoint had a kernel socket.
#[derive(Debug)]
struct EarlyPoller {
    shared: Arc<SharedSocket>,
    poller: Option<Pin<Box<dyn UdpPoller>>>,
}

impl UdpPoller for EarlyPoller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.poller.is_none() {
            self.poller = self.shared.socket.get().map(|socket| socket.clone().create_io_poller());
        }
        match &mut self.poller {
            Some(poller) => poller.as_mut().poll_writable(cx),
            None => Poll::Ready(Ok(())),
        }
    }
}
