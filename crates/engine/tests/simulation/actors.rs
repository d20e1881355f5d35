//! What a runtime would run: sockets' readers and writers, and the shard's tasks.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Wake, Waker},
};

use qxdp_engine::{Blocked, Claim, Nanos, Signals, SocketId, Task, TaskId};

/// Whether an actor is on the run queue.
#[derive(Default)]
pub(crate) struct Runnable(AtomicBool);

impl Runnable {
    pub(crate) fn set(&self, runnable: bool) {
        self.0.store(runnable, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn waker(self: &Arc<Self>) -> Waker {
        self.clone().into()
    }
}

impl Wake for Runnable {
    fn wake(self: Arc<Self>) {
        self.set(true);
    }
}

pub(crate) struct Socket {
    pub(crate) id: SocketId,
    pub(crate) claim: Claim,
    /// The index of the task that it relies on.
    pub(crate) task: usize,
    pub(crate) reader: Arc<Runnable>,
    /// The serial number of the latest datagram that it has read.
    pub(crate) latest: u32,
    pub(crate) writers: [Writer; 3],
}

#[derive(Default)]
pub(crate) struct Writer {
    pub(crate) runnable: Arc<Runnable>,
    /// The last byte of each peer's address, and the number and length of the datagrams for it.
    pub(crate) transmits: VecDeque<(u8, usize, usize)>,
    pub(crate) blocked: Option<Blocked>,
}

pub(crate) struct ShardTask {
    pub(crate) id: TaskId,
    pub(crate) task: Task,
    pub(crate) runnable: bool,
    pub(crate) signals: Signals,
    pub(crate) timer: Option<Nanos>,
}

impl ShardTask {
    pub(crate) fn new(id: TaskId) -> Self {
        let task = Task::new(id, 20_000);
        Self { id, task, runnable: true, signals: Signals::default(), timer: None }
    }

    pub(crate) fn signal(&mut self, set: impl FnOnce(&mut Signals)) {
        set(&mut self.signals);
        self.runnable = true;
    }
}
