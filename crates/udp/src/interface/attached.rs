//! The state of an attached device, shared by its sockets and its control thread.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use qxdp_umem::Socket;
use rustix::event::epoll;

use super::Common;
use crate::{
    Builder, Datapath, MILLISECOND, Nanos, Stats, Wait,
    attach::Attachment,
    control::{Channel, steering::Steering},
    lock,
    program::KernelFilter,
    rx::Receiver,
    stats::Counters,
    sys,
    tx::{self, Sender},
};

/// How long closing waits for queued frames to leave.
const LINGER: Nanos = 200 * MILLISECOND;

/// Queue `q` belongs to receive shard `q % receivers.len()`, and sender `s` uses queue `s`.
pub(crate) struct Attached {
    pub(crate) steering: Mutex<Steering>,
    pub(crate) filter: Mutex<KernelFilter>,
    /// One for each shard: ready when any of its queues is.
    readiness: Vec<OwnedFd>,
    sockets: Vec<Socket>,
    pub(crate) receivers: Vec<Receiver>,
    pub(crate) senders: Vec<Mutex<Sender>>,
    pub(crate) control: Channel,
    pub(crate) common: Arc<Common>,
    pub(crate) ifindex: u32,
    pub(crate) namespace: Option<[u8; 8]>,
    pub(crate) datapath: Datapath,
    pub(crate) frame_capacity: usize,
    pub(crate) batch_size: usize,
    pub(crate) spin_time: Nanos,
    wait: Wait,
    cannot_busy_poll: AtomicBool,
    /// Bytes of frames: all of them, and those on huge pages.
    memory: (usize, usize),
}

impl Attached {
    pub(super) fn new(
        attachment: Attachment,
        options: &Builder,
        control: Channel,
        common: Arc<Common>,
    ) -> io::Result<Self> {
        let Attachment { link, program, queues, plan, datapath, ifindex } = attachment;
        let shards = options.workers.min(queues.len());
        let mut rings: Vec<Vec<_>> = (0..shards).map(|_| Vec::new()).collect();
        let (mut senders, mut sockets, mut huge) = (Vec::new(), Vec::new(), 0);
        for (index, (queue, socket)) in queues.into_iter().enumerate() {
            rings[index % shards].push(queue.rx);
            if index < plan.senders as usize {
                senders.push(Mutex::new(Sender::new(queue.tx)));
            }
            if socket.has_huge_pages() {
                huge += plan.layout(index as u32).bytes();
            }
            sockets.push(socket);
        }
        let frame_capacity = plan.layout(0).frame_capacity();
        let receiver = |rings| Receiver::new(rings, ifindex, common.tap.clone());
        let readiness = |shard| readiness(&sockets[shard..], shards);
        Ok(Self {
            steering: Mutex::new(Steering::new(link, program.bindings, frame_capacity)),
            filter: Mutex::new(program.filter),
            readiness: (0..shards).map(readiness).collect::<io::Result<_>>()?,
            namespace: sys::namespace_of(&sockets[0]),
            sockets,
            receivers: rings.into_iter().map(receiver).collect(),
            senders,
            control,
            common,
            ifindex,
            datapath,
            frame_capacity,
            batch_size: options.batch_size,
            spin_time: options.spin_time.as_nanos() as Nanos,
            wait: options.wait,
            cannot_busy_poll: AtomicBool::new(false),
            memory: (plan.bytes(), huge),
        })
    }

    /// A descriptor that becomes readable when a frame reaches the shard.
    pub(crate) fn readiness(&self, shard: usize) -> io::Result<OwnedFd> {
        self.readiness[shard].try_clone()
    }

    #[inline]
    pub(crate) fn context<'a>(&'a self, counters: &'a Counters, now: Nanos) -> tx::Context<'a> {
        tx::Context {
            now,
            running: self.control.is_running(),
            interface: &self.common.name,
            counters,
            limiter: self.common.limiter.as_ref(),
            tap: self.common.tap.as_ref(),
        }
    }

    #[inline]
    pub(crate) fn wait(&self) -> Wait {
        match self.wait {
            Wait::BusyPoll if self.cannot_busy_poll.load(Ordering::Relaxed) => Wait::Spin,
            wait => wait,
        }
    }

    /// Runs the driver's poll for each queue of a shard.
    pub(crate) fn busy_poll(&self, shard: usize) {
        self.sockets[shard..].iter().step_by(self.receivers.len()).for_each(Socket::poll_driver);
    }

    /// Call this once a frame has arrived, which is when older kernels learn the NAPI id.
    pub(crate) fn check_busy_poll(&self) {
        if !self.sockets.iter().any(Socket::has_napi_id)
            && !self.cannot_busy_poll.swap(true, Ordering::Relaxed)
        {
            let interface = &self.common.name;
            tracing::warn!(
                interface,
                "the socket has no NAPI id, so it spins instead of busy polling"
            );
        }
    }

    /// Does what no socket may be left to do: after a link reset, or once the sender has closed.
    pub(crate) fn tend(&self) {
        if self.datapath == Datapath::ZeroCopy {
            self.sockets.iter().for_each(Socket::poll_driver);
        }
        for (sender, counters) in self.senders.iter().zip(&self.common.counters) {
            lock(sender).service(&self.context(counters, self.common.now()));
        }
    }

    pub(super) fn linger(&self) {
        let deadline = self.common.now() + LINGER;
        while self.control.is_running() && self.common.now() < deadline {
            self.tend();
            if !self.senders.iter().any(|sender| lock(sender).has_work()) {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub(super) fn add_to(&self, stats: &mut Stats) {
        lock(&self.filter).add_to(stats);
        self.receivers.iter().for_each(|receiver| receiver.add_to(stats));
        self.senders.iter().for_each(|sender| lock(sender).add_to(stats));
        for kernel in self.sockets.iter().filter_map(|socket| socket.stats().ok()) {
            stats.rx_dropped_no_frame += kernel.rx_dropped;
            stats.rx_dropped_ring_full += kernel.rx_ring_full;
            stats.ring_fill_empty += kernel.rx_fill_ring_empty;
            stats.ring_rx_invalid += kernel.rx_invalid_descs;
            stats.ring_tx_invalid += kernel.tx_invalid_descs;
            stats.ring_tx_empty += kernel.tx_ring_empty;
        }
        stats.link_up = self.control.is_running().into();
        stats.queues = self.sockets.len() as u64;
        (stats.frame_memory_bytes, stats.huge_page_bytes) =
            (self.memory.0 as u64, self.memory.1 as u64);
    }
}

/// Every `step`th socket behind one descriptor, so that 64 queues cost a socket only one.
fn readiness(sockets: &[Socket], step: usize) -> io::Result<OwnedFd> {
    if sockets.len() <= step {
        return sockets[0].as_fd().try_clone_to_owned();
    }
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for socket in sockets.iter().step_by(step) {
        epoll::add(&set, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    Ok(set)
}
