//! Failures that every command can have.

/// Flags that conflict in a way that clap cannot see. The exit code is clap's, 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadFlags(pub(crate) String);
