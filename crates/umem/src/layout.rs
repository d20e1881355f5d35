//! How a queue's memory is divided between its two halves.

use std::ops::Range;

use crate::memory::HEADROOM;

/// The sizes of one queue's memory and rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// 2,048 or 4,096 bytes, of which the kernel keeps 256.
    pub frame_size: u32,
    /// Entries in the receive ring, and frames to fill it. A power of two.
    pub rx_ring: u32,
    /// Further frames for receiving, which a full receive ring leaves to the device.
    ///
    /// In zero-copy the device receives every program's traffic into these frames, so give it
    /// at least as many as its own ring holds.
    pub rx_reserve: u32,
    /// Entries in the transmit ring. A power of two.
    pub tx_ring: u32,
    /// Frames for sending. 0 makes a queue that only receives.
    pub tx_frames: u32,
    /// Carry a packet that is longer than a frame as a chain of frames, up to
    /// [`MAX_CHAIN_BYTES`](Self::MAX_CHAIN_BYTES). Each ring in use must hold the longest chain.
    ///
    /// This binds with `XDP_USE_SG`, which needs Linux 6.6, and in zero-copy a driver that has it.
    pub chains: bool,
}

impl Layout {
    /// The largest `rx_ring` or `tx_ring`.
    #[doc(hidden)]
    pub const MAX_RING: u32 = 1 << 16;
    /// The longest link-layer frame in a chain: an MTU of 9,216, behind one VLAN tag.
    pub const MAX_CHAIN_BYTES: usize = 9216 + 18;

    /// The bytes that the frames take, all of which count against `RLIMIT_MEMLOCK`.
    pub fn bytes(&self) -> usize {
        let frames = self.rx_ring as usize + self.rx_reserve as usize + self.tx_frames as usize;
        frames * self.frame_size as usize
    }

    /// The longest link-layer frame that fits: the frame size, less the kernel's headroom.
    pub fn frame_capacity(&self) -> usize {
        self.frame_size.saturating_sub(HEADROOM) as usize
    }

    /// The longest link-layer frame that the queue carries, in one frame or in a chain.
    pub fn packet_capacity(&self) -> usize {
        if self.chains { Self::MAX_CHAIN_BYTES } else { self.frame_capacity() }
    }

    /// The frames that the longest packet takes.
    #[doc(hidden)]
    pub fn longest_chain(&self) -> u32 {
        self.packet_capacity().div_ceil(self.frame_capacity().max(1)) as u32
    }

    /// Checks the sizes, as making a queue does.
    ///
    /// # Errors
    ///
    /// The error names the first size that is not possible.
    pub fn check(&self) -> Result<(), LayoutError> {
        if ![2048, 4096].contains(&self.frame_size) {
            return Err(LayoutError::FrameSize(self.frame_size));
        }
        for size in [self.rx_ring, self.tx_ring] {
            if !size.is_power_of_two() || size > Self::MAX_RING {
                return Err(LayoutError::RingSize(size));
            }
        }
        if self.tx_frames > 2 * Self::MAX_RING {
            return Err(LayoutError::TxFrames(self.tx_frames));
        }
        if self.rx_reserve > 2 * Self::MAX_RING {
            return Err(LayoutError::RxReserve(self.rx_reserve));
        }
        let chain = self.longest_chain();
        let sends = self.tx_frames > 0;
        if self.rx_ring < chain || (sends && self.tx_ring < chain) {
            return Err(LayoutError::Chain(chain));
        }
        Ok(())
    }

    pub(crate) fn frames(&self) -> u32 {
        self.rx_frames() + self.tx_frames
    }

    pub(crate) fn rx_frames(&self) -> u32 {
        self.rx_ring + self.rx_reserve
    }

    /// The indexes of the frames for receiving. The two halves never share a frame.
    pub(crate) fn rx_range(&self) -> Range<u32> {
        0..self.rx_frames()
    }

    /// The indexes of the frames for sending.
    pub(crate) fn tx_range(&self) -> Range<u32> {
        self.rx_frames()..self.frames()
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            frame_size: 2048,
            rx_ring: 512,
            rx_reserve: 0,
            tx_ring: 512,
            tx_frames: 512,
            chains: false,
        }
    }
}

/// A size that a [`Layout`] cannot have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// The frame size is neither 2,048 nor 4,096.
    #[error("a frame size of {0} is not possible: use 2048 or 4096")]
    FrameSize(u32),
    /// A ring size is not a power of two, or is too large.
    #[error("a ring size of {0} is not possible: use a power of two up to 65536, such as 512")]
    RingSize(u32),
    /// There are too many frames for sending.
    #[error("{0} transmit frames are too many: use at most 131072")]
    TxFrames(u32),
    /// There are too many frames in reserve.
    #[error("a reserve of {0} frames is too large: use at most 131072")]
    RxReserve(u32),
    /// A ring is too small for the longest chain.
    #[error("a chain takes up to {0} frames: use rings that hold at least that many")]
    Chain(u32),
}
