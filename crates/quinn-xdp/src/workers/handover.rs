//! Hands each packet to the worker that owns its connection, before quinn sees it.
//!
//! A NIC picks the queue by address and port, and XDP cannot change that. So after a client
//! migrates, its packets arrive at another worker, whose endpoint would answer with a reset.

use std::{
    collections::VecDeque,
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker, ready},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use qxdp_quic::{Router, destination_id, is_long_header};
use qxdp_udp::{Interface, quic};

use crate::{IdRotation, XdpSocket, slots::Slots};

/// The most datagrams, and the most bytes, that wait for one worker.
const MAX_DATAGRAMS: usize = 2048;
const MAX_BYTES: usize = 3 << 20;
/// A spare buffer larger than this is not kept.
const SPARE_CAPACITY: usize = 4096;

pub(super) struct Group {
    nic: Interface,
    ids: IdRotation,
    shards: usize,
    inboxes: Vec<Inbox>,
}

impl Group {
    pub(super) fn new(nic: &Interface, ids: IdRotation, workers: usize) -> Self {
        Self {
            nic: nic.clone(),
            ids,
            shards: quic::shards(nic),
            inboxes: (0..workers).map(|_| Inbox::default()).collect(),
        }
    }

    /// The worker that should see a datagram which `receiver` has read.
    fn owner(&self, router: &mut Router, datagram: &[u8], receiver: usize) -> usize {
        match router.worker(datagram).filter(|&worker| worker < self.inboxes.len()) {
            Some(worker) => worker,
            // The client chose this ID. Any worker that shares the queue may read its next
            // packet, so they must agree on which of them takes the connection.
            _ if is_long_header(datagram) => {
                let id = destination_id(datagram, 0).unwrap_or_default();
                let first = receiver % self.shards;
                let sharers = (self.inboxes.len() - first).div_ceil(self.shards);
                let hash: usize = id.iter().map(|&byte| usize::from(byte)).sum();
                first + hash % sharers * self.shards
            }
            _ => receiver,
        }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Inbox {
    /// Lets the owner skip the lock: clear while the queue is empty and its waker is in place.
    attention: AtomicBool,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    datagrams: VecDeque<(RecvMeta, Vec<u8>)>,
    bytes: usize,
    spare: Vec<Vec<u8>>,
    owner: Option<Waker>,
}

impl Inbox {
    fn post(&self, meta: RecvMeta, datagram: &[u8]) -> bool {
        let queue = &mut *lock(&self.queue);
        if queue.datagrams.len() >= MAX_DATAGRAMS || queue.bytes + datagram.len() > MAX_BYTES {
            return false;
        }
        let mut copy = queue.spare.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(datagram);
        queue.bytes += datagram.len();
        queue.datagrams.push_back((meta, copy));
        if !self.attention.swap(true, Ordering::AcqRel)
            && let Some(owner) = &queue.owner
        {
            owner.wake_by_ref();
        }
        true
    }

    fn collect(&self, waker: &Waker, slots: &mut Slots<'_, '_>) {
        let queue = &mut *lock(&self.queue);
        queue.owner.get_or_insert_with(|| waker.clone());
        while slots.free() > 0
            && let Some((meta, datagram)) = queue.datagrams.pop_front()
        {
            slots.push(meta, &datagram);
            queue.bytes -= datagram.len();
            if datagram.capacity() <= SPARE_CAPACITY {
                queue.spare.push(datagram);
            }
        }
        self.attention.store(!queue.datagrams.is_empty(), Ordering::Release);
    }
}

/// One worker's socket. Only its endpoint's driver task reads it.
pub(super) struct Steered {
    socket: Arc<XdpSocket>,
    router: Mutex<Router>,
    group: Arc<Group>,
    worker: usize,
}

impl Steered {
    pub(super) fn new(socket: Arc<XdpSocket>, group: Arc<Group>, worker: usize) -> Self {
        group.inboxes[worker].attention.store(true, Ordering::Release);
        Self { socket, router: Mutex::new(group.ids.router()), group, worker }
    }

    /// Posts the datagrams of other workers, and closes the gaps that they leave.
    fn sort(&self, router: &mut Router, buffer: &mut [u8], meta: &mut RecvMeta) {
        let (mut kept, mut handed, mut dropped) = (0, 0, 0);
        for start in (0..meta.len).step_by(meta.stride.max(1)) {
            let range = start..meta.len.min(start + meta.stride);
            let owner = self.group.owner(router, &buffer[range.clone()], self.worker);
            if owner == self.worker {
                if kept != start {
                    buffer.copy_within(range.clone(), kept);
                }
                kept += range.len();
            } else if self.group.inboxes[owner].post(*meta, &buffer[range]) {
                handed += 1;
            } else {
                dropped += 1;
            }
        }
        meta.len = kept;
        quic::count_handover(&self.group.nic, self.worker, handed, dropped);
    }
}

impl AsyncUdpSocket for Steered {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket.try_send(transmit)
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let inbox = &self.group.inboxes[self.worker];
        let mut posted = 0;
        if inbox.attention.load(Ordering::Acquire) {
            // The other half of the slots is for the socket, so that neither starves.
            let half = buffers.len().div_ceil(2);
            let mut slots = Slots::new(&mut buffers[..half], meta);
            inbox.collect(cx.waker(), &mut slots);
            posted = slots.used();
        }
        let (buffers, meta) = (&mut buffers[posted..], &mut meta[posted..]);
        let received = match self.socket.poll_recv(cx, buffers, meta) {
            Poll::Pending | Poll::Ready(Err(_)) if posted > 0 => 0,
            polled => ready!(polled)?,
        };
        let router = &mut *lock(&self.router);
        for (buffer, meta) in buffers.iter_mut().zip(meta).take(received) {
            self.sort(router, buffer, meta);
        }
        Poll::Ready(Ok(posted + received))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.socket.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

impl fmt::Debug for Steered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} on {:?}", self.worker, self.socket)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
