//! A server's certificates, chosen by name and replaced while it runs.

use std::sync::{Arc, Mutex};

use rustls::{
    SupportedProtocolVersion,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{Identity, TlsError, choice::Catalogue, provider};
use crate::lock;

/// One or more [`Identity`]s. Clones share them, so a change reaches every endpoint and listener.
///
/// A client gets the first identity that is for the name it asks for, whose kind of key it
/// supports, and that is valid at the time. If no identity is for that name, or the client names
/// none, the choice is among the identity at index 0 and the others for its first name. Choosing
/// costs the same however many names there are.
///
/// ```
/// use qxdp_h3::{Identities, Identity};
///
/// let identities = Identities::new(Identity::self_signed(["a.example"])?);
/// identities.set(1, Identity::self_signed(["b.example"])?);
/// assert_eq!(identities.all().len(), 2);
/// # Ok::<(), qxdp_h3::TlsError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Identities(Arc<Mutex<Catalogue>>);

impl Identities {
    /// Starts with the identity at index 0.
    pub fn new(first: Identity) -> Self {
        Self(Arc::new(Mutex::new(Catalogue::new(first))))
    }

    /// Replaces the identity at `index`, or appends `identity` if `index` is past the end. Open
    /// connections go on.
    pub fn set(&self, index: usize, identity: Identity) {
        lock(&self.0).set(index, identity);
    }

    /// The identities that are in use.
    pub fn all(&self) -> Vec<Identity> {
        lock(&self.0).all().to_vec()
    }

    pub(crate) fn server_config(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        protocols: &[&[u8]],
    ) -> Result<rustls::ServerConfig, TlsError> {
        let mut provider = provider();
        // aws-lc seeds its generator on first use, which would hold up a worker for about 50 ms.
        provider
            .secure_random
            .fill(&mut [0])
            .map_err(|error| TlsError::other(rustls::Error::from(error)))?;
        if protocols.contains(&crate::ALPN) {
            // rustls prefers P-384 to X25519 and P-256, even if the client sent a key share only
            // for those. Asking for another costs a round trip, and TLS 1.3 requires P-256.
            let groups = &mut Arc::make_mut(&mut provider).kx_groups;
            groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        }
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(TlsError::other)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(Resolver(self.clone())));
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        config.key_log = Arc::new(super::key_log::KeyLog::open());
        Ok(config)
    }
}

impl From<&Identity> for Identities {
    fn from(identity: &Identity) -> Self {
        Self::new(identity.clone())
    }
}

/// Gives a clone, which follows later changes.
impl From<&Identities> for Identities {
    fn from(identities: &Identities) -> Self {
        identities.clone()
    }
}

#[derive(Debug)]
struct Resolver(Identities);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(lock(&self.0.0).choose(&hello).certified.clone())
    }
}

#[cfg(test)]
mod tests {
    use rustls::{
        ClientConfig, ClientConnection, HandshakeKind, RootCertStore, ServerConnection,
        crypto::{CryptoProvider, aws_lc_rs::kx_group},
    };

    use super::*;

    #[test]
    fn a_client_of_http_3_with_a_share_for_x25519_is_not_asked_for_another() {
        let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
        let classical = CryptoProvider { kx_groups, ..(*provider()).clone() };
        let client = ClientConfig::builder_with_provider(Arc::new(classical))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        let name = "localhost".try_into().unwrap();
        let mut hello = Vec::new();
        ClientConnection::new(Arc::new(client), name).unwrap().write_tls(&mut hello).unwrap();

        let identities = Identities::new(Identity::self_signed(["localhost"]).unwrap());
        let server = identities.server_config(&[&rustls::version::TLS13], &[crate::ALPN]).unwrap();
        let mut server = ServerConnection::new(Arc::new(server)).unwrap();
        server.read_tls(&mut &hello[..]).unwrap();
        server.process_new_packets().unwrap();
        assert_eq!(server.handshake_kind(), Some(HandshakeKind::Full));
    }
}
