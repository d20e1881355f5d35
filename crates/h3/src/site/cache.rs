//! Small files that were served within the last second.
//!
//! A hit is checked against the file system after its request has arrived, by its `evidence`. So the
//! cache is as fresh as opening the file. The kernel has just had that file in hand, and will not
//! need the disk for it.

use std::{
    hash::BuildHasher,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::{HashMap, fast::RandomState};

use super::{coding::Codings, evidence::Evidence, file::Representation};
use crate::lock;

/// Each shard is emptied this often, which is all the eviction there is.
const LIFETIME: Duration = Duration::from_secs(1);
const SHARDS: usize = 8;
/// The memory of an entry apart from its paths, its contents and the site's extra headers.
const ENTRY_OVERHEAD_BYTES: usize = 1024;

/// All that a request's look-up depends on.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub(super) struct Key<P> {
    pub(super) folder: u64,
    pub(super) codings: Codings,
    /// The path as the client wrote it, so that a hit needs no parsing.
    pub(super) path: P,
}

pub(super) struct Entry<A> {
    key: Key<Box<str>>,
    pub(super) file: Arc<Representation>,
    pub(super) evidence: Evidence,
    pub(super) attachment: A,
}

/// Each entry has an attachment of type `A`, in which the cache's owner may keep something that it
/// derives from the file. The attachment must be no larger than a response's headers.
pub(crate) struct Cache<A> {
    shards: [Mutex<Shard<A>>; SHARDS],
    shard_memory: usize,
    extra_header_bytes: usize,
    hasher: RandomState,
}

#[derive(Default)]
struct Shard<A> {
    /// The map's key is the hash of the entry's, so that a borrowed path can be looked up.
    entries: HashMap<u64, Arc<Entry<A>>>,
    memory: usize,
    /// When the first of the entries was inserted.
    since: Option<Instant>,
}

impl<A: Default> Cache<A> {
    /// `extra_header_bytes` is the memory that the site's own headers add to each response.
    pub(crate) fn new(memory: usize, extra_header_bytes: usize) -> Self {
        Self {
            shards: Default::default(),
            shard_memory: memory / SHARDS,
            extra_header_bytes,
            hasher: RandomState::default(),
        }
    }

    /// The caller must check the entry's evidence before it uses the file.
    pub(super) fn get(&self, key: Key<&str>, now: Instant) -> Option<Arc<Entry<A>>> {
        let (hash, shard) = self.locate(key);
        let shard = &mut lock(shard);
        shard.expire(now);
        let entry = shard.entries.get(&hash)?;
        let Key { folder, codings, path } = &entry.key;
        let is_same = key == Key { folder: *folder, codings: *codings, path };
        is_same.then(|| entry.clone())
    }

    /// Keeps a file that was read whole, if there is room.
    pub(super) fn insert(
        &self,
        key: Key<&str>,
        file: &Arc<Representation>,
        evidence: Evidence,
        now: Instant,
    ) {
        let memory = ENTRY_OVERHEAD_BYTES
            + self.extra_header_bytes
            + key.path.len()
            + evidence.memory()
            + file.len as usize;
        let (hash, shard) = self.locate(key);
        let shard = &mut lock(shard);
        shard.expire(now);
        if shard.memory + memory <= self.shard_memory {
            shard.memory += memory;
            shard.since.get_or_insert(now);
            let key = Key { folder: key.folder, codings: key.codings, path: key.path.into() };
            let entry = Entry { key, file: file.clone(), evidence, attachment: A::default() };
            shard.entries.insert(hash, Arc::new(entry));
        }
    }

    /// Frees what has expired, which otherwise happens only when a request comes.
    pub(crate) fn expire(&self, now: Instant) {
        for shard in &self.shards {
            lock(shard).expire(now);
        }
    }

    fn locate(&self, key: Key<&str>) -> (u64, &Mutex<Shard<A>>) {
        let hash = self.hasher.hash_one(key);
        (hash, &self.shards[hash as usize % SHARDS])
    }
}

impl<A> Shard<A> {
    fn expire(&mut self, now: Instant) {
        if self.since.take_if(|since| now >= *since + LIFETIME).is_some() {
            self.entries.clear();
            self.memory = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;
    use crate::site::{
        conditions::{Etag, Validators},
        file::Contents,
    };

    #[test]
    fn it_keeps_to_its_memory_and_forgets_after_a_second() {
        let metadata = std::env::temp_dir().metadata().unwrap();
        let file = Arc::new(Representation {
            validators: Validators::new(&metadata, std::time::UNIX_EPOCH, None, true, Etag::Inode),
            media_type: HeaderValue::from_static("text/plain"),
            coding: None,
            len: 10_000,
            contents: Contents::Read(vec![0; 10_000].into()),
        });
        let cache = Cache::<()>::new(1 << 20, 0);
        let start = Instant::now();
        let paths: Vec<_> = (0..1000).map(|n| format!("/{n}")).collect();
        let keys =
            paths.iter().map(|path| Key { folder: 1, codings: Default::default(), path: &**path });
        let hits = |now| keys.clone().filter_map(|key| cache.get(key, now)).count();
        for now in [start, start + LIFETIME] {
            assert_eq!(hits(now), 0);
            for key in keys.clone() {
                cache.insert(key, &file, Evidence::new(), now);
            }
            assert!((80..=104).contains(&hits(now + LIFETIME / 2)));
            assert!(keys.clone().all(|key| cache.get(Key { folder: 2, ..key }, now).is_none()));
        }
    }
}
