//! The table of leases for receiving, which the program and user space both map.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use qxdp_engine::{LEASE_BUCKETS, LeaseBucket, grant_asked, is_renewing};
use qxdp_wire::Protocol;

use super::layout::{
    FlowId, LeaseTerms, {self},
};
use crate::sys::Mapping;

/// An interface's leases. None of these calls locks, or makes a system call.
pub(crate) struct Leases {
    table: Mapping<LeaseBucket>,
    terms: Mapping<LeaseTerms<AtomicU64>>,
    /// A copy of the clock in `terms`, for the senders.
    clock: Arc<AtomicU64>,
}

impl Leases {
    pub(super) fn new(table: BorrowedFd<'_>, terms: BorrowedFd<'_>) -> io::Result<Self> {
        let leases = Self {
            table: Mapping::new(table, LEASE_BUCKETS)?,
            terms: Mapping::new(terms, 1)?,
            clock: Arc::default(),
        };
        let random = RandomState::new();
        for (index, key) in leases.terms().keys.iter().enumerate() {
            key.store(random.hash_one(index), Relaxed);
        }
        Ok(leases)
    }

    /// Grants the lease that a flow has asked for, since the kernel has delivered its packet.
    ///
    /// `device` is the one that the kernel says it came by. Returns false if the program saw no such
    /// packet, as when NAT has translated it.
    #[inline]
    pub(crate) fn grant(
        &self,
        protocol: Protocol,
        local: SocketAddr,
        peer: SocketAddr,
        device: u32,
    ) -> bool {
        let key = |index: usize| self.terms().keys[index].load(Relaxed);
        let hash = layout::flow_hash(key, &FlowId::new(protocol, local, peer), device);
        grant_asked(self.table.values(), hash, self.clock.load(Relaxed))
    }

    /// Whether the packet that is to renew the lease in this slot has yet to reach its socket.
    pub(crate) fn is_renewing(&self, slot: u32) -> bool {
        is_renewing(self.table.values(), slot)
    }

    /// Has the program drop the packets of a UDP port's new flows until the next tick, or no longer.
    pub(crate) fn shed_new_flows(&self, port: u16, sheds: bool) {
        let port = port.to_be();
        let order = if sheds { layout::shedding_order(port, self.clock.load(Relaxed)) } else { 0 };
        self.terms().shedding[layout::shedding_slot(port)].store(order, Relaxed);
    }

    /// The clock that leases for sending are read against.
    pub(crate) fn clock(&self) -> Arc<AtomicU64> {
        self.clock.clone()
    }

    pub(crate) fn set_clock(&self, clock: u64) {
        self.clock.store(clock, Relaxed);
        self.terms().clock.store(clock, Relaxed);
    }

    /// Has the program look for a binding of the unspecified address, where it finds no other.
    pub(crate) fn set_has_wildcards(&self, has_wildcards: bool) {
        self.terms().has_wildcards.store(has_wildcards.into(), Relaxed);
    }

    #[inline]
    fn terms(&self) -> &LeaseTerms<AtomicU64> {
        &self.terms.values()[0]
    }
}
