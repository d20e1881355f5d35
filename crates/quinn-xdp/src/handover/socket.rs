//! An endpoint's socket on a port that several processes share.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex, OnceLock, PoisonError, atomic::Ordering::SeqCst},
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use qxdp_quic::{Keyring, Router, random};

use super::{message::Keys, switchboard::Switchboard};
use crate::{
    socket::XdpSocket,
    workers::{ChosenKeys, Sharing},
};

/// What a handover and its workers both hold.
#[derive(Clone)]
pub(super) struct SharedPorts {
    pub(super) switchboard: Arc<Switchboard>,
    pub(super) inherited: Option<Keys>,
    /// The keyring and the key for resets, once the workers have started.
    pub(super) agreed: Arc<OnceLock<(Keyring, [u8; 64])>>,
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
        sockets: Vec<XdpSocket>,
        router: Router,
    ) -> Arc<dyn AsyncUdpSocket> {
        Arc::new(SharedSocket {
            switchboard: self.switchboard.clone(),
            port,
            worker,
            sockets: sockets.into_iter().map(Arc::new).collect(),
            reader: Mutex::new(Reader { router, turn: 0 }),
        })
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
    /// The first sends. There are more if an older process had more workers.
    sockets: Vec<Arc<XdpSocket>>,
    reader: Mutex<Reader>,
}

struct Reader {
    router: Router,
    /// The source to read first: a socket, or after those the inbox. None starves another.
    turn: usize,
}

impl SharedSocket {
    /// Reads from one socket, and leaves only this endpoint's datagrams in the buffers.
    fn poll_socket(
        &self,
        socket: &XdpSocket,
        router: &mut Router,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let port = &self.switchboard.ports[self.port];
        if !port.is_read.load(SeqCst) {
            return Poll::Pending;
        }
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
        let Reader { router, turn } =
            &mut *self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let line = &self.switchboard.ports[self.port].lines[usize::from(self.worker)];
        let mut poll_next = || {
            let source = self.sockets.get(*turn);
            *turn = if source.is_some() { *turn + 1 } else { 0 };
            match source {
                Some(socket) => {
                    line.is_sorting.store(true, SeqCst);
                    let polled = self.poll_socket(socket, router, cx, buffers, meta);
                    line.is_sorting.store(false, SeqCst);
                    polled
                }
                None => match line.inbox.take(cx.waker(), buffers, meta) {
                    0 => Poll::Pending,
                    filled => Poll::Ready(Ok(filled)),
                },
            }
        };
        // The inbox's waker also tells that the port is to be read, which can happen before the
        // waker is in place.
        let was_read = self.switchboard.ports[self.port].is_read.load(SeqCst);
        let polled = (0..=self.sockets.len()).map(|_| poll_next()).find(Poll::is_ready);
        if !was_read && self.switchboard.ports[self.port].is_read.load(SeqCst) {
            cx.waker().wake_by_ref();
        }
        polled.unwrap_or(Poll::Pending)
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.sockets[0].clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.sockets[0].try_send(transmit)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.sockets[0].local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.sockets[0].max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.sockets[0].max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.sockets[0].may_fragment()
    }
}

impl fmt::Debug for SharedSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedSocket({:?})", self.sockets)
    }
}
