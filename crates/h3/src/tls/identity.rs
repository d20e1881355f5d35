//! A server's certificate chain and key.

use std::{
    fmt,
    ops::Range,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer},
    sign::{CertifiedKey, SigningKey},
};
use sha2::{Digest, Sha256};
use webpki::EndEntityCert;
use x509_cert::{Certificate, der::Decode};

use super::{TlsError, pem::Contents, provider};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// OpenSSL and Chromium refuse a longer chain, and each handshake holds a copy of it.
const MAX_CHAIN_BYTES: usize = 100 << 10;

/// A certificate chain with its private key.
///
/// ```
/// let identity = qxdp_h3::Identity::self_signed(["localhost", "192.0.2.1"])?;
/// assert!(identity.certificate_pem().starts_with("-----BEGIN CERTIFICATE-----"));
/// # Ok::<(), qxdp_h3::TlsError>(())
/// ```
#[derive(Clone)]
pub struct Identity {
    pub(super) certified: Arc<CertifiedKey>,
    /// The certificate's host names and wildcards, in lower case.
    pub(super) names: Arc<[Box<str>]>,
    validity: Option<Range<SystemTime>>,
}

impl Identity {
    /// Loads PEM or DER files, which may be one and the same.
    ///
    /// The key is RSA, P-256, P-384, P-521 or Ed25519, in PKCS#1, PKCS#8 or SEC1 form, and not
    /// encrypted.
    ///
    /// # Errors
    ///
    /// Fails if a file cannot be read or is in another form, if a file is over 4 MiB or the chain
    /// over 100 KiB, or if the key is not the certificate's. An expired certificate is only warned
    /// of.
    pub fn load(certificate: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, TlsError> {
        let chain_path = certificate.as_ref();
        let key_path = key.as_ref();
        let chain_file = Contents::read(chain_path)?;
        // A path that is given twice is read once, since it may be a pipe.
        let separate = (chain_path != key_path).then(|| Contents::read(key_path)).transpose()?;
        let key_file = separate.as_ref().unwrap_or(&chain_file);

        if chain_file.certificates.is_empty() {
            let problem = if key_file.certificates.is_empty() {
                let instead = chain_file.instead();
                format!("holds no certificate{instead}: name a PEM or DER certificate")
            } else {
                format!("holds no certificate, but {key_path:?} does: swap the two files")
            };
            return Err(TlsError::at(chain_path, problem));
        }
        let chain_bytes: usize = chain_file.certificates.iter().map(|der| der.len()).sum();
        if chain_bytes > MAX_CHAIN_BYTES {
            let problem = "holds over 100 KiB of certificates, which clients refuse: keep only the \
                           server's own and its intermediates";
            return Err(TlsError::at(chain_path, problem));
        }
        let key = signing_key(key_file, key_path)?;

        // The key's own certificate goes first, wherever the file has it.
        let mut chain = chain_file.certificates;
        let check = |certificate: &CertificateDer<'static>| {
            CertifiedKey::new(vec![certificate.clone()], key.clone()).keys_match()
        };
        let Some(leaf) = chain.iter().position(|certificate| check(certificate).is_ok()) else {
            if let Err(rustls::Error::InvalidCertificate(error)) = check(&chain[0]) {
                let problem = format!(
                    "holds a damaged or version 1 certificate ({error}): issue it again with a \
                     subjectAltName"
                );
                return Err(TlsError::at(chain_path, problem));
            }
            let problem = format!(
                "does not match the certificate in {chain_path:?}: name the key that it was \
                 issued for"
            );
            return Err(TlsError::at(key_path, problem));
        };
        chain[..=leaf].rotate_right(1);

        let identity = Self::new(CertifiedKey::new(chain, key));
        if let Some(expiry) = identity.expiry().filter(|&expiry| expiry < SystemTime::now()) {
            tracing::warn!(
                "the certificate in {chain_path:?} expired on {}, so clients will refuse it: renew it",
                time::OffsetDateTime::from(expiry).date()
            );
        }
        Ok(identity)
    }

    /// Makes a key, and a certificate for these host names and addresses that lasts a year.
    ///
    /// # Errors
    ///
    /// Fails if a name is not ASCII, or if no key can be made.
    pub fn self_signed(
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, TlsError> {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        let mut params = rcgen::CertificateParams::new(names).map_err(TlsError::other)?;
        params.distinguished_name.push(rcgen::DnType::CommonName, "qxdp self-signed");
        // A client's clock may be behind ours.
        params.not_before = (SystemTime::now() - DAY).into();
        params.not_after = (SystemTime::now() + 365 * DAY).into();
        let key = rcgen::KeyPair::generate().map_err(TlsError::other)?;
        let certificate = params.self_signed(&key).map_err(TlsError::other)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let certified = CertifiedKey::from_der(vec![certificate.into()], key, &provider());
        Ok(Self::new(certified.map_err(TlsError::other)?))
    }

    /// The server's own certificate, for a client to trust.
    pub fn certificate_pem(&self) -> String {
        let lines: Vec<_> =
            self.certified.cert[0].chunks(48).map(|line| STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    }

    /// The SHA-256 of the public key in base64, as `--ignore-certificate-errors-spki-list` takes
    /// it.
    #[doc(hidden)]
    pub fn public_key_hash(&self) -> String {
        let key = self.certified.key.public_key();
        STANDARD.encode(Sha256::digest(key.as_deref().unwrap_or_default()))
    }

    /// When the server's own certificate expires, if its date can be read.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.validity.as_ref().map(|validity| validity.end)
    }

    pub(super) fn is_valid_at(&self, time: SystemTime) -> bool {
        self.validity.as_ref().is_none_or(|validity| validity.contains(&time))
    }

    pub(crate) fn certificate(&self) -> CertificateDer<'static> {
        self.certified.cert[0].clone()
    }

    fn new(certified: CertifiedKey) -> Self {
        let leaf = &certified.cert[0];
        let validity = Certificate::from_der(leaf).ok().map(|leaf| {
            let validity = leaf.tbs_certificate.validity;
            validity.not_before.to_system_time()..validity.not_after.to_system_time()
        });
        let parsed = EndEntityCert::try_from(leaf);
        let names = parsed.iter().flat_map(|leaf| leaf.valid_dns_names());
        let names = names.map(|name| name.to_ascii_lowercase().into()).collect();
        Self { certified: Arc::new(certified), names, validity }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identity({})", self.public_key_hash())
    }
}

/// The first key in `file`, which was read from `path`.
fn signing_key(file: &Contents, path: &Path) -> Result<Arc<dyn SigningKey>, TlsError> {
    let Some(key) = file.keys.first() else {
        let problem = if file.has_encrypted_key {
            format!(
                "holds an encrypted key: decrypt it with `openssl pkey -in {path:?} -out plain.key`"
            )
        } else {
            format!("holds no private key{}: name the certificate's key file", file.instead())
        };
        return Err(TlsError::at(path, problem));
    };
    provider().key_provider.load_private_key(key.clone_key()).map_err(|_| {
        let problem = "holds a damaged or unsupported key: use RSA of 2048 to 8192 bits, P-256, \
                       P-384, P-521 or Ed25519";
        TlsError::at(path, problem)
    })
}
