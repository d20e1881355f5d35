//! The XDP program: filters UDP for bound addresses and ports, then steers it to the AF_XDP
//! socket of the arrival queue.
//!
//! Whatever is unusual goes to the kernel, which then delivers or drops it by its own rules.

#![no_std]
#![no_main]

mod filter;
#[path = "../../crates/udp/src/program/layout.rs"]
mod layout;
mod packet;

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::{map, xdp},
    maps::{HashMap, XskMap},
    programs::XdpContext,
};

use layout::{Admission, Binding, MAX_BINDINGS, address_bit};
use packet::Packet;

/// Allocates hash map entries on demand.
const NO_PREALLOC: u32 = 1;

/// User space sizes this to the number of receive queues.
#[map]
static SOCKETS: XskMap = XskMap::with_max_entries(1, 0);

#[map]
static BINDINGS: HashMap<Binding, Admission> = HashMap::with_max_entries(MAX_BINDINGS, NO_PREALLOC);

#[xdp]
fn quinn_xdp(ctx: XdpContext) -> u32 {
    steer(&ctx).unwrap_or(XDP_PASS)
}

#[inline(always)]
fn steer(ctx: &XdpContext) -> Option<u32> {
    let packet = Packet::parse(ctx)?;
    // SAFETY: user space replaces entries whole, and the kernel frees old ones after we return.
    let admission = unsafe { BINDINGS.get(packet.destination) }?;
    // `==` on arrays would become a call to `memcmp`.
    let ([a, b, c], [x, y, z]) = (packet.mac, admission.mac);
    if packet.len > admission.max_packet || (a, b, c) != (x, y, z) {
        return None;
    }
    // Whether an IPv4 source may be one of our own addresses is up to `accept_local`.
    if packet.ipv4
        && admission.own_addresses & address_bit(packet.source) != 0
        && BINDINGS.get_ptr(Binding { address: packet.source, port: 0, vlan: 0 }).is_some()
    {
        return None;
    }
    // A packet that goes on to the kernel is filtered in user space, and must not pay twice.
    SOCKETS.get(ctx.rx_queue_index())?;
    if !filter::admits(packet.source, packet.ipv4) {
        return Some(XDP_DROP);
    }
    SOCKETS.redirect(ctx.rx_queue_index(), XDP_PASS.into()).ok()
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
