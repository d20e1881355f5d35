//! rustls's packet protection (RFC 9001, section 5.3) on ring's AES-GCM.

use ring::aead::{self, AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use rustls::{
    CipherSuite, Error, Tls13CipherSuite,
    crypto::{
        CipherSuiteCommon,
        cipher::{AeadKey, Iv, Nonce},
    },
    quic::{Algorithm, HeaderProtectionKey, PacketKey, Tag},
};
use zeroize::Zeroize;

/// A copy of an AES-GCM suite that protects packets with ring. It is never freed.
pub(crate) fn with_ring(suite: &'static Tls13CipherSuite) -> Option<&'static Tls13CipherSuite> {
    if suite.fips() {
        return None;
    }
    let cipher = match suite.common.suite {
        CipherSuite::TLS13_AES_128_GCM_SHA256 => &AES_128_GCM,
        CipherSuite::TLS13_AES_256_GCM_SHA384 => &AES_256_GCM,
        _ => return None,
    };
    let quic = Box::leak(Box::new(Gcm { cipher, headers: suite.quic? }));
    let common = CipherSuiteCommon { ..suite.common };
    Some(Box::leak(Box::new(Tls13CipherSuite { common, quic: Some(quic), ..*suite })))
}

struct Gcm {
    cipher: &'static aead::Algorithm,
    /// Header protection is one block of AES, which is as fast in any library.
    headers: &'static dyn Algorithm,
}

impl Algorithm for Gcm {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        let key =
            UnboundKey::new(self.cipher, key.as_ref()).expect("rustls keeps to `aead_key_len`");
        Box::new(Key(vec![Secrets { key: LessSafeKey::new(key), iv }]))
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        self.headers.header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        self.cipher.key_len()
    }
}

struct Secrets {
    key: LessSafeKey,
    iv: Iv,
}

/// A packet key that is wiped when it is dropped, which ring's own keys are not.
///
/// The vector has one element. Unlike a box, an emptied vector lends its memory to safe code.
struct Key(Vec<Secrets>);

impl Drop for Key {
    fn drop(&mut self) {
        self.0.clear();
        self.0.spare_capacity_mut().zeroize();
    }
}

impl Key {
    fn key(&self) -> &LessSafeKey {
        &self.0[0].key
    }

    /// Path 0 gives the nonce of QUIC without multipath.
    fn nonce(&self, path: u32, number: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::for_path(path, &self.0[0].iv, number).0)
    }
}

impl PacketKey for Key {
    fn encrypt_in_place(
        &self,
        number: u64,
        header: &[u8],
        payload: &mut [u8],
    ) -> Result<Tag, Error> {
        self.encrypt_in_place_for_path(0, number, header, payload)
    }

    fn encrypt_in_place_for_path(
        &self,
        path: u32,
        number: u64,
        header: &[u8],
        payload: &mut [u8],
    ) -> Result<Tag, Error> {
        let nonce = self.nonce(path, number);
        let sealed = self.key().seal_in_place_separate_tag(nonce, Aad::from(header), payload);
        let tag = sealed.map_err(|_| Error::EncryptError)?;
        Ok(tag.as_ref().into())
    }

    fn decrypt_in_place<'a>(
        &self,
        number: u64,
        header: &[u8],
        payload: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        self.decrypt_in_place_for_path(0, number, header, payload)
    }

    fn decrypt_in_place_for_path<'a>(
        &self,
        path: u32,
        number: u64,
        header: &[u8],
        payload: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let nonce = self.nonce(path, number);
        let opened = self.key().open_in_place(nonce, Aad::from(header), payload);
        Ok(opened.map_err(|_| Error::DecryptError)?)
    }

    fn tag_len(&self) -> usize {
        self.key().algorithm().tag_len()
    }

    /// This limit and the next are those of AES-GCM in RFC 9001, section 6.6.
    fn confidentiality_limit(&self) -> u64 {
        1 << 23
    }

    fn integrity_limit(&self) -> u64 {
        1 << 52
    }
}
