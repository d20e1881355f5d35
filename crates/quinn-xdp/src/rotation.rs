//! Changing the connection IDs of running workers.

use std::{
    io,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use quinn::{ConnectionId, ConnectionIdGenerator};
use quinn_proto::InvalidCid;

use crate::{ConnectionIds, reset_key::random};

/// The configuration in use, and those before it whose IDs are still understood.
const KEPT: usize = 4;

/// Gives running [`Workers`](crate::Workers) a new key for their connection IDs.
///
/// Connections go on with the IDs that they have, for the next three rotations. Give each new key
/// its own [`config_id`](ConnectionIds::config_id), so that a load balancer can tell them apart.
#[derive(Clone, Debug)]
pub struct IdRotation(Arc<RwLock<Arc<Keyring>>>);

impl IdRotation {
    /// Makes all further IDs with `ids`, whose length must be that of the earlier ones.
    pub fn rotate(&self, ids: ConnectionIds) -> io::Result<()> {
        let mut keyring = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if ids.id_len() != keyring.id_len() {
            let problem = "connection IDs cannot change their length while an endpoint runs";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        *keyring = Arc::new(Keyring(
            [ids].into_iter().chain(keyring.0.iter().cloned()).take(KEPT).collect(),
        ));
        Ok(())
    }

    pub(crate) fn new(ids: ConnectionIds) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(Keyring(vec![ids])))))
    }

    /// Forgets the earlier configurations, before any ID has been made.
    pub(crate) fn start_with(&self, ids: ConnectionIds) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(Keyring(vec![ids]));
    }

    pub(crate) fn keyring(&self) -> Arc<Keyring> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn generator(&self, worker: u8) -> io::Result<Generator> {
        Ok(Generator { rotation: self.clone(), worker, counter: u128::from_le_bytes(random()?) })
    }
}

/// Newest first, and never empty.
#[derive(Debug)]
pub(crate) struct Keyring(Vec<ConnectionIds>);

impl Keyring {
    pub(crate) fn id_len(&self) -> usize {
        self.0[0].id_len()
    }

    /// The workers that could have made `id`. Two keys seldom both fit.
    pub(crate) fn workers(&self, id: &[u8]) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|ids| ids.worker(id))
    }
}

#[derive(Clone)]
pub(crate) struct Generator {
    rotation: IdRotation,
    worker: u8,
    counter: u128,
}

impl ConnectionIdGenerator for Generator {
    fn generate_cid(&mut self) -> ConnectionId {
        self.counter = self.counter.wrapping_add(1);
        self.rotation.keyring().0[0].generate(self.worker, self.counter)
    }

    /// Keeps a packet that the balancer sent to the wrong host from drawing a stateless reset.
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        self.rotation.keyring().workers(id).next().map(drop).ok_or(InvalidCid)
    }

    fn cid_len(&self) -> usize {
        self.rotation.keyring().id_len()
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_finds_its_worker_for_three_rotations() {
        let ids = |key| ConnectionIds::new(&[1, 2, 3, 4], [key; 16]).unwrap();
        let rotation = IdRotation::new(ids(0));
        let mut generator = rotation.generator(5).unwrap();
        let first = generator.generate_cid();
        for key in 1..=4 {
            rotation.rotate(ids(key)).unwrap();
            assert_eq!(ids(key).worker(&generator.generate_cid()), Some(5));
            assert_eq!(rotation.keyring().workers(&first).next(), Some(5).filter(|_| key < 4));
        }
        assert!(rotation.rotate(ids(9).nonce_len(7).unwrap()).is_err());
    }
}
