//! Finding the worker that owns a packet.

use std::{fmt, sync::Arc};

use crate::{
    header::destination_id,
    id::ConnectionId,
    keyring::{Key, Keyring},
    owner::Owner,
};

/// Reads the worker from each datagram's connection ID, following the rotations of a [`Keyring`].
///
/// Give each thread its own. It never allocates, and takes a lock only once after each rotation.
/// A run of packets with the same ID is decrypted once.
#[derive(Clone)]
pub struct Router {
    keyring: Keyring,
    /// A copy of the keyring's keys, at least as new as `version`.
    keys: Arc<[Key]>,
    version: u64,
    /// The latest ID that named an owner, and that owner.
    latest: Option<(ConnectionId, Owner)>,
}

impl Router {
    /// A router for the IDs that `keyring` makes.
    pub fn new(keyring: &Keyring) -> Self {
        // The version is read first, so that a rotation in between causes a refresh.
        let version = keyring.version();
        Self { keyring: keyring.clone(), keys: keyring.keys(), version, latest: None }
    }

    /// The worker that the destination connection ID names, in a long or a short header.
    ///
    /// `None` if this generation did not make the ID under a kept key. IDs are not authenticated, so
    /// one that a peer chose can name any worker below 256 by chance: check it before indexing.
    #[inline]
    pub fn worker(&mut self, datagram: &[u8]) -> Option<usize> {
        let owner = self.owner(datagram)?;
        let is_ours = owner.generation == self.keyring.generation().unwrap_or(0);
        is_ours.then_some(owner.worker.into())
    }

    /// The generation and the worker that the destination connection ID names.
    #[inline]
    pub(crate) fn owner(&mut self, datagram: &[u8]) -> Option<Owner> {
        if self.version != self.keyring.version() {
            self.refresh();
        }
        let id = destination_id(datagram, self.keys[0].codec.id_len())?;
        match &self.latest {
            Some((latest, owner)) if **latest == *id => Some(*owner),
            _ => self.decode(id),
        }
    }

    #[cold]
    fn refresh(&mut self) {
        self.version = self.keyring.version();
        self.keys = self.keyring.keys();
        self.latest = None;
    }

    fn decode(&mut self, id: &[u8]) -> Option<Owner> {
        let owner = self.keyring.owner_under(&self.keys, id)?;
        self.latest = Some((ConnectionId::new(id[0], &id[1..]), owner));
        Some(owner)
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Router({:?})", self.keyring)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{connection_ids::ConnectionIds, generator::Generator};

    fn codec(key: u8) -> ConnectionIds {
        ConnectionIds::new(&[1, 2, 3, 4], [key; 16]).unwrap()
    }

    fn short(id: &[u8]) -> Vec<u8> {
        [&[0x40], id, b"payload"].concat()
    }

    fn long(id: &[u8]) -> Vec<u8> {
        [&[0xc0, 0, 0, 0, 1, id.len() as u8], id, b"payload"].concat()
    }

    #[test]
    fn a_router_can_move_between_threads() {
        fn check<T: Clone + Send + Sync + 'static>() {}
        check::<Router>();
    }

    #[test]
    fn both_headers_name_their_worker_whatever_came_before() {
        let keyring = Keyring::new(codec(0));
        let mut router = Router::new(&keyring);
        let ids = [0, 1, 255].map(|worker| Generator::new(&keyring, worker, [1; 32]).generate());
        for (id, worker) in ids.iter().zip([0, 1, 255]) {
            for mut datagram in [short(id), long(id)] {
                assert_eq!(router.worker(&datagram), Some(worker));
                datagram[0] ^= 0x40;
                assert_eq!(router.worker(&datagram), Some(worker));
            }
        }
    }

    #[test]
    fn an_id_that_this_host_did_not_make_names_no_worker() {
        let mut router = Router::new(&Keyring::new(codec(0)));
        let ours = codec(0).encode(1, 0);
        assert_eq!(router.worker(&short(&ours)), Some(1));
        for datagram in [
            short(&codec(1).encode(1, 0)),
            short(&codec(0).config_id(1).unwrap().encode(1, 0)),
            short(&ConnectionIds::new(&[4, 3, 2, 1], [0; 16]).unwrap().encode(1, 0)),
            short(&ours)[..ours.len()].to_vec(),
            long(&ours[..ours.len() - 1]),
            long(&[&ours[..], &[0]].concat()),
            long(&[]),
            long(&[ours[0]; 255]),
            Vec::new(),
        ] {
            assert_eq!(router.worker(&datagram), None, "{datagram:02x?}");
        }
    }

    #[test]
    fn a_remembered_id_is_forgotten_with_its_key() {
        let keyring = Keyring::new(codec(0));
        let mut router = Router::new(&keyring);
        let datagram = short(&Generator::new(&keyring, 5, [1; 32]).generate());
        for key in 1..=4 {
            assert_eq!(router.worker(&datagram), Some(5));
            keyring.rotate(codec(key)).unwrap();
        }
        assert_eq!(router.worker(&datagram), None);
    }

    #[test]
    fn a_router_follows_a_keyring_that_starts_with_another_length() {
        let keyring = Keyring::new(codec(0));
        let mut router = Router::new(&keyring);
        keyring.start_with(codec(1).nonce_len(9).unwrap());
        let id = Generator::new(&keyring, 5, [1; 32]).generate();
        assert_eq!(router.worker(&short(&id)), Some(5));
    }

    #[test]
    fn of_two_keys_that_fit_the_one_whose_worker_exists_wins() {
        let [old, new] = [0, 1].map(|key| ConnectionIds::new(&[1], [key; 16]).unwrap());
        let keyring = Keyring::new(old);
        let generator = Generator::new(&keyring, 0, [1; 32]);
        let mut ids = std::iter::repeat_with(|| generator.generate());
        let id = ids.find(|id| new.owner(id, false).is_some_and(|owner| owner.worker > 0)).unwrap();
        keyring.rotate(new).unwrap();
        assert_eq!(Router::new(&keyring).worker(&short(&id)), Some(0));
    }
}
