//! A server's certificates, chosen by name and replaced while it runs.

use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

use rustls::{
    SupportedProtocolVersion,
    client::verify_server_name,
    pki_types::ServerName,
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{Identity, TlsError, provider};
use crate::lock;

/// One or more [`Identity`]s. Clones share them, so a change reaches every endpoint and listener.
///
/// A client gets the first that is for the name it asks for, whose kind of key it supports, and
/// that has not expired. If none is for that name, or it names none, it gets the first.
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
pub struct Identities(Arc<Mutex<Arc<Vec<Identity>>>>);

impl Identities {
    /// Starts with the one at index 0.
    pub fn new(first: Identity) -> Self {
        Self(Arc::new(Mutex::new(Arc::new(vec![first]))))
    }

    /// Replaces the one at `index`, or adds one if that is past the end. Open connections go on.
    pub fn set(&self, index: usize, identity: Identity) {
        let mut shared = lock(&self.0);
        let all = Arc::make_mut(&mut shared);
        match all.get_mut(index) {
            Some(old) => *old = identity,
            None => all.push(identity),
        }
    }

    /// Those in use now.
    pub fn all(&self) -> Vec<Identity> {
        lock(&self.0).to_vec()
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

#[derive(Debug)]
struct Resolver(Identities);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let all = lock(&self.0.0).clone();
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let is_named = |identity: &&Identity| {
            let leaf = ParsedCertificate::try_from(&identity.certified.cert[0]).ok();
            leaf.zip(name.as_ref())
                .is_some_and(|(leaf, name)| verify_server_name(&leaf, name).is_ok())
        };
        let flaws = |identity: &&Identity| {
            let unsupported =
                identity.certified.key.choose_scheme(hello.signature_schemes()).is_none();
            (unsupported, identity.expiry().is_some_and(|expiry| expiry < SystemTime::now()))
        };
        let named = all.iter().filter(|_| all.len() > 1).filter(is_named).min_by_key(flaws);
        named.or(all.first()).map(|identity| identity.certified.clone())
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
        let (name, mut hello) = ("localhost".try_into().unwrap(), Vec::new());
        ClientConnection::new(Arc::new(client), name).unwrap().write_tls(&mut hello).unwrap();

        let identities = Identities::new(Identity::self_signed(["localhost"]).unwrap());
        let server = identities.server_config(&[&rustls::version::TLS13], &[crate::ALPN]).unwrap();
        let mut server = ServerConnection::new(Arc::new(server)).unwrap();
        server.read_tls(&mut &hello[..]).unwrap();
        server.process_new_packets().unwrap();
        assert_eq!(server.handshake_kind(), Some(HandshakeKind::Full));
    }
}
