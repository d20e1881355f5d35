//! One QUIC-LB configuration: a key, a host ID and the lengths.

use std::fmt;

use crate::{
    cipher::Cipher,
    id::{ConnectionId, MAX_BODY},
    owner::Owner,
};

/// Writes and reads the connection IDs of one host under one key.
///
/// The host ID is QUIC-LB's server ID. The first byte of the nonce is the worker, and the rest
/// counts that worker's IDs.
#[derive(Clone)]
pub struct Codec {
    key: [u8; 16],
    cipher: Cipher,
    host_id: Vec<u8>,
    config_id: u8,
    nonce_len: usize,
}

impl Codec {
    /// Configuration 0 with a 6-byte nonce. The host ID has 1 to 13 bytes.
    pub fn new(host_id: &[u8], key: [u8; 16]) -> Result<Self, ConfigError> {
        let cipher = Cipher::new(key);
        Self { key, cipher, host_id: host_id.into(), config_id: 0, nonce_len: 6 }.checked()
    }

    /// Sets the balancer's number for this configuration: 0 to 6.
    pub fn config_id(self, config_id: u8) -> Result<Self, ConfigError> {
        Self { config_id, ..self }.checked()
    }

    /// Sets the bytes in the nonce: at least 4, and at most 19 together with the host ID.
    pub fn nonce_len(self, nonce_len: usize) -> Result<Self, ConfigError> {
        Self { nonce_len, ..self }.checked()
    }

    /// The bytes in each connection ID.
    #[inline]
    pub fn id_len(&self) -> usize {
        1 + self.body_len()
    }

    /// The host ID and the worker in `id`. `None` if its length or configuration is another.
    pub fn decode(&self, id: &[u8]) -> Option<(Vec<u8>, usize)> {
        let body = self.open(id)?;
        Some((body[..self.host_id.len()].into(), body[self.host_id.len()].into()))
    }

    /// The host ID, the key, the configuration ID and the nonce's length.
    pub fn parts(&self) -> (&[u8], [u8; 16], u8, usize) {
        (&self.host_id, self.key, self.config_id, self.nonce_len)
    }

    /// The owner that `id` names, if it also names this host.
    pub(crate) fn owner(&self, id: &[u8], has_generations: bool) -> Option<Owner> {
        let body = self.open(id)?;
        let &[worker, counter] = body.strip_prefix(&self.host_id[..])?.first_chunk()?;
        Some(Owner::read(worker, counter, has_generations))
    }

    /// Only the low bytes of `counter` count, as many as the nonce has room for.
    pub(crate) fn encode(&self, worker: u8, counter: u128) -> ConnectionId {
        let mut nonce = [worker; MAX_BODY];
        nonce[1..17].copy_from_slice(&counter.to_le_bytes());
        self.seal(&nonce[..self.nonce_len])
    }

    /// The IDs that one worker can make before a nonce repeats, up to `u64::MAX`.
    pub(crate) fn ids_per_worker(&self) -> u64 {
        1u64.checked_shl(8 * (self.nonce_len as u32 - 1)).unwrap_or(u64::MAX)
    }

    /// Whether a nonce gives the same body in both. The configuration ID is not encrypted.
    pub(crate) fn shares_nonces_with(&self, other: &Self) -> bool {
        self.key == other.key && self.host_id == other.host_id && self.nonce_len == other.nonce_len
    }

    #[inline]
    pub(crate) fn body_len(&self) -> usize {
        self.host_id.len() + self.nonce_len
    }

    fn checked(self) -> Result<Self, ConfigError> {
        if self.config_id > 6 {
            Err(ConfigError::ConfigId)
        } else if self.host_id.is_empty() || self.nonce_len < 4 {
            Err(ConfigError::TooShort)
        } else if self.nonce_len > MAX_BODY || self.body_len() > MAX_BODY {
            Err(ConfigError::TooLong)
        } else {
            Ok(self)
        }
    }

    fn seal(&self, nonce: &[u8]) -> ConnectionId {
        let mut body = [0; MAX_BODY];
        let body = &mut body[..self.body_len()];
        body[..self.host_id.len()].copy_from_slice(&self.host_id);
        body[self.host_id.len()..].copy_from_slice(nonce);
        self.cipher.seal(self.config_id, body)
    }

    fn open(&self, id: &[u8]) -> Option<[u8; MAX_BODY]> {
        self.cipher.open(self.config_id, self.body_len(), id)
    }
}

impl PartialEq for Codec {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

/// Shows the host ID and the configuration, and never the key.
impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {:02x?}, configuration {}", self.host_id, self.config_id)
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Codec({self})")
    }
}

/// A configuration that cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The configuration ID is above 6.
    #[error("a QUIC-LB configuration ID must be 0 to 6")]
    ConfigId,
    /// The host ID or the nonce is too short.
    #[error("a QUIC-LB host ID needs at least 1 byte, and its nonce at least 4")]
    TooShort,
    /// The host ID and the nonce are too long together.
    #[error("a QUIC-LB host ID and nonce may have 19 bytes together: shorten one")]
    TooLong,
    /// A rotation would change the length, which a short header does not state.
    #[error("connection IDs cannot change their length while an endpoint runs")]
    LengthChanged,
}

/// Keeps only the text, so that an adapter's callers cannot come to depend on an unstable type.
impl From<ConfigError> for std::io::Error {
    fn from(error: ConfigError) -> Self {
        Self::new(std::io::ErrorKind::InvalidInput, error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hex(text: &str) -> Vec<u8> {
        (0..text.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
            .collect()
    }

    #[test]
    fn the_drafts_vectors_pass() {
        let key = hex("8f95f09245765f80256934e50c66207f").try_into().unwrap();
        for (config, server, nonce, id) in [
            (0, "ed793a", "ee080dbf", "0720b1d07b359d3c"),
            (1, "ed793a51d49b8f5fab65", "ee080dbf48", "2fcc381bc74cb4fbad2823a3d1f8fed2"),
            (2, "ed793a51d49b8f5f", "ee080dbf48c0d1e5", "504dd2d05a7b0de9b2b9907afb5ecf8cc3"),
        ] {
            let codec = Codec::new(&hex(server), key).unwrap();
            let codec = codec.config_id(config).unwrap().nonce_len(nonce.len() / 2).unwrap();
            assert_eq!(codec.seal(&hex(nonce))[..], hex(id));
            assert_eq!(codec.decode(&hex(id)), Some((hex(server), 0xee)));
        }
    }

    #[test]
    fn ids_of_every_length_name_their_worker_only_on_their_host() {
        for host_len in 1..=13 {
            for nonce_len in 4..=MAX_BODY - host_len {
                let host = |byte| {
                    let codec = Codec::new(&vec![byte; host_len], [9; 16]).unwrap();
                    codec.nonce_len(nonce_len).unwrap()
                };
                let id = host(1).encode(200, u128::MAX);
                assert_ne!(id, host(1).encode(200, 0));
                let worker = |byte| host(byte).owner(&id, false).map(|owner| owner.worker);
                assert_eq!((worker(1), worker(2)), (Some(200), None));
            }
        }
    }

    #[test]
    fn a_nonce_repeats_just_after_a_workers_last_id() {
        for nonce_len in 4..=8 {
            let codec = Codec::new(&[1], [9; 16]).unwrap().nonce_len(nonce_len).unwrap();
            let count = u128::from(codec.ids_per_worker());
            assert_eq!(codec.encode(0, count), codec.encode(0, 0));
            assert_ne!(codec.encode(0, count / 2), codec.encode(0, 0));
        }
    }
}
