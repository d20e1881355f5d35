//! TLS: loading certificates and keys as people have them, saying what is wrong with them, and
//! resuming sessions.

mod choice;
mod identities;
mod identity;
mod key_log;
mod pem;
mod resumption;
mod sessions;
mod trust;

use std::{fmt, path::Path, sync::Arc};

use rustls::crypto::{CryptoProvider, aws_lc_rs};

pub use identities::Identities;
pub use identity::Identity;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use pem::Contents;
pub(crate) use resumption::Resumption;
pub use trust::Trust;

/// A certificate or key that cannot be used. The message names the file and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

impl TlsError {
    fn at(file: &Path, problem: impl fmt::Display) -> Self {
        Self(format!("{file:?} {problem}"))
    }

    pub(crate) fn other(error: impl fmt::Display) -> Self {
        Self(format!("cannot set up TLS: {error}"))
    }
}

/// AES-128 comes first: every QUIC peer has it, and it takes fewer rounds than AES-256.
fn provider() -> Arc<CryptoProvider> {
    let mut provider = qxdp_crypto::with_fastest_gcm(aws_lc_rs::default_provider());
    let first = aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.sort_by_key(|suite| *suite != first);
    Arc::new(provider)
}
