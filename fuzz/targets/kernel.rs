//! What the kernel tells us: netlink, IPsec policies, ICMP errors and control messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    qxdp_udp::internal::parse_as_every_message(bytes);
});
