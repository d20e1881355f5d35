//! One version of a file. Reading fails rather than return bytes of another.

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

use super::{conditions::Validators, reach::Reach, watch::Watch};

/// A file up to this size is read at once, and then needs no descriptor.
pub(super) const SMALL_FILE_BYTES: usize = 64 << 10;
/// A file that was written to less long ago may be half of a copy.
const SETTLE_TIME: Duration = Duration::from_millis(100);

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
    Settled(Metadata, Contents),
    /// The file may still be being written, so the caller should try again after this time.
    Unsettled(Duration),
}

pub(super) struct OpenFile {
    file: File,
    metadata: Metadata,
    watch: Option<Watch>,
}

impl OpenFile {
    /// Reads a small file whole if `reads_at_once`, and otherwise keeps the file open.
    pub(super) fn open(
        file: File,
        mut metadata: Metadata,
        sends_body: bool,
        reads_at_once: bool,
        reach: Reach,
    ) -> io::Result<Opened> {
        let is_small = metadata.len() <= SMALL_FILE_BYTES as u64;
        let mut watch = None;
        if sends_body && !is_small {
            watch = Watch::new(&file);
            // The version must be taken after the watch has begun, or a write could fall between.
            metadata = file.metadata()?;
        }
        if let Ok(age) = metadata.modified()?.elapsed()
            && let Some(left) = SETTLE_TIME.checked_sub(age)
        {
            return Ok(Opened::Unsettled(left));
        }
        let this = Self { file, metadata, watch };
        if is_small && reads_at_once {
            return this.read_whole(reach);
        }
        Ok(Opened::Settled(this.metadata.clone(), Contents::Open(Arc::new(this))))
    }

    /// Reads what the page cache has, or returns `None` if that would wait for the disk.
    pub(super) fn read_cached(
        &self,
        buffer: &mut [u8],
        position: u64,
    ) -> io::Result<Option<usize>> {
        match self.read_without_waiting(buffer, position) {
            0 => Ok(None),
            read => self.verified(read).map(Some),
        }
    }

    pub(super) fn read(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.verified(self.file.read_at(buffer, position)?)
    }

    fn read_whole(self, reach: Reach) -> io::Result<Opened> {
        let mut contents = vec![0; self.metadata.len() as usize];
        let outcome = match reach {
            Reach::Memory => {
                if self.read_without_waiting(&mut contents, 0) < contents.len() {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
                Ok(())
            }
            Reach::Disk => self.file.read_exact_at(&mut contents, 0),
        };
        // A read fails if a writer has just truncated the file, so a change is looked for first.
        if !self.is_unchanged()? {
            return Ok(Opened::Unsettled(SETTLE_TIME));
        }
        outcome?;
        Ok(Opened::Settled(self.metadata, Contents::Read(contents.into())))
    }

    fn read_without_waiting(&self, buffer: &mut [u8], position: u64) -> usize {
        let buffers = &mut [IoSliceMut::new(buffer)];
        preadv2(&self.file, buffers, position, ReadWriteFlags::NOWAIT).unwrap_or(0)
    }

    /// The kernel changes a file's times before its bytes, so checking after a read is enough.
    fn verified(&self, read: usize) -> io::Result<usize> {
        if read == 0 || !self.is_unchanged()? {
            return Err(io::Error::other("the file changed while it was being sent"));
        }
        Ok(read)
    }

    /// A file that has grown counts as changed, since a longer copy looks just like an append.
    fn is_unchanged(&self) -> io::Result<bool> {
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
}
