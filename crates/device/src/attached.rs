//! The state of an open interface, shared by its sockets, its control thread and its binder.

use std::{
    io,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Instant,
};

use qxdp_base::{Datapath, Error, RuleSet, lock};
use qxdp_engine::{Claim, Nanos, NicId, Question, SocketId};

use crate::{
    control::{
        channel::{Channel, RouteRequest},
        netlink::Netlink,
        routes::SocketOptions,
        steering::Steering,
        topology::{Named, Topology},
    },
    nic::{DeviceStats, Nic, ShardSockets},
    program::{KernelFilter, Verdicts, layout},
};

/// The named interfaces, and the NICs that are attached for them.
pub struct Attached {
    pub(crate) steering: Mutex<Steering>,
    pub(crate) filter: Mutex<KernelFilter>,
    pub(crate) verdicts: Verdicts,
    /// Only the binder changes this. No other lock is taken under it.
    pub(crate) inventory: Mutex<Inventory>,
    pub(crate) control: Channel,
    /// All of the names, for the log.
    pub(crate) name: String,
    pub(crate) epoch: Instant,
    /// As [`namespace_of`](crate::namespace_of) gives it.
    pub namespace: Option<[u8; 8]>,
    pub(crate) kernel_reason: Mutex<Option<KernelReason>>,
}

pub(crate) struct Inventory {
    pub(crate) named: Vec<Named>,
    pub(crate) nics: Vec<Arc<Nic>>,
    /// What holds while there is no NIC.
    pub(crate) unbound: KernelReason,
    /// The counters of NICs that have been given up.
    pub(crate) retired: DeviceStats,
}

/// A NIC whose queues are bound.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "`qxdp_udp::Device` has the same fields, and explains them")]
pub struct NicSummary {
    pub name: String,
    pub datapath: Datapath,
    pub queues: Vec<u32>,
    pub checksum_offload: bool,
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

    /// Whether any of the interfaces is up and has a carrier.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.control.running.load(Ordering::Relaxed)
    }

    /// Whether every queue has the settings for suspending its interrupts, if that was asked for.
    #[inline]
    pub fn can_suspend(&self) -> bool {
        self.control.can_suspend.load(Ordering::Relaxed)
    }

    /// Why nothing takes AF_XDP, given whether anything `has_taken` it so far.
    pub fn kernel_reason(&self, has_taken: bool) -> Option<String> {
        match self.why_unbound().or_else(|| lock(&self.kernel_reason).clone())? {
            KernelReason::UntilFirstPacket(_) if has_taken => None,
            reason => Some(reason.text().into()),
        }
    }

    /// The NICs whose queues are bound now.
    pub fn summaries(&self) -> Vec<NicSummary> {
        let summary = |nic: Arc<Nic>| NicSummary {
            name: nic.name.clone(),
            datapath: nic.datapath,
            queues: nic.queues.iter().map(|queue| queue.number).collect(),
            checksum_offload: nic.checksum_offload,
        };
        self.nics().into_iter().map(summary).collect()
    }

    /// The sockets that a shard has now.
    pub fn sockets_of(&self, shard: usize) -> ShardSockets {
        let nics = self.nics();
        let queues = nics.iter().flat_map(|nic| &nic.queues).filter(|queue| queue.shard == shard);
        ShardSockets(queues.map(|queue| queue.socket.clone()).collect())
    }

    /// What the kernel and the program have counted. It waits for no lock of the packet path.
    pub fn stats(&self) -> DeviceStats {
        let (nics, mut stats) = {
            let inventory = lock(&self.inventory);
            (inventory.nics.clone(), inventory.retired)
        };
        stats.rx_allowed = self.verdicts.total(layout::ALLOWED);
        stats.rx_dropped_denied = self.verdicts.total(layout::DENIED);
        stats.rx_dropped_source_rate = self.verdicts.total(layout::RATE_LIMITED);
        stats.rx_dropped_ring_full += self.verdicts.total(layout::RING_FULL);
        stats.rx_other_device = self.verdicts.total(layout::OTHER_DEVICE);
        stats.link_up = self.is_running().into();
        for nic in nics {
            nic.add_counters(&mut stats);
            nic.add_gauges(&mut stats);
        }
        stats
    }

    /// A queue stays bound while its NIC is held, so let go of them soon.
    pub(crate) fn nics(&self) -> Vec<Arc<Nic>> {
        lock(&self.inventory).nics.clone()
    }

    /// Stops steering to a NIC, and keeps its counters.
    pub(crate) fn retire(&self, id: NicId) {
        lock(&self.steering).remove_nic(id);
        let Inventory { nics, retired, .. } = &mut *lock(&self.inventory);
        nics.extract_if(.., |nic| nic.id == id).for_each(|nic| nic.add_counters(retired));
    }

    pub(crate) fn why_unbound(&self) -> Option<KernelReason> {
        let inventory = lock(&self.inventory);
        inventory.nics.is_empty().then(|| inventory.unbound.clone())
    }

    pub(crate) fn read_topology(&self, netlink: &mut Netlink) -> io::Result<Topology> {
        let named = lock(&self.inventory).named.clone();
        let attached: Vec<_> = self.nics().iter().map(|nic| nic.index).collect();
        Topology::read(netlink, &named, &attached)
    }

    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }
}

/// Why an open interface carries nothing on AF_XDP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum KernelReason {
    Certain(String),
    /// One packet on AF_XDP refutes it.
    UntilFirstPacket(&'static str),
    /// The caller has asked for it, so it is nothing to warn of.
    Intended(&'static str),
    /// No NIC is bound, and whoever decided so has said why.
    Declined(String),
}

impl KernelReason {
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Certain(text) | Self::Declined(text) => text,
            Self::UntilFirstPacket(text) | Self::Intended(text) => text,
        }
    }
}
