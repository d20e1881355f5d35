//! Leases: the kernel admits a flow, and the rings then carry it for less than two seconds.
//!
//! Where the host's policy judges by flow, its verdict on one packet holds for the packets that
//! follow. So a packet that the kernel *delivered* earns its flow a lease for receiving, and one
//! that the kernel *let out* earns a lease for sending. Only another packet through the kernel
//! renews a lease, which is how a change reaches running flows even if nothing announces it.
//!
//! # Receiving
//!
//! The XDP program and user space share one table, so no flow costs a system call.
//!
//! 1. The program passes a packet without a lease to the kernel, and records that its flow has
//!    [`Asked`](entry::State::Asked).
//! 2. If the companion socket receives the packet, user space [grants](grant_asked) the lease. A
//!    datagram that NAT has translated, or that came by another device, matches no such record.
//! 3. Shortly before the lease ends, the program passes one more packet, and redirects the rest as
//!    before. It marks the first of those, so that the reader can put the passed packet back in
//!    its place. QUIC would take a packet that is out of order for a lost one.
//!
//! # Sending
//!
//! Each shard has a table of its own, in [`SendLeases`]. A flow without a lease sends through the
//! companion socket, where netfilter reports a refusal as an error. If the kernel takes the
//! datagram, the flow has its lease.

pub(crate) mod entry;
mod picks;
#[cfg(test)]
mod tests;

// `entry` hides some values from the XDP program's compiler. Here there is no verifier to please.
use std::convert::identity as opaque;
use std::sync::{
    Arc,
    atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
    },
};

use crate::{
    claim::SocketId,
    time::{MILLISECOND, Nanos},
};
use entry::{BUCKETS, Clock, Entry, FlowHash, GRACE, LIFETIME, RENEWAL_AGE, State, WAYS};
pub use picks::Picks;

/// The unit in which leases age.
pub const LEASE_TICK: Nanos = 100 * MILLISECOND;

/// The length of a table of leases.
pub const LEASE_BUCKETS: usize = BUCKETS;

/// One cache line of a table of leases.
pub type LeaseBucket = [AtomicU64; WAYS];

/// Keeps the time for all leases of an interface, and ends them early when the policy changes.
#[derive(Debug, Default)]
pub struct LeaseTimer {
    /// Each change adds a tick, which tells the leases before it from those after it.
    changes: u64,
    /// The ticks of the changes whose grace is still running, oldest first.
    pending: Vec<u64>,
    /// The tick of the latest change, and of the latest whose grace is over.
    latest: u64,
    settled: u64,
}

impl LeaseTimer {
    /// Makes every lease due for renewal now. One that is not renewed ends within two ticks.
    pub fn end_all(&mut self, now: Nanos) {
        self.changes += 1;
        self.latest = self.tick(now);
        self.pending.push(self.latest);
    }

    /// The word that tables are to be read against, until the next tick or change.
    pub fn clock(&mut self, now: Nanos) -> u64 {
        let tick = self.tick(now);
        for change in self.pending.extract_if(.., |change| *change + GRACE <= tick) {
            self.settled = change;
        }
        // A lease that is older than the latest change is due, and one that is older than a change
        // whose grace is over has ended. So a change needs no walk over the tables.
        let renewal_age = RENEWAL_AGE.min(tick - self.latest + 1);
        let lifetime = LIFETIME.min(tick - self.settled + 1);
        Clock::new(tick, renewal_age, lifetime).0
    }

    fn tick(&self, now: Nanos) -> u64 {
        now / LEASE_TICK + self.changes
    }
}

/// Grants the lease that the XDP program has asked for, now that the kernel has delivered the packet
/// to `socket`.
///
/// Returns whether the program had seen this flow lately. The lease counts from that moment, so a
/// datagram that waited in its socket does not prolong it.
pub fn grant_asked(
    table: &[LeaseBucket],
    picks: &Picks,
    socket: SocketId,
    hash: u64,
    clock: u64,
) -> bool {
    let hash = FlowHash(hash);
    let bucket = &table[hash.bucket()];
    let Some((way, entry)) = entry::find(hash, |way| Entry(bucket[way].load(Relaxed))) else {
        return false;
    };
    if entry.state() != State::Granted {
        // The pick comes first, since the program may redirect a frame as soon as it sees the lease.
        picks.set(hash.bucket() * WAYS + way, socket);
        bucket[way].store(entry.with_state(State::Granted).0, Release);
    }
    entry.age(Clock(clock)) < LIFETIME
}

/// Whether the packet that is to renew the lease in this slot has yet to reach its socket.
pub fn is_renewing(table: &[LeaseBucket], slot: u32) -> bool {
    let slot = slot as usize;
    let word = table.get(slot / WAYS).map(|bucket| bucket[slot % WAYS].load(Relaxed));
    word.is_some_and(|word| Entry(word).state() == State::Followed)
}

/// What a flow's lease means for its next transmit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    /// The transmit may take the ring.
    Held,
    /// The transmit must take the kernel, and the flow may still have frames on the ring.
    Due,
    /// The transmit must take the kernel, and need not wait for anything.
    Absent,
}

/// The leases of one shard's flows.
pub(crate) struct SendLeases {
    /// Empty until the first lease, and resident only as far as it is used.
    entries: Vec<u64>,
    clock: Arc<AtomicU64>,
}

impl SendLeases {
    pub(crate) fn new(clock: Arc<AtomicU64>) -> Self {
        Self { entries: Vec::new(), clock }
    }

    #[inline]
    pub(crate) fn status(&mut self, hash: FlowHash) -> LeaseStatus {
        let clock = self.clock();
        let Some(word) = self.word(hash) else {
            return LeaseStatus::Absent;
        };
        let entry = Entry(*word);
        if entry.state() != State::Granted || entry.age(clock) >= clock.lifetime() {
            return LeaseStatus::Absent;
        }
        if entry.age(clock) >= clock.renewal_age() {
            return LeaseStatus::Due;
        }
        *word = entry.used().0;
        LeaseStatus::Held
    }

    /// Whether the flow has had a lease, and still has its entry.
    pub(crate) fn has_entry(&mut self, hash: FlowHash) -> bool {
        self.word(hash).is_some()
    }

    /// Grants a lease, unless the flow's bucket is full of flows that use theirs.
    pub(crate) fn grant(&mut self, hash: FlowHash) {
        if self.entries.is_empty() {
            self.entries = vec![0; BUCKETS * WAYS];
        }
        let clock = self.clock();
        let bucket = &mut self.entries[hash.bucket() * WAYS..][..WAYS];
        let read = |way: usize| Entry(bucket[way]);
        let fresh = || Some((entry::victim(clock, read)?, Entry::new(hash)));
        if let Some((way, entry)) = entry::find(hash, read).or_else(fresh) {
            bucket[way] = entry.with_state(State::Granted).at(clock).0;
        }
    }

    /// Ends a flow's lease. The flow keeps its place in the table.
    pub(crate) fn revoke(&mut self, hash: FlowHash) {
        if let Some(word) = self.word(hash) {
            *word = Entry(*word).with_state(State::Asked).0;
        }
    }

    #[inline]
    fn word(&mut self, hash: FlowHash) -> Option<&mut u64> {
        let bucket = self.entries.get_mut(hash.bucket() * WAYS..)?.first_chunk_mut::<WAYS>()?;
        let (way, _) = entry::find(hash, |way| Entry(bucket[way]))?;
        Some(&mut bucket[way])
    }

    #[inline]
    fn clock(&self) -> Clock {
        Clock(self.clock.load(Relaxed))
    }
}
