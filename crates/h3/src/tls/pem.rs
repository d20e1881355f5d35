//! Reads certificates and keys out of PEM and DER files.
//!
//! rustls's reader wants each marker alone at the start of its line, which a byte order mark,
//! indentation, or two files joined without a newline defeat.

use std::{fs::File, io::Read, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::{Certificate, der::Decode};

use super::TlsError;

const MAX_FILE: u64 = 4 << 20;
const DER_SEQUENCE: u8 = 0x30;

#[derive(Default)]
pub(super) struct Contents {
    pub(super) certificates: Vec<CertificateDer<'static>>,
    pub(super) keys: Vec<PrivateKeyDer<'static>>,
    pub(super) has_encrypted_key: bool,
    /// The label of some other section, such as `CERTIFICATE REQUEST`.
    other: Option<String>,
}

impl Contents {
    pub(super) fn read(path: &Path) -> Result<Self, TlsError> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
        read.map_err(|error| {
            TlsError::at(
                path,
                format_args!("cannot be read ({error}): check its path and permissions"),
            )
        })?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(TlsError::at(path, "is over 4 MiB: name a certificate or key file"));
        }
        Self::parse(&bytes).map_err(|label| {
            TlsError::at(
                path,
                format_args!("has a damaged or incomplete {label:?} section: copy the file again"),
            )
        })
    }

    /// What the file holds in place of what was wanted.
    pub(super) fn instead(&self) -> String {
        self.other.as_ref().map(|label| format!(", but a {label:?} section")).unwrap_or_default()
    }

    /// Fails with the label of a damaged section.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut contents = Self::default();
        // Without its zero bytes, UTF-16 is ASCII as far as PEM goes.
        let text: String =
            bytes.iter().filter(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect();
        for section in text.split("-----BEGIN ").skip(1) {
            let (label, rest) = section.split_once("-----").unwrap_or((section, ""));
            let label: String = label.chars().take(40).collect();
            let (body, _) = rest.split_once("-----END ").ok_or(&label)?;
            if label == "ENCRYPTED PRIVATE KEY" || body.contains("ENCRYPTED") {
                contents.has_encrypted_key = true;
                continue;
            }
            let der =
                || STANDARD.decode(body.split_whitespace().collect::<String>()).map_err(|_| &label);
            match label.as_str() {
                "CERTIFICATE" | "X509 CERTIFICATE" => contents.certificates.push(der()?.into()),
                "PRIVATE KEY" => contents.keys.push(PrivateKeyDer::Pkcs8(der()?.into())),
                "RSA PRIVATE KEY" => contents.keys.push(PrivateKeyDer::Pkcs1(der()?.into())),
                "EC PRIVATE KEY" => contents.keys.push(PrivateKeyDer::Sec1(der()?.into())),
                _ => contents.other = Some(label),
            }
        }
        if bytes.first() == Some(&DER_SEQUENCE) && !text.contains("-----BEGIN ") {
            match Certificate::from_der(bytes) {
                Ok(_) => contents.certificates.push(bytes.to_vec().into()),
                Err(_) => contents.keys.extend(PrivateKeyDer::try_from(bytes.to_vec())),
            }
        }
        Ok(contents)
    }
}
