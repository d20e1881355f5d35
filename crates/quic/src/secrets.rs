//! Random keys, and the signature behind stateless resets.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Bytes from the system's generator.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// HMAC-SHA256 under one key. The libraries' own need a crypto feature, which is the user's choice.
pub struct ResetKey(Hmac<Sha256>);

impl ResetKey {
    /// The bytes in a signature.
    pub const SIGNATURE_LEN: usize = 32;

    /// A key from a secret.
    pub fn new(secret: [u8; 64]) -> Self {
        Self(Hmac::new(&secret.into()))
    }

    /// The signature of `data`.
    pub fn sign(&self, data: &[u8]) -> [u8; Self::SIGNATURE_LEN] {
        self.0.clone().chain_update(data).finalize().into_bytes().into()
    }

    /// Whether `signature` is that of `data`, found in constant time.
    pub fn verifies(&self, data: &[u8], signature: &[u8]) -> bool {
        self.0.clone().chain_update(data).verify_slice(signature).is_ok()
    }
}
