//! Changing the connection IDs of running workers.

use std::{io, time::Duration};

use quinn::{ConnectionId, ConnectionIdGenerator};
use quinn_proto::InvalidCid;
use qxdp_quic::{Keyring, Router, random};

use crate::connection_ids::ConnectionIds;

/// Gives running [`Workers`](crate::Workers) a new key for their connection IDs.
///
/// Connections go on with the IDs that they have, for the next three rotations. Give each new key
/// its own [`config_id`](ConnectionIds::config_id), so that a load balancer can tell them apart.
/// With [`Workers::id_lifetime`](crate::Workers::id_lifetime), they move to the new key.
#[derive(Clone, Debug)]
pub struct IdRotation {
    keyring: Keyring,
}

impl IdRotation {
    /// Makes all further IDs with `ids`, whose length must be that of the earlier ones.
    ///
    /// A new key gives each worker a fresh set of [nonces](ConnectionIds::nonce_len). One of the
    /// last four keys goes on where it stopped.
    pub fn rotate(&self, ids: ConnectionIds) -> io::Result<()> {
        Ok(self.keyring.rotate(ids.codec)?)
    }

    pub(crate) fn new(ids: ConnectionIds) -> Self {
        Self { keyring: Keyring::new(ids.codec) }
    }

    /// Forgets the earlier configurations, before any ID has been made.
    pub(crate) fn start_with(&self, ids: ConnectionIds) {
        self.keyring.start_with(ids.codec);
    }

    pub(crate) fn keyring(&self) -> &Keyring {
        &self.keyring
    }

    pub(crate) fn router(&self) -> Router {
        Router::new(&self.keyring)
    }

    pub(crate) fn generator(
        &self,
        worker: u8,
        lifetime: Option<Duration>,
    ) -> io::Result<Generator> {
        Ok(Generator { ids: qxdp_quic::Generator::new(&self.keyring, worker, random()?), lifetime })
    }
}

#[derive(Clone)]
pub(crate) struct Generator {
    ids: qxdp_quic::Generator,
    lifetime: Option<Duration>,
}

impl ConnectionIdGenerator for Generator {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.ids.generate())
    }

    /// Keeps a packet that reached the wrong host or worker from drawing a stateless reset.
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        if self.ids.may_reset(id) { Ok(()) } else { Err(InvalidCid) }
    }

    fn cid_len(&self) -> usize {
        self.ids.keyring().id_len()
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        self.lifetime
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_finds_its_worker_for_three_rotations() {
        let ids = |key| ConnectionIds::new(&[1, 2, 3, 4], [key; 16]).unwrap();
        let rotation = IdRotation::new(ids(0));
        let mut router = rotation.router();
        let mut generator = rotation.generator(5, None).unwrap();
        let first = generator.generate_cid();
        let datagram = [&[0x40], &first[..]].concat();
        for key in 1..=4 {
            rotation.rotate(ids(key)).unwrap();
            assert_eq!(ids(key).decode(&generator.generate_cid()), Some((vec![1, 2, 3, 4], 5)));
            assert_eq!(router.worker(&datagram), Some(5).filter(|_| key < 4));
            assert_eq!(generator.validate(&first).is_ok(), key < 4);
        }
        assert!(rotation.rotate(ids(9).nonce_len(7).unwrap()).is_err());
    }
}
