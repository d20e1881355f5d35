//! One version of a file, and the checks that tell whether the file still is that version.

use std::{
    fs::{File, Metadata},
    io::{self, IoSliceMut},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::HeaderValue;
use rustix::io::{ReadWriteFlags, preadv2};

use super::{
    conditions::Validators,
    folder::Lookup,
    growth::{Growth, Kind},
    reach::Reach,
    version::Version,
    watch::Watch,
};

/// A file up to this size is read at once, and then needs no descriptor.
pub(super) const SMALL_FILE_BYTES: usize = 64 << 10;
/// A file that was written to less long ago may be half of a copy.
pub(super) const SETTLE_TIME: Duration = Duration::from_millis(100);
/// How much of a file's end must stay in its place for growth to count as an append.
const TAIL_BYTES: u64 = 4 << 10;

/// A file as it is served.
pub(super) struct Representation {
    pub(super) validators: Validators,
    pub(super) media_type: HeaderValue,
    pub(super) coding: Option<&'static str>,
    pub(super) len: u64,
    pub(super) contents: Contents,
}

pub(super) enum Contents {
    /// All of a small file.
    Read(Bytes),
    Open(Arc<OpenFile>),
}

pub(super) enum Opened {
    Settled {
        metadata: Metadata,
        contents: Contents,
        /// Whether the contents could change while the metadata does not.
        is_volatile: bool,
    },
    /// The file may still be being written, so the caller should try again after this time.
    Unsettled(Duration, Growth),
}

pub(super) struct OpenFile {
    file: File,
    metadata: Metadata,
    watch: Option<Watch>,
    pub(super) is_volatile: bool,
    /// The checksum of the file's last bytes, if the file may grow while it is sent.
    tail_checksum: Option<u32>,
}

impl OpenFile {
    /// Reads a small file whole if the look-up allows that, and otherwise keeps the file open.
    pub(super) fn open(
        file: File,
        mut metadata: Metadata,
        kind: Kind,
        lookup: &Lookup,
        reach: Reach,
    ) -> io::Result<Opened> {
        let mut watch = None;
        if lookup.sends_body && metadata.len() > SMALL_FILE_BYTES as u64 {
            watch = Watch::new(&file);
            // The version must be taken after the watch has begun, or a write could fall between.
            metadata = file.metadata()?;
        }
        let growth = Growth::new(kind, &metadata);
        if !lookup.takes_growing_log
            && let Ok(age) = metadata.modified()?.elapsed()
            && let Some(left) = SETTLE_TIME.checked_sub(age)
        {
            return Ok(Opened::Unsettled(left, growth));
        }

        let is_volatile = Version::of(&metadata).is_volatile(&file);
        let len = metadata.len();
        let mut this = Self { file, metadata, watch, is_volatile, tail_checksum: None };
        let is_small = len <= SMALL_FILE_BYTES as u64 && !lookup.takes_growing_log;
        // Only reading a volatile file shows whether its validators still stand for its contents.
        if is_small && (lookup.reads_at_once || is_volatile) {
            let Some(bytes) = this.read_whole(reach)? else {
                return Ok(Opened::Unsettled(SETTLE_TIME, growth));
            };
            if lookup.reads_at_once {
                let contents = Contents::Read(bytes.into());
                return Ok(Opened::Settled { metadata: this.metadata, contents, is_volatile });
            }
        }
        // A client that joins this response to an earlier one needs both to be of one version.
        if lookup.sends_body && kind != Kind::Document && !lookup.continues_a_copy {
            let Some(tail) = this.read_tail(reach)? else {
                return Ok(Opened::Unsettled(SETTLE_TIME, growth));
            };
            this.tail_checksum = Some(crc32fast::hash(&tail));
        }
        let metadata = this.metadata.clone();
        Ok(Opened::Settled { metadata, contents: Contents::Open(Arc::new(this)), is_volatile })
    }

    /// The version that was opened.
    pub(super) fn version(&self) -> Version {
        Version::of(&self.metadata)
    }

    pub(super) fn may_grow(&self) -> bool {
        self.tail_checksum.is_some()
    }

    /// Reads what the page cache has. That is nothing if the read would wait for the disk.
    pub(super) fn read_cached(&self, buffer: &mut [u8], position: u64) -> usize {
        let buffers = &mut [IoSliceMut::new(buffer)];
        preadv2(&self.file, buffers, position, ReadWriteFlags::NOWAIT).unwrap_or(0)
    }

    /// Fills `buffer`, and may wait for the disk. Returns `false` if the file ends too soon.
    pub(super) fn read(&self, buffer: &mut [u8], position: u64) -> io::Result<bool> {
        match self.file.read_exact_at(buffer, position) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    pub(super) fn is_longer(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.len() > self.metadata.len())
    }

    /// Whether what was the file's end is still in its place. This may wait for the disk.
    pub(super) fn has_same_tail(&self) -> io::Result<bool> {
        let tail = self.read_tail(Reach::Disk)?;
        Ok(tail.is_some_and(|tail| Some(crc32fast::hash(&tail)) == self.tail_checksum))
    }

    /// `write` changes a file's times before its bytes, so asking this after a read is enough.
    pub(super) fn is_unchanged(&self) -> io::Result<bool> {
        let old = &self.metadata;
        let now = self.file.metadata()?;
        if (now.len(), now.mtime(), now.mtime_nsec()) != (old.len(), old.mtime(), old.mtime_nsec())
        {
            return Ok(false);
        }
        if (now.ctime(), now.ctime_nsec()) == (old.ctime(), old.ctime_nsec()) {
            return Ok(true);
        }
        // Only the change time has moved. So the file was renamed, linked or deleted, which is
        // harmless, or was written to by a tool that restores the date. Only inotify can tell
        // which, and only for writers on this host.
        let relinked = now.nlink() != old.nlink();
        Ok(match self.watch.as_ref().map(Watch::events) {
            Some(events) => events.writes == 0 && (events.others > 0 || relinked),
            None => relinked,
        })
    }

    /// `None` if the file changed meanwhile.
    fn read_whole(&self, reach: Reach) -> io::Result<Option<Vec<u8>>> {
        let version = self.version();
        let Some(contents) = self.read_span(0, version.len, reach)? else {
            return Ok(None);
        };
        let checksum = self.is_volatile.then(|| crc32fast::hash(&contents));
        let unconfirmed = checksum.filter(|&checksum| !version.has_checksum(checksum));
        if unconfirmed.is_some()
            && self.read_span(0, version.len, reach)?.as_ref() != Some(&contents)
        {
            return Ok(None);
        }
        if !self.is_unchanged()? {
            return Ok(None);
        }
        if let Some(checksum) = unconfirmed {
            version.set_checksum(checksum);
        }
        Ok(Some(contents))
    }

    fn read_tail(&self, reach: Reach) -> io::Result<Option<Vec<u8>>> {
        let len = self.metadata.len().min(TAIL_BYTES);
        self.read_span(self.metadata.len() - len, len, reach)
    }

    /// `None` if the file ends too soon.
    fn read_span(&self, position: u64, len: u64, reach: Reach) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; len as usize];
        if reach != Reach::Memory {
            return Ok(self.read(&mut bytes, position)?.then_some(bytes));
        }
        if self.read_cached(&mut bytes, position) < bytes.len() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(Some(bytes))
    }
}
