//! A receive ring, and the gate that keeps the XDP program from overfilling it.
//!
//! In zero-copy the NIC receives all of a queue's traffic into our frames, the host's too. If a
//! stopped process let its ring take every frame, the host would be cut off. The kernel's own drop
//! at a full ring is no remedy: Intel's drivers then stop polling the queue, and mlx5 frees the
//! frame twice.
//!
//! So the ring must never fill. The gate is a pair of counters that the program and user space
//! share. The program counts the frames that it redirects, and drops our packets once that count
//! reaches the limit. User space keeps the limit one ring ahead of the frames that it has returned.

use qxdp_umem::Rx;

use crate::stats::FrameCount;

/// Limits how many frames the XDP program redirects to one ring.
pub trait Gate: Send {
    /// Lets the program go on until it has redirected this many since the ring opened.
    fn set_limit(&self, limit: u64);
    /// The frames that the program has redirected, some of which may not be on the ring yet.
    fn redirected(&self) -> u64;
}

/// A receive ring that keeps its [`Gate`] open exactly as far as it has room.
pub struct GatedRx {
    rx: Rx,
    gate: Box<dyn Gate>,
    /// The entries in the ring.
    size: u64,
    /// Frames that passed the gate and will never arrive.
    written_off: u64,
    /// The bytes that the gate takes each frame of a chain to hold.
    frame_bytes: usize,
    /// Frames that the gate has counted beyond those that the chains really had.
    overcounted: u64,
}

impl GatedRx {
    /// `size` is the number of entries in the ring.
    pub fn new(rx: Rx, gate: impl Gate + 'static, size: u32) -> Self {
        let this = Self {
            rx,
            gate: Box::new(gate),
            size: size.into(),
            written_off: 0,
            frame_bytes: usize::MAX,
            overcounted: 0,
        };
        this.open_gate();
        this
    }

    /// For a ring with chains, whose gate counts one frame for every `frame_bytes` of a packet.
    ///
    /// The program cannot see a packet's frames, and a driver may put more than that in each.
    pub fn with_chains(self, frame_bytes: usize) -> Self {
        Self { frame_bytes: frame_bytes.max(1), ..self }
    }

    /// The frames that have ever reached the ring, as the gate has counted them.
    pub fn arrived(&mut self) -> u64 {
        self.taken() + self.rx.waiting() as u64
    }

    /// Opens the gate further by the frames that passed it and will never arrive.
    pub fn set_written_off(&mut self, frames: u64) {
        self.written_off = frames;
        self.open_gate();
    }

    /// The frames that have passed the gate and have yet to be taken off the ring.
    pub(super) fn outstanding(&self) -> u64 {
        self.gate.redirected().saturating_sub(self.taken() + self.written_off)
    }

    /// This only reads memory. The reserve of frames means that an idle driver needs no waking.
    #[inline]
    pub(super) fn is_ready(&mut self) -> bool {
        self.rx.is_ready()
    }

    /// Lends up to `max` packets to `each`. Returns their frames, and the system calls that it took.
    #[inline]
    pub(super) fn receive(&mut self, max: usize, mut each: impl FnMut(&[u8])) -> (usize, usize) {
        /// Opens the gate once the frames are back with the driver, even if `each` panics.
        struct Reopen<'a>(&'a mut GatedRx);

        impl Drop for Reopen<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.open_gate();
            }
        }

        let received_before = self.rx.received();
        let calls_before = self.rx.system_calls();
        {
            let Reopen(this) = &mut Reopen(self);
            let batch = this.rx.receive(max);
            let mut counted = 0;
            for packet in batch.iter() {
                // This is the program's own sum, with the division spared for a single frame.
                let len = packet.len();
                counted += if len <= this.frame_bytes { 1 } else { len.div_ceil(this.frame_bytes) };
                each(&packet);
            }
            this.overcounted += counted.saturating_sub(batch.len()) as u64;
        }
        // A batch leaves out the descriptors that a faulty driver repeats, but they were taken.
        let frames = self.rx.received() - received_before;
        (frames as usize, (self.rx.system_calls() - calls_before) as usize)
    }

    pub(super) fn count_frames(&self) -> FrameCount {
        let total = self.rx.total();
        FrameCount { total, sending: 0, lost: total.abs_diff(self.rx.in_service()) }
    }

    #[inline]
    fn open_gate(&self) {
        self.gate.set_limit(self.size + self.taken() + self.written_off);
    }

    #[inline]
    fn taken(&self) -> u64 {
        self.rx.received() + self.overcounted
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    };

    use qxdp_umem::{Layout, Queue};

    use super::*;

    impl Gate for Arc<AtomicU64> {
        fn set_limit(&self, limit: u64) {
            self.store(limit, Relaxed);
        }

        fn redirected(&self) -> u64 {
            0
        }
    }

    #[test]
    fn the_gate_gets_back_what_it_counted_however_full_the_driver_makes_the_frames() {
        let mut layout = Layout::default();
        layout.frame_size = 4096;
        layout.chains = true;
        for frame_bytes in [3456, 3840] {
            let (queue, device) = Queue::simulated(layout).unwrap();
            let limit = Arc::new(AtomicU64::new(0));
            let mut counted = 0;
            let mut rx = GatedRx::new(queue.rx, limit.clone(), 512).with_chains(frame_bytes);
            for len in [60, 3456, 3457, 3840, 3841, 7000, 9018] {
                assert!(device.receive(&vec![0; len]));
                counted += len.div_ceil(frame_bytes) as u64;
                rx.receive(1, |packet| assert_eq!(packet.len(), len));
                assert_eq!((limit.load(Relaxed), rx.arrived()), (512 + counted, counted), "{len}");
            }
        }
    }
}
