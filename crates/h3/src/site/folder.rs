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
    coding::{Coding, Codings},
    conditions::{Etag, Validators},
    evidence::Evidence,
    file::{Contents, OpenFile, Opened, Representation},
    growth::{Growth, Kind},
    media_type,
    reach::{self, Reach},
    sibling,
    target::Target,
    version::Version,
};

const INDEX: &str = "index.html";

/// What a request asks of a folder.
#[derive(Clone)]
pub(super) struct Lookup {
    pub(super) target: Target,
    pub(super) codings: Codings,
    pub(super) listings: bool,
    pub(super) sends_body: bool,
    /// Whether the budget has room for the whole of a small file.
    pub(super) reads_at_once: bool,
    /// Whether the client asks for more of a version of which it has a part.
    pub(super) continues_a_copy: bool,
    /// Whether the file has been seen to be a log, and is taken without waiting for it to settle.
    pub(super) takes_growing_log: bool,
    pub(super) etag: Etag,
}

pub(super) enum Found {
    File {
        file: Arc<Representation>,
        /// The folder's ID and what was seen in it, if the file may be cached.
        evidence: Option<(u64, Evidence)>,
    },
    /// The file may still be being written, so ask again after this time.
    Unsettled(Duration, Growth),
    /// A sibling has yet to be compared with its file, which takes [`Reach::Decoder`].
    UncomparedSibling,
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
        let mut evidence = Evidence::new();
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
        for accepted in lookup.codings.iter() {
            let sibling_path = with_extension(&path, accepted);
            let sibling = match self.open_and_note(&sibling_path, reach, &mut evidence) {
                Ok((sibling, metadata)) if metadata.is_file() => (sibling, metadata),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
                // A sibling that is missing or unreadable is passed over.
                _ => continue,
            };
            let pair = sibling::Pair::new((&file, &metadata), (&sibling.0, &sibling.1), accepted);
            let is_equal = match pair.known_verdict() {
                Some(is_equal) => is_equal,
                None if reach == Reach::Decoder => pair.compare(&self.path, &sibling_path),
                None => return Ok(Found::UncomparedSibling),
            };
            if is_equal {
                (file, metadata) = sibling;
                coding = Some(accepted.name());
                break;
            }
        }

        let media_type = media_type::of(&path);
        let kind = if coding.is_some() { Kind::Document } else { Kind::of(&media_type) };
        let (metadata, contents) = match OpenFile::open(file, metadata, kind, lookup, reach)? {
            Opened::Settled { metadata, contents, is_volatile } => {
                if is_volatile && let Contents::Read(bytes) = &contents {
                    evidence.note_volatile(Version::of(&metadata), bytes.clone());
                }
                (metadata, contents)
            }
            Opened::Unsettled(pause, growth) => return Ok(Found::Unsettled(pause, growth)),
        };
        // One date can stand for a file and for each of its siblings.
        let is_sole = lookup.codings.is_empty();
        let validators =
            Validators::new(&metadata, self.served_since, coding, is_sole, lookup.etag);
        let may_be_cached = matches!(contents, Contents::Read(_))
            && evidence.is_complete()
            && validators.provisional_for.is_none();
        let len = metadata.len();
        let file = Arc::new(Representation { validators, media_type, coding, len, contents });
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
        let is_remote = |(file, _): &(File, _)| reach != Reach::Memory && !reach::is_local(file);
        if !self.is_local || opened.as_ref().is_ok_and(is_remote) {
            evidence.give_up();
        }
        evidence.note(path, opened.as_ref().map(|(_, metadata)| metadata));
        opened
    }

    pub(super) fn open_entry(&self, path: &Path, reach: Reach) -> io::Result<(File, Metadata)> {
        // Without these flags, opening a pipe would wait for a writer.
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match reach {
            Reach::Memory if !self.is_local => return Err(io::ErrorKind::WouldBlock.into()),
            // Another mount could be one that waits for a server.
            Reach::Memory => {
                let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
                reach::open_cached(&self.dir, path, flags, resolve)?
            }
            Reach::Disk | Reach::Decoder => {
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

fn with_extension(path: &Path, coding: Coding) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(".");
    path.push(coding.extension());
    path.into()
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
