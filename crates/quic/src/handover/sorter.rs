//! Receiving for one endpoint, on a port that several processes share.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::SeqCst},
    task::{Context, Poll, ready},
};

use qxdp_udp::{RecvMeta, UdpSocket};

use super::demux::{Demux, Port, WorkerSlot};
use crate::Router;

/// Reads an endpoint's socket and its inbox, and passes on the datagrams that are not its own.
pub(crate) struct Sorter {
    demux: Arc<Demux>,
    /// The index of the endpoint's address.
    port: usize,
    worker: u8,
    /// Only the endpoint's task takes this lock.
    state: Mutex<State>,
}

impl Sorter {
    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.port().address
    }

    /// Receives from the inbox or from `udp`, which is `None` until the process takes over.
    pub(crate) fn poll_recv(
        &self,
        udp: Option<&UdpSocket>,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        // The socket and the inbox take turns to go first, so that neither starves the other.
        let mut skipped_socket = false;
        for _ in 0..2 {
            let is_inbox_turn = state.is_inbox_turn;
            state.is_inbox_turn = !is_inbox_turn;
            if is_inbox_turn {
                let filled = self.slot().inbox.take(cx.waker(), buffers, meta);
                if filled > 0 {
                    return Poll::Ready(Ok(filled));
                }
                continue;
            }

            // This flag is raised before `is_read` is checked, and `Demux::stop_reading` does the
            // reverse. So either the read is skipped, or `stop_reading` waits for its end.
            self.slot().is_sorting.store(true, SeqCst);
            let polled = match udp {
                Some(udp) if self.port().is_read.load(SeqCst) => {
                    self.poll_socket(udp, &mut state.router, cx, buffers, meta)
                }
                _ => {
                    skipped_socket = true;
                    Poll::Pending
                }
            };
            self.slot().is_sorting.store(false, SeqCst);
            if polled.is_ready() {
                return polled;
            }
        }
        // `Demux::start_reading` wakes the inbox's waker, but may have run before that was in place.
        if skipped_socket && self.port().is_read.load(SeqCst) {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    pub(super) fn new(demux: Arc<Demux>, port: usize, worker: u8, router: Router) -> Self {
        Self { demux, port, worker, state: Mutex::new(State { router, is_inbox_turn: false }) }
    }

    /// Reads from the socket, and leaves only this endpoint's datagrams in the buffers.
    fn poll_socket(
        &self,
        udp: &UdpSocket,
        router: &mut Router,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let filled = ready!(udp.poll_recv_merged(cx, buffers, meta))?;
        let port = self.port();
        for (buffer, meta) in buffers.iter_mut().zip(meta).take(filled) {
            let mut kept_len = 0;
            for start in (0..meta.len).step_by(meta.stride.max(1)) {
                let end = meta.len.min(start + meta.stride);
                if self.demux.keep_or_pass_on(port, self.worker, router, meta, &buffer[start..end])
                {
                    // Close the gap that any datagram before this one has left.
                    if kept_len != start {
                        buffer.copy_within(start..end, kept_len);
                    }
                    kept_len += end - start;
                }
            }
            // quinn and noq both pass over a buffer that is left empty.
            meta.len = kept_len;
        }
        Poll::Ready(Ok(filled))
    }

    fn port(&self) -> &Port {
        &self.demux.ports[self.port]
    }

    fn slot(&self) -> &WorkerSlot {
        self.port().slot(self.worker)
    }
}

impl fmt::Debug for Sorter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sorter(generation {}, worker {})", self.demux.generation, self.worker)
    }
}

struct State {
    router: Router,
    is_inbox_turn: bool,
}
