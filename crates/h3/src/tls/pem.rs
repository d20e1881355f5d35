//! Reads certificates and keys out of PEM and DER files.
//!
//! rustls's reader wants each marker alone at the start of its line, which a byte order mark,
//! indentation, or two files joined without a newline defeat.

use std::{fs::File, io::Read, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::{Certificate, der::Decode};

use super::TlsError;

const MAX_FILE_BYTES: u64 = 4 << 20;
const DER_SEQUENCE: u8 = 0x30;

/// What one file holds.
#[derive(Default)]
pub(crate) struct Contents {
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
            File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|error| {
            let problem = format!("cannot be read ({error}): check its path and permissions");
            TlsError::at(path, problem)
        })?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(TlsError::at(path, "is over 4 MiB: name a certificate or key file"));
        }
        let parsed = Self::parse(&bytes);
        let is_usable =
            |contents: &Self| !contents.certificates.is_empty() || !contents.keys.is_empty();
        if !parsed.as_ref().is_ok_and(is_usable)
            && let Some((form, command)) = other_form(&bytes)
        {
            let command = command.replace("FILE", &format!("{path:?}"));
            return Err(TlsError::at(path, format_args!("is {form}: convert it with `{command}`")));
        }
        parsed.map_err(|label| {
            let problem =
                format!("has a damaged or incomplete {label:?} section: copy the file again");
            TlsError::at(path, problem)
        })
    }

    /// What the file holds in place of what was wanted.
    pub(super) fn instead(&self) -> String {
        self.other.as_ref().map(|label| format!(", but a {label:?} section")).unwrap_or_default()
    }

    /// Fails with the label of a damaged section.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut contents = Self::default();
        let text = text(bytes);
        for section in text.split("-----BEGIN ").skip(1) {
            let (label, rest) = section.split_once("-----").unwrap_or((section, ""));
            // The label may end up in a message, and a damaged one could be the whole file.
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
                // PKCS#12 starts as a key does.
                Err(_) if other_form(bytes).is_some() => {}
                Err(_) => contents.keys.extend(PrivateKeyDer::try_from(bytes.to_vec())),
            }
        }
        Ok(contents)
    }
}

/// Zero bytes mean nothing in PEM, and Windows tools leave them after or between characters.
fn text(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace('\0', "")
}

/// Names a form that holds certificates or keys and that we do not read, with its conversion.
fn other_form(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    /// The start of the object identifiers of PKCS#7 and of PKCS#5, with their tag and length.
    const PKCS_7: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07";
    const PKCS_5: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05";
    const VERSION_3: &[u8] = b"\x02\x01\x03";

    let opens_with = |part: &[u8]| {
        bytes.first() == Some(&DER_SEQUENCE)
            && bytes[..bytes.len().min(32)].windows(part.len()).any(|window| window == part)
    };
    let text = text(bytes);
    let decoded = STANDARD.decode(text.split_whitespace().collect::<String>()).unwrap_or_default();

    let form = if opens_with(PKCS_7) && opens_with(VERSION_3) {
        ("PKCS#12", "openssl pkcs12 -nodes -in FILE -out plain.pem")
    } else if opens_with(PKCS_7) {
        ("PKCS#7", "openssl pkcs7 -print_certs -inform DER -in FILE -out plain.pem")
    } else if opens_with(PKCS_5) {
        ("an encrypted key", "openssl pkey -inform DER -in FILE -out plain.pem")
    } else if bytes.starts_with(b"\xfe\xed\xfe\xed") {
        ("a Java keystore", "keytool -importkeystore -srckeystore FILE -destkeystore plain.p12")
    } else if text.contains("-----BEGIN PKCS7") {
        ("PKCS#7", "openssl pkcs7 -print_certs -in FILE -out plain.pem")
    } else if text.contains("-----BEGIN OPENSSH") {
        ("an OpenSSH key", "cp FILE plain.pem && ssh-keygen -p -m PKCS8 -N '' -f plain.pem")
    } else if text.contains("-----\\n") || text.contains("-----\\r") {
        (
            "PEM with its line breaks written out as \\n",
            r"sed 's/\\r//g; s/\\n/\n/g' FILE > plain.pem",
        )
    } else if decoded.windows(11).any(|window| window == b"-----BEGIN ") {
        ("PEM encoded again in base64", "base64 -di FILE > plain.pem")
    } else if decoded.len() >= 32 && decoded[0] == DER_SEQUENCE {
        ("base64 without the BEGIN and END lines of PEM", "base64 -di FILE > plain.der")
    } else {
        return None;
    };
    Some(form)
}
