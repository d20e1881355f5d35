//! The error for a measurement that this machine cannot make.

/// What a machine cannot measure. It is shown as such, and never as a number.
#[derive(Debug, thiserror::Error)]
#[error("unavailable: {0}")]
pub(crate) struct Unavailable(pub(crate) String);
