//! The layout of the XDP program's maps.
//!
//! The program includes this file too, so it depends on nothing. No type here has padding.

/// The most entries in `BINDINGS`: one for each local address, and one for each of its ports.
pub(crate) const MAX_BINDINGS: u32 = 65_536;

/// An address, as words in network byte order. IPv4 is mapped into IPv6.
pub(crate) type Address = [u16; 8];

/// The key of `BINDINGS`. Port 0 marks an address as local without steering anything to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct Binding {
    pub(crate) address: Address,
    /// In network byte order.
    pub(crate) port: u16,
    /// The VLAN, which is 0 for untagged frames, plus [`TCP_PORT`] where that applies.
    pub(crate) tag: u16,
}

/// The bit of [`Binding::tag`] that tells a port of TCP from one of UDP. A VLAN has 12 bits.
pub(crate) const TCP_PORT: u16 = 1 << 15;

/// The value of `BINDINGS`: what a frame must satisfy to be steered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Admission {
    /// The [`address_bit`] of each local IPv4 address, which spares most sources a lookup.
    pub(crate) own_addresses: u64,
    /// In network byte order.
    pub(crate) mac: [u16; 3],
    /// A longer IP packet is a merged batch or does not fit our frames. The kernel handles both.
    pub(crate) max_packet: u16,
    /// The device that the sockets are bound to. They refuse the frames of any other.
    pub(crate) ifindex: u32,
    /// The device that the kernel would say the packet came by, such as a VLAN or a bond.
    pub(crate) device: u32,
    /// Any of the flags from [`NEEDS_LEASE`] to [`SPILLS`].
    pub(crate) conditions: u32,
    /// 1 if link-local sources are steered. User space cannot tell which VLAN one is scoped to.
    pub(crate) link_local: u32,
}

/// A flow is steered only while it has a lease.
pub(crate) const NEEDS_LEASE: u32 = 1;
/// Only the flows in `CONNECTED` are steered, so that the kernel deals with the others.
pub(crate) const ONLY_CONNECTED: u32 = 2;
/// The binding has the unspecified address, and stands for any that the kernel takes to be local.
pub(crate) const WILDCARD: u32 = 4;
/// The kernel picks each lease's socket, so every frame is marked with the slot of its lease.
pub(crate) const PICKED: u32 = 8;
/// A lease is for one QUIC connection of a flow, since a reuse-port program may tell them apart.
pub(crate) const BY_CONNECTION: u32 = 16;
/// A socket's buffer holds more than the ring, so what overflows the ring goes to the kernel.
pub(crate) const SPILLS: u32 = 32;

/// A flow, as the program sees it arrive. It is the key of `CONNECTED`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct FlowId {
    pub(crate) local: Address,
    pub(crate) peer: Address,
    /// In network byte order.
    pub(crate) local_port: u16,
    /// In network byte order.
    pub(crate) peer_port: u16,
    /// [`TCP_PORT`] for TCP, and 0 for UDP.
    pub(crate) protocol: u32,
}

/// The only value of `TERMS`, which user space maps into its memory.
#[repr(C)]
pub(crate) struct LeaseTerms<Word> {
    /// What leases age by. User space keeps the time, since its time namespace may differ from the
    /// kernel's.
    pub(crate) clock: Word,
    /// 1 if some binding is a [`WILDCARD`]. Otherwise other programs' packets are spared a lookup.
    pub(crate) has_wildcards: Word,
    /// The UDP ports whose new flows are dropped, each as a [`shedding_order`] at its
    /// [`port_slot`].
    pub(crate) shedding: [Word; PORT_SLOTS],
    /// [`MAY_SPILL`], [`SPILLING`] or [`SPILL_BARRED`], for the ports of each [`port_slot`].
    pub(crate) spills: [Word; PORT_SLOTS],
    /// The secret of [`flow_hash`].
    pub(crate) keys: [Word; 26],
}

const PORT_SLOTS: usize = 16;

/// A full ring starts a spill.
pub(crate) const MAY_SPILL: u64 = 0;
/// Packets go to the kernel until its buffer has been read, so that none overtakes those in it.
pub(crate) const SPILLING: u64 = 1;
/// The reader cannot keep up, and the rings at least drop the excess cheaply.
#[allow(dead_code, reason = "only user space names this state")]
pub(crate) const SPILL_BARRED: u64 = 2;

/// The place of a port, which is in network byte order, in the arrays of [`LeaseTerms`].
#[inline(always)]
pub(crate) fn port_slot(port: u16) -> usize {
    usize::from(port ^ port >> 8) % PORT_SLOTS
}

/// An order holds for the tick of the `clock` that it was given at, so a reader that stops cannot
/// leave one behind.
#[inline(always)]
pub(crate) fn shedding_order(port: u16, clock: u64) -> u64 {
    clock << 32 | u64::from(port)
}

/// The first eight bytes of the destination connection ID, from the start of a QUIC packet.
#[inline(always)]
pub(crate) fn connection_key(head: [u16; 7]) -> u64 {
    let word = |index: usize| u64::from(u16::from_le(head[index]));
    // The ID follows the first byte in a short header, and the sixth in a long one (RFC 8999, 5).
    if word(0) & 0x80 == 0 {
        word(0) >> 8 | word(1) << 8 | word(2) << 24 | word(3) << 40 | word(4) << 56
    } else {
        word(3) | word(4) << 16 | word(5) << 32 | word(6) << 48
    }
}

