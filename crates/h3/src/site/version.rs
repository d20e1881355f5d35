//! What tells one version of a file from the next, and what is remembered of each.

use std::{
    collections::HashMap,
    fs::{File, Metadata},
    hash::{BuildHasher, Hash, RandomState},
    os::unix::fs::MetadataExt,
    sync::{Mutex, OnceLock},
    time::{Duration, UNIX_EPOCH},
};

use super::reach;
use crate::lock;

/// A second change within one tick of the file system's clock would leave the change time as it is.
/// These are well above that tick, for times with nanoseconds and for those without.
const FINE_TICK: Duration = Duration::from_millis(100);
const COARSE_TICK: Duration = Duration::from_secs(2);
/// A write through a mapping moves a file's times only if its page was clean. The kernel cleans a
/// page within 35 s by default, and this leaves room for a disk that is behind.
const WRITEBACK_TIME: Duration = Duration::from_secs(120);
/// The most facts in one [`Memo`], which then takes about 1 MiB.
const MAX_FACTS: usize = 57_000;

/// The checksum of each version that has been read whole, and then confirmed.
static CHECKSUMS: Memo<u32> = Memo::new();
/// The versions whose bytes have changed while their times did not.
static UNSTEADY: Memo<()> = Memo::new();

/// Every `write`, rename and change of permissions moves the change time.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub(super) struct Version {
    pub(super) device: u64,
    pub(super) inode: u64,
    pub(super) len: u64,
    pub(super) changed: (i64, i64),
}

impl Version {
    pub(super) fn of(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            len: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }

    /// Whether the latest change is so old that another change would move the change time.
    pub(super) fn has_settled(self) -> bool {
        let (_, nanoseconds) = self.changed;
        self.is_older_than(if nanoseconds == 0 { COARSE_TICK } else { FINE_TICK })
    }

    /// Whether a write through a mapping could change `file`, and leave it this version.
    pub(super) fn is_volatile(self, file: &File) -> bool {
        !self.is_older_than(WRITEBACK_TIME) || reach::is_in_memory(file)
    }

    /// Whether all of this version has been seen to have `checksum`.
    pub(super) fn has_checksum(self, checksum: u32) -> bool {
        CHECKSUMS.get(self) == Some(checksum)
    }

    /// Records a checksum that two readings of the whole file agreed on.
    pub(super) fn set_checksum(self, checksum: u32) {
        if CHECKSUMS.insert(self, checksum).is_some_and(|earlier| earlier != checksum) {
            self.set_unsteady();
        }
    }

    /// Whether this version has had two contents, so that no validator can stand for it.
    pub(super) fn is_unsteady(self) -> bool {
        UNSTEADY.get(self).is_some()
    }

    pub(super) fn set_unsteady(self) {
        UNSTEADY.insert(self, ());
    }

    fn is_older_than(self, age: Duration) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        UNIX_EPOCH.elapsed().is_ok_and(|now| now >= changed.saturating_add(age))
    }
}

/// Facts about versions, which took reading a file to find out. A full memo starts again.
///
/// A fact is filed under a keyed hash of its subject, which takes a fraction of the subject's room.
pub(super) struct Memo<F>(OnceLock<(RandomState, Mutex<HashMap<u64, F>>)>);

impl<F: Copy> Memo<F> {
    pub(super) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(super) fn get(&self, subject: impl Hash) -> Option<F> {
        let (hasher, facts) = self.0.get()?;
        lock(facts).get(&hasher.hash_one(subject)).copied()
    }

    /// Returns the fact that this one replaces.
    pub(super) fn insert(&self, subject: impl Hash, fact: F) -> Option<F> {
        let (hasher, facts) = self.0.get_or_init(Default::default);
        let mut facts = lock(facts);
        if facts.len() >= MAX_FACTS {
            facts.clear();
        }
        facts.insert(hasher.hash_one(subject), fact)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memo_keeps_to_its_size() {
        let memo = Memo::new();
        for subject in 0..=MAX_FACTS {
            assert_eq!(memo.insert(subject, subject), None);
        }
        assert_eq!([memo.get(0_usize), memo.get(MAX_FACTS)], [None, Some(MAX_FACTS)]);
    }
}
