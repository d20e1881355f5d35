//! quinn on in-memory rings, with no headers, checksums or kernel: the limit for any socket.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, Waker},
    thread,
};

use anyhow::Result;
use quinn::{
    AsyncUdpSocket, Endpoint, TokioRuntime, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use qxdp_umem::{Layout, Queue, Rx, Tx};

use super::{
    process::{pin, runtime},
    server::http3,
};

/// The most datagrams in one of quinn's transmits.
const SEGMENTS: usize = 10;

/// Starts a server on a thread of its own, and returns an endpoint that is joined to it.
pub(super) fn endpoint(server_address: SocketAddr, server_core: Option<u16>) -> Result<Endpoint> {
    let mut layout = Layout::default();
    layout.rx_ring = 2048;
    let (near, far) = Queue::pair(layout)?;
    let lane = |tx, rx| {
        Arc::new(Lane {
            sender: Mutex::new((tx, None)),
            receiver: Mutex::new(rx),
            reader: Mutex::default(),
        })
    };
    let up = lane(near.tx, far.rx);
    let down = lane(far.tx, near.rx);
    let client_address = SocketAddr::new(server_address.ip(), 1);
    let server_socket = Socket {
        out: down.clone(),
        inbound: up.clone(),
        local: server_address,
        peer: client_address,
    };
    let client_socket =
        Socket { out: up, inbound: down, local: client_address, peer: server_address };
    let open = |socket: Socket, config| {
        let runtime = Arc::new(TokioRuntime);
        Endpoint::new_with_abstract_socket(Default::default(), config, Arc::new(socket), runtime)
    };

    let (server, config) = http3(&std::env::temp_dir(), quinn_xdp::transport_preset())?;
    thread::spawn(move || {
        pin(server_core.as_slice())?;
        runtime()?.block_on(async {
            server.serve(open(server_socket, Some(config))?).await;
            anyhow::Ok(())
        })
    });
    Ok(open(client_socket, None)?)
}

/// One direction between the two endpoints.
struct Lane {
    /// The transmit ring, and the task that waits for room on it.
    sender: Mutex<(Tx, Option<Waker>)>,
    receiver: Mutex<Rx>,
    /// The task that waits for a frame.
    reader: Mutex<Option<Waker>>,
}

struct Socket {
    out: Arc<Lane>,
    inbound: Arc<Lane>,
    local: SocketAddr,
    peer: SocketAddr,
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller(self))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let tx = &mut lock(&self.out.sender).0;
        for segment in transmit.contents.chunks(transmit.segment_size.unwrap_or(usize::MAX)) {
            let mut frame = tx.take(segment.len()).ok_or(io::ErrorKind::WouldBlock)?;
            tx.pool().copy(&mut frame, segment).map_err(io::Error::other)?;
            tx.submit(frame).map_err(io::Error::other)?;
        }
        tx.kick()?;
        tx.reclaim();
        if let Some(reader) = lock(&self.out.reader).take() {
            reader.wake();
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut rx = lock(&self.inbound.receiver);
        if !rx.is_ready() {
            // Frames that found no room wait on the sender's ring.
            let (tx, waiter) = &mut *lock(&self.inbound.sender);
            tx.kick()?;
            tx.reclaim();
            if let Some(waiter) = waiter.take() {
                waiter.wake();
            }
            if !rx.is_ready() {
                *lock(&self.inbound.reader) = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
        let mut used = 0;
        for frame in rx.receive(buffers.len()).iter() {
            // Datagrams of one size share a slot, as they do under GRO.
            if meta[..used].last().is_none_or(|last| last.stride != frame.len()) {
                meta[used] = RecvMeta {
                    addr: self.peer,
                    len: 0,
                    stride: frame.len(),
                    ecn: None,
                    dst_ip: None,
                };
                used += 1;
            }
            buffers[used - 1][meta[used - 1].len..][..frame.len()].copy_from_slice(&frame);
            meta[used - 1].len += frame.len();
        }
        Poll::Ready(Ok(used))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local)
    }

    fn max_transmit_segments(&self) -> usize {
        SEGMENTS
    }

    fn max_receive_segments(&self) -> usize {
        quinn::udp::BATCH_SIZE
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "memory at {}", self.local)
    }
}

/// A lane remembers one waiting task, so this serves only one connection.
#[derive(Debug)]
struct Poller(Arc<Socket>);

impl UdpPoller for Poller {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (tx, waiter) = &mut *lock(&self.0.out.sender);
        if tx.room() >= SEGMENTS {
            return Poll::Ready(Ok(()));
        }
        *waiter = Some(cx.waker().clone());
        Poll::Pending
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("never poisoned")
}
