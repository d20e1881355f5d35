//! The keys in use, and their rotation.

pub(crate) mod succession;

use std::{
    fmt, io,
    sync::{
        Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, RwLock, RwLockWriteGuard,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use crate::{
    cipher::Cipher,
    connection_ids::ConnectionIds,
    counters::Counters,
    invalid_input,
    owner::{GENERATION_BITS, Owner},
    unroutable::Unroutable,
};

/// The key in use, and those before it whose IDs are still understood.
const KEPT_KEYS: usize = 4;
/// The same while older processes run. Those cannot follow a rotation, and each may have its own key.
const KEPT_KEYS_WITH_OLDER: usize = 256;
/// A short header does not state the length of its ID, so all kept keys must agree on it.
const LENGTH_CHANGED: &str = "connection IDs cannot change their length while an endpoint runs";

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
    /// Makes all further IDs with `ids`.
    ///
    /// A new key gives each worker a fresh set of [nonces](ConnectionIds::nonce_len). One of the
    /// last four keys goes on where it stopped.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if `ids` have another length than the earlier ones.
    pub fn rotate(&self, ids: ConnectionIds) -> io::Result<()> {
        self.keyring.rotate(ids)
    }

    pub(crate) fn new(keyring: &Keyring) -> Self {
        Self { keyring: keyring.clone() }
    }
}

/// The key that makes a host's connection IDs, and the three before it. Clones share the keys.
#[derive(Clone)]
pub struct Keyring {
    state: Arc<State>,
}

impl Keyring {
    /// A keyring with one key.
    pub fn new(codec: ConnectionIds) -> Self {
        let state = State {
            keys: RwLock::new([Key { codec, nonces: Nonces::new(0) }].into()),
            version: AtomicU64::new(0),
            kept_keys: AtomicUsize::new(KEPT_KEYS),
            workers: AtomicUsize::new(0),
            secrets: OnceLock::new(),
            generation: OnceLock::new(),
            frozen: Mutex::new(None),
        };
        Self { state: Arc::new(state) }
    }

    /// Does the work of [`IdRotation::rotate`]. While the keyring is frozen, the new key waits.
    ///
    /// # Errors
    ///
    /// Fails if `codec` has another length than the earlier ones.
    pub fn rotate(&self, codec: ConnectionIds) -> io::Result<()> {
        let mut frozen = self.frozen();
        let mut keys = self.write_keys();
        if codec.id_len() != keys[0].codec.id_len() {
            return Err(invalid_input(LENGTH_CHANGED));
        }
        match &mut *frozen {
            Some(frozen) => frozen.next = Some(codec),
            None => self.install(&mut keys, codec),
        }
        Ok(())
    }

    /// Replaces all keys with `codec`, of any length. Call this before any ID has been made.
    pub(crate) fn start_with(&self, codec: ConnectionIds) {
        let mut keys = self.write_keys();
        self.install(&mut keys, codec);
        *keys = keys[..1].into();
    }

    /// The bytes in each connection ID.
    pub fn id_len(&self) -> usize {
        self.keys()[0].codec.id_len()
    }

    /// The worker that `id` names, if this host made it. For packets, use a
    /// [`Router`](crate::Router), which takes no lock.
    pub fn worker(&self, id: &[u8]) -> Option<usize> {
        self.owner_under(&self.keys(), id).map(|owner| owner.worker.into())
    }

    #[inline]
    pub(crate) fn generation(&self) -> Option<u8> {
        self.state.generation.get().copied()
    }

    /// The IDs that one worker can make under `codec` before a nonce repeats.
    pub(crate) fn ids_per_worker(&self, codec: &ConnectionIds) -> u64 {
        codec.ids_per_worker() >> self.generation().map_or(0, |_| GENERATION_BITS)
    }

    /// Newest first, never empty, and at least as new as an earlier [`version`](Self::version).
    pub(crate) fn keys(&self) -> Arc<[Key]> {
        self.state.keys.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Changes whenever the keys do.
    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.state.version.load(Ordering::Acquire)
    }

    /// One more than the highest worker that has a generator.
    pub(crate) fn workers(&self) -> usize {
        self.state.workers.load(Ordering::Relaxed)
    }

    pub(crate) fn owner_under(&self, keys: &[Key], id: &[u8]) -> Option<Owner> {
        if let Some((_, owner)) = self.decode(keys, id) {
            return Some(owner);
        }
        let unroutable = &self.state.secrets.get()?.unroutable;
        unroutable.owner(id, self.generation(), keys[0].codec.body_len())
    }

    /// The secret key and the host ID with which this keyring reads `id`.
    pub(crate) fn key_of(&self, id: &[u8]) -> Option<Vec<u8>> {
        match self.decode(&self.keys(), id) {
            Some((codec, _)) => Some([&codec.key[..], &codec.host_id].concat()),
            // The key of unroutable IDs comes from the entropy.
            None => Some(self.state.secrets.get()?.entropy.into()),
        }
    }

    fn decode<'a>(&self, keys: &'a [Key], id: &[u8]) -> Option<(&'a ConnectionIds, Owner)> {
        // Under keys with the same configuration ID, an ID may name this host by chance. The
        // worker is then random, so prefer one that exists.
        let mut absent = None;
        for Key { codec, .. } in keys {
            let Some(owner) = codec.owner(id, self.generation().is_some()) else {
                continue;
            };
            if usize::from(owner.worker) < self.workers() {
                return Some((codec, owner));
            }
            absent.get_or_insert((codec, owner));
        }
        absent
    }

    /// Notes that `worker` exists. The first call's `entropy` becomes the keyring's secrets.
    pub(crate) fn add_worker(&self, worker: u8, entropy: [u8; 32]) -> Arc<Secrets> {
        self.state.workers.fetch_max(usize::from(worker) + 1, Ordering::Relaxed);
        self.state.secrets.get_or_init(|| Secrets::new(entropy)).clone()
    }

    fn write_keys(&self) -> RwLockWriteGuard<'_, Arc<[Key]>> {
        self.state.keys.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// This lock is taken before that of the keys.
    fn frozen(&self) -> MutexGuard<'_, Option<Frozen>> {
        self.state.frozen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes `codec` the newest key, and forgets the oldest if there are too many.
    fn install(&self, keys: &mut Arc<[Key]>, codec: ConnectionIds) {
        // The caller holds the write lock, so a router that sees this version waits for the keys.
        let version = self.state.version.fetch_add(1, Ordering::AcqRel).wrapping_add(1);
        let nonces = match keys.iter().find(|key| key.codec.shares_nonces_with(&codec)) {
            Some(same) => same.nonces.clone(),
            None => Nonces::new(version),
        };
        let others = keys.iter().filter(|key| key.codec != codec).cloned();
        let newest = Key { codec: codec.clone(), nonces };
        let kept = self.state.kept_keys.load(Ordering::Relaxed);
        *keys = [newest].into_iter().chain(others).take(kept).collect();
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.keys().iter().map(|key| &key.codec)).finish()
    }
}

