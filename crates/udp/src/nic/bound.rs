//! A NIC whose queues are bound, as the threads of an interface share it.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use qxdp_engine::{NicId, Stats};
use qxdp_umem::Socket;

use crate::{
    lock::lock,
    modes::Datapath,
    nic::program::{Gate, Sockets},
};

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

    pub(crate) fn add_counters(&self, stats: &mut Stats) {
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

    pub(crate) fn add_gauges(&self, stats: &mut Stats) {
        stats.queues += self.queues.len() as u64;
        stats.queues_deaf += self.deaf_queues.load(Ordering::Relaxed);
        stats.frame_memory_bytes += self.frame_bytes as u64;
        stats.huge_page_bytes += self.huge_page_bytes as u64;
    }
}
