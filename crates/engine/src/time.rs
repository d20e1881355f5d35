//! Time, which is always an argument so that tests can set it.

/// Nanoseconds since an interface opened.
pub type Nanos = u64;

/// A microsecond in [`Nanos`].
pub const MICROSECOND: Nanos = 1_000;
/// A millisecond in [`Nanos`].
pub const MILLISECOND: Nanos = 1_000_000;
/// A second in [`Nanos`].
pub const SECOND: Nanos = 1_000_000_000;
