//! A queue's two halves, and the ways to make one.

use std::sync::Arc;

#[cfg(feature = "simulation")]
use crate::simulated::{self, SimulatedDevice};
use crate::{
    layout::{Layout, LayoutError},
    memory::Memory,
    pair,
    rx::{Rx, RxRing},
    tx::{Tx, TxRing},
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
    /// Two queues in ordinary memory, each receiving what the other sends. Needs no privilege.
    ///
    /// Nothing is lost: frames wait on the sender's ring while the receiver has no room.
    ///
    /// # Errors
    ///
    /// The layout fails its [check](Layout::check).
    pub fn pair(layout: Layout) -> Result<(Self, Self), LayoutError> {
        Self::pair_with(layout, None)
    }

    /// Like [`pair`](Self::pair), but the second queue receives as mlx5 does in zero-copy.
    ///
    /// The device has a ring of `descriptors`, and loses what arrives while that is empty.
    /// `redirects` stands for the XDP program: it sees each frame that the device receives, and
    /// says whether it goes to the queue.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub fn pair_through_mlx5(
        layout: Layout,
        descriptors: usize,
        redirects: impl FnMut(&[u8]) -> bool + Send + 'static,
    ) -> Result<(Self, Self), LayoutError> {
        Self::pair_with(layout, Some(pair::Mlx5::new(descriptors, Box::new(redirects))))
    }

    /// A queue in ordinary memory, whose device does only what the caller tells it to.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub fn simulated(layout: Layout) -> Result<(Self, SimulatedDevice), LayoutError> {
        layout.check()?;
        let memory = Arc::new(Memory::on_heap(layout.frames(), layout.frame_size));
        let (device, rings) = simulated::device(memory.clone(), layout);
        Ok((Self::new(rings.clone(), rings, memory, layout), device))
    }

    fn pair_with(layout: Layout, device: Option<pair::Mlx5>) -> Result<(Self, Self), LayoutError> {
        layout.check()?;
        let near = Arc::new(Memory::on_heap(layout.frames(), layout.frame_size));
        let far = Arc::new(Memory::on_heap(layout.frames(), layout.frame_size));
        let (near_tx, far_rx) = pair::cable(near.clone(), far.clone(), layout, device);
        let (far_tx, near_rx) = pair::cable(far.clone(), near.clone(), layout, None);
        Ok((Self::new(near_rx, near_tx, near, layout), Self::new(far_rx, far_tx, far, layout)))
    }

    fn new(
        rx: impl RxRing + 'static,
        tx: impl TxRing + 'static,
        memory: Arc<Memory>,
        layout: Layout,
    ) -> Self {
        Self {
            rx: Rx::new(Box::new(rx), memory.clone(), layout),
            tx: Tx::new(Box::new(tx), memory, layout, false),
        }
    }
}
