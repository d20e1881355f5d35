//! The stable face of `qxdp-quic`'s connection IDs, and their generator as noq's trait.

use std::{fmt, io, time::Duration};

use noq::{ConnectionId, ConnectionIdGenerator, InvalidCid};
use qxdp_quic::{Codec, Keyring, random};

/// Encrypted connection IDs that name a host and a worker, in the format of QUIC-LB.
///
/// They are the same as `quinn-xdp`'s, so one load balancer can serve hosts of both kinds.
///
/// ```
/// let ids = noq_xdp::ConnectionIds::new(&[0x00, 0x2a], [7; 16])?.config_id(1)?.nonce_len(8)?;
/// assert_eq!(ids.id_len(), 11);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct ConnectionIds {
    pub(crate) codec: Codec,
}

impl ConnectionIds {
    /// IDs in configuration 0 with a 6-byte nonce, for a host ID of 1 to 13 bytes.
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
    /// One names the worker, and the others count its IDs. A worker that has none left warns, and
    /// a balancer cannot read its IDs until [a new key](IdRotation::rotate) arrives.
    pub fn nonce_len(self, len: usize) -> io::Result<Self> {
        Ok(Self { codec: self.codec.nonce_len(len)? })
    }

    /// The bytes in each connection ID.
    pub fn id_len(&self) -> usize {
        self.codec.id_len()
    }

    /// The host ID and the worker in a connection ID of this length and configuration.
    pub fn decode(&self, id: &[u8]) -> Option<(Vec<u8>, usize)> {
        self.codec.decode(id)
    }
}

impl fmt::Debug for ConnectionIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionIds({})", self.codec)
    }
}

/// Gives running [`Workers`](crate::Workers) a new key for their connection IDs.
#[derive(Clone, Debug)]
pub struct IdRotation {
    pub(crate) keyring: Keyring,
}

impl IdRotation {
    /// Makes all further IDs with `ids`, whose length must be that of the earlier ones.
    ///
    /// Connections go on with the IDs that they have, for the next three rotations.
    pub fn rotate(&self, ids: ConnectionIds) -> io::Result<()> {
        Ok(self.keyring.rotate(ids.codec)?)
    }
}

#[derive(Clone)]
pub(crate) struct Generator {
    pub(crate) ids: qxdp_quic::Generator,
}

impl ConnectionIdGenerator for Generator {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.ids.generate())
    }

    /// Keeps a packet that reached the wrong host or worker from drawing a stateless reset.
    fn validate(&self, id: ConnectionId) -> Result<(), InvalidCid> {
        if self.ids.may_reset(&id) { Ok(()) } else { Err(InvalidCid) }
    }

    fn cid_len(&self) -> usize {
        self.ids.keyring().id_len()
    }

    /// In noq 1.6, IDs that expire as the client migrates can end in `CONNECTION_ID_LIMIT_ERROR`.
    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}
