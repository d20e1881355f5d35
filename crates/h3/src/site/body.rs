//! Response bodies, produced one bounded chunk at a time.

use std::{
    fs::{File, Metadata},
    io::{self, IoSliceMut},
    os::unix::fs::FileExt,
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use bytes::Bytes;
use rustix::io::{ReadWriteFlags, preadv2};

/// The most of a file that one response holds while its reader is slow.
const CHUNK: u64 = 64 << 10;

/// Byte `n` of a synthetic body is `n % PERIOD`. A prime, so that misplaced packets show.
const PERIOD: u64 = 251;
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..4 * CHUNK + PERIOD).map(|n| (n % PERIOD) as u8).collect());

pub(crate) struct Body {
    source: Source,
    position: u64,
    left: u64,
}

enum Source {
    Bytes(Bytes),
    Synthetic,
    File { file: Arc<File>, len: u64, modified: Option<SystemTime> },
}

impl Body {
    pub(super) fn empty() -> Self {
        Self::bytes(Bytes::new())
    }

    pub(super) fn bytes(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { position: 0, left: bytes.len() as u64, source: Source::Bytes(bytes) }
    }

    pub(super) fn synthetic(start: u64, len: u64) -> Self {
        Self { source: Source::Synthetic, position: start, left: len }
    }

    pub(super) fn file(file: File, metadata: &Metadata, start: u64, len: u64) -> Self {
        let source = Source::File {
            file: Arc::new(file),
            len: metadata.len(),
            modified: metadata.modified().ok(),
        };
        Self { source, position: start, left: len }
    }

    /// The bytes still to come.
    pub(crate) fn len(&self) -> u64 {
        self.left
    }

    /// The next chunk. Fails rather than finish a file that has shrunk or been overwritten.
    pub(crate) async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let chunk = match &mut self.source {
            _ if self.left == 0 => return Ok(None),
            Source::Bytes(bytes) => std::mem::take(bytes),
            Source::Synthetic => {
                let start = (self.position % PERIOD) as usize;
                Bytes::from_static(&PATTERN[start..][..self.left.min(4 * CHUNK) as usize])
            }
            Source::File { file, len, modified } => {
                let chunk = read(file, self.position, self.left.min(CHUNK) as usize).await?;
                // A file that has grown is taken for a log, whose start is as it was.
                let intact = |now: Metadata| {
                    now.len() > *len || now.len() == *len && now.modified().ok() == *modified
                };
                if chunk.is_empty() || chunk.len() as u64 == self.left && !intact(file.metadata()?)
                {
                    return Err(io::Error::other("the file changed while it was being sent"));
                }
                chunk
            }
        };
        self.position += chunk.len() as u64;
        self.left -= chunk.len() as u64;
        Ok(Some(chunk))
    }
}

/// Reads from the page cache on this thread, and from the disk on another.
async fn read(file: &Arc<File>, position: u64, len: usize) -> io::Result<Bytes> {
    let mut buffer = vec![0; len];
    let read = match preadv2(
        file,
        &mut [IoSliceMut::new(&mut buffer)],
        position,
        ReadWriteFlags::NOWAIT,
    ) {
        Ok(read @ 1..) => read,
        _ => {
            let file = file.clone();
            let blocking = move || file.read_at(&mut buffer, position).map(|read| (buffer, read));
            let read;
            (buffer, read) = tokio::task::spawn_blocking(blocking).await??;
            read
        }
    };
    Ok(Bytes::from(buffer).slice(..read))
}
