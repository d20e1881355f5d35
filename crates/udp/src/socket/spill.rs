//! Reads what has overflowed a ring into the companion, in its place.
//!
//! A socket whose buffer is larger than its ring must lose no more in a stall than a kernel socket
//! would. So once the ring is full, the XDP program *spills* the port's packets into the kernel, and
//! goes on doing so until we have read the ring and then emptied the companion.
//!
//! A reader that is simply too slow would never empty it, and would stay on the slower path. So once
//! it has read as much as the buffer can hold, spills are barred until the rings stop overflowing.

use std::sync::atomic::Ordering;

use qxdp_engine::LEAST_OVERHEAD_BYTES;

use super::state::SocketState;

impl SocketState {
    /// Whether the companion's datagrams are newer than all on the rings.
    #[inline]
    pub(super) fn is_spilling(&self) -> bool {
        let attached = self.member.interface.attached();
        attached.is_some_and(|attached| attached.leases.is_spilling(self.claim().port()))
    }

    /// Call this after each read of the companion, with the number of datagrams that it gave.
    #[inline]
    pub(super) fn follow_spill(&self, count: usize) {
        let Some(attached) = self.member.interface.attached().filter(|_| self.is_spilling()) else {
            return;
        };
        let read = self.spill_read.fetch_add(count, Ordering::Relaxed) + count;
        let capacity = self.watched.buffer_bytes.load(Ordering::Relaxed) / LEAST_OVERHEAD_BYTES;
        let is_empty = !self.companion.may_be_readable();
        if is_empty || read > capacity {
            self.spill_read.store(0, Ordering::Relaxed);
            attached.leases.end_spill(self.claim().port(), is_empty);
        }
    }
}
