//! What a look-up saw of the file system, so that it can be told cheaply whether that still holds.

use std::{
    ffi::CString,
    fs::Metadata,
    io,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::Path,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, UNIX_EPOCH},
};

use rustix::{
    fs::{AtFlags, statat},
    io::Errno,
};

/// A second change within one tick of the file system's clock would leave the change time as it is.
/// These are well above that tick, for times with nanoseconds and for those without.
const FINE_TICK: Duration = Duration::from_millis(100);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// A point in time. Unlike two readings of a clock, two of these never tie.
#[derive(Clone, Copy)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

#[derive(Default)]
pub(super) struct Evidence {
    /// Each name that was tried, with the version that it led to, or `None` if it led nowhere.
    names: Vec<(CString, Option<Version>)>,
    /// Whether something was seen that a `stat` cannot vouch for.
    is_incomplete: bool,
    /// The latest [`Moment`] after which a check began and succeeded, or 0.
    confirmed_after: AtomicU64,
}

/// Every write, rename and change of permissions moves the change time.
#[derive(PartialEq, Eq)]
struct Version {
    device: u64,
    inode: u64,
    len: u64,
    changed: (i64, i64),
}

impl Evidence {
    /// Records what opening `path` gave.
    pub(super) fn note(&mut self, path: &Path, seen: Result<&Metadata, &io::Error>) {
        let version = match seen {
            // A folder needs no entry, since its `index.html` is tried next and vouches for it.
            Ok(folder) if folder.is_dir() && self.names.is_empty() => return,
            Ok(file) if has_settled(file) => Some(Version {
                device: file.dev(),
                inode: file.ino(),
                len: file.len(),
                changed: (file.ctime(), file.ctime_nsec()),
            }),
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
    pub(super) fn held_after(&self, arrival: Moment, folder: impl AsFd) -> bool {
        if self.confirmed_after.load(SeqCst) >= arrival.0 {
            return true;
        }
        let holds = self.holds(folder);
        if holds {
            self.confirmed_after.fetch_max(arrival.0, SeqCst);
        }
        holds
    }

    pub(super) fn memory(&self) -> usize {
        self.names.iter().map(|(name, _)| name.count_bytes()).sum()
    }

    /// Whether each name beneath `folder` leads to what it did.
    fn holds(&self, folder: impl AsFd) -> bool {
        self.names.iter().all(|(name, version)| {
            match (statat(&folder, name, AtFlags::NO_AUTOMOUNT), version) {
                (Ok(now), Some(Version { device, inode, len, changed })) => {
                    (now.st_dev, now.st_ino, now.st_size as u64) == (*device, *inode, *len)
                        && (now.st_ctime, now.st_ctime_nsec as i64) == *changed
                }
                (Err(Errno::NOENT), None) => true,
                _ => false,
            }
        })
    }
}

/// Whether the file's latest change is so old that another change would move its change time.
fn has_settled(file: &Metadata) -> bool {
    let tick = if file.ctime_nsec() == 0 { COARSE_TICK } else { FINE_TICK };
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    UNIX_EPOCH.elapsed().is_ok_and(|now| now >= changed.saturating_add(tick))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn one_check_serves_the_requests_that_arrived_before_it_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let dir = File::open(&folder).unwrap();
        let mut evidence = Evidence::default();
        evidence.note("new".as_ref(), Err(&io::ErrorKind::NotFound.into()));
        let earlier = Moment::now();
        let checked = Moment::now();
        assert!(evidence.held_after(checked, &dir));

        fs::write(folder.path().join("new"), "").unwrap();
        let later = Moment::now();
        for _ in 0..2 {
            assert!(evidence.held_after(earlier, &dir));
            assert!(evidence.held_after(checked, &dir));
            assert!(!evidence.held_after(later, &dir));
        }
    }
}
