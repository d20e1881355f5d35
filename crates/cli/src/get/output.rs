//! Where a body goes. Writing happens on another thread, so that it cannot stall the connection.

use std::{
    fs::{self, File},
    io::{self, Write},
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
        let (partial, sink): (_, Option<Box<dyn Write + Send>>) = match self {
            Self::Discard => (None, None),
            Self::Stdout => (None, Some(Box::new(io::stdout()))),
            Self::Stream(path) => {
                let file = File::options()
                    .write(true)
                    .open(path)
                    .with_context(|| format!("cannot open {path:?}"))?;
                (None, Some(Box::new(file)))
            }
            Self::File(path) => {
                let partial = Partial::open(path)?;
                let file = partial.writer()?;
                (Some(partial), Some(Box::new(file)))
            }
        };
        Ok(Output { partial, block: Vec::new(), writer: sink.map(spawn_writer) })
    }
}

pub(super) struct Output {
    partial: Option<Partial>,
    block: Vec<u8>,
    writer: Option<Writer>,
}

type Writer = (mpsc::Sender<Vec<u8>>, JoinHandle<io::Result<()>>);

impl Output {
    pub(super) fn resumable(&self, url: &Url) -> Option<Resumable> {
        self.partial.as_ref()?.resumable(url.as_str())
    }

    /// Prepares to write from `offset`. `source` says what is being fetched, for a later resume.
    pub(super) fn begin(
        &mut self,
        offset: u64,
        source: impl FnOnce() -> Option<Source>,
    ) -> io::Result<()> {
        self.partial.as_mut().map_or(Ok(()), |partial| partial.begin(offset, source))
    }

    pub(super) async fn write(&mut self, chunk: &[u8]) -> Result<()> {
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

    /// Writes what is left. Only a `whole` body gets the final name.
    pub(super) async fn close(self, whole: bool) -> Result<()> {
        if let Some((blocks, writer)) = self.writer {
            _ = blocks.send(self.block).await;
            drop(blocks);
            writer.await??;
        }
        match self.partial {
            Some(partial) if whole => tokio::task::spawn_blocking(|| partial.complete()).await?,
            _ => Ok(()),
        }
    }
}

fn spawn_writer(mut sink: Box<dyn Write + Send>) -> Writer {
    let (blocks, mut queue) = mpsc::channel::<Vec<u8>>(BLOCKS);
    let write = move || {
        std::iter::from_fn(|| queue.blocking_recv())
            .try_for_each(|block| sink.write_all(&block).and_then(|()| sink.flush()))
    };
    (blocks, tokio::task::spawn_blocking(write))
}
