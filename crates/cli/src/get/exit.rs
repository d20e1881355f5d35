//! The exit codes of a download, which are curl's.

use qxdp_h3::ClientError;

/// The failures with an exit code of their own, beside those of [`ClientError`].
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Exit {
    #[error("the body is incomplete")]
    ShortBody = 18,
    #[error("the server refused")]
    Http = 22,
    #[error("cannot save the body")]
    Write = 23,
    #[error("timed out")]
    TimedOut = 28,
    #[error("too many redirects")]
    Redirects = 47,
    #[error("cannot use --cacert")]
    Certificate = 60,
}

pub(crate) fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(ClientError::Resolve(_)) => 6,
        Some(ClientError::Connect(_)) => 7,
        Some(ClientError::ShortBody(_)) => Exit::ShortBody as u8,
        Some(ClientError::TimedOut(_)) => Exit::TimedOut as u8,
        Some(ClientError::Certificate(_)) => Exit::Certificate as u8,
        _ => error.downcast_ref::<Exit>().map_or(1, |&exit| exit as u8),
    }
}
