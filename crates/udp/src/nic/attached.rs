//! The state of an open interface, shared by its sockets, its control thread and its binder.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use qxdp_engine::{Claim, Nanos, Question, QueueStats, SocketId, Stats};
use qxdp_wire::Protocol;

use super::{
    channel::{Channel, Mailbox, RouteRequest},
    inventory::{Inventory, Nic},
    program::{KernelFilter, Leases, Verdicts, layout},
    queues::ShardQueues,
    reason::{ALL_DEAF, KernelReason},
    steering::Steering,
};
use crate::{
    error::Error,
    host::{Named, PolicySources, SocketOptions},
    lock::lock,
    modes::Device,
    rules::Rules,
    shards::Traffic,
    watched::Watched,
};

/// An open interface, as its sockets see it. The fields are for the interface's own threads.
pub(crate) struct Attached {
    /// The leases for receiving, and the clock for all.
    pub(crate) leases: Arc<Leases>,
    /// All of the names, for the log.
    pub(super) name: String,
    pub(super) epoch: Instant,
    /// As [`namespace_of`](crate::sys::namespace_of) gives it.
    pub(super) namespace: Option<[u8; 8]>,

    pub(super) inventory: Mutex<Inventory>,
    pub(super) status: Status,
    pub(super) filter: Mutex<KernelFilter>,
    pub(super) verdicts: Verdicts,

    pub(super) policy: PolicySources,
    /// The control thread and the watcher both read the devices' policy. Each holds this until
    /// `steering` has the result, so that an older reading cannot replace a newer one.
    pub(super) reading_devices: Mutex<()>,
    pub(super) steering: Mutex<Steering>,

    pub(super) control: Channel,
    pub(super) watcher: Mailbox,
}

/// What the interface's threads have found, for any thread to read.
#[derive(Default)]
pub(super) struct Status {
    pub(super) is_running: AtomicBool,
    pub(super) can_suspend: AtomicBool,
    pub(super) awaits_predecessor: AtomicBool,
    pub(super) kernel_reason: Mutex<Option<KernelReason>>,
}

impl Attached {
    /// Steers a socket's traffic to the rings, as far as the host's policy allows.
    ///
    /// A socket that is not adopted was made by this thread.
    pub(crate) fn claim(&self, socket: SocketId, claim: Claim, watched: Option<Arc<Watched>>) {
        let policy = self.policy.read_socket(&claim, watched);
        lock(&self.steering).claim(socket, claim, Some(policy));
    }

    /// Changes which traffic is a socket's.
    pub(crate) fn change_claim(&self, socket: SocketId, claim: Claim) {
        lock(&self.steering).claim(socket, claim, None);
    }

    /// Applies a change of a socket's options now, and not at the watcher's next look.
    pub(crate) fn read_options_of(&self, socket: SocketId) {
        let has_changed = lock(&self.steering).read_options_of(socket);
        if has_changed {
            self.leases.end_all();
            self.control.policy_changed(true);
        }
    }

