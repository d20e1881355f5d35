//! The XDP program: filters UDP and TCP for bound addresses and ports, then steers them to the
//! AF_XDP socket of the arrival queue.
//!
//! Whatever is unusual goes to the next program, if there is one, and else to the kernel, which
//! then delivers or drops it by its own rules.
//!
//! [`steer`] takes a packet through these steps, in this order:
//!
//! 1. Its destination must be in `BINDINGS`, and it must meet that entry's [`Admission`].
//! 2. If the host's policy judges the port's flows, its flow must have a [`lease`].
//! 3. The [`filter`] must admit its source. This also holds for a packet that lacks a lease.
//! 4. Its queue's [`Gate`] must have room. Otherwise the packet [spills](spill) into the kernel, or is
//!    dropped and counted.
//!
//! The code is shaped to pass the verifiers of Linux 6.1 to 7.3 without `CAP_PERFMON`. A comment says
//! so wherever that makes it look odd.

#![no_std]
#![no_main]
// The target has no stable atomic addition.
#![feature(core_intrinsics)]
#![feature(asm_experimental_arch)]
#![allow(internal_features)]

#[allow(dead_code, reason = "user space keeps the time")]
#[path = "../../crates/engine/src/lease/entry.rs"]
mod entry;
mod filter;
#[path = "../../crates/udp/src/rules/limits.rs"]
mod filter_limits;
#[path = "../../crates/udp/src/nic/program/layout.rs"]
mod layout;
mod lease;
mod packet;
mod spill;

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::{map, xdp},
    maps::{Array, HashMap, PerCpuArray, ProgramArray, XskMap},
    programs::XdpContext,
};

use entry::{AFTER_RENEWAL, Course, IS_PICKED};
use layout::{
    Admission, BY_CONNECTION, Binding, FlowId, Gate, MAX_BINDINGS, NEEDS_LEASE, NEXT_PROGRAM,
    ONLY_CONNECTED, OTHER_DEVICE, PICKED, RING_FULL, SHED, SPILLED, SPILLS, TCP_PORT, WILDCARD,
    address_bit, frames_for, slot_of_queue,
};
use packet::Packet;

/// Allocates hash map entries on demand.
const NO_PREALLOC: u32 = 1;
const MMAPABLE: u32 = 1 << 10;

/// User space sizes this to the number of receive queues.
#[map]
static SOCKETS: XskMap = XskMap::with_max_entries(1, 0);

#[map]
static BINDINGS: HashMap<Binding, Admission> = HashMap::with_max_entries(MAX_BINDINGS, NO_PREALLOC);

/// User space sizes this like `SOCKETS`.
#[map]
static GATES: Array<Gate<u64>> = Array::with_max_entries(1, MMAPABLE);

/// The flows of connected sockets. The values mean nothing.
#[map]
static CONNECTED: HashMap<FlowId, u8> = HashMap::with_max_entries(MAX_BINDINGS, NO_PREALLOC);

#[map]
static VERDICTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(SPILLED + 1, 0);

/// The next program, and on a shared hook the program of each queue. User space sizes this.
#[map]
static PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[xdp]
fn quinn_xdp(ctx: XdpContext) -> u32 {
    steer(&ctx).unwrap_or_else(|| pass_on(&ctx))
}

/// Sits on a hook that several processes share, and runs the program of the queue's owner.
#[xdp]
fn quinn_xdp_share(ctx: XdpContext) -> u32 {
    // SAFETY: the context is the program's own. The call returns only if the slot is empty.
    unsafe { PROGRAMS.tail_call(&ctx, slot_of_queue(ctx.rx_queue_index())) };
    pass_on(&ctx)
}

#[inline(always)]
fn pass_on(ctx: &XdpContext) -> u32 {
    // SAFETY: the context is the program's own. The call returns only if the slot is empty.
    unsafe { PROGRAMS.tail_call(ctx, NEXT_PROGRAM) };
    XDP_PASS
}

