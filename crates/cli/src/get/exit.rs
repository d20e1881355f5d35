//! The exit codes of a download, which are curl's.

use qxdp_h3::ClientError;

/// A kind of failure that has an exit code of its own.
///
/// A [`ClientError`] implies its kind. Any other error gets one as its context.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Exit {
    #[error("the host is unknown")]
    UnknownHost = 6,
    #[error("cannot connect")]
    Connect = 7,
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

impl Exit {
    fn of(error: &anyhow::Error) -> Option<Self> {
        match error.downcast_ref() {
            Some(ClientError::Resolve(_)) => Some(Self::UnknownHost),
            Some(ClientError::Connect(_)) => Some(Self::Connect),
            Some(ClientError::ShortBody(_)) => Some(Self::ShortBody),
            Some(ClientError::TimedOut(_)) => Some(Self::TimedOut),
            Some(ClientError::Certificate(_)) => Some(Self::Certificate),
            _ => error.downcast_ref().copied(),
        }
    }
}

pub(crate) fn exit_code(error: &anyhow::Error) -> u8 {
    Exit::of(error).map_or(1, |exit| exit as u8)
}

/// Names a failure without any host or address.
pub(crate) fn failure_kind(error: &anyhow::Error) -> &'static str {
    match Exit::of(error) {
        Some(Exit::UnknownHost) => "unknown host",
        Some(Exit::Connect) => "refused",
        Some(Exit::ShortBody) => "short body",
        Some(Exit::Http) => "HTTP error",
        Some(Exit::TimedOut) => "time-out",
        Some(Exit::Redirects) => "redirect loop",
        Some(Exit::Certificate) => "certificate",
        Some(Exit::Write) | None => "other",
    }
}
