//! Encrypted connection IDs in the format of QUIC-LB (draft-ietf-quic-load-balancers).

use std::{fmt, io};

use qxdp_quic::{Codec, random};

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
    pub(crate) codec: Codec,
}

impl ConnectionIds {
    /// IDs for a host behind a balancer that has `key`, in configuration 0 with a 6-byte nonce.
    ///
    /// The host ID has 1 to 13 bytes.
    pub fn new(host_id: &[u8], key: [u8; 16]) -> io::Result<Self> {
        Ok(Self { codec: Codec::new(host_id, key)? })
    }

    /// IDs under a random key, for a host on its own.
    pub fn random() -> io::Result<Self> {
        Self::new(&[0, 0], random()?)
    }

    /// The balancer's number for this configuration: 0 to 6.
    pub fn config_id(self, config_id: u8) -> io::Result<Self> {
        Ok(Self { codec: self.codec.config_id(config_id)? })
    }

    /// The bytes in the nonce: at least 4, and at most 19 together with the host ID.
    ///
    /// All but one of them count a worker's IDs from a random start, so 4 bytes give each worker
    /// 2<sup>24</sup> IDs under one key, and 6 bytes give 2<sup>40</sup>. QUIC-LB forbids using a
    /// nonce twice. A worker that has none left logs a warning, and makes unroutable IDs until
    /// [a new key](crate::IdRotation::rotate) arrives. Those still find their worker, but a
    /// balancer routes them by address and port, so it cannot follow a client that migrates.
    ///
    /// The count is not saved. After a restart with the same key it starts at another random point.
    pub fn nonce_len(self, len: usize) -> io::Result<Self> {
        Ok(Self { codec: self.codec.nonce_len(len)? })
    }

    /// The bytes in each connection ID.
    pub fn id_len(&self) -> usize {
        self.codec.id_len()
    }

    /// The host ID and the worker in a connection ID, read as a load balancer would.
    ///
    /// `None` if its length or configuration is not this one's. IDs are not authenticated, so one
    /// made under another key gives a random host ID and worker.
    pub fn decode(&self, id: &[u8]) -> Option<(Vec<u8>, usize)> {
        self.codec.decode(id)
    }
}

impl fmt::Debug for ConnectionIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionIds({})", self.codec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
