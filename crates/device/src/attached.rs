//! The state of an attached device, shared by its sockets and its control thread.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use qxdp_engine::{Claim, Nanos, Question, SocketId};
use qxdp_umem::Socket;
use rustix::event::epoll;

use crate::{
    control::{
        channel::{Channel, RouteRequest},
        routes::SocketOptions,
        steering::Steering,
    },
    error::Error,
    lock::lock,
    options::Datapath,
    program::{Gate, KernelFilter, Verdicts, layout},
    rule_set::RuleSet,
};

/// A device with the program attached.
pub struct Attached {
    // Declared first, so that redirecting stops before the sockets close.
    pub(crate) steering: Mutex<Steering>,
    pub(crate) filter: Mutex<KernelFilter>,
    pub(crate) verdicts: Verdicts,
    pub(crate) gates: Vec<Gate>,
    pub(crate) sockets: Vec<Socket>,
    pub(crate) control: Channel,
    pub(crate) name: String,
    pub(crate) epoch: Instant,
    /// The interface's index.
    pub ifindex: u32,
    /// The shards that have queues.
    pub receiving_shards: usize,
    /// As [`namespace_of`](crate::namespace_of) gives it.
    pub namespace: Option<[u8; 8]>,
    /// The mode that it was attached in.
    pub datapath: Datapath,
    pub(crate) frame_bytes: usize,
    pub(crate) huge_page_bytes: usize,
    pub(crate) kernel_reason: Mutex<Option<KernelReason>>,
    pub(crate) undelivered: AtomicU64,
    pub(crate) deaf_queues: AtomicU64,
}

impl Attached {
    /// Steers a socket's traffic to the rings, or changes which that is.
    pub fn claim(&self, socket: SocketId, claim: Claim) {
        lock(&self.steering).claim(socket, claim);
    }

    /// Leaves a socket's traffic to the kernel again.
    pub fn release(&self, socket: SocketId) {
        lock(&self.steering).release(socket);
    }

    /// Has the control thread answer a shard's question. False if too many are waiting.
    pub fn ask(&self, shard: usize, question: Question, options: SocketOptions) -> bool {
        self.control.request(RouteRequest { shard, question, options })
    }

    /// Replaces the program's rules in one step. On an error, the old rules stay.
    pub fn set_rules(&self, rules: &RuleSet) -> Result<(), Error> {
        lock(&self.filter).replace(rules).map_err(Error::system("load the filter's rules"))
    }

    /// Whether the link is up and has a carrier.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.control.running.load(Ordering::Relaxed)
    }

    /// Why nothing takes AF_XDP, given whether anything `has_taken` it so far.
    pub fn kernel_reason(&self, has_taken: bool) -> Option<String> {
        match lock(&self.kernel_reason).clone()? {
            KernelReason::UntilFirstPacket(_) if has_taken => None,
            reason => Some(reason.text().into()),
        }
    }

    /// A descriptor that becomes readable when a frame reaches a shard that has queues.
    ///
    /// Several queues are put behind one, so that 64 of them cost a task only one registration.
    pub fn readiness(&self, shard: usize) -> io::Result<OwnedFd> {
        if shard + self.receiving_shards >= self.sockets.len() {
            return self.sockets[shard].as_fd().try_clone_to_owned();
        }
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for socket in self.sockets_of(shard) {
            epoll::add(&set, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(set)
    }

    /// Runs the NIC driver's poll for each queue of a shard that has queues.
    pub fn busy_poll(&self, shard: usize) {
        self.sockets_of(shard).for_each(Socket::poll_driver);
    }

    /// Whether busy polling does anything. Older kernels can say only once a frame has arrived.
    pub fn can_busy_poll(&self) -> bool {
        self.sockets.iter().any(Socket::has_napi_id)
    }

    /// What the kernel and the program have counted. It takes no lock.
    pub fn stats(&self) -> DeviceStats {
        let mut stats = DeviceStats {
            rx_allowed: self.verdicts.total(layout::ALLOWED),
            rx_dropped_denied: self.verdicts.total(layout::DENIED),
            rx_dropped_source_rate: self.verdicts.total(layout::RATE_LIMITED),
            rx_dropped_ring_full: self.verdicts.total(layout::RING_FULL),
            rx_other_device: self.verdicts.total(layout::OTHER_DEVICE),
            rx_dropped_undelivered: self.undelivered.load(Ordering::Relaxed),
            link_up: self.is_running().into(),
            queues: self.sockets.len() as u64,
            queues_deaf: self.deaf_queues.load(Ordering::Relaxed),
            frame_memory_bytes: self.frame_bytes as u64,
            huge_page_bytes: self.huge_page_bytes as u64,
            ..DeviceStats::default()
        };
        for kernel in self.sockets.iter().filter_map(|socket| socket.stats().ok()) {
            stats.rx_dropped_no_frame += kernel.rx_dropped;
            stats.rx_dropped_ring_full += kernel.rx_ring_full;
            stats.ring_fill_empty += kernel.rx_fill_ring_empty;
            stats.ring_rx_invalid += kernel.rx_invalid_descs;
            stats.ring_tx_invalid += kernel.tx_invalid_descs;
            stats.ring_tx_empty += kernel.tx_ring_empty;
        }
        stats
    }

    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    fn sockets_of(&self, shard: usize) -> impl Iterator<Item = &Socket> {
        self.sockets[shard..].iter().step_by(self.receiving_shards)
    }
}

/// The counters and gauges that come from the device's side.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "`qxdp_udp::Stats` has the same fields, and explains them")]
pub struct DeviceStats {
    pub rx_allowed: u64,
    pub rx_dropped_denied: u64,
    pub rx_dropped_source_rate: u64,
    pub rx_dropped_no_frame: u64,
    pub rx_dropped_ring_full: u64,
    pub rx_dropped_undelivered: u64,
    pub rx_other_device: u64,
    pub ring_fill_empty: u64,
    pub ring_rx_invalid: u64,
    pub ring_tx_invalid: u64,
    pub ring_tx_empty: u64,
    pub link_up: u64,
    pub queues: u64,
    pub queues_deaf: u64,
    pub frame_memory_bytes: u64,
    pub huge_page_bytes: u64,
}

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
