//! What a look-up saw of the file system, so that it can be told cheaply whether that still holds.

use std::{
    ffi::{CString, OsStr},
    fs::Metadata,
    io,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::{
    fs::{AtFlags, statat},
    io::Errno,
};

use super::{folder::Folder, reach::Reach, version::Version};

/// A `stat` cannot see a write through a mapping, or a path that now leads out of the folder. So a
/// check opens the file, unless the file is so hot that one has done that within this time.
const OPENING_PERIOD: Duration = Duration::from_millis(1);

/// A point in time. Unlike two readings of a clock, two of these never tie.
#[derive(Clone, Copy)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

pub(super) struct Evidence {
    /// Each name that was tried, with the version that it led to, or `None` if it led nowhere.
    names: Vec<(CString, Option<Version>)>,
    /// The file that is served, if only its contents can tell whether it has changed.
    volatile: Option<(Version, Bytes)>,
    /// Whether something was seen that a check cannot vouch for.
    is_incomplete: bool,
    /// The latest [`Moment`] after which a check began and succeeded, or 0.
    confirmed_after: AtomicU64,
    gathered_at: Instant,
    /// When a check last opened the files, in microseconds since `gathered_at`.
    opened_at_us: AtomicU64,
}

impl Evidence {
    pub(super) fn new() -> Self {
        Self {
            names: Vec::new(),
            volatile: None,
            is_incomplete: false,
            confirmed_after: AtomicU64::new(0),
            gathered_at: Instant::now(),
            opened_at_us: AtomicU64::new(0),
        }
    }

    /// Records what opening `path` gave.
    pub(super) fn note(&mut self, path: &Path, seen: Result<&Metadata, &io::Error>) {
        let version = match seen {
            // A folder needs no entry, since its `index.html` is tried next and vouches for it.
            Ok(folder) if folder.is_dir() && self.names.is_empty() => return,
            Ok(file) if Version::of(file).has_settled() => Some(Version::of(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            _ => {
                self.give_up();
                return;
            }
        };
        match CString::new(path.as_os_str().as_bytes()) {
            Ok(name) => self.names.push((name, version)),
            Err(_) => self.give_up(),
        }
    }

    pub(super) fn note_volatile(&mut self, version: Version, contents: Bytes) {
        self.volatile = Some((version, contents));
    }

    pub(super) fn give_up(&mut self) {
        self.is_incomplete = true;
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.is_incomplete
    }

    /// Whether the evidence has held at some time after `arrival`.
    ///
    /// A client can know only of changes that were made before it sent its request. So a check that
    /// began after the request arrived is as good as one of the request's own.
    pub(super) fn held_after(&self, arrival: Moment, folder: &Folder, now: Instant) -> bool {
        if self.confirmed_after.load(SeqCst) >= arrival.0 {
            return true;
        }
        let age_us = now.saturating_duration_since(self.gathered_at).as_micros() as u64;
        let must_open =
            age_us >= self.opened_at_us.load(SeqCst) + OPENING_PERIOD.as_micros() as u64;
        let holds = if must_open { self.holds_when_opened(folder) } else { self.holds(folder) };
        if holds {
            self.confirmed_after.fetch_max(arrival.0, SeqCst);
            if must_open {
                self.opened_at_us.fetch_max(age_us, SeqCst);
            }
        }
        holds
    }

    pub(super) fn memory(&self) -> usize {
        self.names.iter().map(|(name, _)| name.count_bytes()).sum()
    }

    /// Whether each name beneath `folder` leads to what it did.
    fn holds(&self, folder: &Folder) -> bool {
        self.names.iter().all(|(name, version)| {
            match (statat(&folder.dir, name, AtFlags::NO_AUTOMOUNT), version) {
                (Ok(now), Some(Version { device, inode, len, changed })) => {
                    (now.st_dev, now.st_ino, now.st_size as u64) == (*device, *inode, *len)
                        && (now.st_ctime, now.st_ctime_nsec as i64) == *changed
                }
                (Err(Errno::NOENT), None) => true,
                _ => false,
            }
        })
    }

    fn holds_when_opened(&self, folder: &Folder) -> bool {
        self.names.iter().all(|(name, version)| {
            let path = Path::new(OsStr::from_bytes(name.as_bytes()));
            // An absolute link or another mount needs the longer way, though it too is cached.
            let opened = match folder.open_entry(path, Reach::Memory) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    folder.open_entry(path, Reach::Disk)
                }
                opened => opened,
            };
            let (file, now) = match opened {
                Ok((file, metadata)) => (file, Version::of(&metadata)),
                Err(error) => return version.is_none() && error.kind() == io::ErrorKind::NotFound,
            };
            match &self.volatile {
                _ if *version != Some(now) => false,
                Some((served, contents)) if *served == now => {
                    let mut current = vec![0; contents.len()];
                    file.read_exact_at(&mut current, 0).is_ok() && current == *contents
                }
                _ => true,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::UNIX_EPOCH};

    use super::*;

    #[test]
    fn one_check_serves_the_requests_that_arrived_before_it_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let dir = Folder::open(folder.path(), UNIX_EPOCH).unwrap();
        let mut evidence = Evidence::new();
        let now = evidence.gathered_at;
        evidence.note("new".as_ref(), Err(&io::ErrorKind::NotFound.into()));
        let earlier = Moment::now();
        let checked = Moment::now();
        assert!(evidence.held_after(checked, &dir, now));

        fs::write(folder.path().join("new"), "").unwrap();
        let later = Moment::now();
        for _ in 0..2 {
            assert!(evidence.held_after(earlier, &dir, now));
            assert!(evidence.held_after(checked, &dir, now));
            assert!(!evidence.held_after(later, &dir, now));
        }
    }
}
