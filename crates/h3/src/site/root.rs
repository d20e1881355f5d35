//! A folder that is served, and finding what a request names beneath it.

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;

use super::{
    coding::{self, Codings},
    file::{OpenFile, Opened},
    media_type,
    target::Target,
};
use crate::lock;

const INDEX: &str = "index.html";
/// How often the folder's path is followed again.
const REOPEN_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Root {
    /// As it was given, with its links.
    path: PathBuf,
    current: Mutex<Current>,
}

#[derive(Debug)]
struct Current {
    folder: Arc<Folder>,
    opened_at: Instant,
    /// The path led nowhere at the last try.
    missing: bool,
}

/// What a request asks of a folder.
pub(super) struct Lookup {
    pub(super) target: Target,
    pub(super) codings: Codings,
    pub(super) listings: bool,
    pub(super) sends_body: bool,
    /// There is room for the whole of a small file.
    pub(super) reads_at_once: bool,
}

pub(super) enum Found {
    File {
        file: Arc<OpenFile>,
        media_type: String,
        coding: Option<&'static str>,
        /// When its folder took the place of another.
        served_since: SystemTime,
    },
    /// The file may still be being written, so ask again after this time.
    Unsettled(Duration),
    FolderWithoutSlash,
    /// A folder to list.
    Folder(Subfolder),
}

impl Root {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let folder = Arc::new(Folder::open(path, SystemTime::UNIX_EPOCH)?);
        let current = Current { folder, opened_at: Instant::now(), missing: false };
        Ok(Self { path: std::path::absolute(path)?, current: Mutex::new(current) })
    }

    /// This may wait for the disk.
    pub(super) fn find(&self, lookup: &Lookup) -> io::Result<Found> {
        let folder = self.folder(REOPEN_PERIOD);
        match folder.find(lookup) {
            // A deploy may have just deleted the old release.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                match self.folder(Duration::ZERO) {
                    newer if Arc::ptr_eq(&newer, &folder) => Err(error),
                    newer => newer.find(lookup),
                }
            }
            found => found,
        }
    }

    /// The folder that the path led to no longer ago than `age`, or else the last one that it did.
    fn folder(&self, age: Duration) -> Arc<Folder> {
        let current = &mut *lock(&self.current);
        if current.opened_at.elapsed() < age {
            return current.folder.clone();
        }
        current.opened_at = Instant::now();
        let newer = self.path.metadata().and_then(|now| {
            ((now.dev(), now.ino()) != current.folder.identity)
                .then(|| Folder::open(&self.path, SystemTime::now()))
                .transpose()
        });
        match &newer {
            Ok(Some(folder)) => {
                tracing::info!("{:?} is another folder now: serving {:?}", self.path, folder.path)
            }
            Err(error) if !current.missing => {
                tracing::warn!(
                    "cannot open {:?} again ({error}): serving the folder that it was",
                    self.path
                );
            }
            _ => {}
        }
        current.missing = newer.is_err();
        if let Ok(Some(folder)) = newer {
            current.folder = Arc::new(folder);
        }
        current.folder.clone()
    }
}

#[derive(Debug)]
struct Folder {
    dir: Dir,
    /// Without links.
    path: PathBuf,
    /// Its device and inode.
    identity: (u64, u64),
    served_since: SystemTime,
}

impl Folder {
    fn open(path: &Path, served_since: SystemTime) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let dir = Dir::open_ambient_dir(&path, cap_std::ambient_authority())?;
        // Opening a folder as a path succeeds even if it may not be entered.
        dir.metadata(".")?;
        let own = rustix::fs::fstat(&dir)?;
        Ok(Self { dir, path, identity: (own.st_dev, own.st_ino), served_since })
    }

    fn find(self: &Arc<Self>, lookup: &Lookup) -> io::Result<Found> {
        let mut path = lookup.target.path();
        let (mut file, mut metadata) = self.open_entry(&path)?;
        if metadata.is_dir() && !lookup.target.ends_with_slash {
            return Ok(Found::FolderWithoutSlash);
        }
        if metadata.is_dir() {
            match self.open_entry(&path.join(INDEX)) {
                Ok(index) if index.1.is_file() => (file, metadata) = index,
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ if lookup.listings => {
                    return Ok(Found::Folder(Subfolder {
                        dir: Dir::from_std_file(file),
                        root: self.clone(),
                        path,
                    }));
                }
                _ => return Err(io::ErrorKind::NotFound.into()),
            }
            path.push(INDEX);
        } else if lookup.target.ends_with_slash || !metadata.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }

        let mut coding = None;
        for (name, extension) in lookup.codings.iter() {
            if let Ok(sibling) = self.open_entry(&path.with_added_extension(extension))
                && sibling.1.is_file()
                && coding::is_current(&sibling.1, &metadata)
            {
                (file, metadata) = sibling;
                coding = Some(name);
                break;
            }
        }
        Ok(match OpenFile::open(file, metadata, lookup.sends_body, lookup.reads_at_once)? {
            Opened::Settled(file) => Found::File {
                file,
                media_type: media_type::of(&path),
                coding,
                served_since: self.served_since,
            },
            Opened::Unsettled(pause) => Found::Unsettled(pause),
        })
    }

    fn open_entry(&self, path: &Path) -> io::Result<(File, Metadata)> {
        // Without these flags, opening a pipe would wait for a writer.
        let mut options = OpenOptions::new();
        options.read(true).custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32);
        let file = self.confined(path, |path| self.dir.open_with(path, &options))?.into_std();
        let metadata = file.metadata()?;
        Ok((file, metadata))
    }

    /// cap-std refuses every absolute link, even one that stays inside. The second try is confined
    /// too, so a link that changes in between still cannot lead out.
    fn confined<T>(
        &self,
        path: &Path,
        operation: impl Fn(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        match operation(path) {
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    && error.raw_os_error().is_none() =>
            {
                let resolved =
                    self.path.join(path).canonicalize().map_err(|_| io::ErrorKind::NotFound)?;
                let inside =
                    resolved.strip_prefix(&self.path).map_err(|_| io::ErrorKind::NotFound)?;
                operation(&Path::new(".").join(inside))
            }
            outcome => outcome,
        }
    }
}

/// A folder beneath a root.
pub(super) struct Subfolder {
    pub(super) dir: Dir,
    root: Arc<Folder>,
    path: PathBuf,
}

impl Subfolder {
    /// What a link in this folder leads to, if that is beneath the root.
    pub(super) fn follow(&self, link: &Path) -> io::Result<cap_std::fs::Metadata> {
        self.root.confined(&self.path.join(link), |path| self.root.dir.metadata(path))
    }
}
