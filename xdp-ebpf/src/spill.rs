//! Gives the kernel what overflows a ring, for a socket whose own buffer would have held it.
//!
//! User space ends the spill once it has read the ring and then the buffer.

use crate::{
    layout::{MAY_SPILL, SPILLING, port_slot},
    lease::TERMS,
};

/// Whether a packet for `port`, which is in network byte order, belongs to a spill.
#[inline(always)]
pub(crate) fn takes(port: u16, is_ring_full: bool) -> bool {
    let Some(terms) = TERMS.get_ptr_mut(0) else {
        return false;
    };
    // SAFETY: the map's value is aligned and stays mapped, the slot lies within the array, and user
    // space writes whole words.
    unsafe {
        let state = (&raw mut (*terms).spills).cast::<u64>().add(port_slot(port));
        let before = state.read_volatile();
        if before == MAY_SPILL && is_ring_full {
            state.write_volatile(SPILLING);
            return true;
        }
        before == SPILLING
    }
}
