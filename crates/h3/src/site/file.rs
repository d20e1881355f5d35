//! One version of a file. Reading fails rather than return bytes of another.

use std::{
    fs::{File, Metadata},
    io::{self, IoSliceMut},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use rustix::io::{ReadWriteFlags, preadv2};

use super::watch::Watch;

/// A file up to this size is read at once, and then needs no descriptor.
pub(super) const SMALL_FILE: usize = 64 << 10;
/// A file that was written to less long ago may be half of a copy.
const SETTLE: Duration = Duration::from_millis(100);

pub(super) enum Opened {
    Settled(Arc<OpenFile>),
    /// Try again after this time.
    Unsettled(Duration),
}

pub(super) struct OpenFile {
    file: File,
    metadata: Metadata,
    watch: Option<Watch>,
    /// All of a small file.
    pub(super) contents: Option<Bytes>,
}

impl OpenFile {
    /// This may wait for the disk.
    pub(super) fn open(
        file: File,
        mut metadata: Metadata,
        sends_body: bool,
        reads_at_once: bool,
    ) -> io::Result<Opened> {
        let small = metadata.len() <= SMALL_FILE as u64;
        let mut watch = None;
        if sends_body && !small {
            watch = Watch::new(&file);
            metadata = file.metadata()?;
        }
        if let Some(left) =
            metadata.modified()?.elapsed().ok().and_then(|age| SETTLE.checked_sub(age))
        {
            return Ok(Opened::Unsettled(left));
        }
        let mut this = Self { file, metadata, watch, contents: None };
        if small && reads_at_once {
            let mut contents = vec![0; this.metadata.len() as usize];
            let read = this.file.read_exact_at(&mut contents, 0);
            if !this.is_unchanged()? {
                return Ok(Opened::Unsettled(SETTLE));
            }
            this.contents = Some(read.map(|()| contents.into())?);
        }
        Ok(Opened::Settled(Arc::new(this)))
    }

    pub(super) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Reads what the page cache has, or returns `None` if that would wait for the disk.
    pub(super) fn read_cached(
        &self,
        buffer: &mut [u8],
        position: u64,
    ) -> io::Result<Option<usize>> {
        match preadv2(&self.file, &mut [IoSliceMut::new(buffer)], position, ReadWriteFlags::NOWAIT)
        {
            Ok(read @ 1..) => self.verified(read).map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn read(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.verified(self.file.read_at(buffer, position)?)
    }

    /// The kernel changes a file's times before its bytes, so checking after a read is enough.
    fn verified(&self, read: usize) -> io::Result<usize> {
        match read > 0 && self.is_unchanged()? {
            true => Ok(read),
            false => Err(io::Error::other("the file changed while it was being sent")),
        }
    }

    /// A file that has grown counts as changed, since a longer copy looks just like an append.
    fn is_unchanged(&self) -> io::Result<bool> {
        let (old, now) = (&self.metadata, self.file.metadata()?);
        if (now.len(), now.mtime(), now.mtime_nsec()) != (old.len(), old.mtime(), old.mtime_nsec())
        {
            return Ok(false);
        }
        if (now.ctime(), now.ctime_nsec()) == (old.ctime(), old.ctime_nsec()) {
            return Ok(true);
        }
        // It was renamed, linked or deleted, which is harmless, or written to by a tool that
        // restores the date. Only inotify can tell which, and only for writers on this host.
        let relinked = now.nlink() != old.nlink();
        Ok(match self.watch.as_ref().map(Watch::events) {
            Some(events) => events.writes == 0 && (events.others > 0 || relinked),
            None => relinked,
        })
    }
}
