//! Writes records on a thread of its own, so that a slow disk never holds up packets.

use std::{
    io::{self, BufWriter, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};

/// Records that may wait. More are dropped and counted.
const QUEUE: usize = 16_384;

#[derive(Clone)]
pub(crate) struct Records {
    /// `None` asks the thread to end.
    queue: SyncSender<Option<Vec<u8>>>,
    dropped: Arc<AtomicU64>,
}

impl Records {
    pub(crate) fn push(&self, record: Vec<u8>) {
        if self.queue.try_send(Some(record)).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

/// An open file whose thread has yet to start, since a thread keeps the capabilities it began with.
pub(crate) struct Pending {
    name: &'static str,
    output: Box<dyn Write + Send>,
    records: Records,
    queue: Receiver<Option<Vec<u8>>>,
}

impl Pending {
    pub(crate) fn new(name: &'static str, output: impl Write + Send + 'static) -> Self {
        let (sender, queue) = sync_channel(QUEUE);
        let records = Records { queue: sender, dropped: Arc::default() };
        Self { name, output: Box::new(output), records, queue }
    }

    pub(crate) fn records(&self) -> Records {
        self.records.clone()
    }

    pub(crate) fn start(self) -> io::Result<Writer> {
        let Self { name, output, records, queue } = self;
        let thread = thread::Builder::new().name("qxdp-writer".into()).spawn(move || {
            if let Err(error) = copy(&queue, BufWriter::with_capacity(256 << 10, output)) {
                tracing::error!("cannot write {name} ({error}), so it ends here: free some space");
            }
        })?;
        Ok(Writer { name, records, thread: Some(thread) })
    }
}

/// Dropping this writes what is queued.
pub(crate) struct Writer {
    name: &'static str,
    records: Records,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Writer {
    fn drop(&mut self) {
        _ = self.records.queue.send(None);
        _ = self.thread.take().map(JoinHandle::join);
        if let dropped @ 1.. = self.records.dropped.load(Relaxed) {
            tracing::warn!(
                "{} lacks {dropped} records, which came faster than they could be written",
                self.name
            );
        }
    }
}

fn copy(queue: &Receiver<Option<Vec<u8>>>, mut output: impl Write) -> io::Result<()> {
    loop {
        let record = match queue.try_recv() {
            Ok(record) => record,
            Err(_) => output.flush().map(|()| queue.recv().ok().flatten())?,
        };
        match record {
            Some(record) => output.write_all(&record)?,
            None => return output.flush(),
        }
    }
}
