//! Writes records on a thread of its own, so that no disk or pipe can hold up anything else.
//!
//! Any thread appends to the queued batch. The writer's thread swaps that batch for its own empty
//! one, and writes it without holding the lock. A failed write is tried again for ever, and
//! meanwhile the records that do not fit in the queue are dropped and counted.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use rustix::{fs::OFlags, io::Errno};

use crate::privileges;

/// The bytes that may wait, beside as many that are being written. More are dropped and counted.
static MAX_QUEUED_BYTES: AtomicUsize = AtomicUsize::new(16 << 20);
/// How long stopping waits for what is queued.
const FLUSH_TIME: Duration = Duration::from_secs(1);
/// The pause after a failed write, and between tries to open a pipe that has no reader.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// The pause after a write that would have waited.
const PAUSE_WHILE_FULL: Duration = Duration::from_millis(2);

/// Lowers the bytes that may wait in each queue.
pub(crate) fn limit_queues(bytes: usize) {
    MAX_QUEUED_BYTES.fetch_min(bytes, Relaxed);
}

/// A queue of records for one file.
#[derive(Clone)]
pub(crate) struct Records(Arc<Shared>);

struct Shared {
    /// What messages call the file, such as "the access log".
    name: &'static str,
    /// What messages call the records, such as "lines".
    unit: &'static str,
    state: Mutex<State>,
    /// Wakes the writer's thread.
    work: Condvar,
    /// Wakes the threads that wait for a flush.
    idle: Condvar,
}

#[derive(Default)]
struct State {
    queued: Batch,
    /// The records that the thread has taken and has yet to write.
    writing: usize,
    /// The records that have been dropped since the last report.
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

    /// Queues one record that is made of `parts`. This never waits for the file.
    pub(crate) fn push(&self, parts: &[&[u8]]) {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let state = &mut *self.0.lock();
        let Batch { bytes, ends } = &mut state.queued;
        if bytes.len() + len > MAX_QUEUED_BYTES.load(Relaxed) {
            state.lost += 1;
            return;
        }
        for part in parts {
            bytes.extend_from_slice(part);
        }
        ends.push(bytes.len() as u32);
        // The writer sleeps only when it has nothing, so most records need no system call.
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
        let writer = Writer {
            shared: shared.clone(),
            output,
            batch: Batch::default(),
            written: 0,
            is_failing: false,
        };
        // Capabilities belong to each thread, so the writer must drop its own.
        let (started, has_started) = mpsc::channel();
        thread::Builder::new().name("qxdp-writer".into()).spawn(move || {
            _ = started.send(privileges::drop_all());
            writer.run();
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

/// The thread that writes.
struct Writer {
    shared: Arc<Shared>,
    output: Output,
    batch: Batch,
    /// The bytes of `batch` that have been written.
    written: usize,
    /// Whether a failure has been reported, and no write has succeeded since.
    is_failing: bool,
}

impl Writer {
    fn run(mut self) {
        loop {
            let must_reopen = self.wait_for_work();
            if must_reopen && self.output.reopen(self.shared.name) {
                self.skip_half_written_record();
            }
            self.write_some();
        }
    }

    /// Takes the next batch once this one is written. Returns whether the file must be reopened.
    fn wait_for_work(&mut self) -> bool {
        let mut state = self.shared.lock();
        if self.written == self.batch.bytes.len() {
            state.writing = 0;
            self.shared.idle.notify_all();
            let has_no_work = |state: &mut State| state.queued.ends.is_empty() && !state.reopen;
            let waited = self.shared.work.wait_while(state, has_no_work);
            state = waited.unwrap_or_else(PoisonError::into_inner);
            self.batch.bytes.clear();
            self.batch.ends.clear();
            std::mem::swap(&mut self.batch, &mut state.queued);
            self.written = 0;
        }
        state.writing = self.batch.ends.len() - self.whole_records();
        std::mem::take(&mut state.reopen)
    }

    /// The number of the batch's records that have been written to their end.
    fn whole_records(&self) -> usize {
        self.batch.ends.partition_point(|&end| end as usize <= self.written)
    }

    /// Keeps a new file from starting with the second half of a record.
    fn skip_half_written_record(&mut self) {
        let (whole, rest) = self.batch.ends.split_at(self.whole_records());
        let start = whole.last().map_or(0, |&end| end as usize);
        if self.written > start {
            self.written = rest[0] as usize;
            self.shared.lock().lost += 1;
        }
    }

    fn write_some(&mut self) {
        let Shared { name, unit, .. } = *self.shared;
        match self.output.write(&self.batch.bytes[self.written..]) {
            Ok(0) => {}
            Ok(len) => {
                self.written += len;
                let lost = std::mem::take(&mut self.shared.lock().lost);
                if self.is_failing {
                    self.is_failing = false;
                    tracing::warn!("{name} is being written again, and lost {lost} {unit}");
                } else {
                    self.shared.report(lost);
                }
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                thread::sleep(PAUSE_WHILE_FULL);
            }
            Err(error) => {
                if !self.is_failing {
                    self.is_failing = true;
                    tracing::error!(
                        "cannot write {name} ({error}), and will keep trying: free some space"
                    );
                }
                thread::sleep(PAUSE_AFTER_FAILURE);
            }
        }
    }
}

impl Shared {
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
            thread::sleep(PAUSE_AFTER_FAILURE);
            self.file = open(path, false)?;
        }
        if bytes.is_empty() {
            return Ok(0);
        }
        let file = self.file.as_mut().ok_or(ErrorKind::WouldBlock)?;
        match file.write(bytes)? {
            0 => Err(ErrorKind::WriteZero.into()),
            len => Ok(len),
        }
    }

    /// Opens the path again, and returns whether that worked. If not, the old file is kept.
    fn reopen(&mut self, name: &str) -> bool {
        let Some(path) = &self.path else {
            return false;
        };
        match open(path, false) {
            Ok(file) => {
                self.file = file;
                true
            }
            Err(error) => {
                tracing::error!("keeping {name} where it was: cannot open {path:?} ({error})");
                false
            }
        }
    }
}

/// Opens a file without waiting. Returns `None` for a named pipe that has no reader.
fn open(path: &Path, truncate: bool) -> io::Result<Option<File>> {
    let mut flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    // std refuses `truncate` together with `append`, which the kernel allows.
    flags.set(OFlags::TRUNC, truncate);
    let is_pipe = || path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
    match File::options().create(true).append(true).custom_flags(flags.bits() as i32).open(path) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) && is_pipe() => Ok(None),
        opened => opened.map(Some),
    }
}
