//! The state of an open interface, shared by its sockets, its control thread and its binder.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Instant,
};

use qxdp_engine::{Claim, LeaseTimer, Nanos, NicId, Question, SocketId, Stats};

use crate::{
    error::Error,
    host::{
        channel::{Channel, RouteRequest},
        netlink::Netlink,
        policy::{
            cgroups::Cgroups,
            devices::Devices,
            reader::Reader,
            sockets::{AdoptedSocket, SocketPolicy},
        },
        routes::SocketOptions,
        steering::Steering,
        topology::{Named, Topology},
    },
    lock::lock,
    modes::Device,
    nic::{
        bound::Nic,
        program::{KernelFilter, Leases, Verdicts, layout},
        queues::ShardQueues,
    },
    rules::Rules,
    shards::Traffic,
};

/// The named interfaces, and the NICs that are attached for them.
pub(crate) struct Attached {
    pub(crate) steering: Mutex<Steering>,
    /// The leases for receiving, and the clock for all.
    pub(crate) leases: Arc<Leases>,
    pub(crate) lease_timer: Mutex<LeaseTimer>,
    pub(crate) bypasses_policy: bool,
    pub(crate) reader: Arc<Reader>,
    pub(crate) cgroups: Cgroups,
    /// Is held from reading the devices' policy until `steering` has it, so that an older reading
    /// cannot replace a newer one. It comes before the lock of `steering`.
    pub(crate) reading_devices: Mutex<()>,
    pub(crate) filter: Mutex<KernelFilter>,
    pub(crate) verdicts: Verdicts,
    /// Only the binder changes this. No other lock is taken under it.
    pub(crate) inventory: Mutex<Inventory>,
    pub(crate) control: Channel,
    /// All of the names, for the log.
    pub(crate) name: String,
    pub(crate) epoch: Instant,
    /// As [`namespace_of`](crate::sys::namespace_of) gives it.
    pub(crate) namespace: Option<[u8; 8]>,
    pub(crate) kernel_reason: Mutex<Option<KernelReason>>,
}

pub(crate) struct Inventory {
    pub(crate) named: Vec<Named>,
    pub(crate) nics: Vec<Arc<Nic>>,
    /// What holds while there is no NIC.
    pub(crate) unbound: KernelReason,
    /// The counters of NICs that have been given up.
    pub(crate) retired: Stats,
}

impl Attached {
    /// Steers a socket's traffic to the rings, as far as the host's policy allows.
    ///
    /// A socket that is not `adopted` was made by this thread.
    pub(crate) fn claim(&self, socket: SocketId, claim: Claim, adopted: Option<AdoptedSocket>) {
        let policy = self.socket_policy(&claim, adopted);
        lock(&self.steering).claim(socket, claim, Some(policy));
    }

    /// Changes which traffic is a socket's.
    pub(crate) fn change_claim(&self, socket: SocketId, claim: Claim) {
        lock(&self.steering).claim(socket, claim, None);
    }

    /// The part of the host's policy that only the kernel's own TCP can honour for a port, if any.
    pub(crate) fn objection_to_tcp(&self, claim: Claim) -> Option<&'static str> {
        let policy = self.socket_policy(&claim, None);
        lock(&self.steering).objection_to_tcp(claim, policy)
    }

    /// Whether a raw socket would send a TCP flow past an IPsec policy, which it cannot match by port.
    pub(crate) fn hides_ports_from_ipsec(&self, local: SocketAddr, peer: SocketAddr) -> bool {
        lock(&self.steering).hides_ports_from_ipsec(local, peer)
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
        self.control.running.load(Ordering::Relaxed)
    }

    /// Whether every queue has the settings for suspending its interrupts, if that was asked for.
    #[inline]
    pub(crate) fn can_suspend(&self) -> bool {
        self.control.can_suspend.load(Ordering::Relaxed)
    }

    /// Why traffic stays off the rings, if any does, and whether that holds for all of it.
    ///
    /// `traffic` may be newer than the control thread's last look, and then refutes what that found.
    pub(crate) fn kernel_reason(&self, traffic: Traffic) -> Option<(String, bool)> {
        let reason = self.why_unbound().or_else(|| lock(&self.kernel_reason).clone())?;
        let is_refuted = match reason {
            KernelReason::UntilFirstPacket(_) => traffic.total().xdp > 0,
            KernelReason::NotReceiving { xdp, .. } => traffic.inbound.xdp > xdp,
            KernelReason::NotSending { xdp, .. } => traffic.outbound.xdp > xdp,
            _ => false,
        };
        (!is_refuted).then(|| (reason.text().into(), !reason.is_partial()))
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
        let (nics, mut stats) = {
            let inventory = lock(&self.inventory);
            (inventory.nics.clone(), inventory.retired)
        };
        stats.rx_allowed = self.verdicts.total(layout::ALLOWED);
        stats.rx_dropped_denied = self.verdicts.total(layout::DENIED);
        stats.rx_dropped_source_rate = self.verdicts.total(layout::RATE_LIMITED);
        stats.rx_dropped_ring_full += self.verdicts.total(layout::RING_FULL);
        stats.rx_dropped_companion = self.verdicts.total(layout::SHED);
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

    /// `None` if the host's policy is bypassed.
    pub(crate) fn read_devices(&self, topology: &Topology) -> Option<Devices> {
        (!self.bypasses_policy).then(|| Devices::read(&self.reader, topology))
    }

    /// Ages the leases to the present.
    pub(crate) fn tick_leases(&self) {
        let mut timer = lock(&self.lease_timer);
        self.leases.set_clock(timer.clock(self.now()));
    }

    /// Has the kernel judge every flow again.
    pub(crate) fn end_leases(&self) {
        lock(&self.lease_timer).end_all(self.now());
        self.tick_leases();
    }

    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    fn socket_policy(&self, claim: &Claim, adopted: Option<AdoptedSocket>) -> SocketPolicy {
        if self.bypasses_policy {
            return SocketPolicy::default();
        }
        SocketPolicy::read(&self.cgroups, claim, adopted)
    }
}

/// Why an open interface carries nothing on AF_XDP, or not all that it could.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum KernelReason {
    Certain(String),
    /// One packet on AF_XDP refutes it.
    UntilFirstPacket(&'static str),
    /// The caller has asked for it, so it is nothing to warn of.
    Intended(&'static str),
    /// No NIC is bound, and whoever decided so has said why.
    Declined(String),
    /// The host's policy keeps a direction or a socket in the kernel.
    Restricted(String),
    /// One direction has stayed off the rings since it had `xdp` datagrams on them.
    NotReceiving {
        text: &'static str,
        xdp: u64,
    },
    NotSending {
        text: &'static str,
        xdp: u64,
    },
}

impl KernelReason {
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Certain(text) | Self::Declined(text) | Self::Restricted(text) => text,
            Self::UntilFirstPacket(text) | Self::Intended(text) => text,
            Self::NotReceiving { text, .. } | Self::NotSending { text, .. } => text,
        }
    }

    /// Whether other traffic may still take AF_XDP.
    pub(crate) fn is_partial(&self) -> bool {
        matches!(self, Self::Restricted(_) | Self::NotReceiving { .. } | Self::NotSending { .. })
    }
}
