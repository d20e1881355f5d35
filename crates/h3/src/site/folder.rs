//! Finding what a request names beneath a folder.

use std::{
    fs::{File, Metadata},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::{OFlags, ResolveFlags};

use super::{
    coding::{self, Codings},
    conditions::Validators,
    evidence::Evidence,
    file::{Contents, OpenFile, Opened, Representation},
    media_type,
    reach::{self, Reach},
    target::Target,
};

const INDEX: &str = "index.html";

/// What a request asks of a folder.
pub(super) struct Lookup {
    pub(super) target: Target,
    pub(super) codings: Codings,
    pub(super) listings: bool,
    pub(super) sends_body: bool,
    /// Whether the budget has room for the whole of a small file.
    pub(super) reads_at_once: bool,
}

pub(super) enum Found {
    File {
        file: Arc<Representation>,
        /// The folder's ID and what was seen in it, if the file may be cached.
        evidence: Option<(u64, Evidence)>,
    },
    /// The file may still be being written, so ask again after this time.
    Unsettled(Duration),
    FolderWithoutSlash,
    /// A folder to list.
    Folder(Subfolder),
}

/// One opening of a folder that is served.
#[derive(Debug)]
pub(super) struct Folder {
    pub(super) dir: Dir,
    /// The folder's path, with every link resolved.
    pub(super) path: PathBuf,
    /// The folder's device and inode.
    pub(super) identity: (u64, u64),
    /// The cache's key for this folder. Even a later opening of the same folder has another ID.
    pub(super) id: u64,
    /// Whether the folder's file system can answer from memory.
    pub(super) is_local: bool,
    /// When this folder took the place of another, or the epoch if it did not.
    served_since: SystemTime,
}

impl Folder {
    pub(super) fn open(path: &Path, served_since: SystemTime) -> io::Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let path = path.canonicalize()?;
        let dir = Dir::open_ambient_dir(&path, cap_std::ambient_authority())?;
        // Opening a folder as a path succeeds even if it may not be entered.
        dir.metadata(".")?;
        let own = rustix::fs::fstat(&dir)?;
        Ok(Self {
            identity: (own.st_dev, own.st_ino),
            id: OPENED.fetch_add(1, Relaxed),
            is_local: reach::is_local(&dir),
            dir,
            path,
            served_since,
        })
    }

    pub(super) fn find(self: &Arc<Self>, lookup: &Lookup, reach: Reach) -> io::Result<Found> {
        let mut evidence = Evidence::default();
        let mut path = lookup.target.path();
        let (mut file, mut metadata) = self.open_and_note(&path, reach, &mut evidence)?;
        if metadata.is_dir() {
            if !lookup.target.ends_with_slash {
                return Ok(Found::FolderWithoutSlash);
            }
            match self.open_and_note(&path.join(INDEX), reach, &mut evidence) {
                Ok((index, index_metadata)) if index_metadata.is_file() => {
                    file = index;
                    metadata = index_metadata;
                    path.push(INDEX);
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ if lookup.listings => {
                    let dir = Dir::from_std_file(file);
                    return Ok(Found::Folder(Subfolder { dir, root: self.clone(), path }));
                }
                _ => return Err(io::ErrorKind::NotFound.into()),
            }
        } else if lookup.target.ends_with_slash || !metadata.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }

        let mut coding = None;
        for (name, extension) in lookup.codings.iter() {
            let mut sibling_path = path.clone().into_os_string();
            sibling_path.push(".");
            sibling_path.push(extension);
            match self.open_and_note(sibling_path.as_ref(), reach, &mut evidence) {
                Ok((sibling, sibling_metadata))
                    if sibling_metadata.is_file()
                        && coding::is_current(&sibling_metadata, &metadata) =>
                {
                    file = sibling;
                    metadata = sibling_metadata;
                    coding = Some(name);
                    break;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
                // A sibling that is missing, stale or unreadable is passed over.
                _ => {}
            }
        }

        let opened = OpenFile::open(file, metadata, lookup.sends_body, lookup.reads_at_once, reach);
        let (metadata, contents) = match opened? {
            Opened::Settled(metadata, contents) => (metadata, contents),
            Opened::Unsettled(pause) => return Ok(Found::Unsettled(pause)),
        };
        let may_be_cached = matches!(contents, Contents::Read(_)) && evidence.is_complete();
        // One date can stand for a file and for each of its siblings.
        let is_sole = lookup.codings.is_empty();
        let file = Arc::new(Representation {
            validators: Validators::new(&metadata, self.served_since, coding, is_sole),
            media_type: media_type::of(&path),
            coding,
            len: metadata.len(),
            contents,
        });
        Ok(Found::File { file, evidence: may_be_cached.then_some((self.id, evidence)) })
    }

    /// Opens `path`, and adds what was seen to `evidence`.
    fn open_and_note(
        &self,
        path: &Path,
        reach: Reach,
        evidence: &mut Evidence,
    ) -> io::Result<(File, Metadata)> {
        let opened = self.open_entry(path, reach);
        // A worker checks the evidence on its own thread, where it must not wait for a file server.
        // Only a look-up on a disk thread can have crossed into another mount.
        let is_remote = |(file, _): &(File, _)| reach == Reach::Disk && !reach::is_local(file);
        if !self.is_local || opened.as_ref().is_ok_and(is_remote) {
            evidence.give_up();
        }
        evidence.note(path, opened.as_ref().map(|(_, metadata)| metadata));
        opened
    }

    fn open_entry(&self, path: &Path, reach: Reach) -> io::Result<(File, Metadata)> {
        // Without these flags, opening a pipe would wait for a writer.
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match reach {
            Reach::Memory if !self.is_local => return Err(io::ErrorKind::WouldBlock.into()),
            // Another mount could be one that waits for a server.
            Reach::Memory => {
                let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
                reach::open_cached(&self.dir, path, flags, resolve)?
            }
            Reach::Disk => {
                let mut options = OpenOptions::new();
                options.read(true).custom_flags(flags.bits() as i32);
                self.confined(path, |path| self.dir.open_with(path, &options))?.into_std()
            }
        };
        let metadata = file.metadata()?;
        Ok((file, metadata))
    }

    /// Runs `operation` on a path beneath the folder.
    ///
    /// cap-std refuses every absolute link, even one that stays inside, with an error that has no
    /// errno. Such a path is resolved here and tried again. The second try is confined too, so a
    /// link that changes in between still cannot lead out.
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
