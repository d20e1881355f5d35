//! The signature behind stateless resets.
//!
//! An endpoint answers an ID that it does not know with the ID's token, and whoever has that token
//! can end the connection. So no endpoint may sign an ID as its owner does, unless the owner has
//! lost the connection (RFC 9000, section 21.11).
//!
//! | A live connection's packet reaches | What keeps the token secret |
//! |---|---|
//! | Another address, or another host | The signature covers the address and the network stack |
//! | An endpoint that decrypts the ID with the wrong key | The signature covers that key |
//! | An endpoint that has no key for the ID | [`Generator::may_reset`](crate::Generator::may_reset) |
//! | Another worker | The same |
//! | A newer process on the same port | It passes the packet on for as long as the owner runs |

use std::{fmt, io, net::SocketAddr};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{keyring::Keyring, network_stack::NetworkStack, random::random};

/// Signs connection IDs for stateless resets, with HMAC-SHA256.
///
/// A QUIC library's own key needs one of its crypto features, and those are the user's to choose.
pub struct ResetKey {
    mac: Hmac<Sha256>,
    keyring: Option<Keyring>,
}

impl ResetKey {
    /// The bytes in a signature.
    pub const SIGNATURE_LEN: usize = 32;

    /// A key for an endpoint that no other will ever answer for.
    ///
    /// # Errors
    ///
    /// Fails if the system has no random numbers to give.
    pub fn random() -> io::Result<Self> {
        Ok(Self::new(random()?))
    }

    /// A key from a secret. Unless only one endpoint ever has the secret, sign with
    /// [`for_endpoint`](Self::for_endpoint).
    pub(crate) fn new(secret: [u8; 64]) -> Self {
        Self { mac: Hmac::new(&secret.into()), keyring: None }
    }

    /// The key of the endpoints that are bound to `address`, and make their IDs with `keyring`.
    ///
    /// A process that is started again in the same place derives the same key.
    pub(crate) fn for_endpoint(
        &self,
        stack: &NetworkStack,
        address: SocketAddr,
        keyring: &Keyring,
    ) -> Self {
        let mut mac = self.mac.clone();
        add_field(&mut mac, stack.name.as_bytes());
        add_field(&mut mac, address.to_string().as_bytes());
        Self { mac, keyring: Some(keyring.clone()) }
    }

    /// The signature of a connection ID.
    pub fn sign(&self, id: &[u8]) -> [u8; Self::SIGNATURE_LEN] {
        self.mac_of(id).finalize().into_bytes().into()
    }

    /// Whether `signature` is that of `id`, found in constant time.
    pub fn verifies(&self, id: &[u8], signature: &[u8]) -> bool {
        self.mac_of(id).verify_slice(signature).is_ok()
    }

    fn mac_of(&self, id: &[u8]) -> Hmac<Sha256> {
        let mut mac = self.mac.clone();
        if let Some(keyring) = &self.keyring {
            add_field(&mut mac, &keyring.key_of(id).unwrap_or_default());
        }
        mac.chain_update(id)
    }
}

impl fmt::Debug for ResetKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ResetKey")
    }
}

/// The length keeps two different lists of fields from giving the same bytes.
fn add_field(mac: &mut Hmac<Sha256>, field: &[u8]) {
    mac.update(&(field.len() as u64).to_be_bytes());
    mac.update(field);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{connection_ids::ConnectionIds, generator::Generator};

    #[test]
    fn an_id_keeps_its_token_through_a_rotation_unless_the_new_key_misreads_it() {
        let [old, new] = [0, 1].map(|key| ConnectionIds::new(&[1], [key; 16]).unwrap());
        let keyring = Keyring::new(old);
        let owner = Generator::new(&keyring, 0, [1; 32]);
        let other_worker = Generator::new(&keyring, 255, [1; 32]);
        let stack = NetworkStack::current().unwrap();
        let address = "192.0.2.1:443".parse().unwrap();
        let key = ResetKey::new([2; 64]).for_endpoint(&stack, address, &keyring);

        let mut ids = std::iter::repeat_with(|| owner.generate());
        let plain = ids.find(|id| new.owner(id, false).is_none()).unwrap();
        let misread = ids.find(|id| new.decode(id) == Some((vec![1], 255))).unwrap();
        let tokens = [plain, misread].map(|id| key.sign(&id));
        keyring.rotate(new).unwrap();

        assert!(key.verifies(&plain, &tokens[0]) && !other_worker.may_reset(&plain));
        assert!(other_worker.may_reset(&misread) && !key.verifies(&misread, &tokens[1]));
    }
}
