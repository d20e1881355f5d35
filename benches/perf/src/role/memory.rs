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
use qxdp_h3::{Identity, Limits, Server, Site};
use qxdp_umem::{Layout, Queue, Rx, Tx};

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
    let (up, down) = (lane(near.tx, far.rx), lane(far.tx, near.rx));
    let client_address = SocketAddr::new(server_address.ip(), 1);
    let open = |out, inbound, local, peer, config| {
        let socket = Arc::new(Socket { out, inbound, local, peer });
        Endpoint::new_with_abstract_socket(
            Default::default(),
            config,
            socket,
            Arc::new(TokioRuntime),
        )
    };

    let server = Server::new(Site::open(std::env::temp_dir())?.synthetic(true), Limits::default());
    let config = server
        .quic_config(&Identity::self_signed(["localhost"])?, quinn_xdp::transport_preset())?;
    let lanes = (down.clone(), up.clone());
    thread::spawn(move || {
        super::setup::pin(server_core.as_slice())?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            server
                .serve(open(lanes.0, lanes.1, server_address, client_address, Some(config))?)
                .await;
            anyhow::Ok(())
        })
    });
    Ok(open(up, down, client_address, server_address, None)?)
}

/// One direction.
struct Lane {
    /// With the task that waits for room.
    sender: Mutex<(Tx, Option<Waker>)>,
    receiver: Mutex<Rx>,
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
            let mut frame = tx.take().ok_or(io::ErrorKind::WouldBlock)?;
            tx.pool().copy(&mut frame, segment).map_err(io::Error::other)?;
            tx.submit(frame).map_err(io::Error::other)?;
        }
        tx.kick()?;
        tx.reclaim();
        lock(&self.out.reader).take().into_iter().for_each(Waker::wake);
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
            waiter.take().into_iter().for_each(Waker::wake);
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
            buffers[used - 1][meta[used - 1].len..][..frame.len()].copy_from_slice(frame);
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

/// Remembers one waiter, so it serves one connection.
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