/// Hashes a flow, the device that it came by, and its [`connection_key`] or else 0. `key` reads
/// [`LeaseTerms::keys`].
///
/// A peer that could find two flows with one hash could borrow another's lease. So the halves come
/// from two pair-multiply-shift hashes, each of which is strongly universal in its upper 32 bits.
#[inline(always)]
pub(crate) fn flow_hash(
    key: impl Fn(usize) -> u64,
    flow: &FlowId,
    device: u32,
    connection: u64,
) -> u64 {
    let join = |low: u16, high: u16| u64::from(low) | u64::from(high) << 16;
    let pair = |address: &Address, at: usize| {
        (join(address[at], address[at + 1]), join(address[at + 2], address[at + 3]))
    };
    let mut sums = (key(24), key(25));
    let mut add = |at: usize, (first, second): (u64, u64)| {
        let product =
            |at| key(at).wrapping_add(first).wrapping_mul(key(at + 1).wrapping_add(second));
        sums = (sums.0.wrapping_add(product(at)), sums.1.wrapping_add(product(at + 2)));
    };
    add(0, pair(&flow.local, 0));
    add(4, pair(&flow.local, 4));
    add(8, pair(&flow.peer, 0));
    add(12, pair(&flow.peer, 4));
    // The index of a device has 31 bits, which leaves one for the protocol.
    add(16, (join(flow.local_port, flow.peer_port), u64::from(device | flow.protocol << 16)));
    add(20, (connection & 0xffff_ffff, connection >> 32));

    // Consecutive addresses give evenly spaced sums, which can crowd a few buckets. This mixing is
    // one-to-one, so it adds no collision.
    let hash = sums.0 >> 32 << 32 | sums.1 >> 32;
    let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash ^ hash >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The value of `GATES`, one for each queue, which user space maps into its memory.
///
/// The program redirects a packet only if all of its frames keep `redirected` within `limit`. So
/// the receive ring never overflows, and never takes the frames that the device needs for other
/// programs' traffic, even while user space is stopped. Each side writes a cache line of its own.
///
/// Both counts only grow, so neither side ever waits for the other, and a stale `limit` only closes
/// the gate early. A frame that is redirected and then vanishes would narrow the gate for good, so
/// user space audits each queue, and adds such frames to `limit`.
#[repr(C)]
pub(crate) struct Gate<Word> {
    /// The frames ever redirected, which the program counts.
    pub(crate) redirected: Word,
    /// The packets that the program has dropped because the gate was closed.
    pub(crate) dropped: Word,
    _first_line: [u64; 6],
    /// The frames that user space has ever given back, plus the size of the receive ring.
    pub(crate) limit: Word,
    /// The bytes that the kernel puts in each frame of a chain, or 0 if there are no chains.
    pub(crate) frame_bytes: Word,
    _second_line: [u64; 6],
}

/// The frames that a packet of `len` bytes takes, given [`Gate::frame_bytes`].
#[allow(dead_code, reason = "only the program and the tests of its gate call it")]
#[inline(always)]
pub(crate) fn frames_for(len: u64, frame_bytes: u64) -> u64 {
    // Most packets are spared the division.
    if len <= frame_bytes || frame_bytes == 0 { 1 } else { (len - 1) / frame_bytes + 1 }
}

/// The only value of `FILTER`. All zeroes turn filtering off.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct FilterState {
    /// Nanoseconds that one packet costs its source, or 0 for no limit.
    pub(crate) packet_cost: u64,
    /// How far ahead of the clock a source may spend, in nanoseconds.
    pub(crate) burst: u64,
    /// The [`RuleKey::set`] in force, or 0 for no rules.
    pub(crate) rule_set: u64,
}

/// The key of `RULES`, after its prefix length. The value is [`ALLOWED`] or [`DENIED`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct RuleKey {
    pub(crate) set: u8,
    /// 1 for IPv4, so that `::/0` does not cover mapped addresses.
    pub(crate) ipv4: u8,
    pub(crate) zero: [u8; 2],
    pub(crate) address: [u8; 16],
}

/// Bits of a [`RuleKey`] that come before its address.
pub(crate) const RULE_KEY_HEAD_BITS: u32 = 32;

/// Indexes of `VERDICTS`, which counts packets.
pub(crate) const ALLOWED: u32 = 0;
pub(crate) const DENIED: u32 = 1;
pub(crate) const RATE_LIMITED: u32 = 2;
/// Dropped at a closed gate.
pub(crate) const RING_FULL: u32 = 3;
/// Passed to the kernel, because it came by another device.
pub(crate) const OTHER_DEVICE: u32 = 4;
/// Dropped as a new flow's, while the companion has a standing queue.
pub(crate) const SHED: u32 = 5;
/// Passed to the kernel in a spill.
pub(crate) const SPILLED: u32 = 6;

/// The slot of `PROGRAMS` whose program gets all that ours passes.
pub(crate) const NEXT_PROGRAM: u32 = 0;

/// The slot of `PROGRAMS` for the process that owns a queue of a shared hook.
#[inline(always)]
pub(crate) fn slot_of_queue(queue: u32) -> u32 {
    queue.saturating_add(1)
}

/// One of 64 bits, chosen by the end of the address, where neighbours differ.
#[inline(always)]
pub(crate) fn address_bit(address: Address) -> u64 {
    1 << (u16::from_be(address[7]) % 64)
}
