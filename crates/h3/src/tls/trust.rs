//! Which servers a client believes.

use std::{net::IpAddr, path::Path, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_cert::{
    Certificate,
    der::{
        Decode,
        oid::db::{rfc4519::CN, rfc5280::ID_CE_SUBJECT_ALT_NAME},
    },
};

use super::{Identity, TlsError, pem::Contents, provider};

/// The certificates that a [`Client`](crate::Client) accepts.
#[derive(Clone, Debug)]
pub struct Trust(Arc<Verifier>);

impl Trust {
    /// The system's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub fn system() -> Self {
        Self::new(rustls_native_certs::load_native_certs().certs)
    }

    /// The authorities in a PEM or DER file. A server may also present one of them as its own.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, or holds no usable certificate.
    pub fn file(path: impl AsRef<Path>) -> Result<Self, TlsError> {
        let contents = Contents::read(path.as_ref())?;
        let instead = contents.instead();
        let trust = Self::new(contents.certificates);
        if trust.0.roots.is_empty() {
            let problem =
                format_args!("holds no usable certificate{instead}: name a PEM or DER certificate");
            return Err(TlsError::at(path.as_ref(), problem));
        }
        Ok(trust)
    }

    /// Only the holder of `identity`.
    pub fn identity(identity: &Identity) -> Self {
        Self::new(vec![identity.certificate()])
    }

    /// Any server at all, so anyone on the path can read and change the traffic.
    pub fn insecure() -> Self {
        Self(Arc::new(Verifier { anyone: true, ..Verifier::new(Vec::new()) }))
    }

    pub(crate) fn client_config(&self) -> Result<rustls::ClientConfig, TlsError> {
        let mut config = rustls::ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(TlsError::other)?
            .dangerous()
            .with_custom_certificate_verifier(self.0.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![crate::ALPN.into()];
        config.key_log = Arc::new(super::key_log::KeyLog::open());
        Ok(config)
    }

    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        Self(Arc::new(Verifier::new(certificates)))
    }
}

#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    /// The roots as they were given, since a server may present one of them as its own.
    certificates: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
    anyone: bool,
}

impl Verifier {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Self {
            roots,
            certificates,
            algorithms: provider().signature_verification_algorithms,
            anyone: false,
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.anyone {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(leaf)?;
        if self.certificates.contains(leaf) {
            verify_listed(leaf, &parsed, name, now)?;
        } else {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.anyone {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, leaf, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Checks the dates and the name of a certificate that the user listed.
///
/// A plain `openssl req -x509` marks its certificate as an authority and names the host only in
/// the subject. webpki refuses both, and curl neither.
fn verify_listed(
    der: &[u8],
    parsed: &ParsedCertificate<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), Error> {
    let leaf =
        Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?.tbs_certificate;
    if now.as_secs() < leaf.validity.not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now.as_secs() > leaf.validity.not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired.into());
    }
    let mut extensions = leaf.extensions.iter().flatten();
    if extensions.any(|extension| extension.extn_id == ID_CE_SUBJECT_ALT_NAME) {
        return verify_server_name(parsed, name);
    }
    let fields =
        leaf.subject.0.iter().flat_map(|part| part.0.iter()).filter(|field| field.oid == CN);
    let presented: Vec<String> =
        fields.map(|field| String::from_utf8_lossy(field.value.value()).into()).collect();
    let matches = |common: &String| match name {
        ServerName::IpAddress(ip) => common.parse() == Ok(IpAddr::from(*ip)),
        _ => common.eq_ignore_ascii_case(&name.to_str()),
    };
    if presented.iter().any(matches) {
        return Ok(());
    }
    Err(CertificateError::NotValidForNameContext { expected: name.to_owned(), presented }.into())
}
