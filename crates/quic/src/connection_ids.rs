//! One QUIC-LB configuration: a key, a host ID and the lengths.

use std::{fmt, io};

use crate::{
    cipher::Cipher,
    id::{ConnectionId, MAX_BODY},
    invalid_input,
    owner::Owner,
    random::random,
};

/// QUIC-LB reserves the configuration ID after this one for IDs that a balancer cannot route.
const MAX_CONFIG_ID: u8 = 6;
const MIN_NONCE_BYTES: usize = 4;
const DEFAULT_NONCE_BYTES: usize = 6;

/// How a host's connection IDs are made, so that any packet finds its host and its worker.
///
/// The IDs are encrypted, in the format of QUIC-LB (draft-ietf-quic-load-balancers). The host ID
/// is QUIC-LB's server ID, which a load balancer routes by. The worker is the first byte of the
/// nonce, so the balancer need not know how many workers a host has. The format is the same under
/// quinn and noq, so one balancer can serve hosts of both kinds.
///
/// ```
/// # use qxdp_quic::ConnectionIds;
/// let ids = ConnectionIds::new(&[0x00, 0x2a], [7; 16])?.config_id(1)?.nonce_len(8)?;
/// assert_eq!(ids.id_len(), 11);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct ConnectionIds {
    pub(crate) key: [u8; 16],
    cipher: Cipher,
    pub(crate) host_id: Vec<u8>,
    pub(crate) config_id: u8,
    pub(crate) nonce_len: usize,
}

impl ConnectionIds {
    /// IDs for a host behind a balancer that has `key`, in configuration 0 with a 6-byte nonce.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` unless the host ID has 1 to 13 bytes.
    pub fn new(host_id: &[u8], key: [u8; 16]) -> io::Result<Self> {
        let cipher = Cipher::new(key);
        let host_id = host_id.to_vec();
        Self { key, cipher, host_id, config_id: 0, nonce_len: DEFAULT_NONCE_BYTES }.checked()
    }

    /// IDs under a random key, for a host on its own.
    ///
    /// # Errors
    ///
    /// Fails if the system has no random numbers to give.
    pub fn random() -> io::Result<Self> {
        Self::new(&[0, 0], random()?)
    }

    /// Sets the balancer's number for this configuration.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` unless it is 0 to 6.
    pub fn config_id(self, config_id: u8) -> io::Result<Self> {
        Self { config_id, ..self }.checked()
    }

    /// Sets the bytes in the nonce.
    ///
    /// All but one of them count a worker's IDs from a random start, so 4 bytes give each worker
    /// 2<sup>24</sup> IDs under one key, and 6 bytes give 2<sup>40</sup>. QUIC-LB forbids using a
    /// nonce twice. A worker that has none left logs a warning, and makes unroutable IDs until
    /// [a new key](crate::IdRotation::rotate) arrives. Those still find their worker, but a
    /// balancer routes them by address and port, so it cannot follow a client that migrates.
    ///
    /// The count is not saved. After a restart with the same key it starts at another random point.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` unless there are at least 4, and at most 19 together with the
    /// host ID.
    pub fn nonce_len(self, nonce_len: usize) -> io::Result<Self> {
        Self { nonce_len, ..self }.checked()
    }

    /// The bytes in each connection ID.
    #[inline]
    pub fn id_len(&self) -> usize {
        1 + self.body_len()
    }

    /// The host ID and the worker in a connection ID, read as a load balancer would.
    ///
    /// `None` if its length or configuration is not this one's. IDs are not authenticated, so one
    /// made under another key gives a random host ID and worker.
    pub fn decode(&self, id: &[u8]) -> Option<(Vec<u8>, usize)> {
        let body = self.open(id)?;
        Some((body[..self.host_id.len()].into(), body[self.host_id.len()].into()))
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

    fn checked(self) -> io::Result<Self> {
        if self.config_id > MAX_CONFIG_ID {
            Err(invalid_input("a QUIC-LB configuration ID must be 0 to 6"))
        } else if self.host_id.is_empty() || self.nonce_len < MIN_NONCE_BYTES {
            Err(invalid_input("a QUIC-LB host ID needs at least 1 byte, and its nonce at least 4"))
        } else if self.host_id.len().saturating_add(self.nonce_len) > MAX_BODY {
            Err(invalid_input(
                "a QUIC-LB host ID and nonce may have 19 bytes together: shorten one",
            ))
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

impl PartialEq for ConnectionIds {
    fn eq(&self, other: &Self) -> bool {
        self.config_id == other.config_id && self.shares_nonces_with(other)
    }
}

/// Shows the host ID and the configuration, and never the key.
impl fmt::Debug for ConnectionIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionIds(host {:02x?}, configuration {})", self.host_id, self.config_id)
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
    fn impossible_sizes_are_refused() {
        assert!(ConnectionIds::new(&[], [0; 16]).is_err());
        assert!(ConnectionIds::new(&[0; 14], [0; 16]).is_err());
        for len in [3, 18, usize::MAX] {
            assert!(ConnectionIds::random().unwrap().nonce_len(len).is_err());
        }
        assert!(ConnectionIds::random().unwrap().config_id(7).is_err());
    }

    #[test]
    fn the_drafts_vectors_pass() {
        let key = hex("8f95f09245765f80256934e50c66207f").try_into().unwrap();
        for (config, server, nonce, id) in [
            (0, "ed793a", "ee080dbf", "0720b1d07b359d3c"),
            (1, "ed793a51d49b8f5fab65", "ee080dbf48", "2fcc381bc74cb4fbad2823a3d1f8fed2"),
            (2, "ed793a51d49b8f5f", "ee080dbf48c0d1e5", "504dd2d05a7b0de9b2b9907afb5ecf8cc3"),
        ] {
            let codec = ConnectionIds::new(&hex(server), key).unwrap();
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
                    let codec = ConnectionIds::new(&vec![byte; host_len], [9; 16]).unwrap();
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
            let codec = ConnectionIds::new(&[1], [9; 16]).unwrap().nonce_len(nonce_len).unwrap();
            let count = u128::from(codec.ids_per_worker());
            assert_eq!(codec.encode(0, count), codec.encode(0, 0));
            assert_ne!(codec.encode(0, count / 2), codec.encode(0, 0));
        }
    }
}
