//! One word of a table of leases, and what the XDP program does with it.
//!
//! The program includes this file too, so it depends on nothing. Whoever changes an entry writes
//! the whole word without a lock. A write that is lost in a race only sends a packet through the
//! kernel.

/// The entries in a bucket, which fill one cache line.
pub(crate) const WAYS: usize = 8;
/// A table takes 2 MiB. With 100,000 flows, about one in 600 finds its bucket full.
pub(crate) const BUCKETS: usize = 1 << BUCKET_BITS;
const BUCKET_BITS: u32 = 15;

/// From this age in ticks, the next packet of a flow renews its lease.
pub(crate) const RENEWAL_AGE: u64 = 17;
/// At this age a lease is over, unless a renewal is under way.
pub(crate) const LIFETIME: u64 = 18;
/// The ticks that a flow stays on the rings while the kernel judges its renewal. A renewal starts
/// before [`LIFETIME`], so no verdict is relied on for more than 19 ticks.
pub(crate) const GRACE: u64 = 2;
/// A flow that has used its lease keeps its place in the table until this age.
const TENURE: u64 = 100;

const STATE_MASK: u64 = 0b11;
const USED: u64 = 0b100;
const TICK_SHIFT: u32 = 3;
/// The ticks wrap after 19 days.
const TICK_MASK: u64 = (1 << 24) - 1;
const TAG_SHIFT: u32 = 27;

/// A keyed hash of a flow. Its top 15 bits pick the bucket, and its low 37 are the entry's tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FlowHash(pub(crate) u64);

impl FlowHash {
    #[inline(always)]
    pub(crate) fn bucket(self) -> usize {
        (self.0 >> (u64::BITS - BUCKET_BITS)) as usize
    }
}

/// The current tick, and the ages at which a lease is due for renewal and over.
///
/// Both ages are lower than usual just after the policy has changed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock(pub(crate) u64);

impl Clock {
    pub(crate) fn new(tick: u64, renewal_age: u64, lifetime: u64) -> Self {
        Self(tick & TICK_MASK | renewal_age << 32 | lifetime << 48)
    }

    #[inline(always)]
    pub(crate) fn renewal_age(self) -> u64 {
        self.0 >> 32 & 0xffff
    }

    #[inline(always)]
    pub(crate) fn lifetime(self) -> u64 {
        self.0 >> 48
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A packet has gone to the kernel, and the flow has no lease.
    Asked,
    Granted,
    /// A packet has gone to the kernel to renew the lease.
    Renewing,
    /// Like `Renewing`, and the packet after it has been redirected with a mark.
    Followed,
}

/// A flow's tag, the tick of its latest packet through the kernel, and its state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry(pub(crate) u64);

impl Entry {
    #[inline(always)]
    pub(crate) fn new(hash: FlowHash) -> Self {
        Self(hash.0 << TAG_SHIFT)
    }

    #[inline(always)]
    pub(crate) fn state(self) -> State {
        match self.0 & STATE_MASK {
            0 => State::Asked,
            1 => State::Granted,
            2 => State::Renewing,
            _ => State::Followed,
        }
    }

    #[inline(always)]
    pub(crate) fn age(self, clock: Clock) -> u64 {
        clock.0.wrapping_sub(self.0 >> TICK_SHIFT) & TICK_MASK
    }

    #[inline(always)]
    pub(crate) fn with_state(self, state: State) -> Self {
        Self(self.0 & !STATE_MASK | state as u64)
    }

    #[inline(always)]
    pub(crate) fn at(self, clock: Clock) -> Self {
        Self(self.0 & !(TICK_MASK << TICK_SHIFT) | (clock.0 & TICK_MASK) << TICK_SHIFT)
    }

    #[allow(dead_code, reason = "only the program calls this")]
    #[inline(always)]
    pub(crate) fn was_used(self) -> bool {
        self.0 & USED != 0
    }

