//! A folder that is served, followed by its path as deploys replace it.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use rustix::fs::{CWD, OFlags, ResolveFlags};

use super::{
    folder::{Folder, Found, Lookup},
    reach::{self, Reach},
};
use crate::lock;

/// How often the folder's path is followed again.
const REOPEN_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Root {
    /// The path as it was given, with its links.
    path: PathBuf,
    current: Mutex<Current>,
    /// Whether the path led nowhere at the last try.
    ///
    /// This lock is held while waiting for the disk, so only disk threads take it. The workers take
    /// `current`, which is therefore never held across a system call.
    missing: Mutex<bool>,
}

#[derive(Debug)]
struct Current {
    folder: Arc<Folder>,
    followed_at: Instant,
}

impl Root {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let folder = Arc::new(Folder::open(path, SystemTime::UNIX_EPOCH)?);
        let current = Mutex::new(Current { folder, followed_at: Instant::now() });
        Ok(Self { path: std::path::absolute(path)?, current, missing: Mutex::new(false) })
    }

    pub(super) fn find(&self, lookup: &Lookup, reach: Reach) -> io::Result<Found> {
        let folder = self.folder(Instant::now(), reach)?;
        let found = folder.find(lookup, reach);
        if found.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            // A deploy may have just turned the link and deleted the old release.
            let newer = self.follow(reach)?;
            if !Arc::ptr_eq(&newer, &folder) {
                return newer.find(lookup, reach);
            }
        }
        found
    }

    /// The folder that the path led to a moment ago, or else the last one that it did.
    pub(super) fn folder(&self, now: Instant, reach: Reach) -> io::Result<Arc<Folder>> {
        let current = lock(&self.current);
        if now < current.followed_at + REOPEN_PERIOD {
            return Ok(current.folder.clone());
        }
        drop(current);
        self.follow(reach)
    }

    /// Follows the path again. From memory, that can only confirm the current folder.
    fn follow(&self, reach: Reach) -> io::Result<Arc<Folder>> {
        if reach != Reach::Memory {
            return Ok(self.reopen());
        }
        let now = Instant::now();
        let folder = lock(&self.current).folder.clone();
        let is_same = folder.is_local
            && reach::open_cached(CWD, &self.path, OFlags::PATH, ResolveFlags::empty())
                .and_then(|found| found.metadata())
                .is_ok_and(|found| (found.dev(), found.ino()) == folder.identity);
        if !is_same {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        lock(&self.current).followed_at = now;
        Ok(folder)
    }

    /// The folder that the path leads to, unless that is `current`.
    fn open_if_replaced(&self, current: &Folder) -> io::Result<Option<Folder>> {
        let metadata = self.path.metadata()?;
        if (metadata.dev(), metadata.ino()) == current.identity {
            return Ok(None);
        }
        Folder::open(&self.path, SystemTime::now()).map(Some)
    }

    /// Makes the folder that the path leads to the current one. This may wait for the disk.
    fn reopen(&self) -> Arc<Folder> {
        let mut missing = lock(&self.missing);
        let followed_at = Instant::now();
        let mut folder = lock(&self.current).folder.clone();
        let newer = self.open_if_replaced(&folder);
        let was_missing = std::mem::replace(&mut *missing, newer.is_err());
        match newer {
            Ok(Some(newer)) => {
                tracing::info!("{:?} is another folder now: serving {:?}", self.path, newer.path);
                folder = Arc::new(newer);
            }
            Err(error) if !was_missing => {
                tracing::warn!(
                    "cannot open {:?} again ({error}): serving the folder that it was",
                    self.path
                );
            }
            _ => {}
        }
        // Closing a deleted folder may wait too, so the old one is dropped after the lock.
        let current = Current { folder: folder.clone(), followed_at };
        let _old = std::mem::replace(&mut *lock(&self.current), current);
        folder
    }
}
