//! The keys in use, and their rotation.

use std::{
    fmt,
    sync::{
        Arc, Once, OnceLock, PoisonError, RwLock,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use crate::{
    cipher::Cipher,
    codec::{Codec, ConfigError},
    counters::Counters,
    unroutable::Unroutable,
};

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
        };
        Self { state: Arc::new(state) }
    }

    /// Makes all further IDs with `codec`, whose length must be that of the earlier ones.
    ///
    /// A new key has all its nonces to use. A key that is still kept goes on where it stopped.
    pub fn rotate(&self, codec: Codec) -> Result<(), ConfigError> {
        let mut keys = self.state.keys.write().unwrap_or_else(PoisonError::into_inner);
        if codec.id_len() != keys[0].codec.id_len() {
            return Err(ConfigError::LengthChanged);
        }
        self.install(&mut keys, codec, KEPT);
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
        self.worker_under(&self.keys(), id)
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

    pub(crate) fn worker_under(&self, keys: &[Key], id: &[u8]) -> Option<usize> {
        // Under keys with the same configuration ID, an ID may name this host by chance. The
        // worker is then random, so prefer one that exists.
        let workers = self.state.workers.load(Ordering::Relaxed);
        let mut absent = None;
        for worker in keys.iter().filter_map(|key| key.codec.worker(id)) {
            if worker < workers {
                return Some(worker);
            }
            absent.get_or_insert(worker);
        }
        absent.or_else(|| self.state.secrets.get()?.unroutable.worker(id, keys[0].codec.body_len()))
    }

    /// Notes that `worker` exists. The first call's `entropy` becomes the keyring's secrets.
    pub(crate) fn add_worker(&self, worker: u8, entropy: [u8; 32]) -> Arc<Secrets> {
        self.state.workers.fetch_max(usize::from(worker) + 1, Ordering::Relaxed);
        let (keys, _) = entropy.as_chunks();
        let secrets =
            || Secrets { starts: Cipher::new(keys[0]), unroutable: Unroutable::new(keys[1]) };
        self.state.secrets.get_or_init(|| Arc::new(secrets())).clone()
    }

    fn install(&self, keys: &mut Arc<[Key]>, codec: Codec, kept: usize) {
        // The caller holds the write lock, so a router that sees this version waits for the keys.
        let version = self.state.version.fetch_add(1, Ordering::AcqRel) + 1;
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
    pub(crate) warning: Once,
}

impl Nonces {
    fn new(version: u64) -> Arc<Self> {
        Arc::new(Self { version, counters: Counters::new(), warning: Once::new() })
    }
}

/// Keys that no other process has.
pub(crate) struct Secrets {
    /// Derives the point at which each key and worker starts to count.
    pub(crate) starts: Cipher,
    pub(crate) unroutable: Unroutable,
}
