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

use super::partial::{Partial, Resumable, Source};

const BLOCK: usize = 256 << 10;
const BLOCKS: usize = 16;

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
        Ok(match (path.to_str(), fs::metadata(path)) {
            (Some("-" | "/dev/stdout"), _) => Self::Stdout,
            (Some("/dev/null"), _) => Self::Discard,
            (_, Ok(metadata)) if metadata.is_dir() => {
                bail!("{path:?} is a folder: give -o a file name")
            }
            (_, Ok(metadata)) if !metadata.is_file() => Self::Stream(path.into()),
            // A symbolic link keeps pointing where it did.
            (_, Ok(_)) => Self::File(path.canonicalize()?),
            (_, Err(_)) => {
                let path = &follow_dangling(path)?;
                let folder = path
                    .parent()
                    .filter(|folder| *folder != Path::new(""))
                    .unwrap_or(Path::new("."));
                let named = path.file_name().is_some()
                    && !path.as_os_str().as_encoded_bytes().ends_with(b"/");
                ensure!(
                    named && folder.is_dir(),
                    "{path:?} is not in a folder that exists: create it, or change -o"
                );
                Self::File(path.into())
            }
        })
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
    for _ in 0..40 {
        match path.read_link() {
            Ok(target) => path = path.with_file_name(target),
            Err(_) => return Ok(path),
        }
    }
    bail!("{path:?} is a loop of links: change -o")
}

pub(super) struct Output {
    partial: Option<Partial>,
    /// `None` if the body is not wanted.
    sink: Option<File>,
    block: Vec<u8>,
    writer: Option<Writer>,
    source: Option<Source>,
    /// Where the next byte goes, once a body has begun.
    position: Option<u64>,
}

type Writer = (mpsc::Sender<Vec<u8>>, JoinHandle<io::Result<()>>);

impl Output {
    /// What could be continued. Call [`flush`](Self::flush) first.
    pub(super) fn resumable(&self, url: &Url) -> Option<Resumable> {
        match &self.partial {
            Some(partial) => partial.resumable(url.as_str()),
            None => {
                let (offset, source) = self.position.zip(self.source.clone())?;
                (0 < offset && offset < source.length).then_some(Resumable { offset, source })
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
        self.writer = self.sink.as_ref().map(File::try_clone).transpose()?.map(spawn_writer);
        Ok(())
    }

    pub(super) async fn write(&mut self, chunk: &[u8]) -> Result<()> {
        self.position = self.position.map(|position| position + chunk.len() as u64);
        let Some((blocks, _)) = &self.writer else {
            return Ok(());
        };
        self.block.extend_from_slice(chunk);
        if self.block.len() >= BLOCK {
            let block = std::mem::replace(&mut self.block, Vec::with_capacity(BLOCK + 4096));
            blocks.send(block).await?;
        }
        Ok(())
    }

    /// Writes what is left of this response.
    pub(super) async fn flush(&mut self) -> Result<()> {
        if let Some((blocks, writer)) = self.writer.take() {
            _ = blocks.send(std::mem::take(&mut self.block)).await;
            drop(blocks);
            writer.await??;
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

fn spawn_writer(mut sink: File) -> Writer {
    let (blocks, mut queue) = mpsc::channel::<Vec<u8>>(BLOCKS);
    let write = move || {
        std::iter::from_fn(|| queue.blocking_recv()).try_for_each(|block| sink.write_all(&block))
    };
    (blocks, tokio::task::spawn_blocking(write))
}
