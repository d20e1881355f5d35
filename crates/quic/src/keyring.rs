//! The keys in use, and their rotation.

mod succession;

use std::{
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, RwLock,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use crate::{
    cipher::Cipher,
    codec::{Codec, ConfigError},
    counters::Counters,
    owner::{GENERATION_BITS, Owner},
    unroutable::Unroutable,
};
pub use succession::{Inheritance, InheritedKey};

/// The key in use, and those before it whose IDs are still understood.
const KEPT: usize = 4;

/// The key that makes a host's connection IDs, and the three before it. Clones share the keys.
#[derive(Clone)]
pub struct Keyring {
    state: Arc<State>,
}

impl Keyring {
    /// A keyring with one key.
    pub fn new(codec: Codec) -> Self {
        let state = State {
            keys: RwLock::new([Key { codec, nonces: Nonces::new(0) }].into()),
            version: AtomicU64::new(0),
            workers: AtomicUsize::new(0),
            secrets: OnceLock::new(),
            generation: OnceLock::new(),
            frozen: Mutex::new(None),
        };
        Self { state: Arc::new(state) }
    }

    /// Makes all further IDs with `codec`, whose length must be that of the earlier ones.
    ///
    /// A new key has all its nonces to use. A key that is still kept goes on where it stopped.
    pub fn rotate(&self, codec: Codec) -> Result<(), ConfigError> {
        let mut frozen = self.frozen();
        let mut keys = self.state.keys.write().unwrap_or_else(PoisonError::into_inner);
        if codec.id_len() != keys[0].codec.id_len() {
            return Err(ConfigError::LengthChanged);
        }
        match &mut *frozen {
            Some(frozen) => frozen.next = Some(codec),
            None => self.install(&mut keys, codec, KEPT),
        }
        Ok(())
    }

    /// Replaces all keys with `codec`, of any length. Call this before any ID has been made.
    pub fn start_with(&self, codec: Codec) {
        let mut keys = self.state.keys.write().unwrap_or_else(PoisonError::into_inner);
        self.install(&mut keys, codec, 1);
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
    pub(crate) fn ids_per_worker(&self, codec: &Codec) -> u64 {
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
            Some((codec, _)) => {
                let (host_id, key, ..) = codec.parts();
                Some([&key, host_id].concat())
            }
            // The key of unroutable IDs comes from the entropy.
            None => Some(self.state.secrets.get()?.entropy.into()),
        }
    }

    fn decode<'a>(&self, keys: &'a [Key], id: &[u8]) -> Option<(&'a Codec, Owner)> {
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

    /// Taken before the keys' lock.
    fn frozen(&self) -> MutexGuard<'_, Option<Frozen>> {
        self.state.frozen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn install(&self, keys: &mut Arc<[Key]>, codec: Codec, kept: usize) {
        // The caller holds the write lock, so a router that sees this version waits for the keys.
        let version = self.state.version.fetch_add(1, Ordering::AcqRel).wrapping_add(1);
        let nonces = match keys.iter().find(|key| key.codec.shares_nonces_with(&codec)) {
            Some(same) => same.nonces.clone(),
            None => Nonces::new(version),
        };
        let newest = Key { codec, nonces };
        *keys = [newest].into_iter().chain(keys.iter().cloned()).take(kept).collect();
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
    /// One more than the highest worker that has a generator.
    workers: AtomicUsize,
    secrets: OnceLock<Arc<Secrets>>,
    generation: OnceLock<u8>,
    frozen: Mutex<Option<Frozen>>,
}

/// A successor has the keys, and would not know the IDs of another.
struct Frozen {
    /// The latest rotation that has been put off.
    next: Option<Codec>,
}

#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) codec: Codec,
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