struct State {
    keys: RwLock<Arc<[Key]>>,
    version: AtomicU64,
    /// The most keys to keep. It changes only under the write lock of `keys`.
    kept_keys: AtomicUsize,
    /// One more than the highest worker that has a generator.
    workers: AtomicUsize,
    secrets: OnceLock<Arc<Secrets>>,
    generation: OnceLock<u8>,
    frozen: Mutex<Option<Frozen>>,
}

/// The state of a keyring that a successor has copied. The successor could not read the IDs of a
/// new key, so rotations wait.
struct Frozen {
    /// The latest rotation that has been put off.
    next: Option<ConnectionIds>,
}

#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) codec: ConnectionIds,
    pub(crate) nonces: Arc<Nonces>,
}

/// How much of one key is used up.
pub(crate) struct Nonces {
    /// The keyring's version when the key arrived.
    pub(crate) version: u64,
    pub(crate) counters: Counters,
    /// The count at which a frozen keyring stops.
    pub(crate) limit: AtomicU64,
    /// The highest count that a successor has started from.
    promised: AtomicU64,
    pub(crate) warning: Once,
}

impl Nonces {
    fn new(version: u64) -> Arc<Self> {
        Arc::new(Self {
            version,
            counters: Counters::new(),
            limit: u64::MAX.into(),
            promised: 0.into(),
            warning: Once::new(),
        })
    }
}

/// Keys that no balancer or other host has.
pub(crate) struct Secrets {
    entropy: [u8; 32],
    /// Derives the point at which each key and worker starts to count.
    pub(crate) starts: Cipher,
    pub(crate) unroutable: Unroutable,
}

impl Secrets {
    fn new(entropy: [u8; 32]) -> Arc<Self> {
        let (keys, _) = entropy.as_chunks();
        Arc::new(Self {
            entropy,
            starts: Cipher::new(keys[0]),
            unroutable: Unroutable::new(keys[1]),
        })
    }
}
