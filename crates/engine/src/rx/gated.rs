//! A receive ring, and the gate that keeps the XDP program from overfilling it.

use qxdp_umem::Rx;

use crate::counters::FrameCount;

/// Limits how many frames the XDP program redirects to one ring.
pub trait Gate: Send {
    /// Lets the program go on until it has redirected this many since the ring opened.
    fn set_limit(&self, limit: u64);
}

/// A receive ring that keeps its [`Gate`] open exactly as far as it has room.
pub struct GatedRx {
    rx: Rx,
    gate: Box<dyn Gate>,
    /// The entries in the ring.
    size: u64,
    /// Frames that passed the gate and will never arrive.
    written_off: u64,
}

impl GatedRx {
    /// `size` is the number of entries in the ring.
    pub fn new(rx: Rx, gate: impl Gate + 'static, size: u32) -> Self {
        let this = Self { rx, gate: Box::new(gate), size: size.into(), written_off: 0 };
        this.open_gate();
        this
    }

    /// The frames that have ever reached the ring.
    pub fn arrived(&mut self) -> u64 {
        self.rx.received() + self.rx.waiting() as u64
    }

    /// Opens the gate further by the frames that passed it and will never arrive.
    pub fn set_written_off(&mut self, frames: u64) {
        self.written_off = frames;
        self.open_gate();
    }

    /// This only reads memory. The reserve of frames means that an idle driver needs no waking.
    #[inline]
    pub(super) fn is_ready(&mut self) -> bool {
        self.rx.is_ready()
    }

    /// Lends up to `max` frames to `each`. Returns how many, and the system calls that it took.
    #[inline]
    pub(super) fn receive(&mut self, max: usize, each: impl FnMut(&[u8])) -> (usize, usize) {
        /// Opens the gate once the frames are back with the driver, even if `each` panics.
        struct Reopen<'a>(&'a mut GatedRx);

        impl Drop for Reopen<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.open_gate();
            }
        }

        let (received, calls) = (self.rx.received(), self.rx.system_calls());
        {
            let Reopen(this) = &mut Reopen(self);
            this.rx.receive(max).iter().for_each(each);
        }
        // A batch leaves out the descriptors that a faulty driver repeats, but they were taken.
        ((self.rx.received() - received) as usize, (self.rx.system_calls() - calls) as usize)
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
