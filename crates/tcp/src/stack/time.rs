//! Time, which is always an argument.

/// Nanoseconds since the port was bound.
pub(crate) type Nanos = u64;
pub(super) const MILLISECOND: Nanos = 1_000_000;
pub(super) const SECOND: Nanos = 1000 * MILLISECOND;
