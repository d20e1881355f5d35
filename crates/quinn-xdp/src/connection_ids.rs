//! Encrypted connection IDs in the format of QUIC-LB (draft-ietf-quic-load-balancers).

use std::{fmt, io};

use aes::{
    Aes128,
    cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit},
};
use quinn::ConnectionId;

use crate::reset_key::random;

/// The longest server ID and nonce together.
const MAX_BODY: usize = 19;

/// How a host's connection IDs are made, so that any packet finds its host and its worker.
///
/// The host ID is QUIC-LB's server ID, which a load balancer routes by. The worker is the first
/// byte of the nonce, so the balancer need not know how many workers a host has.
///
/// ```
/// let ids = quinn_xdp::ConnectionIds::new(&[0x00, 0x2a], [7; 16])?.config_id(1)?.nonce_len(8)?;
/// assert_eq!(ids.id_len(), 11);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct ConnectionIds {
    cipher: Aes128,
    host_id: Vec<u8>,
    config_id: u8,
    nonce_len: usize,
}

impl ConnectionIds {
    /// IDs for a host behind a balancer that has `key`, in configuration 0 with a 6-byte nonce.
    ///
    /// The host ID has 1 to 13 bytes.
    pub fn new(host_id: &[u8], key: [u8; 16]) -> io::Result<Self> {
        let ids = Self {
            cipher: Aes128::new(&key.into()),
            host_id: host_id.into(),
            config_id: 0,
            nonce_len: 6,
        };
        ids.checked()
    }

    /// IDs under a random key, for a host on its own.
    pub fn random() -> io::Result<Self> {
        Self::new(&[0, 0], random()?)
    }

    /// The balancer's number for this configuration: 0 to 6.
    pub fn config_id(mut self, config_id: u8) -> io::Result<Self> {
        self.config_id = config_id;
        self.checked()
    }

    /// The bytes in the nonce: at least 4, and at most 19 together with the host ID.
    ///
    /// All but one of them count a worker's IDs, which repeat once that count wraps.
    pub fn nonce_len(mut self, len: usize) -> io::Result<Self> {
        self.nonce_len = len;
        self.checked()
    }

    /// The bytes in each connection ID.
    pub fn id_len(&self) -> usize {
        1 + self.body_len()
    }

    /// The host ID and the worker in a connection ID, read as a load balancer would.
    ///
    /// `None` if its length or configuration is not this one's.
    #[doc(hidden)]
    pub fn decode(&self, id: &[u8]) -> Option<(Vec<u8>, usize)> {
        let body = self.open(id)?;
        Some((body[..self.host_id.len()].into(), body[self.host_id.len()].into()))
    }

    /// The worker that made `id`, if this host did.
    pub(crate) fn worker(&self, id: &[u8]) -> Option<usize> {
        self.open(id)?.strip_prefix(&self.host_id[..])?.first().map(|&worker| worker.into())
    }

    fn checked(self) -> io::Result<Self> {
        let problem = if self.config_id > 6 {
            "a QUIC-LB configuration ID must be 0 to 6"
        } else if self.host_id.is_empty() || self.nonce_len < 4 {
            "a QUIC-LB host ID needs at least 1 byte, and its nonce at least 4"
        } else if self.nonce_len > MAX_BODY || self.body_len() > MAX_BODY {
            "a QUIC-LB host ID and nonce may have 19 bytes together: shorten one"
        } else {
            return Ok(self);
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }

    fn body_len(&self) -> usize {
        self.host_id.len() + self.nonce_len
    }

    fn first_byte(&self) -> u8 {
        self.config_id << 5 | self.body_len() as u8
    }

    /// `counter` must not repeat.
    pub(crate) fn generate(&self, worker: u8, counter: u128) -> ConnectionId {
        let mut nonce = [worker; MAX_BODY];
        nonce[1..17].copy_from_slice(&counter.to_le_bytes());
        self.seal(&nonce[..self.nonce_len])
    }

    fn seal(&self, nonce: &[u8]) -> ConnectionId {
        let mut id = [self.first_byte(); 1 + MAX_BODY];
        let body = &mut id[1..self.id_len()];
        body[..self.host_id.len()].copy_from_slice(&self.host_id);
        body[self.host_id.len()..].copy_from_slice(nonce);
        match <&mut [u8; 16]>::try_from(&mut *body) {
            Ok(block) => self.cipher.encrypt_block(block.into()),
            Err(_) => self.feistel(body, [1, 2, 3, 4]),
        }
        ConnectionId::new(&id[..self.id_len()])
    }

    fn open(&self, id: &[u8]) -> Option<[u8; MAX_BODY]> {
        let sealed =
            id.strip_prefix(&[self.first_byte()]).filter(|body| body.len() == self.body_len())?;
        let mut plain = [0; MAX_BODY];
        let body = &mut plain[..sealed.len()];
        body.copy_from_slice(sealed);
        match <&mut [u8; 16]>::try_from(&mut *body) {
            Ok(block) => self.cipher.decrypt_block(block.into()),
            Err(_) => self.feistel(body, [4, 3, 2, 1]),
        }
        Some(plain)
    }

    /// The draft's four passes. With an odd length, the halves share the middle byte.
    fn feistel(&self, body: &mut [u8], passes: [u8; 4]) {
        let (len, half) = (body.len(), body.len().div_ceil(2));
        let (left_bits, right_bits) = if len % 2 == 1 { (0xf0, 0x0f) } else { (0xff, 0xff) };
        let left = (0, half - 1, left_bits);
        let right = (len - half, 0, right_bits);
        for pass in passes {
            let ((from, from_edge, from_bits), (to, to_edge, to_bits)) =
                if pass % 2 == 1 { (left, right) } else { (right, left) };
            let mut block = [0; 16];
            block[..half].copy_from_slice(&body[from..][..half]);
            block[from_edge] &= from_bits;
            (block[14], block[15]) = (len as u8, pass);
            self.cipher.encrypt_block((&mut block).into());
            block[to_edge] &= to_bits;
            body[to..][..half].iter_mut().zip(block).for_each(|(byte, mask)| *byte ^= mask);
        }
    }
}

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
    fn the_drafts_vectors_pass() {
        let key = hex("8f95f09245765f80256934e50c66207f").try_into().unwrap();
        for (config, server, nonce, id) in [
            (0, "ed793a", "ee080dbf", "0720b1d07b359d3c"),
            (1, "ed793a51d49b8f5fab65", "ee080dbf48", "2fcc381bc74cb4fbad2823a3d1f8fed2"),
            (2, "ed793a51d49b8f5f", "ee080dbf48c0d1e5", "504dd2d05a7b0de9b2b9907afb5ecf8cc3"),
        ] {
            let ids = ConnectionIds::new(&hex(server), key).unwrap();
            let ids = ids.config_id(config).unwrap().nonce_len(nonce.len() / 2).unwrap();
            assert_eq!(ids.seal(&hex(nonce))[..], hex(id));
            assert_eq!(ids.decode(&hex(id)), Some((hex(server), 0xee)));
        }
    }

    #[test]
    fn ids_of_every_length_name_their_worker_only_on_their_host() {
        for host_len in 1..=13 {
            for nonce_len in 4..=MAX_BODY - host_len {
                let host = |byte| {
                    ConnectionIds::new(&vec![byte; host_len], [9; 16])
                        .unwrap()
                        .nonce_len(nonce_len)
                        .unwrap()
                };
                let id = host(1).generate(200, u128::MAX);
                assert_ne!(id, host(1).generate(200, 0));
                assert_eq!((host(1).worker(&id), host(2).worker(&id)), (Some(200), None));
            }
        }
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
}