    /// The part of the host's policy that only the kernel's own TCP can honour for a port, if any.
    #[cfg_attr(not(feature = "segments"), allow(dead_code))]
    pub(crate) fn objection_to_tcp(&self, claim: Claim) -> Option<&'static str> {
        let policy = self.policy.read_socket(&claim, None);
        lock(&self.steering).policy.objection_to_tcp(&claim, &policy)
    }

    /// Whether a raw socket would send a TCP flow past an IPsec policy, which it cannot match by port.
    #[cfg_attr(not(feature = "segments"), allow(dead_code))]
    pub(crate) fn hides_ports_from_ipsec(&self, local: SocketAddr, peer: SocketAddr) -> bool {
        lock(&self.steering).policy.ipsec.cover_outbound_by_port(Protocol::Tcp, local, peer)
    }

    /// Leaves a socket's traffic to the kernel again.
    pub(crate) fn release(&self, socket: SocketId) {
        lock(&self.steering).release(socket);
    }

    /// Has the control thread answer a shard's question. False if too many are waiting.
    pub(crate) fn ask(&self, shard: usize, question: Question, options: SocketOptions) -> bool {
        self.control.request(RouteRequest { shard, question, options })
    }

    /// Replaces the program's rules in one step. On an error, the old rules stay.
    pub(crate) fn set_rules(&self, rules: &Rules) -> Result<(), Error> {
        lock(&self.filter).replace(rules).map_err(Error::system("load the filter's rules"))
    }

    /// Whether any of the interfaces is up and has a carrier.
    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.status.is_running.load(Ordering::Relaxed)
    }

    /// Whether every queue has the settings for suspending its interrupts, if that was asked for.
    #[inline]
    pub(crate) fn can_suspend(&self) -> bool {
        self.status.can_suspend.load(Ordering::Relaxed)
    }

    /// Why traffic stays off the rings, if any does, and whether that holds for all of it.
    ///
    /// `traffic` may be newer than the control thread's last look, and then refutes what that found.
    pub(crate) fn kernel_reason(&self, traffic: Traffic) -> Option<(String, bool)> {
        let unbound = lock(&self.inventory).why_unbound();
        let reason = unbound.or_else(|| lock(&self.status.kernel_reason).clone())?;
        if reason.is_refuted_by(traffic) {
            return None;
        }
        Some((reason.text().into(), !reason.is_partial()))
    }

    /// Why the traffic of a UDP port stays off the rings, or that of `only` one of its sockets.
    pub(crate) fn port_reason(&self, port: u16, only: Option<SocketId>) -> Option<String> {
        let unbound = lock(&self.inventory).why_unbound();
        if let Some(reason) = unbound {
            return Some(reason.text().into());
        }
        let reason = lock(&self.steering).port_reason(port, only);
        reason.or_else(|| self.are_all_deaf().then(|| ALL_DEAF.into()))
    }

    /// Whether a NIC will be bound once another process has given it up.
    pub(crate) fn awaits_predecessor(&self) -> bool {
        self.status.awaits_predecessor.load(Ordering::Relaxed)
    }

    /// The counters of the queues that are bound now.
    pub(crate) fn queue_stats(&self) -> Vec<QueueStats> {
        let nics = self.nics();
        nics.iter().flat_map(|nic| nic.queues.iter().map(|queue| nic.queue_stats(queue))).collect()
    }

    /// The NICs whose queues are bound now.
    pub(crate) fn devices(&self) -> Vec<Device> {
        let summary = |nic: Arc<Nic>| Device {
            name: nic.name.clone(),
            datapath: nic.datapath,
            queues: nic.queues.iter().map(|queue| queue.number).collect(),
            checksum_offload: nic.checksum_offload,
        };
        self.nics().into_iter().map(summary).collect()
    }

    /// The queues that a shard has now, registered with the current tokio runtime.
    pub(crate) fn queues_of(&self, shard: usize) -> io::Result<ShardQueues> {
        let nics = self.nics();
        let queues = nics.iter().flat_map(|nic| &nic.queues).filter(|queue| queue.shard == shard);
        ShardQueues::new(queues.map(|queue| queue.socket.clone()).collect())
    }

    /// Whether a socket was made in the network namespace that the interface was opened in.
    pub(crate) fn shares_namespace(&self, socket: &socket2::Socket) -> bool {
        self.namespace == crate::sys::namespace_of(socket)
    }

    /// What the kernel and the program have counted. It waits for no lock of the packet path.
    pub(crate) fn stats(&self) -> Stats {
        // Both are read under one lock, so that a NIC which is given up is counted exactly once.
        let inventory = lock(&self.inventory);
        let nics = inventory.nics.clone();
        let mut stats = inventory.retired;
        drop(inventory);

        stats.rx_allowed = self.verdicts.total(layout::ALLOWED);
        stats.rx_dropped_denied = self.verdicts.total(layout::DENIED);
        stats.rx_dropped_source_rate = self.verdicts.total(layout::RATE_LIMITED);
        stats.rx_dropped_ring_full += self.verdicts.total(layout::RING_FULL);
        stats.rx_dropped_companion = self.verdicts.total(layout::SHED);
        stats.rx_other_device = self.verdicts.total(layout::OTHER_DEVICE);
        stats.rx_spilled = self.verdicts.total(layout::SPILLED);
        stats.link_up = self.is_running().into();
        for nic in nics {
            nic.add_counters(&mut stats);
            nic.add_gauges(&mut stats);
        }
        stats
    }

    /// A queue stays bound while its NIC is held, so let go of them soon.
    pub(super) fn nics(&self) -> Vec<Arc<Nic>> {
        lock(&self.inventory).nics.clone()
    }

    pub(super) fn are_all_deaf(&self) -> bool {
        let is_deaf =
            |nic: &Nic| nic.deaf_queues.load(Ordering::Relaxed) == nic.queues.len() as u64;
        self.nics().iter().all(|nic| is_deaf(nic))
    }

    pub(super) fn named(&self) -> Vec<Named> {
        lock(&self.inventory).named.clone()
    }

    pub(super) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }
}