    /// Records that the flow has taken the rings, which no single packet of a flood does.
    #[inline(always)]
    pub(crate) fn used(self) -> Self {
        Self(self.0 | USED)
    }
}

/// The way of a bucket that holds a flow, and its entry.
#[inline(always)]
pub(crate) fn find(hash: FlowHash, read: impl Fn(usize) -> Entry) -> Option<(usize, Entry)> {
    for way in 0..WAYS {
        let entry = read(way);
        if (entry.0 ^ Entry::new(hash).0) >> TAG_SHIFT == 0 {
            return Some((way, entry));
        }
    }
    None
}

/// The way that a new flow takes over: the oldest whose flow has no tenure.
#[inline(always)]
pub(crate) fn victim(clock: Clock, read: impl Fn(usize) -> Entry) -> Option<usize> {
    // The verifier follows every combination of branches, and without `CAP_PERFMON` it refuses a
    // loop over a map's value. So this has neither.
    const { assert!(WAYS == 8) };
    let first_half = higher(
        higher(rank(read(0), 0, clock), rank(read(1), 1, clock)),
        higher(rank(read(2), 2, clock), rank(read(3), 3, clock)),
    );
    let second_half = higher(
        higher(rank(read(4), 4, clock), rank(read(5), 5, clock)),
        higher(rank(read(6), 6, clock), rank(read(7), 7, clock)),
    );
    let highest = higher(first_half, second_half);
    (highest != 0).then_some(highest as usize % WAYS)
}

/// An entry's age and its way in one number, or 0 for a flow with tenure.
#[inline(always)]
fn rank(entry: Entry, way: u64, clock: Clock) -> u64 {
    let is_empty = top_bit(super::opaque(entry.0.wrapping_sub(1)) & !entry.0);
    let age = entry.age(clock) | (is_empty * TICK_MASK);
    let is_young = top_bit(age.wrapping_sub(TENURE));
    let is_open = 1 ^ (is_young & (entry.0 / USED));
    is_open * ((age + 1) * WAYS as u64 + way)
}

#[inline(always)]
fn higher(rank: u64, other: u64) -> u64 {
    rank ^ (top_bit(rank.wrapping_sub(other)) * (rank ^ other))
}

/// If the compiler knew that this is 0 or 1, it would turn the arithmetic on it back into a branch.
#[inline(always)]
fn top_bit(word: u64) -> u64 {
    super::opaque(word >> 63)
}

/// Where the XDP program sends a packet.
#[allow(dead_code, reason = "only the program and the tests of it use this")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Course {
    Kernel,
    Ring,
    /// To the ring, marked as the successor of a packet that renews the lease.
    MarkedRing,
    /// Nowhere, since new flows must give way.
    Shed,
}

/// The course of a packet whose flow has this entry, and the entry afterwards.
#[allow(dead_code, reason = "only the program and the tests of it use this")]
#[inline(always)]
pub(crate) fn on_arrival(entry: Entry, clock: Clock) -> (Course, Entry) {
    let age = entry.age(clock);
    match entry.state() {
        State::Granted if age < clock.renewal_age() => (Course::Ring, entry.used()),
        State::Granted if age < clock.lifetime() => {
            (Course::Kernel, entry.with_state(State::Renewing).at(clock))
        }
        State::Renewing if age < GRACE => (Course::MarkedRing, entry.with_state(State::Followed)),
        State::Followed if age < GRACE => (Course::Ring, entry),
        // The tick stays that of the first packet, which may be the one that the socket reads.
        State::Asked if age < GRACE => (Course::Kernel, entry),
        _ => (Course::Kernel, entry.with_state(State::Asked).at(clock)),
    }
}

/// The first byte of the destination MAC address of a marked frame. The second holds
/// [`AFTER_RENEWAL`] and [`IS_PICKED`], and the rest the slot of the frame's lease.
///
/// It makes a group address, and the program redirects no other frame that has one.
pub(crate) const MARK: u8 = 1;
/// The packet before this one went to the kernel, to renew the lease.
pub(crate) const AFTER_RENEWAL: u8 = 1;
/// The frame is for the socket that the kernel picked when it admitted the flow.
pub(crate) const IS_PICKED: u8 = 2;
