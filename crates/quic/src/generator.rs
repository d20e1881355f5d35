//! Making connection IDs.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use crate::{
    id::ConnectionId,
    keyring::{Key, Keyring, Secrets},
    owner::stamp,
};

/// Makes one worker's connection IDs under the newest key of its keyring.
///
/// All generators of a worker share one counter for each key, which starts at a random point. When
/// it has used every nonce, the generator warns once and makes *unroutable* IDs until a new key
/// arrives. Those still name their worker to this keyring, but a balancer routes them by address
/// and port. They are unique for at least 2<sup>32</sup> IDs of each worker, and for 256 times as
/// many with each byte of an ID after the sixth.
#[derive(Clone)]
pub struct Generator {
    pub(crate) keyring: Keyring,
    secrets: Arc<Secrets>,
    worker: u8,
    lifetime: Option<Duration>,
}

impl Generator {
    /// A generator for `worker`. `entropy` must be random and secret.
    #[doc(hidden)]
    pub fn new(keyring: &Keyring, worker: u8, entropy: [u8; 32]) -> Self {
        let secrets = keyring.add_worker(worker, entropy);
        Self { keyring: keyring.clone(), secrets, worker, lifetime: None }
    }

    /// The next connection ID.
    pub fn generate(&self) -> ConnectionId {
        let keys = self.keyring.keys();
        let Key { codec, nonces } = &keys[0];
        let generation = self.keyring.generation();
        let used = nonces.counters.take(self.worker, 1);
        let capacity = self.keyring.ids_per_worker(codec);
        if used < capacity.min(nonces.limit.load(Ordering::Acquire)) {
            // Each key and worker counts from a secret point of its own, so that a restart under
            // the same key is unlikely to repeat a nonce.
            let label = u128::from(nonces.version) << 8 | u128::from(self.worker);
            let start = self.secrets.starts.derive(label);
            return codec.encode(self.worker, stamp(start.wrapping_add(used.into()), generation));
        }
        // A keyring that is frozen for a successor stops sooner, which is no cause for a warning.
        if used >= capacity {
            nonces.warning.call_once(|| {
                tracing::warn!(
                    worker = self.worker,
                    "a worker has used every QUIC-LB nonce, so a load balancer cannot follow its \
                     new connections when they migrate: rotate the key, or use a longer nonce"
                );
            });
        }
        self.secrets.unroutable.generate(self.worker, generation, codec.body_len())
    }

    /// Whether this worker's endpoint may answer `id`, which it does not know, with a reset.
    ///
    /// It may not if another host made the ID, or another worker of this process, since that one
    /// may still have the connection. The caller keeps away the packets of any other generation
    /// that still runs.
    pub fn may_reset(&self, id: &[u8]) -> bool {
        let keyring = &self.keyring;
        keyring.owner_under(&keyring.keys(), id).is_some_and(|owner| {
            owner.worker == self.worker
                || usize::from(owner.worker) >= keyring.workers()
                || owner.generation != keyring.generation().unwrap_or(0)
        })
    }

    /// The bytes in each connection ID.
    pub fn id_len(&self) -> usize {
        self.keyring.id_len()
    }

    /// How often a connection should replace its IDs, if at all.
    pub fn lifetime(&self) -> Option<Duration> {
        self.lifetime
    }

