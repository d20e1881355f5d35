//! The NICs whose queues are bound, as the threads of an interface share them.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use qxdp_engine::{Gate as _, NicId, QueueStats, Stats};
use qxdp_umem::Socket;

use super::{
    program::{Gate, Sockets},
    reason::KernelReason,
};
use crate::{host::Named, lock::lock, modes::Datapath};

/// Only the binder changes this.
pub(super) struct Inventory {
    pub(super) named: Vec<Named>,
    pub(super) nics: Vec<Arc<Nic>>,
    /// The reason that holds while there is no NIC.
    pub(super) unbound: KernelReason,
    /// The counters of NICs that have been given up.
    pub(super) retired: Stats,
}

impl Inventory {
    pub(super) fn why_unbound(&self) -> Option<KernelReason> {
        self.nics.is_empty().then(|| self.unbound.clone())
    }

    /// Removes a NIC, and keeps its counters.
    pub(super) fn retire(&mut self, id: NicId) {
        for nic in self.nics.extract_if(.., |nic| nic.id == id) {
            nic.add_counters(&mut self.retired);
        }
    }
}

pub(super) struct Nic {
    pub(super) id: NicId,
    pub(super) index: u32,
    pub(super) name: String,
    pub(super) datapath: Datapath,
    pub(super) queues: Vec<BoundQueue>,
    /// Shards `0..senders` have a transmit ring on this NIC.
    pub(super) senders: usize,
    /// The longest frame that it can send.
    pub(super) packet_capacity: usize,
    pub(super) checksum_offload: bool,
    pub(super) frame_bytes: usize,
    pub(super) huge_page_bytes: usize,
    pub(super) sockets: Mutex<Sockets>,
    /// The frames that the audit has found to vanish.
    pub(super) undelivered: AtomicU64,
    pub(super) deaf_queues: AtomicU64,
}

pub(super) struct BoundQueue {
    pub(super) number: u32,
    pub(super) shard: usize,
    pub(super) socket: Arc<Socket>,
    pub(super) gate: Gate,
}

impl Nic {
    /// Gives the program a queue's socket, or takes it away.
    pub(super) fn set_steered(&self, queue: &BoundQueue, steered: bool) -> io::Result<()> {
        let mut sockets = lock(&self.sockets);
        let number = queue.number as usize;
        if steered { sockets.set(number, &queue.socket) } else { sockets.unset(number) }
    }

    /// The kernel unbinds the sockets of a device that is deleted or leaves the namespace.
    pub(super) fn is_gone(&self) -> bool {
        let error = rustix::net::sockopt::socket_error(&self.queues[0].socket);
        error == Ok(Err(rustix::io::Errno::NETDOWN))
    }

    pub(super) fn add_counters(&self, stats: &mut Stats) {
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

    pub(super) fn queue_stats(&self, queue: &BoundQueue) -> QueueStats {
        let mut stats = QueueStats::default();
        stats.device.clone_from(&self.name);
        stats.queue = queue.number;
        stats.worker = queue.shard;
        stats.rx_frames = queue.gate.redirected();
        stats.rx_dropped_ring_full = queue.gate.dropped();
        if let Ok(kernel) = queue.socket.stats() {
            stats.rx_dropped_ring_full += kernel.rx_ring_full;
            stats.rx_dropped_no_frame = kernel.rx_dropped;
            stats.ring_fill_empty = kernel.rx_fill_ring_empty;
        }
        stats
    }

    pub(super) fn add_gauges(&self, stats: &mut Stats) {
        stats.queues += self.queues.len() as u64;
        stats.queues_deaf += self.deaf_queues.load(Ordering::Relaxed);
        stats.frame_memory_bytes += self.frame_bytes as u64;
        stats.huge_page_bytes += self.huge_page_bytes as u64;
    }
}
