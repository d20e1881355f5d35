//! An unfinished download: `FILE.qxdp-part`, and `FILE.qxdp-resume` to say what it is part of.

use std::{
    ffi::OsStr,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::fs::OFlags;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::replace;

/// The version of the resume file's format. A file of an unknown version restarts the download.
const VERSION: u64 = 1;
/// Leaves room for a suffix within the 255 bytes of a file name.
const MAX_STEM: usize = 240;

/// The file that a download is of.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Source {
    pub(super) url: String,
    /// A strong entity tag, or else a date of modification.
    pub(super) validator: String,
    pub(super) length: u64,
}

impl Source {
    fn parse(text: &str) -> Option<Self> {
        let record: Value = serde_json::from_str(text).ok()?;
        (record["version"] == VERSION).then_some(Self {
            url: record["url"].as_str()?.into(),
            validator: record["validator"]
                .as_str()
                .filter(|text| !text.contains(char::is_control))?
                .into(),
            length: record["length"].as_u64()?,
        })
    }

    fn emit(&self) -> String {
        json!({ "version": VERSION, "url": self.url, "validator": self.validator, "length": self.length }).to_string()
    }
}

pub(super) struct Resumable {
    /// Above 0, and below the source's length.
    pub(super) offset: u64,
    pub(super) source: Source,
}

pub(super) struct Partial {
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
        let names = [".qxdp-part", ".qxdp-resume"]
            .map(|suffix| [&name[..name.len().min(MAX_STEM)], suffix.as_bytes()].concat());
        let create = |beside: &Path| {
            let [part, record] =
                names.each_ref().map(|name| beside.with_file_name(OsStr::from_bytes(name)));
            (options().read(true).write(true).create(true).open(&part), part, record)
        };
        let (mut file, mut part, mut record) = create(target);
        let mut elsewhere = None;
        let denied = |error: &io::Error| {
            matches!(
                error.kind(),
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
            )
        };
        if file.as_ref().is_err_and(denied) && replace::is_writable(target) {
            let folder = elsewhere
                .insert(tempfile::tempdir().context("cannot make a temporary folder: set TMPDIR")?);
            (file, part, record) = create(&folder.path().join("target"));
        }
        let file = file.with_context(|| {
            format!("cannot create {part:?}: give -o a folder that this user may write to")
        })?;
        // Another download may have renamed the part between our opening and locking it.
        let busy = matches!(file.try_lock(), Err(TryLockError::WouldBlock))
            || fs::metadata(&part).map(|part| part.ino()).ok() != Some(file.metadata()?.ino());
        if busy {
            bail!("another download is writing {part:?}: wait for it, or change -o");
        }
        Ok(Self { file, target: target.into(), part, record, completed: false, elsewhere })
    }

    /// A handle that shares this one's position.
    pub(super) fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub(super) fn resumable(&self, url: &str) -> Option<Resumable> {
        let mut text = String::new();
        options()
            .read(true)
            .open(&self.record)
            .ok()?
            .take(1 << 20)
            .read_to_string(&mut text)
            .ok()?;
        let source = Source::parse(&text).filter(|source| source.url == url)?;
        // Even a part that is whole fetches its last byte again, to learn if the file has changed.
        let held = self.file.metadata().ok()?.len();
        let offset = held.min(source.length.checked_sub(1)?);
        (offset > 0 && held <= source.length).then_some(Resumable { offset, source })
    }

    pub(super) fn begin(&mut self, offset: u64, source: Option<&Source>) -> io::Result<()> {
        // The old bytes go before the new record comes, so that it never describes them.
        self.file.set_len(offset)?;
        self.file.seek(SeekFrom::Start(offset))?;
        if offset == 0 {
            _ = fs::remove_file(&self.record);
            if let Some(source) = source {
                io::Write::write_all(
                    &mut File::create_new(&self.record)?,
                    source.emit().as_bytes(),
                )?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_resume_file_opens() {
        let stored =
            r#"{"length":5,"url":"https://example.com/a","validator":"\"x\"","version":1}"#;
        let source =
            Source { url: "https://example.com/a".into(), validator: "\"x\"".into(), length: 5 };
        assert_eq!(Source::parse(&source.emit()), Source::parse(stored));
        assert_eq!(Source::parse(stored), Some(source));
        assert_eq!(Source::parse(&stored.replace(":1}", ":2}")), None);
    }
}
