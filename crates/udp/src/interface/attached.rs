//! The state of an attached device, shared by its sockets and its control thread.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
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
    control::{
        self, Channel,
        audit::{Audit, Tally},
        steering::Steering,
    },
    lock,
    program::{Gate, KernelFilter, Verdicts},
    rx::{GatedRx, Receiver},
    stats::{Counters, FrameCount},
    sys, try_lock,
    tx::{self, Sender},
};

/// How long closing waits for queued frames to leave.
const LINGER: Nanos = 200 * MILLISECOND;

/// Why an attached interface carries nothing on AF_XDP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum KernelReason {
    Certain(String),
    /// One packet on AF_XDP refutes it.
    UntilFirstPacket(&'static str),
}

impl KernelReason {
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Certain(text) => text,
            Self::UntilFirstPacket(text) => text,
        }
    }
}

/// Queue `q` belongs to receive shard `q % receivers.len()`, and sender `s` uses queue `s`.
pub(crate) struct Attached {
    pub(crate) steering: Mutex<Steering>,
    pub(crate) filter: Mutex<KernelFilter>,
    pub(crate) verdicts: Verdicts,
    gates: Vec<Gate>,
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
    /// As of the last time that each receiver, and then each sender, was free to be counted.
    frame_counts: Mutex<Vec<FrameCount>>,
    pub(crate) kernel_reason: Mutex<Option<KernelReason>>,
    pub(crate) undelivered: AtomicU64,
    pub(crate) deaf_queues: AtomicU64,
}

impl Attached {
    pub(super) fn new(
        attachment: Attachment,
        options: &Builder,
        common: Arc<Common>,
    ) -> io::Result<(Self, control::Setup)> {
        let Attachment { link, program, queues, datapath, device } = attachment;
        let (plan, shards) = (queues.plan, options.workers.min(queues.bound.len()));
        let gates: Vec<_> = (0..queues.bound.len()).map(|queue| program.gate(queue)).collect();
        let mut rings: Vec<Vec<_>> = (0..shards).map(|_| Vec::new()).collect();
        let (mut senders, mut sockets, mut huge) = (Vec::new(), Vec::new(), 0);
        for (index, (queue, socket)) in queues.bound.into_iter().enumerate() {
            let layout = plan.layout(index as u32);
            rings[index % shards].push(GatedRx::new(
                queue.rx,
                gates[index].clone(),
                layout.rx_ring,
            ));
            if index < plan.senders as usize {
                senders.push(Mutex::new(Sender::new(queue.tx)));
            }
            if socket.has_huge_pages() {
                huge += layout.bytes();
            }
            sockets.push(socket);
        }
        let frame_capacity = plan.layout(0).frame_capacity();
        let receiver = |rings| Receiver::new(rings, device.index, common.tap.clone());
        let readiness = |shard| readiness(&sockets[shard..], shards);
        let (control, requests) = Channel::new()?;
        let max_packet = device.longest_steered_packet(frame_capacity);
        let attached = Self {
            steering: Mutex::new(Steering::new(link, program.bindings, max_packet)),
            filter: Mutex::new(program.filter),
            verdicts: program.verdicts,
            gates,
            readiness: (0..shards).map(readiness).collect::<io::Result<_>>()?,
            namespace: sys::namespace_of(&sockets[0]),
            sockets,
            receivers: rings.into_iter().map(receiver).collect(),
            frame_counts: Mutex::new(vec![FrameCount::default(); shards + senders.len()]),
            senders,
            control,
            common,
            ifindex: device.index,
            datapath,
            frame_capacity,
            batch_size: options.batch_size,
            spin_time: options.spin_time.as_nanos() as Nanos,
            wait: options.wait,
            cannot_busy_poll: AtomicBool::new(false),
            memory: (plan.bytes(), huge),
            kernel_reason: Mutex::new(None),
            undelivered: AtomicU64::new(0),
            deaf_queues: AtomicU64::new(0),
        };
        let setup = control::Setup {
            requests,
            sockets: program.sockets,
            leases: program.leases,
            ipv4_checksum: options.ipv4_checksum,
            largest_safe_ring: device.largest_safe_ring(&plan),
            largest_safe_mtu: device.largest_safe_mtu(datapath, plan.layout(0).frame_size),
        };
        Ok((attached, setup))
    }

    pub(crate) fn queue_count(&self) -> usize {
        self.sockets.len()
    }

    pub(crate) fn socket(&self, queue: usize) -> &Socket {
        &self.sockets[queue]
    }

    /// Runs one round of a queue's audit. An idle queue costs no lock and no system call.
    pub(crate) fn audit(&self, queue: usize, audit: &mut Audit) {
        let redirected = self.gates[queue].redirected();
        if !audit.is_due(redirected) {
            return;
        }
        let kernel = self.sockets[queue].stats();
        let dropped = kernel.map_or(0, |kernel| kernel.rx_dropped + kernel.rx_ring_full);
        let shards = self.receivers.len();
        self.receivers[queue % shards].with_queue(queue / shards, |rx| {
            audit.check(Tally { redirected, arrived: rx.arrived(), dropped });
            rx.set_written_off(audit.written_off());
        });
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

    /// Services the rings when no socket does: after a link reset, or once the sending socket
    /// has closed.
    pub(crate) fn service_rings(&self) {
        if self.datapath == Datapath::ZeroCopy {
            self.sockets.iter().for_each(Socket::poll_driver);
        }
        for (sender, counters) in self.senders.iter().zip(&self.common.counters) {
            lock(sender).service(&self.context(counters, self.common.now()));
        }
        self.count_frames(&mut Stats::default());
    }

    pub(super) fn linger(&self) {
        let deadline = self.common.now() + LINGER;
        while self.control.is_running() && self.common.now() < deadline {
            self.service_rings();
            if !self.senders.iter().any(|sender| lock(sender).has_work()) {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Waits for no lock of the packet path, so that a tap may call it.
    pub(super) fn add_to(&self, stats: &mut Stats) {
        self.verdicts.add_to(stats);
        self.count_frames(stats);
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
        stats.queues_deaf = self.deaf_queues.load(Ordering::Relaxed);
        stats.rx_dropped_undelivered = self.undelivered.load(Ordering::Relaxed);
        stats.frame_memory_bytes = self.memory.0 as u64;
        stats.huge_page_bytes = self.memory.1 as u64;
    }

    fn count_frames(&self, stats: &mut Stats) {
        let receivers = self.receivers.iter().map(Receiver::count_frames);
        let senders = self.senders.iter().map(|sender| Some(try_lock(sender)?.count_frames()));
        for (known, fresh) in lock(&self.frame_counts).iter_mut().zip(receivers.chain(senders)) {
            *known = fresh.unwrap_or(*known);
            known.add_to(stats);
        }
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
