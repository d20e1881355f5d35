//! Which of a server's certificates a client gets.

use std::{
    collections::{BTreeSet, HashMap},
    time::SystemTime,
};

use rustls::{NamedGroup, SignatureScheme, server::ClientHello};

use super::Identity;

/// Certificates that have only addresses are filed under this name.
const NO_NAME: &str = "";

/// At least one identity, and an index of their names.
#[derive(Debug)]
pub(super) struct Catalogue {
    identities: Vec<Identity>,
    by_name: HashMap<Box<str>, BTreeSet<usize>>,
}

/// What is wrong with an identity for one client. The worst comes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Flaws {
    has_unusable_key: bool,
    is_out_of_date: bool,
    /// The key works with one version of TLS only, and the hello does not show which is in use.
    has_doubtful_key: bool,
}

impl Catalogue {
    pub(super) fn new(first: Identity) -> Self {
        let mut this = Self { identities: Vec::new(), by_name: HashMap::new() };
        this.set(0, first);
        this
    }

    pub(super) fn all(&self) -> &[Identity] {
        &self.identities
    }

    /// Replaces the identity at `index`, or appends `identity` if `index` is past the end.
    pub(super) fn set(&mut self, index: usize, identity: Identity) {
        let index = index.min(self.identities.len());
        for name in self.identities.get(index).into_iter().flat_map(names) {
            if let Some(indexes) = self.by_name.get_mut(name) {
                indexes.remove(&index);
                if indexes.is_empty() {
                    self.by_name.remove(name);
                }
            }
        }
        for name in names(&identity) {
            self.by_name.entry(name.into()).or_default().insert(index);
        }
        match self.identities.get_mut(index) {
            Some(old) => *old = identity,
            None => self.identities.push(identity),
        }
    }

    pub(super) fn choose(&self, hello: &ClientHello<'_>) -> &Identity {
        let first = &self.identities[0];
        if self.identities.len() == 1 {
            return first;
        }
        // rustls gives the name in lower case.
        let named = hello.server_name().and_then(|name| {
            let name = name.trim_end_matches('.');
            let wildcard = name.split_once('.').map(|(_, parent)| format!("*.{parent}"));
            let by_wildcard = wildcard.and_then(|wildcard| self.best_for(&wildcard, hello));
            self.best_for(name, hello).into_iter().chain(by_wildcard).min()
        });
        let best = named.or_else(|| self.best_for(names(first).next()?, hello));
        best.map_or(first, |(_, index)| &self.identities[index])
    }

    /// The index of the first identity for `name` that has the least flaws, with those flaws.
    fn best_for(&self, name: &str, hello: &ClientHello<'_>) -> Option<(Flaws, usize)> {
        let now = SystemTime::now();
        let mut best = None;
        for &index in self.by_name.get(name)? {
            let flaws = Flaws::of(&self.identities[index], hello, now);
            if flaws == Flaws::default() {
                return Some((flaws, index));
            }
            if best.is_none_or(|(least, _)| flaws < least) {
                best = Some((flaws, index));
            }
        }
        best
    }
}

impl Flaws {
    fn of(identity: &Identity, hello: &ClientHello<'_>, now: SystemTime) -> Self {
        let signer = identity.certified.key.choose_scheme(hello.signature_schemes());
        let scheme = signer.map(|signer| signer.scheme());
        let lacks = |group| hello.named_groups().is_some_and(|groups| !groups.contains(&group));
        let has_doubtful_key = match scheme {
            // In TLS 1.2 a scheme names only the hash, and the key's curve must be among the groups.
            Some(SignatureScheme::ECDSA_NISTP256_SHA256) => lacks(NamedGroup::secp256r1),
            Some(SignatureScheme::ECDSA_NISTP384_SHA384) => lacks(NamedGroup::secp384r1),
            Some(SignatureScheme::ECDSA_NISTP521_SHA512) => lacks(NamedGroup::secp521r1),
            // TLS 1.3 forbids these in a handshake.
            Some(
                SignatureScheme::RSA_PKCS1_SHA256
                | SignatureScheme::RSA_PKCS1_SHA384
                | SignatureScheme::RSA_PKCS1_SHA512,
            ) => true,
            _ => false,
        };
        Self {
            has_unusable_key: scheme.is_none(),
            is_out_of_date: !identity.is_valid_at(now),
            has_doubtful_key,
        }
    }
}

fn names(identity: &Identity) -> impl Iterator<Item = &str> {
    let names = identity.names.iter().map(|name| &**name);
    names.chain(identity.names.is_empty().then_some(NO_NAME))
}
