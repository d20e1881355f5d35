//! An unfinished download: `FILE.qxdp-part`, and `FILE.qxdp-resume` to say what it is part of.

use std::{
    ffi::OsString,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::fs::OFlags;
use tempfile::TempDir;
use url::Url;

use super::{
    replace,
    resume::{Resumable, Source},
};

const PART_SUFFIX: &str = ".qxdp-part";
const RECORD_SUFFIX: &str = ".qxdp-resume";
/// Leaves room for a suffix within the 255 bytes of a file name.
const MAX_STEM_BYTES: usize = 240;
/// The most that is read of a record, which anyone who can write to the folder could have made.
const MAX_RECORD_BYTES: u64 = 1 << 20;

pub(super) struct Partial {
    /// The part, open and locked.
    file: File,
    target: PathBuf,
    part: PathBuf,
    record: PathBuf,
    completed: bool,
    /// Holds the part if the target's own folder cannot.
    elsewhere: Option<TempDir>,
}

impl Partial {
    /// Opens and locks the part, and keeps what it holds.
    pub(super) fn open(target: &Path) -> Result<Self> {
        replace::check(target)?;
        let name = target.file_name().unwrap_or_default().as_bytes();
        let stem = &name[..name.len().min(MAX_STEM_BYTES)];
        let name_with = |suffix: &str| OsString::from_vec([stem, suffix.as_bytes()].concat());
        let create = |part: &Path| options().read(true).write(true).create(true).open(part);

        let mut part = target.with_file_name(name_with(PART_SUFFIX));
        let mut file = create(&part);
        let mut elsewhere = None;
        // A file may be writable in a folder that is not, as when it is mounted into a container.
        if file.as_ref().is_err_and(is_denied) && replace::is_writable(target) {
            let folder =
                tempfile::tempdir().context("cannot make a temporary folder: set TMPDIR")?;
            part = folder.path().join(name_with(PART_SUFFIX));
            file = create(&part);
            elsewhere = Some(folder);
        }
        let record = part.with_file_name(name_with(RECORD_SUFFIX));
        let file = file.with_context(|| {
            format!("cannot create {part:?}: give -o a folder that this user may write to")
        })?;
        let is_locked_by_another = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // Another download may have renamed the part between our opening and locking it.
        let inode = file.metadata()?.ino();
        let is_still_the_part = fs::metadata(&part).is_ok_and(|part| part.ino() == inode);
        if is_locked_by_another || !is_still_the_part {
            bail!("another download is writing {part:?}: wait for it, or change -o");
        }
        Ok(Self { file, target: target.into(), part, record, completed: false, elsewhere })
    }

    /// A handle that shares this one's position.
    pub(super) fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub(super) fn resumable(&self, url: &Url) -> Option<Resumable> {
        let record = options().read(true).open(&self.record).ok()?;
        let text = io::read_to_string(record.take(MAX_RECORD_BYTES)).ok()?;
        let source = Source::parse(&text)?;
        // Even a part that is whole fetches its last byte again, to learn if the file has changed.
        let held = self.file.metadata().ok()?.len();
        let offset = held.min(source.length.checked_sub(1)?);
        if offset == 0 || held > source.length {
            return None;
        }
        let overlap_len = source.overlap_for(url, offset)?;
        let mut overlap = vec![0; overlap_len as usize];
        self.file.read_exact_at(&mut overlap, offset - overlap_len).ok()?;
        Some(Resumable { offset, source, overlap })
    }

    pub(super) fn begin(&mut self, offset: u64, source: Option<&Source>) -> io::Result<()> {
        // The old bytes are cut before the new record is written, so that a crash cannot leave a
        // record beside the bytes of another file.
        self.file.set_len(offset)?;
        self.file.seek(SeekFrom::Start(offset))?;
        if offset == 0 {
            _ = fs::remove_file(&self.record);
            if let Some(source) = source {
                File::create_new(&self.record)?.write_all(source.emit().as_bytes())?;
            }
        }
        Ok(())
    }

    pub(super) fn complete(mut self) -> Result<()> {
        self.completed = true;
        // Once the part has gone, its name and its record may be another download's.
        _ = fs::remove_file(&self.record);
        if let Err(error) = replace::replace(&self.target, &self.part, &self.file) {
            _ = self.elsewhere.take().map(TempDir::keep);
            return Err(anyhow::Error::new(error).context(format!(
                "cannot replace {:?}, so the download is in {:?}",
                self.target, self.part
            )));
        }
        Ok(())
    }
}

impl Drop for Partial {
    /// Keeps only a part that `--continue` could use.
    fn drop(&mut self) {
        if self.completed {
            return;
        }
        if self.elsewhere.is_none()
            && self.record.exists()
            && self.file.metadata().is_ok_and(|part| part.len() > 0)
        {
            tracing::info!("{:?} holds what has come: resume with --continue", self.part);
        } else {
            _ = fs::remove_file(&self.record);
            _ = fs::remove_file(&self.part);
        }
    }
}

/// In a shared folder, someone else could have put a link or a pipe under our names.
fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}

fn is_denied(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)
}
