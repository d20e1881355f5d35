//! Showing frames to the caller, for capture.

use std::sync::Arc;

/// Which way a tapped frame is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the network.
    Received,
    /// To the network.
    Sent,
}

/// Sees each frame on the rings. It must not panic.
pub type Tap = Arc<dyn Fn(Direction, &[u8]) + Send + Sync>;
