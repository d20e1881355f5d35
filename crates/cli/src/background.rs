//! Writes records on a thread of its own, so that no disk or pipe can hold up anything else.

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use rustix::fs::OFlags;

use crate::privileges;

/// The bytes that may wait, beside as many that are being written. More are dropped and counted.
const QUEUE: usize = 16 << 20;
/// How long stopping waits for what is queued.
const FLUSH_TIME: Duration = Duration::from_secs(1);
/// The pause after a failed write, and after one that would have waited.
const AFTER_FAILURE: Duration = Duration::from_millis(200);
const WHILE_FULL: Duration = Duration::from_millis(2);

/// A queue of records for one file.
#[derive(Clone)]
pub(crate) struct Records(Arc<Shared>);

struct Shared {
    /// Such as "the access log", and "lines".
    name: &'static str,
    unit: &'static str,
    state: Mutex<State>,
    work: Condvar,
    idle: Condvar,
}

#[derive(Default)]
struct State {
    queued: Batch,
    /// The records that the thread has taken and has yet to write.
    writing: usize,
    /// Since the last report.
    lost: u64,
    reopen: bool,
}

#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    /// Where each record ends.
    ends: Vec<u32>,
}

impl Records {
    /// Writes to a descriptor that this process was started with.
    pub(crate) fn to_stream(name: &'static str, stream: impl AsFd) -> io::Result<Self> {
        let file = Some(stream.as_fd().try_clone_to_owned()?.into());
        Self::start(name, "lines", Output { file, path: None })
    }

    /// Appends to a file, or to a named pipe once that has a reader.
    pub(crate) fn to_path(
        name: &'static str,
        unit: &'static str,
        path: &Path,
        truncate: bool,
    ) -> io::Result<Self> {
        let file = open(path, truncate)?;
        Self::start(name, unit, Output { file, path: Some(path.into()) })
    }

    /// Never waits.
    pub(crate) fn push(&self, parts: &[&[u8]]) {
        let state = &mut *self.0.lock();
        let Batch { bytes, ends } = &mut state.queued;
        if bytes.len() + parts.iter().map(|part| part.len()).sum::<usize>() > QUEUE {
            state.lost += 1;
            return;
        }
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        ends.push(bytes.len() as u32);
        if ends.len() == 1 && state.writing == 0 {
            self.0.work.notify_one();
        }
    }

    /// Has the file opened again by its path, as log rotation needs.
    pub(crate) fn reopen(&self) {
        self.0.lock().reopen = true;
        self.0.work.notify_one();
    }

    /// Waits a moment for what is queued, and reports what has not been written.
    pub(crate) fn flush(&self) {
        let unwritten = |state: &State| (state.writing + state.queued.ends.len()) as u64;
        let waited =
            self.0.idle.wait_timeout_while(self.0.lock(), FLUSH_TIME, |state| unwritten(state) > 0);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let lost = std::mem::take(&mut state.lost) + unwritten(&state);
        drop(state);
        self.0.report(lost);
    }

    fn start(name: &'static str, unit: &'static str, output: Output) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            name,
            unit,
            state: Mutex::default(),
            work: Condvar::new(),
            idle: Condvar::new(),
        });
        let (own, (started, has_started)) = (shared.clone(), mpsc::channel());
        thread::Builder::new().name("qxdp-writer".into()).spawn(move || {
            _ = started.send(privileges::drop_all());
            own.run(output);
        })?;
        has_started.recv().map_err(io::Error::other)??;
        Ok(Self(shared))
    }
}

impl Write for Records {
    /// Each call is one record.
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        self.push(&[record]);
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Flushes when it is dropped.
pub(crate) struct FlushOnDrop(pub(crate) Records);

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        self.0.flush();
    }
}

impl Shared {
    fn run(&self, mut output: Output) {
        let (mut batch, mut written, mut failing) = (Batch::default(), 0, false);
        loop {
            let mut state = self.lock();
            if written == batch.bytes.len() {
                state.writing = 0;
                self.idle.notify_all();
                let waited = self
                    .work
                    .wait_while(state, |state| state.queued.ends.is_empty() && !state.reopen);
                state = waited.unwrap_or_else(PoisonError::into_inner);
                batch.bytes.clear();
                batch.ends.clear();
                std::mem::swap(&mut batch, &mut state.queued);
                written = 0;
            }
            let whole = batch.ends.partition_point(|&end| end as usize <= written);
            state.writing = batch.ends.len() - whole;
            let reopen = std::mem::take(&mut state.reopen);
            drop(state);
            let is_begun = written > 0 && batch.ends[..whole].last() != Some(&(written as u32));
            if reopen && output.reopen(self.name) && is_begun {
                // The new file must not start with half a record.
                written = batch.ends[whole] as usize;
                self.lock().lost += 1;
            }

            match output.write(&batch.bytes[written..]) {
                Ok(0) => {}
                Ok(len) => {
                    written += len;
                    let lost = std::mem::take(&mut self.lock().lost);
                    match std::mem::take(&mut failing) {
                        true => tracing::warn!(
                            "{} is being written again, and lost {lost} {}",
                            self.name,
                            self.unit
                        ),
                        false => self.report(lost),
                    }
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    thread::sleep(WHILE_FULL)
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::error!(
                            "cannot write {} ({error}), and will keep trying: free some space",
                            self.name
                        );
                    }
                    thread::sleep(AFTER_FAILURE);
                }
            }
        }
    }

    fn report(&self, lost: u64) {
        if lost > 0 {
            tracing::warn!(
                "{} lost {lost} {}, which could not be written in time",
                self.name,
                self.unit
            );
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Output {
    /// `None` for a named pipe that has had no reader yet.
    file: Option<File>,
    path: Option<PathBuf>,
}

impl Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let (None, Some(path)) = (&self.file, &self.path) {
            thread::sleep(AFTER_FAILURE);
            self.file = open(path, false)?;
        }
        match &mut self.file {
            _ if bytes.is_empty() => Ok(0),
            Some(file) => file.write(bytes).and_then(|len| {
                if len == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(len) }
            }),
            None => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    /// Returns whether it did.
    fn reopen(&mut self, name: &str) -> bool {
        let Some(path) = &self.path else {
            return false;
        };
        let opened = open(path, false).inspect_err(|error| {
            tracing::error!("keeping {name} where it was: cannot open {path:?} ({error})")
        });
        opened.map(|file| self.file = file).is_ok()
    }
}

fn open(path: &Path, truncate: bool) -> io::Result<Option<File>> {
    let flags =
        OFlags::NONBLOCK | OFlags::NOCTTY | if truncate { OFlags::TRUNC } else { OFlags::empty() };
    let is_pipe = || path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
    match File::options().create(true).append(true).custom_flags(flags.bits() as i32).open(path) {
        Err(error)
            if error.raw_os_error() == Some(rustix::io::Errno::NXIO.raw_os_error())
                && is_pipe() =>
        {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}
