//! Certificates and keys: loading them as people have them, and saying what is wrong.

mod identity;
mod pem;
mod trust;

use std::{fmt, path::Path, sync::Arc};

use rustls::crypto::{CryptoProvider, aws_lc_rs};

pub use identity::Identity;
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
    use aws_lc_rs::cipher_suite::{
        TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256,
    };
    Arc::new(CryptoProvider {
        cipher_suites: vec![
            TLS13_AES_128_GCM_SHA256,
            TLS13_AES_256_GCM_SHA384,
            TLS13_CHACHA20_POLY1305_SHA256,
        ],
        ..aws_lc_rs::default_provider()
    })
}
