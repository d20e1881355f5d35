//! Leases for receiving: the flows that the kernel has lately delivered, and so may skip it.
//!
//! The program never grants a lease. It notes that a new flow has asked for one and passes the packet
//! on, and user space grants the lease if the kernel then delivers that packet. An ageing lease is
//! renewed in the same way. That packet takes another path than its neighbours, so the next frame on
//! the ring is [marked](mark), and user space can put the two back in order.

use aya_ebpf::{helpers::bpf_xdp_store_bytes, macros::map, maps::Array, programs::XdpContext};

use crate::{
    MMAPABLE,
    entry::{self, BUCKETS, Clock, Course, Entry, FlowHash, MARK, WAYS},
    layout::{FlowId, LeaseTerms, flow_hash, port_slot, shedding_order},
};

#[map]
static LEASES: Array<[u64; WAYS]> = Array::with_max_entries(BUCKETS as u32, MMAPABLE);

#[map]
pub(crate) static TERMS: Array<LeaseTerms<u64>> = Array::with_max_entries(1, MMAPABLE);

/// The course of a flow's packet, and the slot of its entry. A new flow asks for a lease.
#[inline(always)]
pub(crate) fn consult(flow: &FlowId, device: u32, connection: u64) -> Option<(Course, u32)> {
    let terms = TERMS.get(0)?;
    let hash = FlowHash(flow_hash(|index| terms.keys[index], flow, device, connection));
    let words = LEASES.get_ptr_mut(hash.bucket() as u32)?.cast::<u64>();
    // SAFETY: the map's values are aligned and stay mapped, and user space writes whole words.
    let clock = Clock(unsafe { (&raw const terms.clock).read_volatile() });
    // SAFETY: as above, and every way is less than `WAYS`.
    let read = |way: usize| Entry(unsafe { words.add(way).read_volatile() });

    let slot = |way: usize| (hash.bucket() * WAYS + way) as u32;
    let is_shed = || {
        let order = terms.shedding.get(port_slot(flow.local_port));
        flow.protocol == 0 && order == Some(&shedding_order(flow.local_port, clock.0))
    };
    let (way, course, entry) = match entry::find(hash, read) {
        Some((way, before)) => {
            let (course, after) = entry::on_arrival(before, clock);
            if course == Course::Kernel && !before.was_used() && is_shed() {
                return Some((Course::Shed, 0));
            }
            // A write would take the cache line from the other cores.
            if after.0 == before.0 {
                return Some((course, slot(way)));
            }
            (way, course, after)
        }
        None if is_shed() => return Some((Course::Shed, 0)),
        None => (entry::victim(clock, read)?, Course::Kernel, Entry::new(hash).at(clock)),
    };
    // SAFETY: as above.
    unsafe { words.add(hide_range(way, terms) % WAYS).write_volatile(entry.0) };
    Some((course, slot(way)))
}

/// Returns `index`, of which neither the compiler nor the verifier then knows anything.
///
/// Without `CAP_PERFMON`, Linux 6.1 refuses an addition to a pointer whose range differs from path
/// to path. A key never changes, so two reads of it cancel out, but the verifier cannot know that.
#[inline(always)]
fn hide_range(index: usize, terms: &LeaseTerms<u64>) -> usize {
    // SAFETY: the pointer comes from a reference.
    let read_key = || unsafe { (&raw const terms.keys[0]).read_volatile() };
    crate::opaque(index as u64 ^ read_key() ^ read_key()) as usize
}

/// Replaces the frame's destination MAC address, which user space has no other use for.
#[inline(always)]
pub(crate) fn mark(ctx: &XdpContext, flags: u8, slot: u32) {
    let [a, b, c, d] = slot.to_ne_bytes();
    let mut address = 0;
    // SAFETY: the pointer is to a local. The write is volatile so that it stays one whole stack slot,
    // for the same reason as the key in `filter::within_rate`.
    unsafe {
        (&raw mut address).write_volatile(u64::from_ne_bytes([MARK, flags, a, b, c, d, 0, 0]))
    };
    // SAFETY: the pointer is the program's own context, and the buffer has the stated length.
    unsafe { bpf_xdp_store_bytes(ctx.ctx, 0, (&raw mut address).cast(), 6) };
}
