//! What the kernel tells us: netlink, IPsec policies, ICMP errors and control messages.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/udp/src/xdp/sys/ancillary.rs"]
mod ancillary;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_ne!(ancillary::Details::parse(bytes).segment_size, Some(0));
    qxdp_device::parse_as_every_message(bytes);
});
