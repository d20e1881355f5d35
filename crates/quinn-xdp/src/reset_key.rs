//! The key behind stateless resets. quinn's default one needs a crypto feature, which is not ours
//! to choose.

use std::{io, sync::Arc};

use hmac::{Hmac, KeyInit, Mac};
use quinn::{
    EndpointConfig,
    crypto::{CryptoError, HmacKey},
};
use sha2::Sha256;

/// quinn's default configuration, with a random key.
pub(crate) fn endpoint_config() -> io::Result<EndpointConfig> {
    Ok(EndpointConfig::new(reset_key(random()?)))
}

pub(crate) fn reset_key(key: [u8; 64]) -> Arc<dyn HmacKey> {
    Arc::new(ResetKey(Hmac::new(&key.into())))
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

struct ResetKey(Hmac<Sha256>);

impl HmacKey for ResetKey {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(&self.0.clone().chain_update(data).finalize().into_bytes());
    }

    fn signature_len(&self) -> usize {
        32
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        self.0.clone().chain_update(data).verify_slice(signature).map_err(|_| CryptoError)
    }
}
