//! A NIC whose queues are bound, as the threads of an interface share it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use qxdp_base::{Datapath, lock};
use qxdp_engine::NicId;
use qxdp_umem::Socket;
use rustix::event::epoll;

use crate::program::{Gate, Sockets};

pub(crate) struct Nic {
    pub(crate) id: NicId,
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) datapath: Datapath,
    pub(crate) queues: Vec<BoundQueue>,
    /// The first so many shards have a transmit ring on it.
    pub(crate) senders: usize,
    /// The longest frame that it can send.
    pub(crate) packet_capacity: usize,
    pub(crate) checksum_offload: bool,
    pub(crate) frame_bytes: usize,
    pub(crate) huge_page_bytes: usize,
    pub(crate) sockets: Mutex<Sockets>,
    pub(crate) undelivered: AtomicU64,
    pub(crate) deaf_queues: AtomicU64,
}

pub(crate) struct BoundQueue {
    pub(crate) number: u32,
    pub(crate) shard: usize,
    pub(crate) socket: Arc<Socket>,
    pub(crate) gate: Gate,
}

impl Nic {
    /// Gives the program a queue's socket, or takes it away.
    pub(crate) fn set_steered(&self, queue: &BoundQueue, steered: bool) -> io::Result<()> {
        match steered {
            true => lock(&self.sockets).set(queue.number as usize, &queue.socket),
            false => lock(&self.sockets).unset(queue.number as usize),
        }
    }

    /// The kernel unbinds the sockets of a device that is deleted or leaves the namespace.
    pub(crate) fn is_gone(&self) -> bool {
        let error = rustix::net::sockopt::socket_error(&self.queues[0].socket);
        error == Ok(Err(rustix::io::Errno::NETDOWN))
    }

    pub(crate) fn add_counters(&self, stats: &mut DeviceStats) {
        stats.rx_dropped_undelivered += self.undelivered.load(Ordering::Relaxed);
        for kernel in self.queues.iter().filter_map(|queue| queue.socket.stats().ok()) {
            stats.rx_dropped_no_frame += kernel.rx_dropped;
            stats.rx_dropped_ring_full += kernel.rx_ring_full;
            stats.ring_fill_empty += kernel.rx_fill_ring_empty;
            stats.ring_rx_invalid += kernel.rx_invalid_descs;
            stats.ring_tx_invalid += kernel.tx_invalid_descs;
            stats.ring_tx_empty += kernel.tx_ring_empty;
        }
    }

    pub(crate) fn add_gauges(&self, stats: &mut DeviceStats) {
        stats.queues += self.queues.len() as u64;
        stats.queues_deaf += self.deaf_queues.load(Ordering::Relaxed);
        stats.frame_memory_bytes += self.frame_bytes as u64;
        stats.huge_page_bytes += self.huge_page_bytes as u64;
    }
}

/// The sockets of one shard's queues, on all NICs. They stay bound for as long as this lives.
#[derive(Default)]
pub struct ShardSockets(pub(crate) Vec<Arc<Socket>>);

impl ShardSockets {
    /// A descriptor that becomes readable when a frame arrives, unless there is no queue.
    ///
    /// Several queues are put behind one, so that 64 of them cost a task only one registration.
    pub fn readiness(&self) -> io::Result<Option<OwnedFd>> {
        match &self.0[..] {
            [] => Ok(None),
            [only] => only.as_fd().try_clone_to_owned().map(Some),
            several => {
                let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                for socket in several {
                    epoll::add(&set, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
                }
                Ok(Some(set))
            }
        }
    }

    /// Runs the NIC driver's poll for each queue.
    pub fn busy_poll(&self) {
        self.0.iter().for_each(|socket| socket.poll_driver());
    }

    /// Whether busy polling does anything. Older kernels can say only once a frame has arrived.
    pub fn can_busy_poll(&self) -> bool {
        self.0.iter().any(|socket| socket.has_napi_id())
    }
}

/// The counters and gauges that come from the device's side.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "`qxdp_udp::Stats` has the same fields, and explains them")]
pub struct DeviceStats {
    pub rx_allowed: u64,
    pub rx_dropped_denied: u64,
    pub rx_dropped_source_rate: u64,
    pub rx_dropped_companion: u64,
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