    pub(crate) fn with_lifetime(self, lifetime: Option<Duration>) -> Self {
        Self { lifetime, ..self }
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Generator(worker {})", self.worker)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{connection_ids::ConnectionIds, router::Router};

    fn codec(host_len: usize, key: u8) -> ConnectionIds {
        ConnectionIds::new(&vec![1; host_len], [key; 16]).unwrap().nonce_len(4).unwrap()
    }

    /// Uses up the newest key's nonces, all but `left` of them.
    fn leave(generator: &Generator, left: u64) {
        let counters = &generator.keyring.keys()[0].nonces.counters;
        counters.take(generator.worker, (1 << 24) - left - counters.taken(generator.worker));
    }

    fn is_routable(id: ConnectionId) -> bool {
        id[0] >> 5 != 0b111
    }

    #[test]
    fn ids_after_the_last_nonce_are_unroutable_and_unique_and_name_their_worker() {
        for host_len in 1..=13 {
            let keyring = Keyring::new(codec(host_len, 0));
            let mut router = Router::new(&keyring);
            let generator = Generator::new(&keyring, 5, [1; 32]);
            let mut ids = vec![generator.generate()];
            leave(&generator, 2);
            ids.extend((0..1000).map(|_| generator.generate()));

            assert_eq!(ids.iter().collect::<HashSet<_>>().len(), ids.len());
            for (index, &id) in ids.iter().enumerate() {
                assert_eq!(is_routable(id), index < 3);
                assert_eq!(usize::from(id[0] & 0x1f), keyring.id_len() - 1);
                assert_eq!(keyring.worker(&id), Some(5));
                assert_eq!(router.worker(&[&[0x40], &id[..]].concat()), Some(5));
            }
        }
    }

    #[test]
    fn another_hosts_unroutable_ids_are_not_ours() {
        let [ours, theirs] = [1, 2].map(|entropy| {
            let generator = Generator::new(&Keyring::new(codec(1, 0)), 0, [entropy; 32]);
            leave(&generator, 0);
            generator
        });
        for _ in 0..1000 {
            ours.generate();
            assert_eq!(ours.keyring.worker(&theirs.generate()), None);
        }
    }

    #[test]
    fn the_endpoints_of_a_worker_share_its_nonces() {
        let keyring = Keyring::new(codec(2, 0));
        let [first, second, other_worker] =
            [(0, 1), (0, 2), (1, 3)].map(|(worker, n)| Generator::new(&keyring, worker, [n; 32]));
        leave(&first, 2);
        let ids = [&first, &second, &first, &second, &other_worker].map(Generator::generate);
        assert_eq!(ids.map(is_routable), [true, true, false, false, true]);
        assert_eq!(HashSet::from(ids).len(), 5);
    }

    #[test]
    fn only_a_new_key_starts_afresh() {
        let keyring = Keyring::new(codec(2, 0));
        let generator = Generator::new(&keyring, 5, [1; 32]);
        leave(&generator, 0);
        let unroutable = generator.generate();
        for (key, routable) in [(0, false), (1, true), (0, false), (2, true)] {
            keyring.rotate(codec(2, key).config_id(3).unwrap()).unwrap();
            assert_eq!(is_routable(generator.generate()), routable);
            assert_eq!(keyring.worker(&unroutable), Some(5));
        }
    }

    #[test]
    fn an_id_finds_its_worker_for_three_rotations() {
        let keyring = Keyring::new(codec(4, 0));
        let mut router = Router::new(&keyring);
        let generator = Generator::new(&keyring, 5, [1; 32]);
        let first = generator.generate();
        let datagram = [&[0x40], &first[..]].concat();
        for key in 1..=4 {
            keyring.rotate(codec(4, key)).unwrap();
            assert_eq!(codec(4, key).decode(&generator.generate()), Some((vec![1; 4], 5)));
            assert_eq!(router.worker(&datagram), (key < 4).then_some(5));
            assert_eq!(generator.may_reset(&first), key < 4);
        }
        assert!(keyring.rotate(codec(4, 9).nonce_len(7).unwrap()).is_err());
    }

    #[test]
    fn a_restart_and_a_forgotten_key_count_from_another_point() {
        let start = |entropy| Generator::new(&Keyring::new(codec(2, 0)), 0, [entropy; 32]);
        let generator = start(1);
        let first = generator.generate();
        assert_ne!(start(2).generate(), first);
        for key in [1, 2, 3, 4, 0] {
            generator.keyring.rotate(codec(2, key)).unwrap();
        }
        assert_ne!(generator.generate(), first);
    }
}
