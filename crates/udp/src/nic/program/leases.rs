//! The table of leases for receiving, which the program and user space both map.
//!
//! The program gives a packet of an unknown flow to the kernel, and notes in the table that the flow
//! has *asked* for a lease. If the companion then receives the packet, the host's policy has let it
//! pass, and the socket [grants](Leases::grant) the lease. From then on the program redirects the
//! flow, except for a packet now and then that renews the lease in the same way.
//!
//! No entry is ever removed. Each has the tick at which it was granted, and is read against a clock
//! that says how old an entry may be. So ending every lease takes one store.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use qxdp_engine::{
    LEASE_BUCKETS, LeaseBucket, LeaseTimer, Nanos, Picks, SocketId, grant_asked, is_renewing,
};
use qxdp_wire::Protocol;

use super::layout::{self, FlowId, LeaseTerms};
use crate::{lock::lock, sys::Mapping};

/// An interface's leases. None of the calls that sockets make takes a lock, or makes a system call.
pub(crate) struct Leases {
    table: Mapping<LeaseBucket>,
    terms: Mapping<LeaseTerms<AtomicU64>>,
    /// A copy of the clock in `terms`, for the senders.
    clock: Arc<AtomicU64>,
    picks: Arc<Picks>,
    timer: Mutex<LeaseTimer>,
    epoch: Instant,
}

impl Leases {
    pub(super) fn new(
        table: BorrowedFd<'_>,
        terms: BorrowedFd<'_>,
        epoch: Instant,
    ) -> io::Result<Self> {
        let leases = Self {
            table: Mapping::new(table, LEASE_BUCKETS)?,
            terms: Mapping::new(terms, 1)?,
            clock: Arc::default(),
            picks: Arc::default(),
            timer: Mutex::default(),
            epoch,
        };
        let random = RandomState::new();
        for (index, key) in leases.terms().keys.iter().enumerate() {
            key.store(random.hash_one(index), Relaxed);
        }
        Ok(leases)
    }

    /// Grants the lease that a flow has asked for, since the kernel has delivered its packet to
    /// `socket`.
    ///
    /// `device` is the one that the kernel says it came by, and `quic` is the packet if it is QUIC's.
    /// Returns false if the program saw no such packet, as when NAT has translated it.
    #[inline]
    pub(crate) fn grant(
        &self,
        socket: SocketId,
        protocol: Protocol,
        local: SocketAddr,
        peer: SocketAddr,
        device: u32,
        quic: Option<&[u8]>,
    ) -> bool {
        let flow = FlowId::new(protocol, local, peer);
        let grant = |connection| {
            let key = |index: usize| self.terms().keys[index].load(Relaxed);
            let hash = layout::flow_hash(key, &flow, device, connection);
            grant_asked(self.table.values(), &self.picks, socket, hash, self.clock.load(Relaxed))
        };
        // Which of the two the program has asked for depends on all of the port's sockets.
        grant(0) || quic.and_then(connection_key).is_some_and(grant)
    }

    /// The sockets that the kernel has picked for leased flows.
    pub(crate) fn picks(&self) -> &Arc<Picks> {
        &self.picks
    }

    /// Whether the packet that is to renew the lease in this slot has yet to reach its socket.
    pub(crate) fn is_renewing(&self, slot: u32) -> bool {
        is_renewing(self.table.values(), slot)
    }

    /// Has the program drop the packets of a UDP port's new flows until the next tick, or no longer.
    pub(crate) fn shed_new_flows(&self, port: u16, sheds: bool) {
        let port = port.to_be();
        let order = if sheds { layout::shedding_order(port, self.clock.load(Relaxed)) } else { 0 };
        self.terms().shedding[layout::port_slot(port)].store(order, Relaxed);
    }

    /// Whether the program gives a UDP port's packets to the kernel, because a ring has overflowed.
    #[inline]
    pub(crate) fn is_spilling(&self, port: u16) -> bool {
        self.terms().spills[layout::port_slot(port.to_be())].load(Relaxed) == layout::SPILLING
    }

    /// Returns a port's packets to the rings. Unless its reader `has_caught_up`, none spills again
    /// until [`allow_spills`](Self::allow_spills).
    pub(crate) fn end_spill(&self, port: u16, has_caught_up: bool) {
        let state = if has_caught_up { layout::MAY_SPILL } else { layout::SPILL_BARRED };
        self.terms().spills[layout::port_slot(port.to_be())].store(state, Relaxed);
    }

    pub(crate) fn allow_spills(&self) {
        for state in &self.terms().spills {
            _ = state.compare_exchange(layout::SPILL_BARRED, layout::MAY_SPILL, Relaxed, Relaxed);
        }
    }

    /// The clock that leases for sending are read against.
    pub(crate) fn clock(&self) -> Arc<AtomicU64> {
        self.clock.clone()
    }

    /// Ages the leases to the present.
    pub(crate) fn tick(&self) {
        // The time is read under the lock, so that two threads cannot set the clock back.
        let mut timer = lock(&self.timer);
        self.set_clock(timer.clock(self.epoch.elapsed().as_nanos() as Nanos));
    }

    /// Has the kernel judge every flow again.
    pub(crate) fn end_all(&self) {
        lock(&self.timer).end_all(self.epoch.elapsed().as_nanos() as Nanos);
        self.tick();
    }

    pub(super) fn set_clock(&self, clock: u64) {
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

fn connection_key(packet: &[u8]) -> Option<u64> {
    let (words, _) = packet.as_chunks();
    Some(layout::connection_key(words.first_chunk()?.map(u16::from_ne_bytes)))
}
