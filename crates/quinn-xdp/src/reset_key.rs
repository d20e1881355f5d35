//! The key behind stateless resets. quinn's default one needs a crypto feature, which is not ours
//! to choose.

use std::{io, sync::Arc};

use quinn::{
    EndpointConfig,
    crypto::{CryptoError, HmacKey},
};
use qxdp_quic::{ResetKey, random};

/// quinn's default configuration, with a random key.
pub(crate) fn endpoint_config() -> io::Result<EndpointConfig> {
    Ok(EndpointConfig::new(signer(ResetKey::new(random()?))))
}

pub(crate) fn signer(key: ResetKey) -> Arc<dyn HmacKey> {
    Arc::new(Signer(key))
}

struct Signer(ResetKey);

impl HmacKey for Signer {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(&self.0.sign(data));
    }

    fn signature_len(&self) -> usize {
        ResetKey::SIGNATURE_LEN
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        self.0.verifies(data, signature).then_some(()).ok_or(CryptoError)
    }
}
