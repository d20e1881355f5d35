//! A queue's two halves, and how its memory is divided between them.

use std::{ops::Range, sync::Arc};

use crate::{
    Bind, OpenError, Rx, Socket, Tx, kernel,
    memory::{HEADROOM, Memory},
    twin,
};

/// Both halves of one queue. They share memory but no frames, so they can be locked apart.
#[derive(Debug)]
#[non_exhaustive]
pub struct Queue {
    /// The receiving half.
    pub rx: Rx,
    /// The sending half.
    pub tx: Tx,
}

impl Queue {
    /// Binds an AF_XDP socket to one queue of a device. This loads no XDP program.
    pub fn open(bind: &Bind<'_>, layout: Layout) -> Result<(Self, Socket), OpenError> {
        layout.check()?;
        kernel::open(bind, layout)
    }

    /// Two queues in ordinary memory, each receiving what the other sends. Needs no privilege.
    ///
    /// Nothing is lost: frames wait on the sender's ring while the receiver has no room.
    pub fn pair(layout: Layout) -> Result<(Self, Self), LayoutError> {
        Self::pair_with(layout, None)
    }

    /// Like [`pair`](Self::pair), but the second queue receives as mlx5 does in zero-copy.
    ///
    /// The device has a ring of `descriptors`, and loses what arrives while that is empty.
    /// `redirects` stands for the XDP program: it sees each frame that the device receives, and
    /// says whether it goes to the queue.
    #[doc(hidden)]
    pub fn pair_through_mlx5(
        layout: Layout,
        descriptors: usize,
        redirects: impl FnMut(&[u8]) -> bool + Send + 'static,
    ) -> Result<(Self, Self), LayoutError> {
        Self::pair_with(layout, Some(twin::Mlx5::new(descriptors, Box::new(redirects))))
    }

    fn pair_with(layout: Layout, device: Option<twin::Mlx5>) -> Result<(Self, Self), LayoutError> {
        layout.check()?;
        let memory = || Arc::new(Memory::on_heap(layout.frames(), layout.frame_size));
        let (near, far) = (memory(), memory());
        let (near_tx, far_rx) = twin::cable(near.clone(), far.clone(), layout, device);
        let (far_tx, near_rx) = twin::cable(far.clone(), near.clone(), layout, None);
        let queue = |rx, tx, memory: Arc<Memory>| Self {
            rx: Rx::new(Box::new(rx), memory.clone(), layout.rx_range()),
            tx: Tx::new(Box::new(tx), memory, layout.tx_range(), layout.tx_ring),
        };
        Ok((queue(near_rx, near_tx, near), queue(far_rx, far_tx, far)))
    }
}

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
}

impl Layout {
    /// The most entries in a ring.
    #[doc(hidden)]
    pub const MAX_RING: u32 = 1 << 16;

    /// The memory that the frames take, all of it locked.
    pub fn bytes(&self) -> usize {
        let frames = self.rx_ring as usize + self.rx_reserve as usize + self.tx_frames as usize;
        frames * self.frame_size as usize
    }

    /// The bytes that one frame can hold.
    #[doc(hidden)]
    pub fn frame_capacity(&self) -> usize {
        self.frame_size.saturating_sub(HEADROOM) as usize
    }

    /// Checks each size.
    #[doc(hidden)]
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
        Ok(())
    }

    pub(crate) fn frames(&self) -> u32 {
        self.rx_frames() + self.tx_frames
    }

    pub(crate) fn rx_frames(&self) -> u32 {
        self.rx_ring + self.rx_reserve
    }

    pub(crate) fn rx_range(&self) -> Range<u32> {
        0..self.rx_frames()
    }

    pub(crate) fn tx_range(&self) -> Range<u32> {
        self.rx_frames()..self.frames()
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self { frame_size: 2048, rx_ring: 512, rx_reserve: 0, tx_ring: 512, tx_frames: 512 }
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
}
