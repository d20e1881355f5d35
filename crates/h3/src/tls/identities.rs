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
/// A client gets the first identity that is for the name it asks for, whose kind of key it
/// supports, and that has not expired. If no identity is for that name, or the client names none,
/// it gets the identity at index 0.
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
    /// Starts with the identity at index 0.
    pub fn new(first: Identity) -> Self {
        Self(Arc::new(Mutex::new(Arc::new(vec![first]))))
    }

    /// Replaces the identity at `index`, or appends `identity` if `index` is past the end. Open
    /// connections go on.
    pub fn set(&self, index: usize, identity: Identity) {
        let mut shared = lock(&self.0);
        let all = Arc::make_mut(&mut shared);
        match all.get_mut(index) {
            Some(old) => *old = identity,
            None => all.push(identity),
        }
    }

    /// The identities that are in use.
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
        let all = lock(&self.0.0).clone();
        // With one identity there is no choice, and so no need to parse its certificate.
        let named = if all.len() > 1 { best_for(&hello, &all) } else { None };
        named.or(all.first()).map(|identity| identity.certified.clone())
    }
}

/// The best of the identities that are for the name in `hello`.
fn best_for<'a>(hello: &ClientHello<'_>, all: &'a [Identity]) -> Option<&'a Identity> {
    let name = ServerName::try_from(hello.server_name()?).ok()?;
    let has_name = |identity: &&Identity| {
        ParsedCertificate::try_from(&identity.certified.cert[0])
            .is_ok_and(|leaf| verify_server_name(&leaf, &name).is_ok())
    };
    // A key that the client cannot use is a worse flaw than an expired certificate.
    let flaws = |identity: &&Identity| {
        let scheme = identity.certified.key.choose_scheme(hello.signature_schemes());
        let has_expired = identity.expiry().is_some_and(|expiry| expiry < SystemTime::now());
        (scheme.is_none(), has_expired)
    };
    all.iter().filter(has_name).min_by_key(flaws)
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
