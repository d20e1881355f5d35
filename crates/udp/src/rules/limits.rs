//! The filter's sizes, and its limit on each source's rate.
//!
//! The XDP program includes this file too, so it depends on nothing.

/// The most prefixes in one set of rules. The program has room for two sets, so that they can swap.
pub(crate) const MAX_RULES: u32 = 250_000;
/// The most sources whose packet rate is tracked at once.
pub(crate) const MAX_SOURCES: u32 = 32_768;

/// Charges one packet to a source whose credit runs out at `paid_until`. All are nanoseconds.
///
/// Returns the new `paid_until`, or `None` if that is already more than `burst` ahead of the clock.
#[inline(always)]
pub(crate) fn charge(packet_cost: u64, burst: u64, paid_until: u64, now: u64) -> Option<u64> {
    let start = if paid_until > now { paid_until } else { now };
    if start - now > burst {
        return None;
    }
    Some(start + packet_cost)
}

/// The part of an address that shares one rate limit: all of IPv4, and the /64 of IPv6.
#[inline(always)]
pub(crate) fn rate_group(mut address: [u8; 16], ipv4: bool) -> [u8; 16] {
    if !ipv4 {
        address[8..].fill(0);
    }
    address
}
