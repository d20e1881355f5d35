//! Where a body goes. Writing happens on another thread, so that it cannot stall the connection.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::{sync::mpsc, task::JoinHandle};
use url::Url;

use super::{
    partial::Partial,
    resume::{Resumable, Source},
};

/// A body goes to the writer's thread in blocks of at least this size.
const BLOCK_BYTES: usize = 256 << 10;
/// When this many blocks wait for the writer, the download waits too.
const MAX_QUEUED_BLOCKS: usize = 16;
/// As many links as Linux follows in one path.
const MAX_LINKS: usize = 40;

pub(super) enum Destination {
    Discard,
    Stdout,
    /// A device or a pipe, which must not be replaced.
    Stream(PathBuf),
    File(PathBuf),
}

impl Destination {
    /// `measuring` says that a body with no destination is not wanted.
    pub(super) fn new(path: Option<&Path>, measuring: bool) -> Result<Self> {
        let Some(path) = path else {
            return Ok(if measuring { Self::Discard } else { Self::Stdout });
        };
        match path.to_str() {
            Some("-" | "/dev/stdout") => return Ok(Self::Stdout),
            Some("/dev/null") => return Ok(Self::Discard),
            _ => {}
        }
        let Ok(metadata) = fs::metadata(path) else {
            return Self::new_file(path);
        };
        ensure!(!metadata.is_dir(), "{path:?} is a folder: give -o a file name");
        if metadata.is_file() {
            // The file behind a symbolic link is replaced, and the link stays as it is.
            Ok(Self::File(path.canonicalize()?))
        } else {
            Ok(Self::Stream(path.into()))
        }
    }

    fn new_file(path: &Path) -> Result<Self> {
        let path = follow_dangling(path)?;
        let folder = match path.parent() {
            Some(folder) if folder != Path::new("") => folder,
            _ => Path::new("."),
        };
        let names_a_file =
            path.file_name().is_some() && !path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(
            names_a_file && folder.is_dir(),
            "{path:?} is not in a folder that exists: create it, or change -o"
        );
        Ok(Self::File(path))
    }

    pub(super) fn open(&self) -> Result<Output> {
        let (partial, sink) = match self {
            Self::Discard => (None, None),
            Self::Stdout => (None, Some(io::stdout().as_fd().try_clone_to_owned()?.into())),
            Self::Stream(path) => {
                let file = File::options()
                    .write(true)
                    .open(path)
                    .with_context(|| format!("cannot open {path:?}"))?;
                (None, Some(file))
            }
            Self::File(path) => {
                let partial = Partial::open(path)?;
                let file = partial.writer()?;
                (Some(partial), Some(file))
            }
        };
        Ok(Output { partial, sink, block: Vec::new(), writer: None, source: None, position: None })
    }
}

/// A link to a file that does not exist yet is written through, as curl does.
fn follow_dangling(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        match path.read_link() {
            Ok(target) => path = path.with_file_name(target),
            Err(_) => return Ok(path),
        }
    }
    bail!("{path:?} is a loop of links: change -o")
}

/// The destination of one fetch, over all of its attempts.
pub(super) struct Output {
    /// `None` unless the destination is a regular file.
    partial: Option<Partial>,
    /// `None` if the body is not wanted.
    sink: Option<File>,
    block: Vec<u8>,
    writer: Option<Writer>,
    source: Option<Source>,
    /// Where the next byte goes, once a body has begun.
    position: Option<u64>,
}

impl Output {
    /// What could be continued. Call [`flush`](Self::flush) first.
    pub(super) fn resumable(&self, url: &Url) -> Option<Resumable> {
        match &self.partial {
            Some(partial) => partial.resumable(url),
            None => {
                let (offset, source) = self.position.zip(self.source.clone())?;
                let is_unfinished = 0 < offset && offset < source.length;
                is_unfinished.then_some(Resumable { offset, source, overlap: Vec::new() })
            }
        }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.position.is_some()
    }

    /// What has gone to a pipe cannot be taken back.
    pub(super) fn can_start_over(&self) -> bool {
        self.partial.is_some() || self.sink.is_none() || self.position.unwrap_or(0) == 0
    }

    /// Prepares to write from `offset`. `source` says what is being fetched, for a later resume.
    pub(super) fn begin(&mut self, offset: u64, source: Option<Source>) -> io::Result<()> {
        if offset == 0 {
            self.source = source;
        }
        if let Some(partial) = &mut self.partial {
            partial.begin(offset, self.source.as_ref())?;
        }
        self.position = Some(offset);
        self.writer = self.sink.as_ref().map(File::try_clone).transpose()?.map(Writer::spawn);
        Ok(())
    }

    pub(super) async fn write(&mut self, chunk: &[u8]) -> Result<()> {
        if let Some(position) = &mut self.position {
            *position += chunk.len() as u64;
        }
        let Some(writer) = &self.writer else {
            return Ok(());
        };
        self.block.extend_from_slice(chunk);
        if self.block.len() >= BLOCK_BYTES {
            // The spare room is for the chunk that takes a block over its size.
            let next = Vec::with_capacity(BLOCK_BYTES + 4096);
            writer.blocks.send(std::mem::replace(&mut self.block, next)).await?;
        }
        Ok(())
    }

    /// Writes what is left of this response, and reports any failure of the writer.
    pub(super) async fn flush(&mut self) -> Result<()> {
        if let Some(Writer { blocks, task }) = self.writer.take() {
            // Sending fails only if the writer has, and the task then gives the cause.
            _ = blocks.send(std::mem::take(&mut self.block)).await;
            drop(blocks);
            task.await??;
        }
        Ok(())
    }

    /// Gives a whole body its final name.
    pub(super) async fn complete(self) -> Result<()> {
        match self.partial {
            Some(partial) => tokio::task::spawn_blocking(|| partial.complete()).await?,
            None => Ok(()),
        }
    }
}

/// A thread that writes blocks until their channel closes.
struct Writer {
    blocks: mpsc::Sender<Vec<u8>>,
    task: JoinHandle<io::Result<()>>,
}

impl Writer {
    fn spawn(mut sink: File) -> Self {
        let (blocks, mut queue) = mpsc::channel::<Vec<u8>>(MAX_QUEUED_BLOCKS);
        let task = tokio::task::spawn_blocking(move || {
            while let Some(block) = queue.blocking_recv() {
                sink.write_all(&block)?;
            }
            Ok(())
        });
        Self { blocks, task }
    }
}