/// The verdict for a packet, or `None` to pass it on.
#[inline(always)]
fn steer(ctx: &XdpContext) -> Option<u32> {
    let packet = Packet::parse(ctx)?;
    let admission = find_binding(&packet)?;
    // `==` on arrays would become a call to `memcmp`.
    let ([a, b, c], [x, y, z]) = (packet.mac, admission.mac);
    // The kernel deals with a merged batch, and with a frame for another MAC address.
    if packet.len > admission.max_packet || (a, b, c) != (x, y, z) {
        return None;
    }
    if packet.link_local && admission.link_local == 0 {
        return None;
    }
    // Whether an IPv4 source may be one of our own addresses is up to `accept_local`.
    if packet.ipv4
        && admission.own_addresses & address_bit(packet.source) != 0
        && BINDINGS.get_ptr(Binding { address: packet.source, port: 0, tag: 0 }).is_some()
    {
        return None;
    }
    // A bond or netvsc hands its program down to the devices beneath it.
    if ctx.ingress_ifindex() as u32 != admission.ifindex {
        count(OTHER_DEVICE);
        return None;
    }
    let queue = ctx.rx_queue_index();
    // A queue has no socket if it is another process's, or if the audit has found it deaf.
    SOCKETS.get(queue)?;
    let (course, slot) = match admission.conditions {
        0 => (Course::Ring, 0),
        _ => meet_conditions(ctx, &packet, admission).unwrap_or((Course::Kernel, 0)),
    };
    let steered = matches!(course, Course::Ring | Course::MarkedRing);
    // Until the kernel has delivered it, a packet that matches a wildcard may be one to forward.
    if !steered && admission.conditions & WILDCARD != 0 {
        return None;
    }
    if !filter::admits(packet.source, packet.ipv4, steered) {
        return Some(XDP_DROP);
    }
    if course == Course::Shed {
        count(SHED);
        return Some(XDP_DROP);
    }
    if !steered {
        return None;
    }

    let gate = GATES.get_ptr_mut(queue)?;
    // SAFETY: the map's values are aligned and stay mapped, and user space writes whole words.
    unsafe {
        let redirected = &raw mut (*gate).redirected;
        let len = u64::from(packet.len) + u64::from(packet.link_header_len);
        let frames = frames_for(len, (&raw const (*gate).frame_bytes).read_volatile());
        let is_full =
            redirected.read_volatile() + frames > (&raw const (*gate).limit).read_volatile();
        if admission.conditions & SPILLS != 0 && spill::takes(packet.destination.port, is_full) {
            count(SPILLED);
            return None;
        }
        // Outside a spill, a packet through the kernel would overtake those on the ring.
        if is_full {
            count(RING_FULL);
            atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(&raw mut (*gate).dropped, 1);
            return Some(XDP_DROP);
        }
        let verdict = SOCKETS.redirect(queue, XDP_PASS.into()).ok()?;
        let mut flags = if admission.conditions & PICKED != 0 { IS_PICKED } else { 0 };
        // TCP puts its segments in order itself.
        if course == Course::MarkedRing && packet.destination.tag & TCP_PORT == 0 {
            flags |= AFTER_RENEWAL;
        }
        if flags != 0 {
            lease::mark(ctx, flags, slot);
        }
        // In generic mode, several cores can serve one queue.
        atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(redirected, frames);
        Some(verdict)
    }
}

/// The entry for a packet's own destination, or else that for the unspecified address.
#[inline(always)]
fn find_binding(packet: &Packet) -> Option<&'static Admission> {
    // SAFETY: user space replaces entries whole, and the kernel frees old ones after we return.
    if let Some(admission) = unsafe { BINDINGS.get(packet.destination) } {
        return Some(admission);
    }
    if lease::TERMS.get(0)?.has_wildcards == 0 {
        return None;
    }
    // Its prefix is all that sets the unspecified address of IPv4 apart from that of IPv6.
    let mut wildcard = packet.destination;
    for (index, word) in wildcard.address.iter_mut().enumerate() {
        let value = if index == 5 && packet.ipv4 { 0xffff } else { 0 };
        // SAFETY: the pointer comes from a reference. A plain write would become a call to `memset`.
        unsafe { core::ptr::from_mut(word).write_volatile(value) };
    }
    // A key that is passed by value is copied, and that copy would become a call to `memset` too.
    let key = &wildcard;
    // SAFETY: as for the first lookup.
    unsafe { BINDINGS.get(key) }
}

/// The course of a packet whose binding has conditions, and the slot of its flow's lease.
#[inline(always)]
fn meet_conditions(
    ctx: &XdpContext,
    packet: &Packet,
    admission: &Admission,
) -> Option<(Course, u32)> {
    let flow = FlowId {
        local: packet.destination.address,
        peer: packet.source,
        local_port: packet.destination.port,
        peer_port: packet.source_port,
        protocol: (packet.destination.tag & TCP_PORT).into(),
    };
    if admission.conditions & ONLY_CONNECTED != 0 {
        CONNECTED.get_ptr(flow)?;
    }
    if admission.conditions & NEEDS_LEASE == 0 {
        return Some((Course::Ring, 0));
    }
    let connection =
        if admission.conditions & BY_CONNECTION != 0 { packet.connection(ctx) } else { 0 };
    lease::consult(&flow, admission.device, connection)
}

#[inline(always)]
fn count(verdict: u32) {
    if let Some(counter) = VERDICTS.get_ptr_mut(verdict) {
        // SAFETY: each core has its own counter, and XDP programs do not nest.
        unsafe { *counter += 1 };
    }
}

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

// SAFETY: the loader reads this section by name, and no other symbol is called `LICENSE`.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Returns `value`, of which the compiler then knows nothing. This is no instruction.
///
/// `black_box` would pass it through a stack slot that map keys share, and without `CAP_PERFMON`
/// Linux 6.1 then refuses to write a key there.
#[inline(always)]
fn opaque(mut value: u64) -> u64 {
    // SAFETY: the assembly is empty.
    unsafe { core::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack)) };
    value
}
