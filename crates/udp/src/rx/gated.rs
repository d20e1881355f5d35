//! A receive ring, and the gate that keeps the XDP program from overfilling it.

use qxdp_umem::Rx;

use crate::{
    program::Gate,
    stats::{Counters, FrameCount},
};

pub(crate) struct GatedRx {
    rx: Rx,
    gate: Gate,
    /// The entries in the ring.
    size: u64,
    /// Frames that passed the gate and will never arrive.
    written_off: u64,
}

impl GatedRx {
    pub(crate) fn new(rx: Rx, gate: Gate, size: u32) -> Self {
        let this = Self { rx, gate, size: size.into(), written_off: 0 };
        this.open_gate();
        this
    }

    /// This only reads memory. The reserve of frames means that an idle driver needs no waking.
    #[inline]
    pub(crate) fn is_ready(&mut self) -> bool {
        self.rx.is_ready()
    }

    /// Lends up to `max` frames to `each`, and returns how many.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        max: usize,
        counters: &Counters,
        each: impl FnMut(&[u8]),
    ) -> usize {
        /// Opens the gate once the frames are back with the driver, even if `each` panics.
        struct Reopen<'a>(&'a mut GatedRx);

        impl Drop for Reopen<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.open_gate();
            }
        }

        let calls = self.rx.system_calls();
        let count = {
            let Reopen(this) = &mut Reopen(self);
            let batch = this.rx.receive(max);
            batch.iter().for_each(each);
            batch.len()
        };
        counters.rx_system_calls.add((self.rx.system_calls() - calls) as usize);
        count
    }

    /// The frames that have ever reached the ring.
    pub(crate) fn arrived(&mut self) -> u64 {
        self.rx.received() + self.rx.waiting() as u64
    }

    pub(crate) fn set_written_off(&mut self, frames: u64) {
        self.written_off = frames;
        self.open_gate();
    }

    pub(super) fn count_frames(&self) -> FrameCount {
        let total = self.rx.total();
        FrameCount { total, sending: 0, lost: total.abs_diff(self.rx.in_service()) }
    }

    #[inline]
    fn open_gate(&self) {
        self.gate.set_limit(self.size + self.rx.received() + self.written_off);
    }
}
